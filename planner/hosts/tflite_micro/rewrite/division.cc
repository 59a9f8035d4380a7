#include "planner/hosts/tflite_micro/rewrite/division.h"

#include <algorithm>
#include <utility>

namespace memplan::tflite {
namespace {

constexpr size_t kMaxStripes = 64;
constexpr int64_t kGroupCounts[] = {1, 2, 3, 4, 6, 8, 12};

// Of one row of an image.
int64_t RowBytes(const Survey& survey, const Stretch& stretch, size_t image) {
  const TensorInfo& tensor = survey.tensor(stretch.images[image]);
  return tensor.bytes / tensor.shape[stretch.axis];
}

// Sets of a stretch's operators, as Style has them.
struct Kinds {
  uint32_t widens = 0;
  uint32_t windows = 0;
  uint32_t dense = 0;
  // Its input is read again later.
  uint32_t forks = 0;
  uint32_t joins = 0;
};

Kinds KindsOf(const Survey& survey, const Stretch& stretch) {
  Kinds kinds;
  for (uint32_t i = 0; i < stretch.size(); ++i) {
    const uint32_t op = stretch.begin + i;
    const size_t x = stretch.reads[i][0];
    const bool window = survey.rule(op, stretch.axis).window.span > 1;
    const auto set = [&](uint32_t& bits, bool is_so) {
      bits |= static_cast<uint32_t>(is_so) << i;
    };
    set(kinds.widens, RowBytes(survey, stretch, stretch.makes[i][0]) >
                          RowBytes(survey, stretch, x));
    set(kinds.windows, window);
    set(kinds.dense, window && survey.op(op).Is("CONV_2D"));
    set(kinds.forks, survey.read_until[stretch.images[x]] > op + 1);
    set(kinds.joins, stretch.reads[i].size() > 1);
  }
  return kinds;
}

}  // namespace

void Emit(const Survey& survey, const Division& division, Sketch& sketch) {
  const Stretch& stretch = *division.stretch;
  std::vector<Stripe> stripes;
  int64_t unit = 0;
  for (const Division::Cut& cut : division.cuts) {
    stripes.emplace_back(survey, stretch, division.style,
                         RowRange{std::exchange(unit, cut.end), cut.end});
  }
  std::vector<Piece> sources;
  for (size_t i = 0; i < stretch.source_count; ++i) {
    const TensorIndex image = stretch.images[i];
    sources.push_back({image, {0, survey.tensor(image).shape[stretch.axis]}});
  }
  const auto crop = [&](size_t i, RowRange rows) {
    return Crop(sources[i], stretch.images[i], stretch.axis, rows, sketch);
  };
  std::vector<std::vector<DraftIndex>> parts(stretch.results.size());
  for (size_t k = 0; k < stripes.size(); ++k) {
    std::vector<DraftIndex> inputs;
    for (size_t i = 0; i < sources.size(); ++i) {
      inputs.push_back(crop(i, stripes[k].SourceRows(i)).tensor);
      if (!division.cuts[k].sheds || !stretch.dies[i]) continue;
      RowRange rest;
      for (size_t later = k + 1; later < stripes.size(); ++later) {
        rest = Hull(rest, stripes[later].SourceRows(i));
      }
      sources[i] = crop(i, rest);
    }
    const std::vector<DraftIndex> made = stripes[k].Emit(inputs, sketch);
    for (size_t i = 0; i < made.size(); ++i) parts[i].push_back(made[i]);
  }
  if (stripes.size() == 1) return;
  for (size_t i = 0; i < parts.size(); ++i) {
    sketch.Join(std::move(parts[i]), stretch.axis,
                stretch.images[stretch.results[i]]);
  }
}

// A PAD doubles its image, and a wrong row of a dense convolution is much
// arithmetic. Both pads and crops are cheapest where images are narrow.
std::vector<Style> FirstStyles(const Survey& survey, const Stretch& stretch) {
  const Kinds kinds = KindsOf(survey, stretch);
  std::vector<Style> styles;
  for (const int64_t groups : kGroupCounts) {
    styles.push_back({0, 0, groups});
    styles.push_back({kinds.widens, 0, groups});
    styles.push_back({kinds.widens | kinds.windows, 0, groups});
    styles.push_back({kinds.widens | kinds.windows, kinds.dense, groups});
    if (stretch.chains.empty()) break;
  }
  return styles;
}

std::vector<Style> FinerStyles(const Survey& survey, const Stretch& stretch,
                               int64_t groups) {
  const Kinds kinds = KindsOf(survey, stretch);
  const uint32_t narrow = kinds.windows & kinds.widens;
  std::vector<Style> styles;
  for (const uint32_t pads : {0U, narrow, kinds.dense, kinds.windows,
                              narrow | (kinds.dense & ~kinds.forks)}) {
    for (const uint32_t crops :
         {0U, kinds.widens, kinds.widens | kinds.windows,
          kinds.widens | (kinds.windows & ~kinds.forks)}) {
      styles.push_back({crops, pads, groups});
      styles.push_back({crops | kinds.joins, pads, groups});
    }
  }
  return styles;
}

Divider::Divider(const Survey& survey, const Stretch& stretch,
                 const Style& style, double most_multiply_adds)
    : survey_(survey),
      stretch_(stretch),
      style_(style),
      most_multiply_adds_(most_multiply_adds) {
  for (size_t i = 0; i < stretch.source_count; ++i) {
    if (stretch.dies[i]) dying_bytes_ += survey.HeadBytes(stretch.images[i]);
  }
  Sketch own(survey);
  for (uint32_t i = stretch.begin; i < stretch.end; ++i) own.Add(own.Like(i));
  own_toll_ = own.toll();
}

// With its result, and lists of numbers that are partly those of other slices.
Toll Divider::SliceToll() const {
  return {survey_.slice_tail_bytes + 5 * survey_.tensor_tail_bytes / 2, 0, 1};
}

const Divider::StripeCost& Divider::CostOf(RowRange units) {
  const auto [entry, added] = costs_.try_emplace(
      {units.begin == 0, units.end == stretch_.units, units.count()});
  StripeCost& cost = entry->second;
  if (!added) return cost;
  const Stripe stripe(survey_, stretch_, style_, units);
  Sketch sketch(survey_);
  std::vector<DraftIndex> sources;
  std::vector<DraftIndex> counted;
  for (size_t i = 0; i < stretch_.source_count; ++i) {
    const TensorIndex image = stretch_.images[i];
    Dims shape = survey_.tensor(image).shape;
    const int64_t rows = stripe.SourceRows(i).count();
    const bool copied = std::exchange(shape[stretch_.axis], rows) != rows;
    sources.push_back(sketch.AddTensor(image, std::move(shape)));
    const int64_t bytes = sketch.HeadBytes(sources.back());
    if (copied || stretch_.dies[i]) counted.push_back(sources.back());
    if (stretch_.dies[i]) cost.dying_bytes += bytes;
    if (!copied) continue;
    cost.copied_bytes += bytes;
    cost.toll += SliceToll();
  }
  const std::vector<DraftIndex> parts = stripe.Emit(sources, sketch);
  for (const DraftIndex part : parts)
    cost.result_bytes += sketch.HeadBytes(part);
  cost.peak_bytes = sketch.PeakBytes(counted, parts);
  cost.toll += sketch.toll();
  cost.weight_parts = sketch.weight_parts();
  work_ += sketch.toll().operators;
  return cost;
}

// Less what only waits for the stretch to end.
int64_t Divider::PeakOf(const Progress& at, Division::Cut cut) {
  const StripeCost& cost = CostOf({at.unit, cut.end});
  const bool last = cut.end == stretch_.units;
  int64_t slicing_bytes = at.dying_bytes + cost.copied_bytes;
  int64_t waiting_bytes = last ? 0 : at.dying_bytes;
  // What was shed to is just what the last stripe reads.
  if (last && at.has_shed) slicing_bytes -= cost.dying_bytes;
  if (cut.sheds) {
    waiting_bytes = CostOf({cut.end, stretch_.units}).dying_bytes;
    slicing_bytes += waiting_bytes;
  }
  return at.result_bytes +
         std::max(slicing_bytes, waiting_bytes + cost.peak_bytes);
}

std::optional<Division::Cut> Divider::Thickest(const Progress& at,
                                               int64_t limit_bytes) {
  Division::Cut best{stretch_.units};
  if (PeakOf(at, best) <= limit_bytes) return best;
  best.end = at.unit;
  for (const bool sheds : {false, true}) {
    if (sheds && dying_bytes_ == 0) break;
    for (int64_t beyond = stretch_.units; best.end + 1 < beyond;) {
      const Division::Cut cut{(best.end + beyond) / 2, sheds};
      if (PeakOf(at, cut) <= limit_bytes) {
        best = cut;
      } else {
        beyond = cut.end;
      }
    }
  }
  if (best.end == at.unit) return std::nullopt;
  return best;
}

std::optional<Division> Divider::Divide(int64_t limit_bytes) {
  const int64_t passing_bytes =
      survey_.facts[stretch_.begin].waiting_bytes - dying_bytes_;
  Division division{&stretch_, style_};
  Toll& toll = division.toll;
  toll -= own_toll_;
  Progress at{.dying_bytes = dying_bytes_};
  while (at.unit < stretch_.units) {
    const std::optional<Division::Cut> cut =
        Thickest(at, limit_bytes - passing_bytes);
    if (!cut || division.cuts.size() == kMaxStripes) return std::nullopt;
    division.cuts.push_back(*cut);
    division.peak_bytes = std::max(division.peak_bytes, PeakOf(at, *cut));
    const StripeCost& cost = CostOf({at.unit, cut->end});
    toll += cost.toll;
    if (toll.multiply_adds > most_multiply_adds_) return std::nullopt;
    if (at.unit == 0) {
      // The parts of a weight take its place.
      toll.tail_bytes += survey_.tensor_tail_bytes * cost.weight_parts *
                         (style_.groups - 1) / style_.groups;
    }
    if (at.has_shed && cut->end == stretch_.units) toll -= SliceToll();
    if (cut->sheds) {
      toll += SliceToll();
      at.dying_bytes = CostOf({cut->end, stretch_.units}).dying_bytes;
    }
    at = {cut->end, at.result_bytes + cost.result_bytes, at.dying_bytes,
          cut->sheds};
  }
  if (division.cuts.size() > 1) {
    for (const size_t result : stretch_.results) {
      division.peak_bytes = std::max(
          division.peak_bytes,
          at.result_bytes + survey_.HeadBytes(stretch_.images[result]));
      toll += {survey_.join_tail_bytes + survey_.tensor_tail_bytes, 0, 1};
    }
  }
  division.peak_bytes += passing_bytes;
  if (division.peak_bytes > limit_bytes) return std::nullopt;
  return division;
}

std::shared_ptr<const Division> Divider::Within(int64_t limit_bytes,
                                                int64_t& work) {
  if (limit_bytes > last_limit_bytes_ ||
      (last_ && limit_bytes < last_->peak_bytes)) {
    std::optional<Division> division = Divide(limit_bytes);
    last_ = division ? std::make_shared<const Division>(std::move(*division))
                     : nullptr;
    last_limit_bytes_ = limit_bytes;
    work += std::exchange(work_, 0);
  }
  // With one stripe, only a chain changes anything, and it is a stretch itself.
  const std::vector<Stretch::Chain>& chains = stretch_.chains;
  if (last_ && last_->cuts.size() == 1 &&
      (chains.empty() || chains[0].end - chains[0].begin < stretch_.size())) {
    return nullptr;
  }
  return last_;
}

}  // namespace memplan::tflite

#include "planner/hosts/tflite_micro/rewrite/tilings.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "llvm/ADT/STLExtras.h"
#include "schema/support/error.h"

namespace memplan::tflite {
namespace {

// In operators tried: about a second for each pass over the limits.
constexpr int64_t kMostWork = 2'000'000;
// The steps between limits: over all of them, and then near the best.
constexpr double kCoarseFactor = 0.96;
constexpr double kFineFactor = 0.994;
constexpr double kNearShare = 0.05;
// The descent ends after so many limits without a smaller arena.
constexpr int kPatience = 40;

// Of the tilings whose arithmetic is in one class, only one is kept. The
// classes are narrowest near none at all.
int64_t ClassOf(double multiply_adds, double most) {
  constexpr double kClasses = 32;
  return multiply_adds <= 0 ? 0
                            : static_cast<int64_t>(std::ceil(
                                  kClasses * std::sqrt(multiply_adds / most)));
}

}  // namespace

TilingSearch::TilingSearch(const Survey& survey, double most_ratio)
    : survey_(survey),
      most_ratio_(most_ratio),
      most_multiply_adds_(most_ratio * survey.multiply_adds) {}

// Cutting its columns would then cost the same as cutting its rows.
bool TilingSearch::IsSquare(uint32_t begin, uint32_t end) const {
  for (uint32_t i = begin; i < end; ++i) {
    const auto& [down, across] = survey_.facts[i].rows;
    const Dims& shape = survey_.tensor(survey_.op(i).outputs[0]).shape;
    if (!down || !across || shape[1] != shape[2] ||
        down->reach.first != across->reach.first ||
        down->reach.step != across->reach.step) {
      return false;
    }
  }
  return true;
}

void TilingSearch::AddStyles(Choices& choices,
                             const std::vector<Style>& styles) {
  const Stretch& stretch = choices.stretch.value();
  for (const Style& style : styles) {
    choices.dividers.try_emplace(style, survey_, stretch, style,
                                 most_multiply_adds_);
    work_ += stretch.size();
  }
}

TilingSearch::Choices& TilingSearch::ChoicesFor(uint32_t begin, uint32_t end,
                                                size_t axis) {
  const auto [entry, added] = choices_.try_emplace({begin, end, axis});
  Choices& choices = entry->second;
  if (!added || (axis == 2 && IsSquare(begin, end))) return choices;
  choices.stretch = DescribeStretch(survey_, begin, end, axis);
  if (choices.stretch)
    AddStyles(choices, FirstStyles(survey_, *choices.stretch));
  return choices;
}

// Adds the tiling with that division, if any, unless the front has a better.
void TilingSearch::Offer(const Tiling& before,
                         const std::shared_ptr<const Division>& division,
                         std::vector<Tiling>& front) const {
  Tiling tiling{.peak_bytes = before.peak_bytes, .toll = before.toll};
  if (division) {
    tiling.toll += division->toll;
    tiling.peak_bytes = std::max(tiling.peak_bytes, division->peak_bytes);
  }
  const auto serves_for = [&](const Tiling& a, const Tiling& b) {
    return ClassOf(a.toll.multiply_adds, most_multiply_adds_) <=
               ClassOf(b.toll.multiply_adds, most_multiply_adds_) &&
           std::tie(a.toll.tail_bytes, a.peak_bytes, a.toll.multiply_adds) <=
               std::tie(b.toll.tail_bytes, b.peak_bytes, b.toll.multiply_adds);
  };
  if (tiling.toll.multiply_adds > most_multiply_adds_ ||
      llvm::any_of(
          front, [&](const Tiling& old) { return serves_for(old, tiling); })) {
    return;
  }
  std::erase_if(front,
                [&](const Tiling& old) { return serves_for(tiling, old); });
  tiling.divisions = before.divisions;
  if (division) tiling.divisions.push_back(division);
  front.push_back(std::move(tiling));
}

void TilingSearch::TryStretch(uint32_t begin, uint32_t end, int64_t limit_bytes,
                              Fronts& fronts) {
  for (const size_t axis : {1, 2}) {
    for (auto& [style, divider] : ChoicesFor(begin, end, axis).dividers) {
      const auto division = divider.Within(limit_bytes, work_);
      if (!division) continue;
      ++work_;
      for (const Tiling& before : fronts[begin]) {
        Offer(before, division, fronts[end]);
      }
    }
  }
}

// A stretch holds an operator that passes the limit. It takes in others before
// or after those only so as to begin or end where less is waiting.
void TilingSearch::TryStretchesFrom(uint32_t begin, int64_t limit_bytes,
                                    Fronts& fronts) {
  const std::vector<OperatorFacts>& facts = survey_.facts;
  const auto last = static_cast<uint32_t>(
      std::min<size_t>(facts.size(), begin + kMaxStretchOperators));
  // Since the last operator that passes the limit.
  std::optional<int64_t> least_bytes;
  for (uint32_t i = begin; i < last && work_ < kMostWork; ++i) {
    if ((!facts[i].rows[0] && !facts[i].rows[1]) ||
        (!least_bytes && i > begin &&
         facts[i].waiting_bytes <= facts[begin].waiting_bytes)) {
      return;
    }
    if (facts[i].live_bytes > limit_bytes) least_bytes = limit_bytes;
    const int64_t left_bytes = survey_.WaitingAfter(i);
    if (least_bytes && left_bytes < *least_bytes) {
      least_bytes = left_bytes;
      TryStretch(begin, i + 1, limit_bytes, fronts);
    }
  }
}

TilingSearch::Fronts TilingSearch::Within(int64_t limit_bytes) {
  Fronts fronts(survey_.facts.size() + 1);
  fronts[0].emplace_back();
  for (uint32_t i = 0; i < survey_.facts.size(); ++i) {
    if (fronts[i].empty()) continue;
    TryStretchesFrom(i, limit_bytes, fronts);
    const int64_t live_bytes = survey_.facts[i].live_bytes;
    if (live_bytes > limit_bytes) continue;
    for (Tiling& tiling : fronts[i]) {
      tiling.peak_bytes = std::max(tiling.peak_bytes, live_bytes);
      Offer(tiling, nullptr, fronts[i + 1]);
      work_ += 1 + std::ssize(tiling.divisions) / 8;
    }
  }
  return fronts;
}

void TilingSearch::Descend(int64_t from_bytes, int64_t to_bytes, double factor,
                           std::vector<Tiling>& found) {
  work_ = 0;
  int64_t best_bytes = std::numeric_limits<int64_t>::max();
  int idle = 0;
  for (int64_t limit = from_bytes; limit > to_bytes && idle++ < kPatience;) {
    const Fronts fronts = Within(limit);
    if (fronts.back().empty()) return;
    int64_t peak_bytes = 0;
    for (const Tiling& tiling : fronts.back()) {
      peak_bytes = std::max(peak_bytes, tiling.peak_bytes);
      if (tiling.estimate_bytes() < best_bytes) {
        best_bytes = tiling.estimate_bytes();
        idle = 0;
      }
      found.push_back(tiling);
    }
    limit = std::min(peak_bytes - 1,
                     static_cast<int64_t>(factor * static_cast<double>(limit)));
  }
}

std::vector<Tiling> TilingSearch::Run() {
  std::vector<Tiling> found(1);
  for (const OperatorFacts& facts : survey_.facts) {
    found[0].peak_bytes = std::max(found[0].peak_bytes, facts.live_bytes);
  }
  const int64_t top_bytes = found[0].peak_bytes - 1;
  Descend(top_bytes, 0, kCoarseFactor, found);
  // Then the tilings that come near the best get more styles and more limits.
  const auto scaled = [](int64_t bytes, double factor) {
    return static_cast<int64_t>(factor * static_cast<double>(bytes));
  };
  const int64_t near_bytes =
      scaled(std::ranges::min_element(found, {}, &Tiling::estimate_bytes)
                 ->estimate_bytes(),
             1 + kNearShare);
  int64_t high_bytes = 0;
  int64_t low_bytes = top_bytes;
  for (const Tiling& tiling : found) {
    if (tiling.estimate_bytes() > near_bytes) continue;
    high_bytes = std::max(high_bytes, tiling.peak_bytes);
    low_bytes = std::min(low_bytes, tiling.peak_bytes);
    for (const auto& division : tiling.divisions) {
      const Stretch& stretch = *division->stretch;
      AddStyles(ChoicesFor(stretch.begin, stretch.end, stretch.axis),
                FinerStyles(survey_, stretch, division->style.groups));
    }
  }
  Descend(std::min(top_bytes, scaled(high_bytes, 1 / kCoarseFactor)),
          scaled(low_bytes, 1 - kNearShare), kFineFactor, found);
  return found;
}

Draft TilingSearch::DraftFor(const Tiling& tiling) const {
  Sketch sketch(survey_);
  auto next = tiling.divisions.begin();
  for (uint32_t i = 0; i < survey_.facts.size();) {
    if (next != tiling.divisions.end() && (*next)->stretch->begin == i) {
      Emit(survey_, **next, sketch);
      i = (*next++)->stretch->end;
    } else {
      sketch.Add(sketch.Like(i++));
    }
  }
  return sketch.draft();
}

std::string TilingSearch::NameOf(uint32_t op) const {
  const OperatorInfo& info = survey_.op(op);
  if (info.outputs.empty()) return info.name;
  // Converters join the names of all that they fuse.
  const llvm::StringRef name = survey_.tensor(info.outputs[0]).name;
  return Format("{0} '{1}'", info.name, name.split(';').first);
}

std::vector<std::string> TilingSearch::Describe(const Tiling& tiling) const {
  std::vector<std::string> sentences;
  for (const auto& division : tiling.divisions) {
    const Stretch& stretch = *division->stretch;
    std::string how;
    if (division->cuts.size() > 1) {
      how = Format("{0} stripes of {1}", division->cuts.size(),
                   stretch.axis == 1 ? "rows" : "columns");
    }
    if (division->style.groups > 1) {
      how += how.empty() ? "groups of channels" : ", with groups of channels";
    }
    sentences.push_back(
        stretch.size() == 1
            ? Format("{0} runs in {1}", NameOf(stretch.begin), how)
            : Format("{0} operators, up to {1}, run in {2}", stretch.size(),
                     NameOf(stretch.end - 1), how));
  }
  return sentences;
}

std::string TilingSearch::Obstacle(const Tiling& tiling) {
  work_ = 0;
  const Fronts fronts = Within(tiling.peak_bytes - 1);
  if (!fronts.back().empty()) {
    return "Thinner stripes would add more to the tail than they take from the "
           "head";
  }
  uint32_t op = survey_.facts.size() - 1;
  while (fronts[op].empty()) --op;
  const OperatorFacts& facts = survey_.facts[op];
  if (!facts.rows[0] && !facts.rows[1]) {
    return Format("{0} cannot run in stripes", NameOf(op));
  }
  return Format(
      "From {0} on, stripes gain no more. Their input and their joined result "
      "stay whole, and they may add {1:P0} to the arithmetic",
      NameOf(op), most_ratio_);
}

}  // namespace memplan::tflite

#include "planner/hosts/tflite_micro/rewrite/stripe.h"

#include <algorithm>

#include "llvm/ADT/STLExtras.h"
#include "schema/limits.h"

namespace memplan::tflite {
namespace {

// Vendors' kernels take channels four at a time.
constexpr int64_t kChannelMultiple = 4;

bool Covers(RowRange outer, RowRange inner) {
  return outer.begin <= inner.begin && inner.end <= outer.end;
}

}  // namespace

Piece Crop(const Piece& piece, TensorIndex image, size_t axis, RowRange rows,
           Sketch& sketch) {
  if (piece.rows == rows) return piece;
  Dims shape = sketch.ShapeOf(piece.tensor);
  shape[axis] = rows.count();
  Dims starts(shape.size());
  starts[axis] = rows.begin - piece.rows.begin;
  const DraftIndex cropped = sketch.AddTensor(image, std::move(shape));
  sketch.Slice(piece.tensor, starts, cropped);
  return {cropped, rows};
}

Stripe::Stripe(const Survey& survey, const Stretch& stretch, const Style& style,
               RowRange units)
    : survey_(survey),
      stretch_(stretch),
      style_(style),
      units_(units),
      turns_(stretch.size()),
      held_(stretch.images.size()) {
  if (units.count() < stretch.units) {
    FindNeeds();
    TakeSpareRows();
    return;
  }
  for (size_t i = 0; i < held_.size(); ++i) held_[i] = {0, RowCount(i)};
  for (uint32_t i = 0; i < stretch.size(); ++i) {
    turns_[i].reads = held_[stretch.reads[i][0]];
    turns_[i].makes = held_[stretch.makes[i][0]];
  }
}

const RowRule& Stripe::RuleOf(uint32_t i) const {
  return survey_.rule(stretch_.begin + i, stretch_.axis);
}

int64_t Stripe::RowCount(size_t image) const {
  return survey_.tensor(stretch_.images[image]).shape[stretch_.axis];
}

RowRange Stripe::PartOf(size_t result) const {
  const int64_t rows = RowCount(result);
  return {units_.begin * rows / stretch_.units,
          units_.end * rows / stretch_.units};
}

// The rows that operator `i` gives for those, if they include its turn's.
std::optional<RowRange> Stripe::Makes(uint32_t i, RowRange reads) const {
  const RowRule& rule = RuleOf(i);
  const Turn& turn = turns_[i];
  const int64_t pad = -rule.reach.first.begin;
  switch (rule.kind) {
    case RowRule::Kind::kAlike:
      return reads;
    case RowRule::Kind::kPad:
      return Hull(turn.makes, {reads.begin + pad, reads.end + pad});
    case RowRule::Kind::kSlice:
      return turn.makes;
    case RowRule::Kind::kRepeat:
      return RowRange{reads.begin * rule.repeats, reads.end * rule.repeats};
    case RowRule::Kind::kWindow:
      break;
  }
  if (turn.padding == Padding::kExplicit) return std::nullopt;
  Window window = rule.window;
  window.same &= turn.padding == Padding::kOwn;
  // The windows must fall where they did in the whole image.
  const int64_t start = reads.begin - window.PadsOn(reads.count()).before + pad;
  const RowRange makes{start / window.stride,
                       start / window.stride + window.ResultsOn(reads.count())};
  if (start % window.stride != 0 || !Covers(makes, turn.makes) ||
      !Covers({0, RowCount(stretch_.makes[i][0])}, makes)) {
    return std::nullopt;
  }
  return makes;
}

// Sets the fewest rows that operator `i` must read to make those of its turn,
// of which the rows `right` must be right.
void Stripe::ChooseLeast(uint32_t i, RowRange right) {
  const RowRule& rule = RuleOf(i);
  Turn& turn = turns_[i];
  turn.reads = rule.Needs(turn.makes);
  if (rule.kind != RowRule::Kind::kWindow) return;
  const bool pads_sides = rule.pads[3 - stretch_.axis] != Pads();
  if (!pads_sides && rule.reach.Padded(turn.makes) == turn.reads) {
    turn.padding = Padding::kValid;
    return;
  }
  if ((rule.exact || (style_.pads >> i & 1) != 0) && rule.takes_pad) {
    turn.padding = Padding::kExplicit;
    return;
  }
  const int64_t stride = rule.window.stride;
  const int64_t rows = rule.reach.bounds.end;
  const RowRange least =
      Hull(rule.Needs(right),
           {std::min((turn.makes.begin + 1) * stride - 1, rows - 1),
            (turn.makes.end - 1) * stride + 1});
  for (int64_t more = 0; more <= 3 * stride; ++more) {
    for (int64_t above = 0; above <= more; ++above) {
      turn.reads = {least.begin - above, least.end + more - above};
      if (Covers({0, rows}, turn.reads) && Makes(i, turn.reads)) return;
    }
  }
  turn.reads = {0, rows};
}

// From the results back to the sources.
void Stripe::FindNeeds() {
  std::vector<RowRange> right(held_.size());
  for (const size_t result : stretch_.results) {
    right[result] = held_[result] = PartOf(result);
  }
  for (uint32_t i = stretch_.size(); i-- > 0;) {
    Turn& turn = turns_[i];
    RowRange made_right;
    for (const size_t image : stretch_.makes[i]) {
      made_right = Hull(made_right, right[image]);
      turn.makes = Hull(turn.makes, held_[image]);
    }
    ChooseLeast(i, made_right);
    for (const size_t image : stretch_.reads[i]) {
      right[image] = Hull(right[image], RuleOf(i).Needs(made_right));
      held_[image] = Hull(held_[image], turn.reads);
    }
  }
}

// An operator that reads all the rows at hand needs no SLICE before it.
void Stripe::TakeSpareRows() {
  for (uint32_t i = 0; i < stretch_.size(); ++i) {
    Turn& turn = turns_[i];
    RowRange at_hand = held_[stretch_.reads[i][0]];
    for (const size_t image : stretch_.reads[i]) {
      at_hand = {std::max(at_hand.begin, held_[image].begin),
                 std::min(at_hand.end, held_[image].end)};
    }
    const bool crops =
        RuleOf(i).exact || ((style_.crops >> i & 1) != 0 &&
                            RuleOf(i).kind != RowRule::Kind::kSlice);
    if (!crops && Makes(i, at_hand)) turn.reads = at_hand;
    turn.makes = Makes(i, turn.reads).value_or(turn.makes);
    for (const size_t image : stretch_.makes[i]) held_[image] = turn.makes;
  }
}

class Stripe::Emitter {
 public:
  Emitter(const Stripe& stripe, std::span<const DraftIndex> sources,
          Sketch& sketch)
      : stripe_(stripe),
        stretch_(stripe.stretch_),
        axis_(stretch_.axis),
        sketch_(sketch),
        pieces_(stretch_.images.size()) {
    for (size_t i = 0; i < sources.size(); ++i) {
      pieces_[i] = {sources[i], stripe.SourceRows(i)};
    }
  }

  std::vector<DraftIndex> Run() {
    for (uint32_t i = 0; i < stretch_.size();) {
      const auto chain =
          std::ranges::find(stretch_.chains, i, &Stretch::Chain::begin);
      const bool grouped =
          stripe_.style_.groups > 1 && chain != stretch_.chains.end();
      const uint32_t next = grouped ? chain->end : i + 1;
      const Inputs inputs = Prepare(i);
      if (grouped) {
        RunInGroups(*chain, inputs);
      } else {
        Compute(i, inputs);
      }
      for (const size_t image : stretch_.reads[i]) CropEarly(image, next);
      for (const size_t image : stretch_.makes[next - 1])
        CropEarly(image, next);
      i = next;
    }
    std::vector<DraftIndex> parts;
    for (const size_t result : stretch_.results) {
      parts.push_back(Take(result, stripe_.PartOf(result)).tensor);
    }
    return parts;
  }

 private:
  using Inputs = llvm::SmallVector<DraftIndex, 2>;

  Piece Take(size_t image, RowRange rows) {
    return Crop(pieces_[image], stretch_.images[image], axis_, rows, sketch_);
  }

  // If all that is left to read the image wants the same rows, the others need
  // not wait with them.
  void CropEarly(size_t image, uint32_t next) {
    llvm::SmallVector<RowRange, 4> wanted;
    if (llvm::is_contained(stretch_.results, image)) {
      wanted.push_back(stripe_.PartOf(image));
    }
    for (uint32_t i = next; i < stretch_.size(); ++i) {
      if (llvm::is_contained(stretch_.reads[i], image)) {
        wanted.push_back(stripe_.turns_[i].reads);
      }
    }
    if (!wanted.empty() &&
        std::ranges::count(wanted, wanted[0]) == std::ssize(wanted)) {
      pieces_[image] = Take(image, wanted[0]);
    }
  }

  // All of them along the other axes, and along the cut one those that the
  // turn's rows reach.
  llvm::SmallVector<Pads, 4> PadsOf(uint32_t i) const {
    const RowRule& rule = stripe_.RuleOf(i);
    const Turn& turn = stripe_.turns_[i];
    const RowRange padded = rule.reach.Padded(turn.makes);
    llvm::SmallVector<Pads, 4> pads = rule.pads;
    pads[axis_] = {turn.reads.begin - padded.begin,
                   padded.end - turn.reads.end};
    return pads;
  }

  // The inputs of operator `i` that are cut, as it takes them.
  Inputs Prepare(uint32_t i) {
    const Turn& turn = stripe_.turns_[i];
    Inputs inputs;
    for (const size_t image : stretch_.reads[i]) {
      inputs.push_back(Take(image, turn.reads).tensor);
    }
    if (turn.padding != Padding::kExplicit) return inputs;
    const llvm::SmallVector<Pads, 4> pads = PadsOf(i);
    Dims shape = sketch_.ShapeOf(inputs[0]);
    for (size_t k = 0; k < shape.size(); ++k) {
      shape[k] += pads[k].before + pads[k].after;
    }
    const DraftIndex padded = sketch_.AddTensor(
        stretch_.images[stretch_.reads[i][0]], std::move(shape));
    sketch_.Pad(inputs[0], pads, padded);
    return {padded};
  }

  DraftIndex NewPiece(size_t image, std::optional<RowRange> channels = {}) {
    const TensorIndex original = stretch_.images[image];
    DraftIndex tensor = original;
    if (channels || stripe_.units_.count() < stretch_.units) {
      Dims shape = sketch_.ShapeOf(original);
      shape[axis_] = stripe_.held_[image].count();
      if (channels) shape[kChannelAxis] = channels->count();
      tensor = sketch_.AddTensor(original, std::move(shape));
    }
    pieces_[image] = {tensor, stripe_.held_[image]};
    return tensor;
  }

  void Compute(uint32_t i, const Inputs& inputs,
               std::optional<RowRange> channels = {}) {
    const RowRule& rule = stripe_.RuleOf(i);
    DraftOperator op = sketch_.Like(stretch_.begin + i);
    for (size_t k = 0; k < inputs.size(); ++k)
      op.inputs[rule.cut[k]] = inputs[k];
    for (size_t k = 0; k < op.outputs.size(); ++k) {
      op.outputs[k] = NewPiece(stretch_.makes[i][k], channels);
    }
    switch (rule.kind) {
      case RowRule::Kind::kAlike:
        break;
      case RowRule::Kind::kWindow:
        if (stripe_.turns_[i].padding != Padding::kOwn) op.pads_same = false;
        if (channels) CutWeights(op, *channels);
        break;
      case RowRule::Kind::kPad:
        op.inputs[1] = sketch_.PadNumbers(PadsOf(i));
        break;
      case RowRule::Kind::kSlice: {
        Dims starts;
        for (const Pads& pads : rule.pads) starts.push_back(pads.before);
        starts[axis_] = -PadsOf(i)[axis_].before;
        return sketch_.Slice(inputs[0], starts, op.outputs[0]);
      }
      case RowRule::Kind::kRepeat: {
        const Dims shape = sketch_.ShapeOf(op.outputs[0]);
        op.inputs[1] = sketch_.Numbers({2}, {shape[1], shape[2]});
        break;
      }
    }
    sketch_.Add(std::move(op));
  }

  void CutWeights(DraftOperator& op, RowRange channels) {
    const bool depthwise =
        stripe_.survey_.facts[op.like.value()].channels == ChannelRule::kKeeps;
    for (size_t k = 1; k < op.inputs.size(); ++k) {
      std::optional<DraftIndex>& weight = op.inputs[k];
      if (!weight) continue;
      const size_t axis = depthwise && k == 1 ? kChannelAxis : 0;
      weight =
          sketch_.WeightPart(*weight, {axis, channels.begin, channels.end});
    }
  }

  void RunInGroups(Stretch::Chain chain, const Inputs& inputs) {
    const size_t result = stretch_.makes[chain.end - 1][0];
    const int64_t count =
        sketch_.ShapeOf(stretch_.images[result])[kChannelAxis];
    const int64_t width =
        RoundUp(DivideUp(count, stripe_.style_.groups), kChannelMultiple);
    std::vector<DraftIndex> groups;
    for (int64_t first = 0; first < count; first += width) {
      std::optional<RowRange> channels;
      if (width < count) channels = {first, std::min(first + width, count)};
      for (uint32_t i = chain.begin; i < chain.end; ++i) {
        Compute(i, i == chain.begin ? inputs : Prepare(i), channels);
      }
      groups.push_back(pieces_[result].tensor);
    }
    if (groups.size() > 1) {
      sketch_.Join(std::move(groups), kChannelAxis, NewPiece(result));
    }
  }

  const Stripe& stripe_;
  const Stretch& stretch_;
  size_t axis_;
  Sketch& sketch_;
  // By image.
  std::vector<Piece> pieces_;
};

std::vector<DraftIndex> Stripe::Emit(std::span<const DraftIndex> sources,
                                     Sketch& sketch) const {
  return Emitter(*this, sources, sketch).Run();
}

}  // namespace memplan::tflite

#include "planner/hosts/tflite_micro/rewrite/sketch.h"

#include <algorithm>

#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/STLExtras.h"
#include "planner/hosts/tflite_micro/kernels.h"
#include "schema/limits.h"

namespace memplan::tflite {
namespace {

// The host's CONCATENATION takes no more.
constexpr size_t kMaxJoined = 10;

}  // namespace

Toll& Toll::operator+=(const Toll& other) {
  tail_bytes += other.tail_bytes;
  multiply_adds += other.multiply_adds;
  operators += other.operators;
  return *this;
}

Toll& Toll::operator-=(const Toll& other) {
  return *this += {-other.tail_bytes, -other.multiply_adds, -other.operators};
}

const Dims& Sketch::ShapeOf(DraftIndex tensor) const {
  return tensor < own_count() ? survey_->tensor(tensor).shape
                              : draft_.tensors[tensor - own_count()].shape;
}

TensorIndex Sketch::OriginalOf(DraftIndex tensor) const {
  return tensor < own_count()
             ? tensor
             : draft_.tensors[tensor - own_count()].like.value();
}

int64_t Sketch::HeadBytes(DraftIndex tensor) const {
  return RoundUp(ElementCount(ShapeOf(tensor)) *
                     ElementBytes(survey_->tensor(OriginalOf(tensor)).dtype),
                 kHostAlignment);
}

DraftIndex Sketch::Append(DraftTensor tensor) {
  draft_.tensors.push_back(std::move(tensor));
  return own_count() + draft_.tensors.size() - 1;
}

void Sketch::Append(DraftOperator op, int64_t tail_bytes) {
  toll_.tail_bytes +=
      tail_bytes + std::ssize(op.outputs) * survey_->tensor_tail_bytes;
  ++toll_.operators;
  draft_.operators.push_back(std::move(op));
}

DraftIndex Sketch::AddTensor(TensorIndex like, Dims shape) {
  return Append({.like = like, .shape = std::move(shape)});
}

DraftIndex Sketch::Numbers(Dims shape, llvm::ArrayRef<int64_t> numbers) {
  const auto [entry, added] =
      numbers_.try_emplace({numbers.begin(), numbers.end()});
  if (added) {
    toll_.tail_bytes += survey_->tensor_tail_bytes;
    entry->second =
        Append({.shape = std::move(shape), .numbers = entry->first});
  }
  return entry->second;
}

DraftIndex Sketch::WeightPart(TensorIndex weight, const ChannelCut& cut) {
  const auto [entry, added] =
      weight_parts_.try_emplace({weight, cut.begin, cut.end});
  if (added) {
    Dims shape = ShapeOf(weight);
    shape[cut.axis] = cut.end - cut.begin;
    entry->second = Append({weight, std::move(shape), cut});
  }
  return entry->second;
}

DraftIndex Sketch::PadNumbers(llvm::ArrayRef<Pads> pads) {
  llvm::SmallVector<int64_t, 8> numbers;
  for (const auto [before, after] : pads) numbers.append({before, after});
  return Numbers({std::ssize(pads), 2}, numbers);
}

DraftOperator Sketch::Like(uint32_t op) const {
  const OperatorInfo& info = survey_->op(op);
  return {.like = op, .inputs = info.inputs, .outputs = info.outputs};
}

void Sketch::Add(DraftOperator op) {
  const uint32_t like = op.like.value();
  const OperatorFacts& facts = survey_->facts[like];
  int64_t tail_bytes = facts.tail_bytes;
  if (!op.outputs.empty()) {
    const Dims& shape = ShapeOf(op.outputs[0]);
    toll_.multiply_adds +=
        facts.taps * static_cast<double>(ElementCount(shape));
    if (facts.channels != ChannelRule::kNone) {
      tail_bytes = facts.group_tail_bytes +
                   (tail_bytes - facts.group_tail_bytes) * shape[kChannelAxis] /
                       ShapeOf(survey_->op(like).outputs[0])[kChannelAxis];
    }
  }
  Append(std::move(op), tail_bytes);
}

void Sketch::Slice(DraftIndex x, const Dims& starts, DraftIndex y) {
  // -1 takes an axis to its end. So more slices share their sizes.
  Dims sizes = ShapeOf(y);
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (starts[i] + sizes[i] == ShapeOf(x)[i]) sizes[i] = -1;
  }
  const Dims list = {std::ssize(sizes)};
  Append({.name = "SLICE",
          .inputs = {x, Numbers(list, starts), Numbers(list, sizes)},
          .outputs = {y}},
         survey_->slice_tail_bytes);
}

void Sketch::Pad(DraftIndex x, llvm::ArrayRef<Pads> pads, DraftIndex y) {
  Append({.name = "PAD", .inputs = {x, PadNumbers(pads)}, .outputs = {y}},
         survey_->pad_tail_bytes);
}

void Sketch::Join(std::vector<DraftIndex> parts, size_t axis, DraftIndex y) {
  const auto join = [&](std::span<const DraftIndex> some, DraftIndex result) {
    Append({.name = "CONCATENATION",
            .axis = static_cast<int32_t>(axis),
            .inputs = {some.begin(), some.end()},
            .outputs = {result}},
           survey_->join_tail_bytes);
  };
  // Runs of parts are joined first, each after the last.
  for (size_t i = 0; parts.size() > kMaxJoined; ++i) {
    if (i + 1 >= parts.size()) i = 0;
    const size_t count =
        std::min({kMaxJoined, parts.size() - i, parts.size() - kMaxJoined + 1});
    const auto run = std::span(parts).subspan(i, count);
    Dims shape = ShapeOf(y);
    shape[axis] = 0;
    for (const DraftIndex part : run) shape[axis] += ShapeOf(part)[axis];
    const DraftIndex joined = AddTensor(OriginalOf(y), std::move(shape));
    join(run, joined);
    run[0] = joined;
    const auto next = parts.begin() + static_cast<ptrdiff_t>(i + 1);
    parts.erase(next, next + static_cast<ptrdiff_t>(count - 1));
  }
  join(parts, y);
}

int64_t Sketch::PeakBytes(std::span<const DraftIndex> given,
                          std::span<const DraftIndex> kept) const {
  llvm::SmallDenseMap<DraftIndex, size_t, 64> last;
  const size_t count = draft_.operators.size();
  // Before each operator.
  std::vector<int64_t> changes(count + 2);
  const auto begin = [&](DraftIndex tensor, size_t time) {
    last[tensor] = time;
    changes[time] += HeadBytes(tensor);
  };
  for (const DraftIndex tensor : given) begin(tensor, 0);
  for (size_t i = 0; i < count; ++i) {
    const DraftOperator& op = draft_.operators[i];
    for (const std::optional<DraftIndex>& input : op.inputs) {
      if (input && last.count(*input) > 0) last[*input] = i;
    }
    for (const DraftIndex output : op.outputs) begin(output, i);
  }
  for (const DraftIndex tensor : kept) last[tensor] = count;
  for (const auto& [tensor, time] : last)
    changes[time + 1] -= HeadBytes(tensor);
  int64_t live = 0;
  int64_t peak = 0;
  for (size_t i = 0; i < count; ++i) {
    const DraftOperator& op = draft_.operators[i];
    int64_t bytes = live += changes[i];
    if (op.like) {
      const OperatorFacts& facts = survey_->facts[*op.like];
      bytes += facts.scratch_bytes;
      const auto dies = [&](size_t k) {
        const auto found = last.find(op.inputs[k].value());
        return found != last.end() && found->second == i;
      };
      if (llvm::any_of(facts.overwrites, dies))
        bytes -= HeadBytes(op.outputs[0]);
    }
    peak = std::max(peak, bytes);
  }
  return peak;
}

}  // namespace memplan::tflite

// torchvision's `nms`, and the operators that may read its padded result.

#include "planner/build/suppression.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "planner/import/pt2/lower.h"

namespace memplan::pt2 {
namespace {

constexpr llvm::StringLiteral kElementwiseOperators =
    "_to_copy abs add alias clamp clamp_max clamp_min clone contiguous detach "
    "div eq exp floor ge gt le lt maximum minimum mul ne neg round rsub "
    "sigmoid "
    "sqrt sub to where";

MaybePadded PaddedValue(const ProgramImporter& importer, ValueId id) {
  MaybePadded value{importer.Example(id).shape, importer.PaddingOf(id)};
  Require(value.padding || !importer.program().value(id).bounded);
  return value;
}

// Of x[None, ..., i, j], where the indices are neighbours.
Padding PaddingOfIndex(AtenCall& call, const MaybePadded& x) {
  Require(call.Has(1));
  std::vector<MaybePadded> indices;
  size_t first = 0;
  size_t rank = 0;
  bool ended = false;
  for (const Argument& item : call.Find(1)->items) {
    if (!item.is_tensor()) {
      ended = !indices.empty();
      first += ended ? 0 : 1;
      continue;
    }
    Require(!ended && call.importer().Example(item.value).dtype == DType::kI64);
    indices.push_back(PaddedValue(call.importer(), item.value));
    rank = std::max(rank, indices.back().shape.size());
  }
  if (x.padding) {
    Require(x.padding->axis < first && llvm::none_of(
                                           indices,
                                           [](const MaybePadded& index) {
                                             return index.padding.has_value();
                                           }));
    return *x.padding;
  }
  const Padding joint = JointPadding(indices, rank);
  return joint.At(joint.axis + first);
}

Padding PaddingOfSlice(const AtenCall& call, const MaybePadded& x) {
  Padding padding = Must(x.padding);
  const size_t axis = call.Axis("dim", x.shape.size(), 0);
  if (axis != padding.axis) return padding;
  const int64_t count = std::min(call.Int("end", INT64_MAX), x.shape[axis]);
  Require(call.Int("start", 0) == 0 && call.Int("step", 1) == 1 &&
          call.Expected().shape[axis] == count);
  padding.marks = Slice(padding.marks, 0, 0, count);
  return padding;
}

}  // namespace

void LowerNms(AtenCall& call) {
  const Tensor boxes = call.In(0);
  const Tensor scores = call.In(1);
  const Program& program = call.importer().program();
  Require(!program.value(call.Id(0)).bounded &&
          !program.value(call.Id(1)).bounded && scores.rank() == 1 &&
          boxes.shape == Dims{scores.shape[0], 4} &&
          boxes.dtype == scores.dtype &&
          (boxes.dtype == DType::kF32 || boxes.dtype == DType::kF64));
  const Tensor y = call.Result();
  Require(y.rank() == 1 && y.dtype == DType::kI64);
  double overlap = std::clamp(call.Number(2).real, -2.0, 2.0);
  // It compares in f64, so the threshold must not be rounded up.
  if (const auto rounded = static_cast<float>(overlap);
      boxes.dtype == DType::kF32 && rounded > overlap) {
    overlap = std::nextafter(rounded, -HUGE_VALF);
  }
  RegionBuilder build(call.importer(), call.importer().OriginOf(call.node()));
  SuppressBoxes(build, Unsqueeze(boxes, 0), Repeated(scores, 0, {1, 1}),
                {.overlap = overlap,
                 .failure = Format("it keeps more than {0} boxes; raise the "
                                   "bound that --dim gives",
                                   y.shape[0])},
                y);
  call.importer().SetPadding(call.node().results.front(), {y});
}

Padding PaddingOfResults(AtenCall& call) {
  const SourceNode& node = call.node();
  const llvm::StringRef name = node.name;
  std::vector<ValueId> ids;
  for (const NamedArgument& named : node.arguments) {
    named.argument.CollectTensors(ids);
  }
  Require(node.space == "aten" && !ids.empty() && !call.Has("out"));
  std::vector<MaybePadded> inputs;
  for (const ValueId id : ids)
    inputs.push_back(PaddedValue(call.importer(), id));
  const MaybePadded& x = inputs.front();
  const size_t rank = call.Expected().rank();
  const auto dim = [&](size_t count) {
    return Dims{static_cast<int64_t>(call.Axis("dim", count, 0))};
  };
  if (llvm::is_contained(llvm::split(kElementwiseOperators, ' '), name)) {
    return JointPadding(inputs, rank);
  }
  if (name == "index") return PaddingOfIndex(call, x);
  if (name == "slice") return PaddingOfSlice(call, x);
  if (name == "unsqueeze") return Must(x.padding).With(dim(rank));
  if (name == "select" || name == "unbind") {
    return Must(x.padding).Without(dim(rank + 1));
  }
  if (name == "stack") return JointPadding(inputs, rank - 1).With(dim(rank));
  if (name == "cat") {
    const Padding joint = JointPadding(inputs, rank);
    Require(std::cmp_not_equal(dim(rank).front(), joint.axis));
    return joint;
  }
  Require(name == "index_select" && !x.padding);
  return Must(inputs.back().padding).At(dim(rank).front());
}

}  // namespace memplan::pt2

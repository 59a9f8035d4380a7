// A sequence whose length is known is so many tensors, and takes no bytes of
// its own.

#include <algorithm>
#include <utility>

#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

void ReturnItems(OnnxCall& call, OnnxValues items) {
  call.ReturnValue(OnnxValue::Sequence(std::move(items)));
}

// An input on which the form of a sequence depends.
Dims FixedInts(const OnnxCall& call, size_t input) {
  if (call.IsConstant(input)) return call.ConstantInts(input);
  Refuse(
      "the sequence depends on the values of '{0}', so it has no fixed size; "
      "make them constants",
      call.site().node.inputs[input]);
}

// Counted from the front. Refuses one outside [-length, last].
int64_t PositionIn(const OnnxCall& call, size_t input, int64_t length,
                   int64_t last) {
  const Dims given = call.Has(input) ? FixedInts(call, input) : Dims{last};
  if (given.size() != 1) Refuse("its position is not one number");
  if (given[0] < -length || given[0] > last) {
    RefuseShapes("position {0} is outside a sequence of {1}", given[0], length);
  }
  return given[0] < 0 ? given[0] + length : given[0];
}

void LowerSequenceAt(OnnxCall& call) {
  const OnnxValues& items = call.ItemsOf(0);
  const int64_t length = std::ssize(items);
  if (length == 0) RefuseShapes("its sequence is empty");
  const OnnxValue& first = items.front();
  const bool alike = std::ranges::all_of(items, [&](const OnnxValue& item) {
    return item.type == first.type && item.shape == first.shape;
  });
  if (call.IsConstant(1) || !alike) {
    return call.ReturnValue(items[PositionIn(call, 1, length, length - 1)]);
  }
  // Data chooses among tensors of one shape, which are stacked for it.
  const Tensor y = call.Result(0, first.type, first.shape);
  const Tensor stack = call.Temporary(y.dtype, WithAxis(y.shape, 0, length));
  for (int64_t i = 0; i < length; ++i) {
    call.Copy(items[i].tensor, Select(stack, 0, i));
  }
  call.Gather(
      {MoveToBack(stack, {0}), {BroadcastTo(ViewAs(call.In(1), {}), y.shape)}},
      y, {.wrap_negative = true});
}

// A number is the size of each part but the last.
Dims SizesOfParts(const OnnxCall& call, int64_t extent) {
  Dims sizes = call.Has(1) ? FixedInts(call, 1) : Dims{1};
  if (call.Has(1) && !call.Shape(1).empty()) return sizes;
  const int64_t each = sizes.front();
  if (each < 1) Refuse("its split is {0}", each);
  CheckSequenceLength(extent / each);
  sizes.assign(extent / each, each);
  if (extent % each != 0) sizes.push_back(extent % each);
  return sizes;
}

void LowerSplitToSequence(OnnxCall& call) {
  const OnnxValue& x = call.ValueOf(0);
  if (x.type.packed()) Refuse("it cannot split {0}", Describe(x));
  const size_t axis = call.Axis("axis", x.shape.size(), 0);
  const Dims sizes = SizesOfParts(call, x.shape[axis]);
  CheckSequenceLength(std::ssize(sizes));
  if (CheckedSum(sizes) != x.shape[axis] ||
      std::ranges::any_of(sizes, [](int64_t size) { return size < 0; })) {
    RefuseShapes("it cannot split {0} into parts of {1}", x.shape[axis],
                 FormatShape(sizes));
  }
  const bool drops_axis = !call.Has(1) && !call.Flag("keepdims", true);
  OnnxValues items;
  int64_t start = 0;
  for (const int64_t size : sizes) {
    const Tensor part = drops_axis ? Select(x.tensor, axis, start)
                                   : Slice(x.tensor, axis, start, size);
    // A view without elements could start anywhere.
    items.push_back(ElementCount(part.shape) > 0
                        ? OnnxValue::Of(part)
                        : call.importer().AddWeight(call.site().origin.name,
                                                    x.type, part.shape));
    start += size;
  }
  ReturnItems(call, std::move(items));
}

}  // namespace

void AddSequenceRules(Rules& rules) {
  rules.AddView("SequenceEmpty", ReturnItems, OnnxValues());
  rules.AddView("SequenceConstruct",
                [](OnnxCall& call) { ReturnItems(call, call.AllValues()); });
  rules.AddView("SequenceInsert", [](OnnxCall& call) {
    OnnxValues items = call.ItemsOf(0);
    const int64_t length = std::ssize(items);
    items.insert(items.begin() + PositionIn(call, 2, length, length),
                 call.ValueOf(1));
    ReturnItems(call, std::move(items));
  });
  rules.AddView("SequenceErase", [](OnnxCall& call) {
    OnnxValues items = call.ItemsOf(0);
    const int64_t length = std::ssize(items);
    items.erase(items.begin() + PositionIn(call, 1, length, length - 1));
    ReturnItems(call, std::move(items));
  });
  rules.AddView("SequenceAt", LowerSequenceAt);
  rules.AddView("SplitToSequence", LowerSplitToSequence);
  rules.Add("SequenceLength", [](OnnxCall& call) {
    call.Return(call.Literal(DType::kI64, {}, {std::ssize(call.ItemsOf(0))}));
  });
}

}  // namespace memplan::onnx

// Operators whose results are views of their input.

#include <algorithm>
#include <numeric>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

// The first input with another shape: a copy if its strides allow no view.
void ReturnReshaped(OnnxCall& call, const Dims& shape) {
  OnnxValue value = call.ValueOf(0);
  call.Declare(0, value.type, shape);
  if (ElementCount(shape) != ElementCount(value.shape)) {
    RefuseShapes("{0} cannot take the shape {1}", Describe(value),
                 FormatShape(shape));
  }
  if (value.type.packed()) {
    value.shape = shape;
    call.ReturnValue(value);
  } else if (const auto view = Reshape(value.tensor, shape)) {
    call.Return(*view);
  } else {
    call.Copy(value.tensor, ViewAs(call.Result(), value.shape));
  }
}

void LowerReshape(OnnxCall& call) {
  const Dims& from = call.Shape(0);
  if (call.Has(1)) DeclareRankFrom(call, call.TypeOf(0), 1);
  Dims shape = call.IntsOrInput("shape", 1);
  int64_t* inferred = nullptr;
  int64_t count = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0 && !call.Flag("allowzero")) {
      shape[axis] = from[CheckAxis(static_cast<int64_t>(axis), from.size())];
    }
    if (shape[axis] == -1 && inferred == nullptr) {
      inferred = &shape[axis];
    } else {
      count = CheckedMul(count, shape[axis]);
    }
  }
  if (inferred != nullptr) {
    if (call.Has(1) && call.ValueOf(0).sizing.exact() &&
        call.ValueOf(1).sizing.kind == Sizing::kDerived) {
      throw DataDependent("the extent that -1 stands for");
    }
    if (count <= 0 || ElementCount(from) % count != 0) {
      RefuseShapes("{0} cannot take the shape {1}", Describe(call.ValueOf(0)),
                   FormatShape(shape));
    }
    *inferred = ElementCount(from) / count;
  }
  ReturnReshaped(call, shape);
}

void LowerSqueeze(OnnxCall& call) {
  const Dims& from = call.Shape(0);
  const Dims axes = call.IntsOrInput("axes", 1);
  std::vector<bool> named(from.size(), false);
  for (const int64_t axis : axes) named[CheckAxis(axis, from.size())] = true;
  Dims shape;
  for (size_t axis = 0; axis < from.size(); ++axis) {
    if (named[axis] && from[axis] != 1) {
      RefuseShapes("axis {0} of {1} is not 1", axis, FormatShape(from));
    }
    if (from[axis] != 1 || !(named[axis] || axes.empty())) {
      shape.push_back(from[axis]);
    }
  }
  ReturnReshaped(call, shape);
}

void LowerTranspose(OnnxCall& call) {
  const Dims& from = call.Shape(0);
  Dims order = CheckAxes(call.Ints("perm"), from.size());
  if (order.empty()) {
    order.resize(from.size());
    std::iota(order.rbegin(), order.rend(), 0);
  }
  if (order.size() != from.size()) {
    RefuseShapes("perm {0} does not fit {1}", FormatShape(order),
                 FormatShape(from));
  }
  Dims shape;
  for (const int64_t axis : order) shape.push_back(from[axis]);
  call.DeclareShape(shape);
  call.Return(Permute(call.In(0), order));
}

// With the shape of a packed value, so that slicing it sizes the result.
Tensor TensorOrStandIn(const OnnxCall& call) {
  if (!call.TypeOf(0).packed()) return call.In(0);
  return {.shape = call.Shape(0), .strides = Dims(call.Shape(0).size())};
}

void ReturnPart(OnnxCall& call, const Tensor& part, size_t index = 0) {
  call.Declare(index, call.TypeOf(0), part.shape);
  if (!call.TypeOf(0).packed()) call.Return(part, index);
}

Tensor SliceClamped(const Tensor& x, size_t axis, int64_t start, int64_t end,
                    int64_t step) {
  const int64_t extent = x.shape[axis];
  if (step == 0) Refuse("a step is 0");
  if (extent == 0) return x;
  // A longer step takes the same one element.
  step = std::clamp(step, -extent, extent);
  const int64_t last = step > 0 ? extent : extent - 1;
  start = std::clamp<int64_t>(start < 0 ? start + extent : start, 0, last);
  end = std::clamp<int64_t>(end < 0 ? end + extent : end, step > 0 ? 0 : -1,
                            last);
  const int64_t count =
      std::max<int64_t>((end - start + step + (step > 0 ? -1 : 1)) / step, 0);
  return Slice(x, axis, count > 0 ? start : 0, count, count > 1 ? step : 1);
}

void LowerSlice(OnnxCall& call) {
  Tensor x = TensorOrStandIn(call);
  const size_t count =
      call.Has(1) ? ElementCount(call.Shape(1)) : call.Ints("starts").size();
  if (count > x.rank())
    RefuseShapes("it slices {0} of {1} axes", count, x.rank());
  Dims shape(x.rank(), kUnknownExtent);
  call.DeclarePartly(0, call.TypeOf(0), shape);
  Dims axes = CheckAxes(call.IntsOrInput("axes", 3), x.rank());
  if (axes.empty()) axes = AxesFrom(0, count);
  shape = x.shape;
  for (const int64_t axis : axes) shape[axis] = kUnknownExtent;
  call.DeclarePartly(0, call.TypeOf(0), shape);
  // A later start leaves less, so one at its bound does not bound the result.
  if (call.Has(1) && call.ValueOf(1).sizing.derived()) {
    throw DataDependent("where it starts");
  }
  const Dims starts = call.IntsOrInput("starts", 1);
  const Dims steps = call.Has(4) ? call.ConstantInts(4) : Dims(count, 1);
  const size_t end_count =
      call.Has(2) ? ElementCount(call.Shape(2)) : call.Ints("ends").size();
  if (end_count != count || axes.size() != count || steps.size() != count) {
    Refuse("its starts, ends, axes and steps differ in length");
  }
  if (count == 1 && call.Has(2) && !call.IsConstant(2)) {
    const Tensor longest = SliceClamped(
        x, axes[0], starts[0], steps[0] > 0 ? INT64_MAX : INT64_MIN, steps[0]);
    call.DeclareWithin(0, call.TypeOf(0), shape,
                       {.most = longest.shape[axes[0]]});
  }
  const Dims ends = call.IntsOrInput("ends", 2);
  for (size_t i = 0; i < count; ++i) {
    x = SliceClamped(x, axes[i], starts[i], ends[i], steps[i]);
  }
  ReturnPart(call, x);
}

void LowerSplit(OnnxCall& call) {
  const Tensor x = TensorOrStandIn(call);
  const size_t axis = call.Axis("axis", x.rank(), 0);
  const int64_t extent = x.shape[axis];
  const auto parts = static_cast<int64_t>(call.result_count());
  Dims shape = x.shape;
  shape[axis] = kUnknownExtent;
  for (int64_t i = 0; i < parts; ++i) {
    call.DeclarePartly(i, call.TypeOf(0), shape);
  }
  Dims sizes = call.IntsOrInput("split", 1);
  if (sizes.empty()) {
    for (int64_t left = extent; std::ssize(sizes) < parts;
         left -= sizes.back()) {
      sizes.push_back(std::min((extent + parts - 1) / parts, left));
    }
  }
  if (std::ssize(sizes) != parts ||
      llvm::any_of(sizes, [](int64_t size) { return size < 0; }) ||
      CheckedSum(sizes) != extent) {
    RefuseShapes("it cannot split {0} into {1} parts of {2}", extent, parts,
                 FormatShape(sizes));
  }
  int64_t start = 0;
  for (int64_t i = 0; i < parts; ++i) {
    ReturnPart(call, Slice(x, axis, start, sizes[i]), i);
    start += sizes[i];
  }
}

void LowerDropout(OnnxCall& call) {
  const Type mask = call.opset() >= 10 ? DType::kBool : call.TypeOf(0);
  DeclareLikeInput(call);
  call.Declare(1, mask, call.Shape(0));
  const auto is_zero = [&](size_t input) {
    return call.Has(input) && call.IsConstant(input) &&
           call.ConstantNumber(input).real == 0;
  };
  // In training it draws random numbers.
  Require(!call.Has(2) || is_zero(2) || is_zero(1));
  call.Return(call.In(0));
  if (!call.Wants(1)) return;
  call.Return(BroadcastTo(call.Literal(mask.dtype(), {}, {1}), call.Shape(0)),
              1);
}

}  // namespace

void AddViewRules(Rules& rules) {
  rules.AddView("Identity", [](OnnxCall& call) {
    call.ReturnValue(call.ValueOrSequence(0));
  });
  rules.AddView("Reshape", LowerReshape);
  rules.AddView("Flatten", [](OnnxCall& call) {
    const std::span<const int64_t> from = call.Shape(0);
    // The axis may be one past the last.
    const int64_t given = call.Int("axis", 1);
    const size_t axis = CheckAxis(given, from.size() + (given >= 0 ? 1 : 0));
    ReturnReshaped(call, {ElementCount(from.first(axis)),
                          ElementCount(from.subspan(axis))});
  });
  rules.AddView("Squeeze", LowerSqueeze);
  rules.AddView("Unsqueeze", [](OnnxCall& call) {
    const Dims& from = call.Shape(0);
    const Dims axes = call.IntsOrInput("axes", 1);
    Dims shape(from.size() + axes.size(), kUnknownExtent);
    for (const int64_t axis : CheckAxes(axes, shape.size())) shape[axis] = 1;
    const int64_t* next = from.begin();
    for (int64_t& extent : shape) {
      if (extent == kUnknownExtent) extent = *next++;
    }
    ReturnReshaped(call, shape);
  });
  rules.AddView("Transpose", LowerTranspose);
  rules.AddView("Slice", LowerSlice);
  rules.AddView("Split", LowerSplit);
  rules.AddView("Expand", [](OnnxCall& call) {
    DeclareRankFrom(call, call.TypeOf(0), 1, call.Shape(0).size());
    const Dims shape = BroadcastShapes(call.Shape(0), call.ConstantInts(1));
    call.DeclareShape(shape);
    call.Return(BroadcastTo(call.In(0), shape));
  });
  rules.AddView("Dropout", LowerDropout);
  rules.AddView("BitCast", [](OnnxCall& call) {
    OnnxValue value = call.ValueOf(0);
    const Type type = Type::FromCode(call.Int("to"));
    if (type.bits() != value.type.bits()) {
      Refuse("{0} and {1} differ in width", value.type.name(), type.name());
    }
    value.type = type;
    value.tensor.dtype = type.dtype();
    call.ReturnValue(value);
  });
}

}  // namespace memplan::onnx

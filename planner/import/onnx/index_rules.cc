// Operators that move elements to or from places that a tensor names.

#include <algorithm>
#include <numeric>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/onnx/builder.h"
#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

using Extents = llvm::ArrayRef<int64_t>;

// The operands of kGather or kScatter but the values.
struct Lookup {
  Tensor table;
  std::vector<Tensor> indices;
};

Dims Joined(Extents first, Extents second, Extents third = {}) {
  Dims shape(first.begin(), first.end());
  llvm::append_range(shape, second);
  llvm::append_range(shape, third);
  return shape;
}

// With new axes at `place`, along which it repeats.
Tensor Repeated(Tensor x, size_t place, Extents extents) {
  x.shape.insert(x.shape.begin() + place, extents.begin(), extents.end());
  x.strides.insert(x.strides.begin() + place, extents.size(), 0);
  return x;
}

void EmitGather(Call& call, const Lookup& lookup, const Tensor& y) {
  if (ElementCount(y.shape) == 0) return;
  std::vector<Operand> operands = {Read(lookup.table)};
  for (const Tensor& index : lookup.indices) operands.push_back(Read(index));
  operands.push_back(Write(y));
  Attributes attributes;
  attributes.wrap_negative = true;
  call.Emit(Op::kGather, std::move(attributes), std::move(operands));
}

void EmitScatter(Call& call, const Tensor& values, const Lookup& lookup) {
  const llvm::StringRef reduction = call.Text("reduction", "none");
  Require(reduction == "none" || reduction == "add");
  if (ElementCount(values.shape) == 0) return;
  std::vector<Operand> operands = {Read(values)};
  for (const Tensor& index : lookup.indices) operands.push_back(Read(index));
  operands.push_back(Update(lookup.table));
  Attributes attributes;
  attributes.wrap_negative = true;
  attributes.accumulate = reduction == "add";
  call.Emit(Op::kScatter, std::move(attributes), std::move(operands));
}

Dims ShapeOfSlices(Extents from, size_t axis, Extents indices) {
  return Joined(from.take_front(axis), indices, from.drop_front(axis + 1));
}

// Each index names a whole slice of `x`.
Lookup LookUpSlices(const Tensor& x, size_t axis, const Tensor& indices) {
  const Extents from = x.shape;
  return {
      Repeated(MoveToBack(x, {static_cast<int64_t>(axis)}), axis,
               indices.shape),
      {Repeated(Repeated(indices, indices.rank(), from.drop_front(axis + 1)), 0,
                from.take_front(axis))}};
}

// Each index names an element of `x` in line with its own place.
Lookup LookUpElements(Tensor x, size_t axis, const Tensor& indices) {
  for (size_t other = 0; other < x.rank(); ++other) {
    if (indices.rank() != x.rank() ||
        (other != axis && indices.shape[other] > x.shape[other])) {
      RefuseShapes("indices {0} do not fit {1}", FormatShape(indices.shape),
                   FormatShape(x.shape));
    }
    if (other != axis) x = Slice(x, other, 0, indices.shape[other]);
  }
  return {Repeated(MoveToBack(x, {static_cast<int64_t>(axis)}), axis,
                   {indices.shape[axis]}),
          {indices}};
}

// The last axis of the indices holds coordinates, which follow `batch` axes.
Dims ShapeOfTuples(Extents from, Extents indices, int64_t batch) {
  if (batch < 0 || batch >= std::ssize(indices) || indices.back() < 1 ||
      batch + indices.back() > std::ssize(from) ||
      from.take_front(batch) != indices.take_front(batch)) {
    RefuseShapes("indices {0} do not fit {1}", FormatShape(indices),
                 FormatShape(from));
  }
  return Joined(indices.drop_back(), from.drop_front(batch + indices.back()));
}

Lookup LookUpTuples(const Tensor& x, const Tensor& indices, int64_t batch) {
  Dims axes(indices.shape.back());
  std::iota(axes.begin(), axes.end(), batch);
  const size_t last = indices.rank() - 1;
  Lookup lookup{Repeated(MoveToBack(x, axes), batch,
                         Extents(indices.shape).slice(batch, last - batch))};
  for (int64_t i = 0; i < std::ssize(axes); ++i) {
    lookup.indices.push_back(
        Repeated(Select(indices, last, i), last,
                 Extents(x.shape).drop_front(batch + axes.size())));
  }
  return lookup;
}

void LowerGather(Call& call) {
  const size_t axis = call.Axis("axis", call.Shape(0).size(), 0);
  const Tensor y = call.Result(
      0, call.TypeOf(0), ShapeOfSlices(call.Shape(0), axis, call.Shape(1)));
  EmitGather(call, LookUpSlices(call.In(0), axis, call.In(1)), y);
}

void LowerGatherElements(Call& call) {
  const size_t axis = call.Axis("axis", call.Shape(0).size(), 0);
  const Tensor y = call.Result(0, call.TypeOf(0), call.Shape(1));
  EmitGather(call, LookUpElements(call.In(0), axis, call.In(1)), y);
}

void LowerGatherNd(Call& call) {
  const int64_t batch = call.Int("batch_dims", 0);
  const Tensor y = call.Result(
      0, call.TypeOf(0), ShapeOfTuples(call.Shape(0), call.Shape(1), batch));
  EmitGather(call, LookUpTuples(call.In(0), call.In(1), batch), y);
}

// The result as a copy of the first input, which the rule goes on to update.
Tensor CopyOfData(Call& call) {
  Tensor y = call.Result(0, call.TypeOf(0), call.Shape(0));
  Copy(call, call.In(0), y);
  return y;
}

void CheckUpdates(const Dims& updates, const Dims& expected) {
  if (updates == expected) return;
  RefuseShapes("its updates are {0} instead of {1}", FormatShape(updates),
               FormatShape(expected));
}

void LowerScatterElements(Call& call) {
  const size_t axis = call.Axis("axis", call.Shape(0).size(), 0);
  CheckUpdates(call.Shape(2), call.Shape(1));
  const Tensor y = CopyOfData(call);
  EmitScatter(call, call.In(2), LookUpElements(y, axis, call.In(1)));
}

void LowerScatterNd(Call& call) {
  CheckUpdates(call.Shape(2), ShapeOfTuples(call.Shape(0), call.Shape(1), 0));
  const Tensor y = CopyOfData(call);
  EmitScatter(call, call.In(2), LookUpTuples(y, call.In(1), 0));
}

// Writes new entries into each sample's cache, from a position of its own on.
void LowerTensorScatter(Call& call) {
  const Tensor y = CopyOfData(call);
  const size_t axis = call.Axis("axis", y.rank(), -2);
  const Tensor values = call.In(1);
  Dims expected = y.shape;
  if (values.rank() == y.rank()) expected[axis] = values.shape[axis];
  CheckUpdates(values.shape, expected);
  Require(axis > 0);
  Dims spread(y.rank(), 1);
  spread[axis] = values.shape[axis];
  const Tensor steps = call.Temporary(DType::kI64, spread);
  Fill(call, steps, 0, Scalar(1));
  Tensor places = steps;
  if (call.Has(2)) {
    Dims samples(y.rank(), 1);
    samples[0] = spread[0] = y.shape[0];
    places = call.Temporary(DType::kI64, spread);
    Map(call, Function::kAdd, {steps, Must(Reshape(call.In(2), samples))},
        places);
  }
  if (call.Text("mode") == "circular") {
    Map(call, Function::kRemainder, {places, Scalar(y.shape[axis])}, places);
  }
  EmitScatter(call, values,
              LookUpElements(y, axis, Must(Broadcast(places, values.shape))));
}

void LowerOneHot(Call& call) {
  Dims shape = call.Shape(0);
  const size_t axis = call.Axis("axis", shape.size() + 1, -1);
  shape.insert(shape.begin() + axis, kUnknownExtent);
  call.DeclarePartly(0, call.TypeOf(2), shape);
  const int64_t depth = shape[axis] = call.ConstantNumber(1).integer;
  const Tensor y = call.Result(0, call.TypeOf(2), shape);
  const Tensor values = Must(Reshape(call.In(2), {2}));
  const Tensor indices = Cast(call, call.In(0), DType::kI64);
  const Tensor wrapped = call.Temporary(DType::kI64, indices.shape);
  Map(call, Function::kLt, {indices, Scalar(0)}, wrapped);
  Map(call, Function::kMulAdd, {indices, wrapped, Scalar(depth)}, wrapped);
  Dims line(shape.size(), 1);
  line[axis] = depth;
  const Tensor classes = call.Temporary(DType::kI64, line);
  Fill(call, classes, 0, Scalar(1));
  const Tensor hot = call.Temporary(DType::kBool, shape);
  Map(call, Function::kEq, {Unsqueeze(wrapped, axis), classes}, hot);
  Map(call, Function::kWhere,
      {hot, Select(values, 0, int64_t{1}), Select(values, 0, int64_t{0})}, y);
}

// The places in C order of a constant's elements that are not zero.
std::vector<Scalar> NonZeroPlaces(const Call& call, size_t input) {
  const std::vector<Scalar> numbers = call.ConstantNumbers(input);
  std::vector<Scalar> places;
  for (int64_t i = 0; i < std::ssize(numbers); ++i) {
    if (numbers[i].real != 0) places.emplace_back(i);
  }
  return places;
}

// Exporters before opset 11 make a range with NonZero of a constant.
void LowerNonZero(Call& call) {
  const Dims& from = call.Shape(0);
  const int64_t rank = std::ssize(from);
  call.DeclareWithin(0, DType::kI64, {rank, kUnknownExtent},
                     {.most = ElementCount(from)});
  const std::vector<Scalar> places = NonZeroPlaces(call, 0);
  const Dims strides = ContiguousStrides(from);
  std::vector<Scalar> coordinates;
  for (int64_t axis = 0; axis < rank; ++axis) {
    for (const Scalar& place : places) {
      coordinates.emplace_back(place.integer / strides[axis] % from[axis]);
    }
  }
  call.Return(
      call.Literal(DType::kI64, {rank, std::ssize(places)}, coordinates));
}

void LowerCompress(Call& call) {
  const bool flat = !call.HasAttribute("axis");
  const Dims from = flat ? Dims{ElementCount(call.Shape(0))} : call.Shape(0);
  const size_t axis = call.Axis("axis", from.size(), 0);
  call.DeclareWithin(
      0, call.TypeOf(0), ShapeOfSlices(from, axis, {kUnknownExtent}),
      {.most = std::min(from[axis], ElementCount(call.Shape(1)))});
  const std::vector<Scalar> places = NonZeroPlaces(call, 1);
  const Tensor indices =
      call.Literal(DType::kI64, {std::ssize(places)}, places);
  const Tensor y =
      call.Result(0, call.TypeOf(0), ShapeOfSlices(from, axis, indices.shape));
  EmitGather(call,
             LookUpSlices(ReshapeOrCopy(call, call.In(0), from), axis, indices),
             y);
}

void SizeUnique(Call& call) {
  const bool flat = !call.HasAttribute("axis");
  const Dims from = flat ? Dims{ElementCount(call.Shape(0))} : call.Shape(0);
  const size_t axis = call.Axis("axis", from.size(), 0);
  const ExtentRange count{.most = from[axis]};
  call.DeclareWithin(0, call.TypeOf(0),
                     ShapeOfSlices(from, axis, {kUnknownExtent}), count);
  call.DeclareWithin(1, DType::kI64, {kUnknownExtent}, count);
  call.Declare(2, DType::kI64, {from[axis]});
  call.DeclareWithin(3, DType::kI64, {kUnknownExtent}, count);
  throw DataDependent("how many elements differ");
}

}  // namespace

void AddIndexRules(Rules& rules) {
  rules.Add("Gather", LowerGather);
  rules.Add("GatherElements", LowerGatherElements);
  rules.Add("GatherND", LowerGatherNd);
  rules.Add("Scatter ScatterElements", LowerScatterElements);
  rules.Add("ScatterND", LowerScatterNd);
  rules.Add("TensorScatter", LowerTensorScatter);
  rules.Add("OneHot", LowerOneHot);
  rules.AddPlanned("NonZero", LowerNonZero);
  rules.AddPlanned("Compress", LowerCompress);
  rules.AddPlanned("Unique", SizeUnique);
}

}  // namespace memplan::onnx

// Operators that move elements to or from places that a tensor names.

#include <algorithm>
#include <numeric>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

using DimsRef = llvm::ArrayRef<int64_t>;

Dims Joined(DimsRef first, DimsRef second, DimsRef third = {}) {
  Dims shape(first.begin(), first.end());
  llvm::append_range(shape, second);
  llvm::append_range(shape, third);
  return shape;
}

void GatherInto(OnnxCall& call, const Places& places, const Tensor& y) {
  if (ElementCount(y.shape) > 0)
    call.Gather(places, y, {.wrap_negative = true});
}

void ScatterInto(OnnxCall& call, const Tensor& values, const Places& places) {
  const llvm::StringRef reduction = call.Text("reduction", "none");
  Require(reduction == "none" || reduction == "add");
  if (ElementCount(values.shape) == 0) return;
  call.Scatter(values, places,
               {.wrap_negative = true, .accumulate = reduction == "add"});
}

Dims ShapeOfSlices(DimsRef from, size_t axis, DimsRef indices) {
  return Joined(from.take_front(axis), indices, from.drop_front(axis + 1));
}

// Each index names an element of `x` in line with its own place.
Places LookUpElements(const Tensor& x, size_t axis, const Tensor& indices) {
  for (size_t other = 0; other < x.rank(); ++other) {
    if (indices.rank() != x.rank() ||
        (other != axis && indices.shape[other] > x.shape[other])) {
      RefuseShapes("indices {0} do not fit {1}", FormatShape(indices.shape),
                   FormatShape(x.shape));
    }
  }
  return ElementsAt(x, axis, indices);
}

// The last axis of the indices holds coordinates, which follow `batch` axes.
Dims ShapeOfTuples(DimsRef from, DimsRef indices, int64_t batch) {
  if (batch < 0 || batch >= std::ssize(indices) || indices.back() < 1 ||
      batch + indices.back() > std::ssize(from) ||
      from.take_front(batch) != indices.take_front(batch)) {
    RefuseShapes("indices {0} do not fit {1}", FormatShape(indices),
                 FormatShape(from));
  }
  return Joined(indices.drop_back(), from.drop_front(batch + indices.back()));
}

Places LookUpTuples(const Tensor& x, const Tensor& indices, int64_t batch) {
  Dims axes(indices.shape.back());
  std::iota(axes.begin(), axes.end(), batch);
  const size_t last = indices.rank() - 1;
  Places places{Repeated(MoveToBack(x, axes), batch,
                         DimsRef(indices.shape).slice(batch, last - batch))};
  for (int64_t i = 0; i < std::ssize(axes); ++i) {
    places.indices.push_back(
        Repeated(Select(indices, last, i), last,
                 DimsRef(x.shape).drop_front(batch + axes.size())));
  }
  return places;
}

// The result as a copy of the first input, which the rule goes on to update.
Tensor CopyOfData(OnnxCall& call) {
  Tensor y = ResultLikeInput(call);
  call.Copy(call.In(0), y);
  return y;
}

void CheckUpdates(const Dims& updates, const Dims& expected) {
  if (updates == expected) return;
  RefuseShapes("its updates are {0} instead of {1}", FormatShape(updates),
               FormatShape(expected));
}

// Writes new entries into each sample's cache, from a position of its own on.
void LowerTensorScatter(OnnxCall& call) {
  const Tensor y = CopyOfData(call);
  const size_t axis = call.Axis("axis", y.rank(), -2);
  const Tensor values = call.In(1);
  Dims expected = y.shape;
  if (values.rank() == y.rank()) expected[axis] = values.shape[axis];
  CheckUpdates(values.shape, expected);
  Require(axis > 0);
  Dims spread(y.rank(), 1);
  spread[axis] = values.shape[axis];
  Tensor places = call.Iota(spread);
  if (call.Has(2)) {
    Dims samples(y.rank(), 1);
    samples[0] = y.shape[0];
    places = call.Apply(Function::kAdd, {places, ViewAs(call.In(2), samples)},
                        DType::kI64);
  }
  if (call.Text("mode") == "circular") {
    call.Map(Function::kRemainder, {places, Scalar(y.shape[axis])}, places);
  }
  ScatterInto(call, values,
              LookUpElements(y, axis, BroadcastTo(places, values.shape)));
}

void LowerOneHot(OnnxCall& call) {
  const size_t axis = call.Axis("axis", call.Shape(0).size() + 1, -1);
  Dims shape = WithAxis(call.Shape(0), axis, kUnknownExtent);
  call.DeclarePartly(0, call.TypeOf(2), shape);
  const int64_t depth = shape[axis] = call.ConstantNumber(1).integer;
  const Tensor y = call.Result(0, call.TypeOf(2), shape);
  const Tensor values = ViewAs(call.In(2), {2});
  const Tensor indices = call.Cast(call.In(0), DType::kI64);
  const Tensor wrapped = call.Apply(Function::kLt, {indices, 0}, DType::kI64);
  call.Map(Function::kMulAdd, {indices, wrapped, Scalar(depth)}, wrapped);
  Dims line(shape.size(), 1);
  line[axis] = depth;
  const Tensor hot = call.Apply(
      Function::kEq, {Unsqueeze(wrapped, axis), call.Iota(line)}, DType::kBool);
  call.Map(Function::kWhere,
           {hot, Select(values, 0, int64_t{1}), Select(values, 0, int64_t{0})},
           y);
}

// The places in C order of a constant's elements that are not zero.
std::vector<Scalar> NonZeroPlaces(const OnnxCall& call, size_t input) {
  const std::vector<Scalar> numbers = call.ConstantNumbers(input);
  std::vector<Scalar> places;
  for (int64_t i = 0; i < std::ssize(numbers); ++i) {
    if (numbers[i].real != 0) places.emplace_back(i);
  }
  return places;
}

// Exporters before opset 11 make a range with NonZero of a constant.
void LowerNonZero(OnnxCall& call) {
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

void LowerCompress(OnnxCall& call) {
  const bool flat = !call.HasAttribute("axis");
  const Dims from = flat ? Dims{ElementCount(call.Shape(0))} : call.Shape(0);
  const size_t axis = call.Axis("axis", from.size(), 0);
  call.DeclareWithin(
      0, call.TypeOf(0), ShapeOfSlices(from, axis, {kUnknownExtent}),
      {.most = std::min(from[axis], ElementCount(call.Shape(1)))});
  const Tensor indices = call.List(DType::kI64, NonZeroPlaces(call, 1));
  const Tensor y = call.ResultOfShape(ShapeOfSlices(from, axis, indices.shape));
  GatherInto(call,
             SlicesAt(call.ReshapeOrCopy(call.In(0), from), axis, indices), y);
}

void SizeUnique(OnnxCall& call) {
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
  rules.Add("Gather", [](OnnxCall& call) {
    const size_t axis = call.Axis("axis", call.Shape(0).size(), 0);
    const Tensor y =
        call.ResultOfShape(ShapeOfSlices(call.Shape(0), axis, call.Shape(1)));
    GatherInto(call, SlicesAt(call.In(0), axis, call.In(1)), y);
  });
  rules.Add("GatherElements", [](OnnxCall& call) {
    const size_t axis = call.Axis("axis", call.Shape(0).size(), 0);
    const Tensor y = call.ResultOfShape(call.Shape(1));
    GatherInto(call, LookUpElements(call.In(0), axis, call.In(1)), y);
  });
  rules.Add("GatherND", [](OnnxCall& call) {
    const int64_t batch = call.Int("batch_dims", 0);
    const Tensor y =
        call.ResultOfShape(ShapeOfTuples(call.Shape(0), call.Shape(1), batch));
    GatherInto(call, LookUpTuples(call.In(0), call.In(1), batch), y);
  });
  rules.Add("Scatter ScatterElements", [](OnnxCall& call) {
    const size_t axis = call.Axis("axis", call.Shape(0).size(), 0);
    CheckUpdates(call.Shape(2), call.Shape(1));
    const Tensor y = CopyOfData(call);
    ScatterInto(call, call.In(2), LookUpElements(y, axis, call.In(1)));
  });
  rules.Add("ScatterND", [](OnnxCall& call) {
    CheckUpdates(call.Shape(2), ShapeOfTuples(call.Shape(0), call.Shape(1), 0));
    const Tensor y = CopyOfData(call);
    ScatterInto(call, call.In(2), LookUpTuples(y, call.In(1), 0));
  });
  rules.Add("TensorScatter", LowerTensorScatter);
  rules.Add("OneHot", LowerOneHot);
  rules.AddPlanned("NonZero", LowerNonZero);
  rules.AddPlanned("Compress", LowerCompress);
  rules.AddPlanned("Unique", SizeUnique);
}

}  // namespace memplan::onnx

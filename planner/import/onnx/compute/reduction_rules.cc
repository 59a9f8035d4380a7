// Reductions, scans and softmax.

#include <cfloat>
#include <cmath>

#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

// One call of a Reduce operator, or of a global pool.
struct Reducer {
  OnnxCall& call;
  Tensor x;
  Dims axes;
  Tensor y;

  int64_t count() const {
    int64_t product = 1;
    for (const int64_t axis : axes) {
      product = CheckedMul(product, x.shape[axis]);
    }
    return product;
  }

  void Into(Reduction reduction, const Tensor& result) const {
    call.Reduce(reduction, x, axes, result);
  }
};

using Reducing = void (*)(const Reducer&);

Reducer Prepare(OnnxCall& call, const Dims& axes, bool keep_axes) {
  Tensor y = call.ResultOfShape(ReducedShape(call.Shape(0), axes, keep_axes));
  return {call, call.In(0), axes, std::move(y)};
}

Reducer PrepareReduce(OnnxCall& call) {
  const size_t rank = call.Shape(0).size();
  Dims axes = CheckAxes(call.IntsOrInput("axes", 1), rank);
  if (axes.empty() && !call.Flag("noop_with_empty_axes")) {
    axes = AxesFrom(0, rank);
  }
  return Prepare(call, axes, call.Flag("keepdims", true));
}

Reducer PrepareGlobalPool(OnnxCall& call) {
  return Prepare(call, AxesFrom(2, RankedShape(call, 0, 2).size()), true);
}

// The largest or the least value of a type.
Scalar Extreme(DType dtype, bool largest) {
  if (IsFloat(dtype)) return largest ? HUGE_VAL : -HUGE_VAL;
  if (dtype == DType::kBool) return largest;
  if (dtype == DType::kU8) return largest ? UINT8_MAX : 0;
  Require(IsComputeType(dtype));
  const int64_t most = INT64_MAX >> (64 - 8 * ElementBytes(dtype));
  return largest ? most : -most - 1;
}

template <Reduction kReduction>
void Extremum(const Reducer& r) {
  if (r.count() > 0) return r.Into(kReduction, r.y);
  r.call.Fill(r.y, Extreme(r.y.dtype, kReduction == Reduction::kMin));
}

void Mean(const Reducer& r) {
  if (IsFloat(r.y.dtype)) return r.Into(Reduction::kMean, r.y);
  const Tensor sum = r.call.Temporary(DType::kI64, r.y.shape);
  r.Into(Reduction::kSum, sum);
  r.call.Map(Function::kDivTrunc, {sum, r.count()}, r.y);
}

void L1(const Reducer& r) {
  const Tensor magnitudes = r.call.Apply(Function::kAbs, {r.x}, r.x.dtype);
  r.call.Reduce(Reduction::kSum, magnitudes, r.axes, r.y);
}

void L2(const Reducer& r) {
  if (IsFloat(r.y.dtype)) return r.Into(Reduction::kNorm2, r.y);
  const Tensor norm = r.call.Temporary(DType::kF64, r.y.shape);
  r.Into(Reduction::kNorm2, norm);
  r.call.Copy(norm, r.y);
}

void SumSquare(const Reducer& r) {
  if (IsFloat(r.y.dtype)) {
    const Tensor norm = r.call.WideScratch(r.y);
    r.Into(Reduction::kNorm2, norm);
    return r.call.Map(Function::kMul, {norm, norm}, r.y);
  }
  const Tensor squares = r.call.Apply(Function::kMul, {r.x, r.x}, r.x.dtype);
  r.call.Reduce(Reduction::kSum, squares, r.axes, r.y);
}

void LogSum(const Reducer& r) {
  Require(IsFloat(r.y.dtype));
  const Tensor sum = r.call.WideScratch(r.y);
  r.Into(Reduction::kSum, sum);
  r.call.Map(Function::kLog, {sum}, r.y);
}

constexpr std::pair<const char*, Reducing> kReductions[] = {
    {"ReduceSum", [](const Reducer& r) { r.Into(Reduction::kSum, r.y); }},
    {"ReduceProd", [](const Reducer& r) { r.Into(Reduction::kProd, r.y); }},
    {"ReduceMax", Extremum<Reduction::kMax>},
    {"ReduceMin", Extremum<Reduction::kMin>},
    {"ReduceMean", Mean},
    {"ReduceL1", L1},
    {"ReduceL2", L2},
    {"ReduceSumSquare", SumSquare},
    {"ReduceLogSum", LogSum},
    {"ReduceLogSumExp",
     [](const Reducer& r) { r.call.LogSumExp(r.x, r.axes, r.y); }}};

void ArgReduce(OnnxCall& call, Reduction reduction) {
  const size_t axis = call.Axis("axis", call.Shape(0).size(), 0);
  const Dims axes = {static_cast<int64_t>(axis)};
  const Tensor y = call.Result(
      0, DType::kI64,
      ReducedShape(call.Shape(0), axes, call.Flag("keepdims", true)));
  const Tensor x = call.In(0);
  const bool last = call.Flag("select_last_index");
  call.Reduce(reduction, last ? Reverse(x, axis) : x, axes, y);
  if (last) call.Map(Function::kSub, {x.shape[axis] - 1, y}, y);
}

void Cumulate(OnnxCall& call, Reduction reduction) {
  Tensor y = ResultLikeInput(call);
  Tensor x = call.In(0);
  Require(call.IsConstant(1));
  const size_t axis = CheckAxis(call.ConstantNumber(1).integer, x.rank());
  if (call.Flag("reverse")) {
    x = Reverse(x, axis);
    y = Reverse(y, axis);
  }
  const int64_t extent = x.shape[axis];
  if (call.Flag("exclusive") && extent > 0) {
    call.Fill(Slice(y, axis, 0, 1), reduction == Reduction::kSum ? 0 : 1);
    if (extent == 1) return;
    x = Slice(x, axis, 0, extent - 1);
    y = Slice(y, axis, 1, extent - 1);
  }
  call.Scan(reduction, x, axis, y);
}

void SelectTopK(OnnxCall& call) {
  Dims shape = call.Shape(0);
  const size_t axis = call.Axis("axis", shape.size(), -1);
  const int64_t count = std::exchange(shape[axis], kUnknownExtent);
  call.DeclareWithin(0, call.TypeOf(0), shape, {.most = count});
  call.DeclareWithin(1, DType::kI64, shape, {.most = count});
  const int64_t k =
      call.opset() < 10 ? call.Int("k") : call.ConstantNumber(1).integer;
  if (k > count) RefuseShapes("it takes {0} of {1} elements", k, count);
  shape[axis] = k;
  call.Declare(1, DType::kI64, shape);
  const Tensor values = call.Result(0, call.TypeOf(0), shape);
  call.TopK(
      call.In(0), axis, call.Flag("largest", true), values,
      call.Wants(1) ? call.Result(1) : call.Temporary(DType::kI64, shape));
}

// The input and the result of a softmax, with its axis last. Before opset 13,
// that axis is made of all those from `axis` on.
std::pair<Tensor, Tensor> SoftmaxRows(OnnxCall& call) {
  const bool flattens = call.opset() < 13;
  const Tensor y = ResultLikeInput(call);
  const Tensor x = call.In(0);
  const size_t axis = call.Axis("axis", x.rank(), flattens ? 1 : -1);
  if (!flattens) {
    const Dims axes = {static_cast<int64_t>(axis)};
    return {MoveToBack(x, axes), MoveToBack(y, axes)};
  }
  Dims shape = x.shape;
  while (shape.size() > axis + 1) {
    const int64_t last = shape.pop_back_val();
    shape.back() = CheckedMul(shape.back(), last);
  }
  const Tensor rows = ViewAs(y, shape);
  if (const OptionalTensor view = Reshape(x, shape)) return {*view, rows};
  call.Copy(x, y);
  return {rows, rows};
}

void Softmax(OnnxCall& call, bool log) {
  const auto [x, y] = SoftmaxRows(call);
  call.Softmax(x, x.rank() - 1, y, {.log = log});
}

void LowerHardmax(OnnxCall& call) {
  const auto [x, y] = SoftmaxRows(call);
  // Positions are compared as f32.
  Require(x.shape.back() <= int64_t{1} << FLT_MANT_DIG);
  const Dims axes = AxesFrom(x.rank() - 1, x.rank());
  const Tensor best = call.Temporary(DType::kI64, ReducedShape(x.shape, axes));
  call.Reduce(Reduction::kArgMax, x, axes, best);
  call.Map(Function::kEq, {best, call.Iota({x.shape.back()})}, y);
}

}  // namespace

void AddReductionRules(Rules& rules) {
  rules.AddRows(kReductions, [](OnnxCall& call, Reducing reduce) {
    reduce(PrepareReduce(call));
  });
  rules.Add("GlobalAveragePool",
            [](OnnxCall& call) { Mean(PrepareGlobalPool(call)); });
  rules.Add("GlobalMaxPool", [](OnnxCall& call) {
    Extremum<Reduction::kMax>(PrepareGlobalPool(call));
  });
  rules.Add("GlobalLpPool", [](OnnxCall& call) {
    const Reducer reducer = PrepareGlobalPool(call);
    const int64_t p = call.Int("p", 2);
    Require(p == 1 || p == 2);
    (p == 1 ? L1 : L2)(reducer);
  });
  rules.Add("ArgMax", ArgReduce, Reduction::kArgMax);
  rules.Add("ArgMin", ArgReduce, Reduction::kArgMin);
  rules.Add("TopK", SelectTopK);
  rules.Add("CumSum", Cumulate, Reduction::kSum);
  rules.Add("CumProd", Cumulate, Reduction::kProd);
  rules.Add("Softmax", Softmax, /*log=*/false);
  rules.Add("LogSoftmax", Softmax, /*log=*/true);
  rules.Add("Hardmax", LowerHardmax);
}

}  // namespace memplan::onnx

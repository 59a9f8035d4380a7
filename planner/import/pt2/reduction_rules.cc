// Reductions, running sums and softmax.

#include <algorithm>
#include <cmath>

#include "planner/build/formulas.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

// In rising order. No axes means all of them, except to `any` and `all`.
Dims ReducedAxes(const AtenCall& call, bool empty_means_all = true) {
  const size_t rank = call.In(0).rank();
  Dims axes = call.Ints("dim");
  if (rank == 0 || !call.Has("dim") || (axes.empty() && empty_means_all)) {
    return AxesFrom(0, rank);
  }
  axes = WrapAxes(axes, rank);
  std::ranges::sort(axes);
  return axes;
}

// `dtype=` casts each element first, which matters when that drops a fraction
// or all but its truth.
Tensor CastTerms(AtenCall& call) {
  const Tensor x = call.In(0);
  const DType dtype = call.Expected().dtype;
  const bool lossy =
      dtype == DType::kBool || (IsFloat(x.dtype) && !IsFloat(dtype));
  return lossy ? call.Cast(x, dtype) : x;
}

void ReduceTo(AtenCall& call, Reduction reduction, size_t result = 0) {
  call.Reduce(reduction, call.In(0), ReducedAxes(call), call.Result(result));
}

void SumOrProduct(AtenCall& call, Reduction reduction) {
  call.Reduce(reduction, CastTerms(call), ReducedAxes(call), call.Result());
}

void AnyOrAll(AtenCall& call, Reduction reduction) {
  call.Reduce(reduction, call.In(0),
              ReducedAxes(call, /*empty_means_all=*/false), call.Result());
}

void Extremum(AtenCall& call, Function pairwise, Reduction value,
              Reduction place) {
  if (call.Has("other")) {
    return call.Map(pairwise, {call.In(0), call.In("other")}, call.Result());
  }
  ReduceTo(call, value);
  if (call.result_count() > 1) ReduceTo(call, place, 1);
}

void Spread(AtenCall& call, bool root) {
  const double correction =
      call.Real("correction", call.Flag("unbiased", true) ? 1 : 0);
  const Tensor y = call.Result();
  const Tensor variance =
      root && y.dtype != DType::kF64
          ? call.Temporary(formulas::SquareType(y.dtype), y.shape)
          : y;
  call.Reduce(Reduction::kVariance, call.In(0), ReducedAxes(call), variance,
              correction);
  if (root) call.Map(Function::kSqrt, {variance}, y);
  if (call.result_count() > 1) ReduceTo(call, Reduction::kMean, 1);
}

void VectorNorm(AtenCall& call, double order) {
  if (order == 2) return ReduceTo(call, Reduction::kNorm2);
  const Tensor x = call.In(0);
  const Tensor y = call.Result();
  const Dims axes = ReducedAxes(call);
  const Tensor terms =
      order == 0 ? call.Apply(Function::kNe, {x, 0}, AccumulatorType(y.dtype))
                 : call.Apply(Function::kAbs, {x}, AccumulatorType(y.dtype));
  if (std::isinf(order)) {
    return call.Reduce(order > 0 ? Reduction::kMax : Reduction::kMin, terms,
                       axes, y);
  }
  if (order == 0 || order == 1) {
    return call.Reduce(Reduction::kSum, terms, axes, y);
  }
  const Tensor sum = call.WideScratch(y);
  call.Map(Function::kPow, {terms, order}, terms);
  call.Reduce(Reduction::kSum, terms, axes, sum);
  call.Map(Function::kPow, {sum, 1 / order}, y);
}

void Accumulate(AtenCall& call, Reduction reduction) {
  const Tensor x = AtLeast1d(CastTerms(call));
  call.Scan(reduction, x, call.Axis("dim", x.rank()), AtLeast1d(call.Result()));
}

// A top-k of everything, which is stable. It gives values, indices or both.
void LowerSort(AtenCall& call, bool gives_values, int64_t default_axis) {
  const Tensor x = AtLeast1d(call.In(0));
  const auto result = [&](bool given, size_t index, DType dtype) {
    return given ? AtLeast1d(call.Result(index))
                 : call.Temporary(dtype, x.shape);
  };
  const size_t position = gives_values ? 1 : 0;
  const Tensor values = result(gives_values, 0, x.dtype);
  call.TopK(x, call.Axis("dim", x.rank(), default_axis),
            call.Flag("descending"), values,
            result(position < call.result_count(), position, DType::kI64));
}

void LowerKthValue(AtenCall& call) {
  const Tensor x = AtLeast1d(call.In(0));
  const size_t axis = call.Axis("dim", x.rank(), -1);
  const int64_t k = call.Int("k");
  Require(k > 0 && k <= x.shape[axis]);
  Dims shape = x.shape;
  shape[axis] = k;
  const Tensor least[] = {call.Temporary(x.dtype, shape),
                          call.Temporary(DType::kI64, shape)};
  call.TopK(x, axis, /*largest=*/false, least[0], least[1]);
  for (const size_t i : {0, 1}) {
    const Tensor last = Slice(least[i], axis, k - 1, 1);
    call.Copy(last, ViewAs(call.Result(i), last.shape));
  }
}

void LowerSoftmax(AtenCall& call) {
  const Tensor y = AtLeast1d(call.Result());
  Tensor x = AtLeast1d(call.In(0));
  if (!IsFloat(x.dtype) || ElementBytes(y.dtype) < ElementBytes(x.dtype)) {
    call.Copy(x, y);
    x = y;
  }
  const llvm::StringRef name = call.node().name;
  call.Softmax(x, call.Axis("dim", x.rank()), y,
               {.log = name.contains("log"), .safe = name.contains("safe")});
}

void LowerSoftmaxBackward(AtenCall& call) {
  const Tensor g = AtLeast1d(call.In(0));
  call.SoftmaxBackward(g, AtLeast1d(call.In(1)), call.Axis("dim", g.rank()),
                       AtLeast1d(call.Result()),
                       {.log = call.node().name.contains("log")});
}

}  // namespace

void AddReductionRules(Rules& rules) {
  using enum Reduction;
  rules.Add("mean", ReduceTo, kMean, /*result=*/0);
  rules.Add("amax", ReduceTo, kMax, /*result=*/0);
  rules.Add("amin", ReduceTo, kMin, /*result=*/0);
  rules.Add("argmax", ReduceTo, kArgMax, /*result=*/0);
  rules.Add("argmin", ReduceTo, kArgMin, /*result=*/0);
  rules.Add("sum", SumOrProduct, kSum);
  rules.Add("prod", SumOrProduct, kProd);
  rules.Add("cumsum", Accumulate, kSum);
  rules.Add("cumprod", Accumulate, kProd);
  rules.Add("any _is_any_true", AnyOrAll, kAny);
  rules.Add("all _is_all_true", AnyOrAll, kAll);
  rules.Add("max", Extremum, Function::kMaximum, kMax, kArgMax);
  rules.Add("min", Extremum, Function::kMinimum, kMin, kArgMin);
  rules.Add("aminmax", [](AtenCall& call) {
    ReduceTo(call, kMin, 0);
    ReduceTo(call, kMax, 1);
  });
  rules.Add("topk", [](AtenCall& call) {
    const Tensor x = AtLeast1d(call.In(0));
    call.TopK(x, call.Axis("dim", x.rank(), -1), call.Flag("largest", true),
              AtLeast1d(call.Result(0)), AtLeast1d(call.Result(1)));
  });
  rules.Add("sort", LowerSort, /*gives_values=*/true, /*default_axis=*/-1);
  rules.Add("argsort", LowerSort, /*gives_values=*/false, /*default_axis=*/-1);
  rules.Add("msort", LowerSort, /*gives_values=*/true, /*default_axis=*/0);
  rules.Add("kthvalue", LowerKthValue);
  rules.Add("var var_mean", Spread, /*root=*/false);
  rules.Add("std std_mean", Spread, /*root=*/true);
  rules.Add("linalg_vector_norm",
            [](AtenCall& call) { VectorNorm(call, call.Real("ord", 2)); });
  rules.Add("norm",
            [](AtenCall& call) { VectorNorm(call, call.Real("p", 2)); });
  rules.Add("linalg_norm", [](AtenCall& call) {
    // Over two axes, an order names a matrix norm.
    Require(!call.Has("ord") || ReducedAxes(call).size() == 1);
    VectorNorm(call, call.Real("ord", 2));
  });
  rules.Add("logsumexp special_logsumexp", [](AtenCall& call) {
    call.LogSumExp(call.In(0), ReducedAxes(call), call.Result());
  });
  rules.Add(
      "softmax _softmax _safe_softmax special_softmax log_softmax "
      "_log_softmax special_log_softmax",
      LowerSoftmax);
  rules.Add("_softmax_backward_data _log_softmax_backward_data",
            LowerSoftmaxBackward);
}

}  // namespace memplan::pt2

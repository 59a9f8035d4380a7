// Reductions, running sums and softmax.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "planner/import/pt2/emit.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

// In rising order. No axes means all of them, except to `any` and `all`.
Dims ReducedAxes(const Call& call, bool empty_means_all = true) {
  const size_t rank = call.In(0).rank();
  Dims axes = call.Ints("dim");
  if (rank == 0 || !call.Has("dim") || (axes.empty() && empty_means_all)) {
    axes.resize(rank);
    std::iota(axes.begin(), axes.end(), 0);
  }
  for (int64_t& axis : axes) axis = static_cast<int64_t>(WrapAxis(axis, rank));
  std::ranges::sort(axes);
  return axes;
}

// `dtype=` casts each element first, which matters when that drops a fraction
// or all but its truth.
Tensor CastTerms(Call& call) {
  const Tensor x = call.In(0);
  const DType dtype = call.Expected().dtype;
  const bool lossy =
      dtype == DType::kBool || (IsFloat(x.dtype) && !IsFloat(dtype));
  return lossy ? Cast(call, x, dtype) : x;
}

void ReduceTo(Call& call, Reduction reduction, size_t result = 0) {
  Reduce(call, reduction, call.In(0), ReducedAxes(call), call.Result(result));
}

void Extremum(Call& call, Function pairwise, Reduction value, Reduction place) {
  if (call.Has("other")) {
    return Map(call, pairwise, {call.In(0), call.In("other")}, call.Result());
  }
  ReduceTo(call, value);
  if (call.result_count() > 1) ReduceTo(call, place, 1);
}

// A 16-bit float may overflow on the way to a result that fits.
Tensor AtLeastF32(Call& call, const Tensor& y) {
  return ElementBytes(y.dtype) > 2 ? y : call.Temporary(DType::kF32, y.shape);
}

void Spread(Call& call, bool root) {
  const double correction =
      call.Real("correction", call.Flag("unbiased", true) ? 1 : 0);
  const Tensor y = call.Result();
  const Tensor variance = root ? AtLeastF32(call, y) : y;
  Reduce(call, Reduction::kVariance, call.In(0), ReducedAxes(call), variance,
         correction);
  if (root) Map(call, Function::kSqrt, {variance}, y);
  if (call.result_count() > 1) ReduceTo(call, Reduction::kMean, 1);
}

void VectorNorm(Call& call, double order) {
  if (order == 2) return ReduceTo(call, Reduction::kNorm2);
  const Tensor x = call.In(0);
  const Tensor y = call.Result();
  const Dims axes = ReducedAxes(call);
  const Tensor terms = call.Temporary(AccumulatorType(y.dtype), x.shape);
  if (order == 0) {
    Map(call, Function::kNe, {x, 0}, terms);
  } else {
    Map(call, Function::kAbs, {x}, terms);
  }
  if (std::isinf(order)) {
    return Reduce(call, order > 0 ? Reduction::kMax : Reduction::kMin, terms,
                  axes, y);
  }
  if (order == 0 || order == 1) {
    return Reduce(call, Reduction::kSum, terms, axes, y);
  }
  const Tensor sum = AtLeastF32(call, y);
  Map(call, Function::kPow, {terms, order}, terms);
  Reduce(call, Reduction::kSum, terms, axes, sum);
  Map(call, Function::kPow, {sum, 1 / order}, y);
}

void LowerLogSumExp(Call& call) {
  const Tensor x = call.In(0);
  const Dims axes = ReducedAxes(call);
  Dims kept = x.shape;
  for (const int64_t axis : axes) kept[axis] = 1;
  const Tensor y = Must(Reshape(call.Result(), kept));
  const DType dtype = AccumulatorType(y.dtype);
  const Tensor terms = call.Temporary(dtype, x.shape);
  const Tensor sum = call.Temporary(dtype, kept);
  // Shift by the maximum, unless it is infinite.
  Reduce(call, Reduction::kMax, x, axes, y);
  Map(call, Function::kIsInf, {y}, sum);
  Map(call, Function::kWhere, {sum, 0, y}, y);
  Map(call, Function::kSub, {x, y}, terms);
  Map(call, Function::kExp, {terms}, terms);
  Reduce(call, Reduction::kSum, terms, axes, sum);
  Map(call, Function::kLog, {sum}, sum);
  Map(call, Function::kAdd, {sum, y}, y);
}

void Accumulate(Call& call, Reduction reduction) {
  const Tensor x = AtLeast1d(CastTerms(call));
  Scan(call, reduction, x, static_cast<int64_t>(call.Axis("dim", x.rank())),
       AtLeast1d(call.Result()));
}

void LowerSoftmax(Call& call) {
  const Tensor y = AtLeast1d(call.Result());
  Tensor x = AtLeast1d(call.In(0));
  if (!IsFloat(x.dtype) || ElementBytes(y.dtype) < ElementBytes(x.dtype)) {
    Copy(call, x, y);
    x = y;
  }
  const auto axis = static_cast<int64_t>(call.Axis("dim", x.rank()));
  Attributes attributes;
  attributes.log = call.node().name.contains("log");
  attributes.safe = call.node().name.contains("safe");
  call.Emit(Op::kSoftmax, std::move(attributes),
            {Read(MoveToBack(x, {axis})), Write(MoveToBack(y, {axis}))});
}

void LowerSoftmaxBackward(Call& call) {
  const auto axis =
      static_cast<int64_t>(call.Axis("dim", AtLeast1d(call.In(0)).rank()));
  const auto rows = [&](const Tensor& x) {
    return MoveToBack(AtLeast1d(x), {axis});
  };
  Attributes attributes;
  attributes.log = call.node().name.contains("log");
  call.Emit(Op::kSoftmaxBackward, std::move(attributes),
            {Read(rows(call.In(0))), Read(rows(call.In(1))),
             Write(rows(call.Result()))});
}

}  // namespace

void AddReductionRules(Rules& rules) {
  using enum Reduction;
  constexpr std::pair<const char*, Reduction> kPlain[] = {{"mean", kMean},
                                                          {"amax", kMax},
                                                          {"amin", kMin},
                                                          {"argmax", kArgMax},
                                                          {"argmin", kArgMin}};
  for (const auto& [name, each] : kPlain) {
    rules.Add(name, [kind = each](Call& call) { ReduceTo(call, kind); });
  }
  for (const Reduction kind : {kSum, kProd}) {
    rules.Add(kind == kSum ? "sum" : "prod", [kind](Call& call) {
      Reduce(call, kind, CastTerms(call), ReducedAxes(call), call.Result());
    });
    rules.Add(kind == kSum ? "cumsum" : "cumprod",
              [kind](Call& call) { Accumulate(call, kind); });
  }
  for (const Reduction kind : {kAny, kAll}) {
    rules.Add(kind == kAny ? "any _is_any_true" : "all _is_all_true",
              [kind](Call& call) {
                Reduce(call, kind, call.In(0),
                       ReducedAxes(call, /*empty_means_all=*/false),
                       call.Result());
              });
  }
  rules.Add("max", [](Call& call) {
    Extremum(call, Function::kMaximum, kMax, kArgMax);
  });
  rules.Add("min", [](Call& call) {
    Extremum(call, Function::kMinimum, kMin, kArgMin);
  });
  rules.Add("aminmax", [](Call& call) {
    ReduceTo(call, kMin, 0);
    ReduceTo(call, kMax, 1);
  });
  rules.Add("var var_mean", [](Call& call) { Spread(call, /*root=*/false); });
  rules.Add("std std_mean", [](Call& call) { Spread(call, /*root=*/true); });
  rules.Add("linalg_vector_norm",
            [](Call& call) { VectorNorm(call, call.Real("ord", 2)); });
  rules.Add("norm", [](Call& call) { VectorNorm(call, call.Real("p", 2)); });
  rules.Add("linalg_norm", [](Call& call) {
    // Over two axes, an order names a matrix norm.
    Require(!call.Has("ord") || ReducedAxes(call).size() == 1);
    VectorNorm(call, call.Real("ord", 2));
  });
  rules.Add("logsumexp special_logsumexp", LowerLogSumExp);
  rules.Add(
      "softmax _softmax _safe_softmax special_softmax log_softmax "
      "_log_softmax special_log_softmax",
      LowerSoftmax);
  rules.Add("_softmax_backward_data _log_softmax_backward_data",
            LowerSoftmaxBackward);
}

}  // namespace memplan::pt2

// Losses and their backward operators. A loss is first found for each row, so
// that what has the size of the logits can run a few rows at a time.

#include "planner/build/assertions.h"
#include "planner/build/pointwise.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

using enum Function;
using P = const Pointwise&;

// ATen's `reduction`.
enum class Total { kNone, kMean, kSum };

Total TotalOf(const AtenCall& call) {
  const int64_t reduction = call.Int("reduction", 1);
  Require(reduction >= 0 && reduction <= 2);
  return static_cast<Total>(reduction);
}

Tensor WideTemporary(AtenCall& call, const Dims& shape) {
  return call.Temporary(AccumulatorType(call.Expected().dtype), shape);
}

void ReduceAll(AtenCall& call, Reduction reduction, const Tensor& x,
               const Tensor& y) {
  call.Reduce(reduction, x, AxesFrom(0, x.rank()), y);
}

// [C] or [N, C, ...], with the classes last.
Tensor ByRows(const Tensor& x) {
  Require(x.rank() > 0);
  return MoveToBack(x, {x.rank() == 1 ? 0 : 1});
}

// The class of each row of scores, and whether the row counts.
struct Targets {
  Targets(AtenCall& call, const Tensor& scores)
      : shape(scores.shape.begin(), scores.shape.end() - 1),
        classes(ViewAs(call.In("target"), shape)),
        counted(call.Temporary(DType::kBool, shape)) {
    Require(!IsFloat(classes.dtype) && scores.shape.back() > 0);
    call.Map(kNe, {classes, call.Int("ignore_index", -100)}, counted);
  }

  Dims shape;
  Tensor classes;
  Tensor counted;
};

// table[row, index[row]]
Tensor PickClasses(AtenCall& call, const Tensor& table, const Tensor& index) {
  Tensor picked = call.Temporary(table.dtype, index.shape);
  call.Gather({table, {index}}, picked);
  return picked;
}

// The negative log-likelihood. `loss` gives that of a row from its target's
// score, before the class's weight.
void Likelihood(AtenCall& call, const Tensor& scores,
                llvm::function_ref<Pointwise(const Tensor&)> loss) {
  const Targets targets(call, scores);
  const Tensor index =
      call.Apply(kWhere, {targets.counted, targets.classes, 0}, DType::kI64);
  Pointwise term = loss(PickClasses(call, scores, index));
  Tensor weights = targets.counted;
  if (call.Has("weight")) {
    weights =
        PickClasses(call, BroadcastTo(call.In("weight"), scores.shape), index);
    call.Map(kWhere, {targets.counted, weights, 0}, weights);
    term = term * weights;
  }
  term = Choose(targets.counted, term, 0);
  const Total total = TotalOf(call);
  const bool returns_weight = call.result_count() > 1;
  if (total == Total::kNone && !targets.shape.empty()) {
    term.Store(call, call.Result());
    if (returns_weight) call.Fill(call.Result(1), 0);
    return;
  }
  const Tensor terms = WideTemporary(call, targets.shape);
  term.Store(call, terms);
  if (returns_weight) ReduceAll(call, Reduction::kSum, weights, call.Result(1));
  if (total != Total::kMean) {
    return ReduceAll(call, Reduction::kSum, terms, call.Result());
  }
  const Tensor sum = WideTemporary(call, {});
  const Tensor weight = WideTemporary(call, {});
  ReduceAll(call, Reduction::kSum, terms, sum);
  ReduceAll(call, Reduction::kSum, weights, weight);
  call.Map(kDiv, {sum, weight}, call.Result());
}

void LowerNllLoss(AtenCall& call) {
  Likelihood(call, ByRows(call.In(0)),
             [](const Tensor& score) { return Pointwise(kNeg, {score}); });
}

// log(sum(exp(x - shift))) for each row. Attention computes that without a
// tensor of x's size: x is its mask, and its queries, of one element each, are
// the shifts.
Tensor ShiftedLogSumExp(AtenCall& call, Tensor x, const Tensor& shift) {
  Tensor result = call.Temporary(DType::kF32, shift.shape);
  while (x.rank() < 4) x = Unsqueeze(x, 0);
  Require(x.rank() == 4 && x.dtype != DType::kF64);
  const Dims rows(x.shape.begin(), x.shape.end() - 1);
  const Tensor queries = Unsqueeze(ViewAs(shift, rows), 3);
  const Tensor ones =
      BroadcastTo(call.ToTensor(1, x.dtype), {x.shape[0], 1, x.shape[3], 1});
  call.Attention(queries, ones, ones, call.Temporary(x.dtype, queries.shape),
                 {.mask = x, .log_sum_exp = ViewAs(result, rows), .scale = -1});
  return result;
}

void LowerCrossEntropy(AtenCall& call) {
  const Tensor x = ByRows(call.In(0));
  const double smoothing = call.Real("label_smoothing", 0);
  Require(smoothing == 0 || !call.Has("weight"));
  const Dims rows(x.shape.begin(), x.shape.end() - 1);
  const int64_t axis = std::ssize(rows);
  const Tensor largest = call.Temporary(x.dtype, rows);
  call.Reduce(Reduction::kMax, x, {axis}, largest);
  const Pointwise normaliser = ShiftedLogSumExp(call, x, largest);
  Likelihood(call, x, [&](const Pointwise& score) {
    const Pointwise loss = normaliser - (score - largest);
    if (smoothing == 0) return loss;
    const Tensor mean = WideTemporary(call, rows);
    call.Reduce(Reduction::kMean, x, {axis}, mean);
    return loss + smoothing * (score - mean);
  });
}

// Comparing each class with the target, where PyTorch fills and scatters, makes
// this one step that writes its whole result.
void LowerNllLossBackward(AtenCall& call) {
  const Tensor dx = ByRows(call.Result());
  const Targets targets(call, dx);
  Tensor g = call.In(0);
  if (ElementCount(g.shape) == 1) g = ViewAs(g, {});
  Pointwise derivative(kNeg, {g});
  if (TotalOf(call) == Total::kMean)
    derivative = derivative / call.In("total_weight");
  const Tensor per_row = WideTemporary(call, targets.shape);
  Choose(targets.counted, derivative, 0).Store(call, per_row);

  constexpr int64_t kExactInF32 = 1 << 24;
  const int64_t count = dx.shape.back();
  const Tensor classes =
      call.Temporary(count <= kExactInF32 ? DType::kF32 : DType::kF64, {count});
  call.Fill(classes, 0, 1);
  const size_t last = targets.shape.size();
  Pointwise value = Unsqueeze(per_row, last);
  if (call.Has("weight")) value = value * call.In("weight");
  Choose({kEq, {classes, Unsqueeze(targets.classes, last)}}, value, 0)
      .Store(call, dx);
}

// A loss of each element x and its target t, or its derivative by x.
using ElementLoss = Pointwise (*)(const AtenCall& call, P x, P t);

Pointwise Weighted(const AtenCall& call, P loss) {
  return call.Has("weight") ? loss * call.In("weight") : loss;
}

// Quadratic within `delta` of zero, and of slope `delta` beyond.
Pointwise Huber(P difference, double delta) {
  const Pointwise z(kAbs, {difference});
  return Choose({kLt, {z, delta}}, 0.5 * z * z, delta * (z - 0.5 * delta));
}

Pointwise SmoothL1(const AtenCall& call, P x, P t) {
  const double beta = call.Real("beta", 1);
  return beta == 0 ? Pointwise(kAbs, {x - t}) : Huber(x - t, beta) / beta;
}

Pointwise BinaryEntropy(const AtenCall& call, P x, P t) {
  const Pointwise yes(kMaximum, {Pointwise(kLog, {x}), -100});
  const Pointwise no(kMaximum, {Pointwise(kLog1p, {0 - x}), -100});
  return Weighted(call, (t - 1) * no - t * yes);
}

Pointwise BinaryEntropyOfLogits(const AtenCall& call, P x, P t) {
  Pointwise log_sigmoid(kSoftplus, {x, -1, 40});
  if (call.Has("pos_weight")) {
    log_sigmoid =
        log_sigmoid * ((Pointwise(call.In("pos_weight")) - 1) * t + 1);
  }
  return Weighted(call, (1 - t) * x - log_sigmoid);
}

constexpr std::pair<const char*, ElementLoss> kElementLosses[] = {
    {"mse_loss",
     [](const AtenCall&, P x, P t) {
       const Pointwise difference = x - t;
       return difference * difference;
     }},
    {"l1_loss",
     [](const AtenCall&, P x, P t) { return Pointwise(kAbs, {x - t}); }},
    {"huber_loss", [](const AtenCall& call, P x,
                      P t) { return Huber(x - t, call.Real("delta", 1)); }},
    {"smooth_l1_loss", SmoothL1},
    {"binary_cross_entropy_with_logits", BinaryEntropyOfLogits},
};

constexpr std::pair<const char*, ElementLoss> kLossDerivatives[] = {
    {"mse_loss_backward",
     [](const AtenCall&, P x, P t) { return 2 * (x - t); }},
    {"huber_loss_backward",
     [](const AtenCall& call, P x, P t) {
       const double delta = call.Number("delta").real;
       return Pointwise(kClamp, {x - t, -delta, delta});
     }},
    {"smooth_l1_loss_backward",
     [](const AtenCall& call, P x, P t) {
       const double beta = call.Number("beta").real;
       Require(beta > 0);
       return Pointwise(kClamp, {(x - t) / beta, -1, 1});
     }},
    {"binary_cross_entropy_backward",
     [](const AtenCall& call, P x, P t) {
       return Weighted(call,
                       (x - t) / Pointwise(kMaximum, {(1 - x) * x, 1e-12}));
     }},
};

void LowerElementLoss(AtenCall& call, ElementLoss loss) {
  const Tensor x = call.In(0);
  const Tensor t = call.In(1);
  const Pointwise term = loss(call, x, t);
  const Total total = TotalOf(call);
  if (total == Total::kNone) return term.Store(call, call.Result());
  const Tensor terms =
      WideTemporary(call, Broadcast(t, x.shape) ? x.shape : t.shape);
  term.Store(call, terms);
  ReduceAll(call, total == Total::kMean ? Reduction::kMean : Reduction::kSum,
            terms, call.Result());
}

void LowerBinaryEntropy(AtenCall& call) {
  AssertProbabilities(call, call.In(0),
                      "binary_cross_entropy's input must be between 0 and 1");
  AssertProbabilities(call, call.In(1),
                      "binary_cross_entropy's target must be between 0 and 1");
  LowerElementLoss(call, BinaryEntropy);
}

void LowerElementLossBackward(AtenCall& call, ElementLoss derivative) {
  const Tensor x = call.In(1);
  Pointwise dx = derivative(call, x, call.In(2)) * call.In(0);
  if (TotalOf(call) == Total::kMean) {
    dx = dx / static_cast<double>(ElementCount(x.shape));
  }
  dx.Store(call, call.Result());
}

}  // namespace

void AddLossRules(Rules& rules) {
  rules.Add(
      "nll_loss nll_loss_nd nll_loss_forward nll_loss2d nll_loss2d_forward",
      LowerNllLoss);
  rules.Add("nll_loss_backward nll_loss2d_backward", LowerNllLossBackward);
  rules.Add("cross_entropy_loss", LowerCrossEntropy);
  rules.Add("binary_cross_entropy", LowerBinaryEntropy);
  rules.AddRows(kElementLosses, LowerElementLoss);
  rules.AddRows(kLossDerivatives, LowerElementLossBackward);
}

}  // namespace memplan::pt2

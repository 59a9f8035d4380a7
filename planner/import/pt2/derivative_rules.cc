// The backward operators of activations. Each is one step, and takes PyTorch's
// side at the points where the function has no derivative.

#include <cmath>

#include "planner/build/formulas.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

using enum Function;
using P = const Pointwise&;

Pointwise GeluGradient(const AtenCall& call, P g, P x) {
  return formulas::ActivationGradient(
      call.Text("approximate", "") == "tanh" ? kGeluTanh : kGelu, g, x);
}

Pointwise LogitGradient(const AtenCall& call, P g, P x) {
  const double eps = call.Real("eps", -1);
  const double low = eps < 0 ? 0 : eps;
  return Choose({kLogicalOr, {{kLt, {x, low}}, {kGt, {x, 1 - low}}}},
                eps < 0 ? std::nan("") : 0, g / (x * (1 - x)));
}

// `x` is the forward operator's argument, or its result for tanh and sigmoid.
using Derivative = Pointwise (*)(const AtenCall& call, P g, P x);

constexpr std::pair<const char*, Derivative> kDerivatives[] = {
    {"gelu_backward", GeluGradient},
    {"logit_backward", LogitGradient},
    {"tanh_backward",
     [](const AtenCall&, P g, P y) { return g * (1 - y * y); }},
    {"sigmoid_backward",
     [](const AtenCall&, P g, P y) { return g * (1 - y) * y; }},
    {"log_sigmoid_backward",
     [](const AtenCall&, P g, P x) {
       return g * Pointwise(kSigmoid, {Pointwise(kNeg, {x})});
     }},
    {"silu_backward",
     [](const AtenCall&, P g, P x) {
       return formulas::ActivationGradient(kSilu, g, x);
     }},
    {"mish_backward",
     [](const AtenCall&, P g, P x) {
       const Pointwise t(kTanh, {Pointwise(kSoftplus, {x, 1, 20})});
       return g * (t + x * Pointwise(kSigmoid, {x}) * (1 - t * t));
     }},
    {"softplus_backward",
     [](const AtenCall& call, P g, P x) {
       const Pointwise z = x * call.Real("beta", 1);
       return Choose({kGt, {z, call.Real("threshold", 20)}}, g,
                     g * Pointwise(kSigmoid, {z}));
     }},
    {"threshold_backward",
     [](const AtenCall& call, P g, P x) {
       return Choose({kLe, {x, call.Number("threshold").real}}, 0, g);
     }},
    {"leaky_relu_backward",
     [](const AtenCall& call, P g, P x) {
       return Choose({kGt, {x, 0}}, g, g * call.Number("negative_slope").real);
     }},
    {"hardtanh_backward",
     [](const AtenCall& call, P g, P x) {
       const Pointwise low(kLe, {x, call.Number("min_val").real});
       const Pointwise high(kGe, {x, call.Number("max_val").real});
       return Choose({kLogicalOr, {low, high}}, 0, g);
     }},
    {"hardsigmoid_backward",
     [](const AtenCall&, P g, P x) {
       return Choose({kLt, {Pointwise(kAbs, {x}), 3}}, g / 6, 0);
     }},
    {"hardswish_backward",
     [](const AtenCall&, P g, P x) {
       return Choose({kLe, {x, -3}}, 0,
                     Choose({kGe, {x, 3}}, g, g * (x / 3 + 0.5)));
     }},
    {"hardshrink_backward softshrink_backward",
     [](const AtenCall& call, P g, P x) {
       return Choose({kLe, {Pointwise(kAbs, {x}), call.Number("lambd").real}},
                     0, g);
     }},
    {"native_dropout_backward",
     [](const AtenCall& call, P g, P mask) {
       return g * mask * call.Number("scale").real;
     }},
};

void LowerEluBackward(AtenCall& call) {
  const Pointwise g = call.In(0);
  const Pointwise x = call.In("self_or_result");
  const double scale = call.Number("scale").real;
  const double floor = call.Number("alpha").real * scale;
  const double input_scale = call.Number("input_scale").real;
  const Pointwise height = call.Flag("is_result")
                               ? x + floor
                               : floor * Pointwise(kExp, {x * input_scale});
  Choose({kGt, {x, 0}}, g * scale, g * input_scale * height)
      .Store(call, call.Result());
}

void LowerGluBackward(AtenCall& call) {
  const Pointwise g = call.In(0);
  const Tensor x = call.In(1);
  const Tensor dx = call.Result();
  Require(dx.shape == x.shape);
  const size_t axis = call.Axis("dim", x.rank());
  const int64_t half = x.shape[axis] / 2;
  Require(2 * half == x.shape[axis]);
  const Pointwise s(kSigmoid, {Slice(x, axis, half, half)});
  (g * s).Store(call, Slice(dx, axis, 0, half));
  ((1 - s) * s * Slice(x, axis, 0, half) * g)
      .Store(call, Slice(dx, axis, half, half));
}

}  // namespace

void AddDerivativeRules(Rules& rules) {
  rules.AddRows(kDerivatives, [](AtenCall& call, Derivative derivative) {
    derivative(call, call.In(0), call.In(1)).Store(call, call.Result());
  });
  rules.Add("elu_backward", LowerEluBackward);
  rules.Add("glu_backward", LowerGluBackward);
  // The weight's gradient has x's shape: the graph goes on to sum it.
  rules.Add("_prelu_kernel_backward", [](AtenCall& call) {
    const Pointwise g = call.In(0);
    const Pointwise x = call.In(1);
    const Pointwise positive(kGt, {x, 0});
    Choose(positive, 0, g * x).Store(call, call.Result(1));
    Choose(positive, g, g * call.In(2)).Store(call, call.Result(0));
  });
  // The second result is PyTorch's scratch, which only its CPU kernels have.
  rules.Add("log_sigmoid_forward", [](AtenCall& call) {
    const Tensor x = call.In(0);
    if (ElementCount(call.Expected(1).shape) > 0) {
      Pointwise(kExp, {0 - Pointwise(kAbs, {x})}).Store(call, call.Result(1));
    }
    AllRules().Find("log_sigmoid")->lower(call);
  });
}

}  // namespace memplan::pt2

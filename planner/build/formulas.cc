#include "planner/build/formulas.h"

#include <numbers>

namespace memplan::formulas {
namespace {

using enum Function;

Pointwise Root(const Pointwise& x) { return {kSqrt, {x}}; }
Pointwise Log1p(const Pointwise& x) { return {kLog1p, {x}}; }

Pointwise OtherLeg(const Pointwise& x) { return Root((1 - x) * (1 + x)); }

// Above 2^28, asinh and acosh are log(2x) even in f64.
Pointwise LogOfTwiceOr(const Pointwise& x, const Pointwise& otherwise) {
  return Choose(0x1p28 < x, Pointwise(kLog, {x}) + std::numbers::ln2,
                otherwise);
}

}  // namespace

Pointwise Asin(const Pointwise& x) { return {kAtan2, {x, OtherLeg(x)}}; }

Pointwise Acos(const Pointwise& x) { return {kAtan2, {OtherLeg(x), x}}; }

Pointwise Sinh(const Pointwise& x) { return Pointwise(kTanh, {x}) * Cosh(x); }

Pointwise Cosh(const Pointwise& x) {
  // exp(|x|) overflows before half of it does.
  const Pointwise root(kExp, {0.5 * Pointwise(kAbs, {x})});
  return 0.5 * root * root + 0.5 / root / root;
}

Pointwise Asinh(const Pointwise& x) {
  const Pointwise size(kAbs, {x});
  const Pointwise square = x * x;
  return Pointwise(kSign, {x}) *
         LogOfTwiceOr(size, Log1p(size + square / (1 + Root(1 + square))));
}

Pointwise Acosh(const Pointwise& x) {
  const Pointwise excess = x - 1;
  return LogOfTwiceOr(x, Log1p(excess + Root(excess) * Root(x + 1)));
}

Pointwise Atanh(const Pointwise& x) { return 0.5 * (Log1p(x) - Log1p(0 - x)); }

Pointwise Elu(const Pointwise& x, double alpha, double scale,
              double input_scale) {
  return Choose(0 < x, x * scale,
                Pointwise(kExpm1, {x * input_scale}) * (alpha * scale));
}

Pointwise ActivationGradient(Function function, const Pointwise& g,
                             const Pointwise& x) {
  constexpr double kRootHalf = std::numbers::sqrt2 / 2;
  constexpr double kBeta = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr double kKappa = 0.044715;
  const Pointwise square = x * x;
  switch (function) {
    case kSilu: {
      const Pointwise s(kSigmoid, {x});
      return g * s * (1 + x * (1 - s));
    }
    case kGelu: {
      const Pointwise below = 0.5 * (1 + Pointwise(kErf, {x * kRootHalf}));
      return g * (below + x * (Pointwise(kExp, {square * -0.5}) * (kBeta / 2)));
    }
    case kGeluTanh: {
      const Pointwise t(kTanh, {x * (kBeta + kBeta * kKappa * square)});
      const Pointwise inner = kBeta + 3 * kBeta * kKappa * square;
      return g * (0.5 * (1 + t + x * (1 - t * t) * inner));
    }
    case kRelu:
      return Choose({kLe, {x, 0}}, 0, g);
    default:
      throw Unsupported();
  }
}

}  // namespace memplan::formulas

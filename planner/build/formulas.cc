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

}  // namespace memplan::formulas

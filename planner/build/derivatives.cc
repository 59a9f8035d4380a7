#include "planner/build/derivatives.h"

#include <numbers>

namespace memplan {

Pointwise ActivationGradient(Function function, const Pointwise& g,
                             const Pointwise& x) {
  using enum Function;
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

}  // namespace memplan

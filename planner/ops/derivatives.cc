// The gradients of elementwise functions and of chains of them. Each input gets
// one formula, which computes again whatever it needs of the chain.

#include <numbers>
#include <optional>
#include <vector>

#include "llvm/ADT/STLExtras.h"
#include "planner/build/formulas.h"
#include "planner/ops/family.h"

namespace memplan::ops {
namespace {

// Whether its derivative is zero wherever it has one.
bool IsStepFunction(Function function) {
  using enum Function;
  constexpr Function kSteps[] = {kSign,     kFloor,   kCeil,  kRound,
                                 kTrunc,    kIsNan,   kIsInf, kRoundAway,
                                 kDivFloor, kDivTrunc};
  return IsComparison(function) || IsLogical(function) ||
         llvm::is_contained(kSteps, function);
}

// The gradient of argument i, from `g`, that of y = function(x). Nothing stands
// for zero. At a bound, it all goes to the first argument, as in torch.clamp.
std::optional<Pointwise> ArgumentGradient(Function function, size_t i,
                                          const Pointwise& g,
                                          const std::vector<Pointwise>& x,
                                          const Pointwise& y) {
  using enum Function;
  const Pointwise& a = x[0];
  const auto first_if = [&](const Pointwise& condition) {
    return i == 0 ? Choose(condition, g, 0) : Choose(condition, 0, g);
  };
  switch (function) {
    case kNeg:
      return 0 - g;
    case kAbs:
      return g * Pointwise(kSign, {a});
    case kReciprocal:
      return 0 - g * y * y;
    case kSqrt:
      return 0.5 * g / y;
    case kRsqrt:
      return -0.5 * g * y * y * y;
    case kExp:
      return g * y;
    case kExpm1:
      return g * (y + 1);
    case kLog:
      return g / a;
    case kLog1p:
      return g / (a + 1);
    case kSin:
      return g * Pointwise(kCos, {a});
    case kCos:
      return 0 - g * Pointwise(kSin, {a});
    case kTanh:
      return g * (1 - y * y);
    case kErf:
      return g * (2 * std::numbers::inv_sqrtpi) * Pointwise(kExp, {0 - a * a});
    case kSigmoid:
      return g * (1 - y) * y;
    case kAdd:
      return g;
    case kSub:
      return i == 0 ? g : 0 - g;
    case kMul:
      return g * x[1 - i];
    case kDiv:
      return i == 0 ? g / x[1] : 0 - g * y / x[1];
    case kPow:
      return i == 0 ? g * x[1] * Pointwise(kPow, {a, x[1] - 1})
                    : g * y * Pointwise(kLog, {a});
    case kMinimum:
      return first_if({kLe, {a, x[1]}});
    case kMaximum:
      return first_if({kGe, {a, x[1]}});
    case kLeakyRelu:
      return i == 0 ? Choose(0 < a, g, g * x[1]) : Choose(0 < a, 0, g * a);
    case kMulAdd:
      return i == 0 ? g : g * x[3 - i];
    case kWhere:
      if (i == 0) return std::nullopt;
      return i == 1 ? Choose(a, g, 0) : Choose(a, 0, g);
    case kClamp:
      if (i == 0) return first_if({kEq, {a, y}});
      return Choose(i == 1 ? a < y : y < a, g, 0);
    case kLerp:
      if (i == 2) return g * (x[1] - a);
      return g * (i == 0 ? 1 - x[2] : x[2]);
    case kSoftplus:
      Require(i == 0);
      return Choose(x[2] < a * x[1], g, g * Pointwise(kSigmoid, {a * x[1]}));
    default:
      if (IsStepFunction(function)) return std::nullopt;
      return formulas::ActivationGradient(function, g, a);
  }
}

// A kElementwise is a chain of one link.
std::vector<fb::Link> LinksOf(const Node& node) {
  const Attributes& attributes = node.attributes;
  if (node.op == Op::kChain) return attributes.links;
  std::vector<uint8_t> values;
  for (size_t i = 0; i + 1 < node.operands.size(); ++i) values.push_back(i);
  for (const fb::Literal& literal : attributes.literals)
    values.insert(values.begin() + literal.slot(), values.size());
  values.resize(3);
  return {{attributes.function, false, node.operands.back().tensor.dtype,
           values[0], values[1], values[2]}};
}

// The gradient of one input. `inputs` stand for the node's.
std::optional<Pointwise> InputGradient(const Node& node,
                                       const std::vector<Tensor>& inputs,
                                       size_t input, const Tensor& g) {
  const std::vector<fb::Link> links = LinksOf(node);
  std::vector<Pointwise> values(inputs.begin(), inputs.end());
  for (const fb::Literal& literal : node.attributes.literals)
    values.emplace_back(literal.real());
  const size_t first_link = values.size();
  const auto places_of = [](const fb::Link& link) {
    std::vector<size_t> places = {link.a(), link.b(), link.c()};
    places.resize(link.cast() ? 1 : Arity(link.function()));
    return places;
  };
  const auto arguments_of = [&](const fb::Link& link) {
    std::vector<Pointwise> arguments;
    for (const size_t place : places_of(link))
      arguments.push_back(values[place]);
    return arguments;
  };
  std::vector<bool> depends(first_link);
  depends[input] = true;
  for (const fb::Link& link : links) {
    // Only fusion, which comes later, rounds within a chain.
    Require(!link.cast() && IsFloat(link.dtype()));
    values.emplace_back(link.function(), arguments_of(link));
    depends.push_back(llvm::any_of(
        places_of(link), [&](size_t place) -> bool { return depends[place]; }));
  }

  std::vector<std::optional<Pointwise>> sums(values.size());
  sums.back() = g;
  for (size_t value = values.size(); value-- > first_link;) {
    const fb::Link& link = links[value - first_link];
    const std::vector<size_t> places = places_of(link);
    for (size_t i = 0; sums[value] && i < places.size(); ++i) {
      if (!depends[places[i]]) continue;
      const std::optional<Pointwise> part = ArgumentGradient(
          link.function(), i, *sums[value], arguments_of(link), values[value]);
      std::optional<Pointwise>& sum = sums[places[i]];
      if (part) sum = sum ? *sum + *part : *part;
    }
  }
  return sums[input];
}

}  // namespace

void FormulaGradient(Node& node, const Tensor& g, Gradients& grads) {
  struct Contribution {
    Tensor x;
    Pointwise gradient;
  };
  std::vector<Contribution> computed;
  const auto operands = llvm::ArrayRef<Operand>(node.operands).drop_back();
  for (size_t i = 0; i < operands.size(); ++i) {
    const Tensor& x = operands[i].tensor;
    if (!grads.Wants(x)) continue;
    // Along an axis that it reads backwards, the others are read so instead.
    const auto upright = [&](Tensor any) {
      for (size_t axis = 0; axis < any.rank(); ++axis) {
        if (x.strides[axis] < 0) any = Reverse(any, axis);
      }
      return any;
    };
    std::vector<Tensor> inputs;
    for (const Operand& operand : operands)
      inputs.push_back(upright(operand.tensor));
    const std::optional<Pointwise> gradient =
        InputGradient(node, inputs, i, upright(g));
    if (!gradient) continue;
    if (gradient->IsFormula()) {
      computed.push_back({inputs[i], *gradient});
    } else {
      grads.PassOn(inputs[i], upright(g));
    }
  }
  for (const Contribution& each : llvm::reverse(computed)) {
    grads.Contribute(each.x, [&](const Tensor& part) {
      each.gradient.Store(grads.out(), part);
    });
  }
}

}  // namespace memplan::ops

#include "planner/ops/ops.h"

#include <array>
#include <utility>

#include "planner/ops/family.h"

namespace memplan {
namespace ops {

// Regions, events and opaque steps have no kernel of ours to describe.
OpRules Rules(For<Op::kOpaque>) { return {}; }
OpRules Rules(For<Op::kLoop>) { return {}; }
OpRules Rules(For<Op::kIf>) { return {.takes_layout = TakesAnyLayout}; }
OpRules Rules(For<Op::kElse>) { return {}; }
OpRules Rules(For<Op::kEnd>) { return {}; }
OpRules Rules(For<Op::kRecord>) { return {}; }
OpRules Rules(For<Op::kWait>) { return {}; }

template <size_t... I>
static std::array<OpRules, sizeof...(I)> AllRules(std::index_sequence<I...>) {
  return {Rules(For<static_cast<Op>(I)>())...};
}

}  // namespace ops

const OpRules& RulesOf(Op op) {
  static const auto rows = ops::AllRules(
      std::make_index_sequence<static_cast<size_t>(Op::MAX) + 1>());
  return rows[static_cast<size_t>(op)];
}

double CountFlops(const Node& node) {
  const auto flops = RulesOf(node.op).flops;
  return flops != nullptr ? flops(node) : 0;
}

bool TakesLayout(const Node& node, size_t operand, const Tensor& view) {
  // A wait stands for the transfers whose operands it holds.
  if (HasEffects(node.op) || node.op == Op::kWait) return false;
  const auto takes = RulesOf(node.op).takes_layout;
  return (takes != nullptr ? takes : ops::KeepsStrides)(node, operand, view);
}

Features FeaturesOf(const Node& node) {
  const auto features = RulesOf(node.op).features;
  return FeatureOf(node.op) |
         (features != nullptr ? features(node) : Features::NONE);
}

}  // namespace memplan

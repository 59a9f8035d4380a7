#include "planner/analysis/step_times.h"

#include "planner/ops/ops.h"
#include "schema/limits.h"
#include "schema/panels.h"

namespace memplan {
namespace {

// Winograd's method takes this share of the time, and transforms each byte of
// the filter in each call.
constexpr double kWinogradShare = 0.4;
constexpr double kWinogradWeightFlops = 12;

StepTiming TimeStep(const Graph& graph, const Node& node,
                    const StepCosts& costs) {
  const bool transforms = costs.winograd && SuitsWinograd(node) &&
                          node.tensor(ConvOp::kY).shape[2] >= kWinogradRows;
  double flops = CountFlops(node);
  if (node.op == Op::kConv && flops > 0) {
    // Loading the input takes about as long as a further vector of channels.
    const int64_t channels =
        std::min(node.tensor(ConvOp::kY).shape[1], kPanelWidth);
    flops *= static_cast<double>(
                 (RoundUp(channels, costs.lanes) + costs.lanes) * kPanelWidth) /
             static_cast<double>(channels * (kPanelWidth + costs.lanes));
  }
  StepTiming timing{.fixed = costs.step,
                    .if_thin = transforms ? (1 - kWinogradShare) * flops : 0};
  for (const Operand& operand : node.operands) {
    if (!operand.present()) continue;
    const Tensor& x = operand.tensor;
    const auto bytes =
        static_cast<double>(DistinctCount(x) * ElementBytes(x.dtype));
    if (graph.storage(x.storage).space == Space::kWeight) {
      timing.fixed +=
          bytes * (costs.weight_byte + (transforms ? kWinogradWeightFlops : 0));
    } else {
      // A copy has two operands.
      timing.time += bytes * costs.copied_byte / 2;
    }
  }
  timing.time += timing.fixed + flops - timing.if_thin;
  return timing;
}

}  // namespace

std::vector<StepTiming> TimeSteps(const Graph& graph, const EntryPoint& entry,
                                  const StepCosts& costs) {
  std::vector<StepTiming> timings;
  std::vector<double> runs = {1};
  for (const Node& node : entry.nodes) {
    if (node.op == Op::kEnd) runs.pop_back();
    timings.push_back(IsControl(node.op) ? StepTiming{}
                                         : TimeStep(graph, node, costs));
    timings.back().runs = runs.back();
    if (OpensRegion(node.op)) runs.push_back(runs.back());
    if (node.op == Op::kLoop) {
      runs.back() *=
          static_cast<double>(graph.variables[node.attributes.variable].count);
    }
  }
  return timings;
}

}  // namespace memplan

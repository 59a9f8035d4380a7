// Moves the zero points of integer convolutions' inputs into their biases.
#include "planner/build/node_writer.h"
#include "planner/build/views.h"
#include "planner/transform/speed/derived_weights.h"
#include "planner/transform/speed/speed.h"

namespace memplan::speed {
namespace {

// With x's lowest value as its offset, a step's bias must be what the old step
// sums over one window that is full of that value.
void DeriveBias(Graph& graph, WeightDeriver& deriver, Node& conv,
                int32_t lowest) {
  using enum IntegerConvOp::Operand;
  Node window = conv;
  Attributes& attributes = window.attributes;
  const size_t axes = attributes.strides.size();
  attributes.strides = attributes.dilations = std::vector<int64_t>(axes, 1);
  attributes.pads_before = attributes.pads_after = std::vector<int64_t>(axes);

  Dims shape = conv.tensor(kWeight).shape;
  shape[0] = 1;
  shape[1] = conv.tensor(kX).shape[1];
  std::vector<Node> steps;
  NodeWriter writer(graph, steps);
  writer.set_origin(conv.origin);
  const Tensor value = writer.Temporary(conv.tensor(kX).dtype, {});
  writer.Fill(value, lowest);
  window.operands[kX] = Read(BroadcastTo(value, shape));

  Tensor& bias = conv.operands[kBias].tensor;
  bias = graph.AddTensor(graph.storage(bias.storage).name, DType::kI32,
                         bias.shape);
  shape.assign(shape.size(), 1);
  shape[1] = bias.shape[0];
  window.operands[kY] = Write(ViewAs(bias, shape));
  window.operands[kMultipliers] = window.operands[kShifts] = {};
  steps.push_back(std::move(window));
  deriver.Fold(steps);
  conv.attributes.input_offset = lowest;
}

}  // namespace
}  // namespace memplan::speed

namespace memplan {

Rewritten FoldInputOffsets(Graph graph) {
  using enum IntegerConvOp::Operand;
  const std::vector<int64_t> counts = speed::CountOperands(graph);
  speed::WeightDeriver deriver(graph);
  const auto is_constant = [&](const Operand& x) {
    return !x.present() || deriver.IsConstant(x.tensor);
  };
  std::vector<OriginId> sites;
  for (EntryPoint& entry : graph.entry_points) {
    for (Node& node : entry.nodes) {
      // Each output of a transposed one has taps of its own.
      if (node.op != Op::kIntegerConv || node.attributes.transposed ||
          HasEmptyOperand(node) || node.tensor(kX).dtype == DType::kI16) {
        continue;
      }
      const int32_t lowest = node.tensor(kX).dtype == DType::kI8 ? INT8_MIN : 0;
      const Operand& bias = node.operands[kBias];
      if (node.attributes.input_offset == lowest || !bias.present() ||
          counts[Index(bias.tensor.storage)] != 1 ||
          !CoversStorage(graph, bias.tensor) || !is_constant(bias) ||
          !is_constant(node.operands[kWeight]) ||
          !is_constant(node.operands[kWeightZeros])) {
        continue;
      }
      speed::DeriveBias(graph, deriver, node, lowest);
      sites.push_back(node.origin);
    }
  }
  deriver.Finish();
  return {std::move(graph), std::move(sites)};
}

}  // namespace memplan

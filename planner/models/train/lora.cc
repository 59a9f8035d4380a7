#include "planner/models/train/lora.h"

#include "planner/models/decoder_builder.h"
#include "planner/models/facts.h"
#include "planner/models/train/trained_parameters.h"
#include "schema/decoder_ports.h"

namespace memplan::models {
namespace {

constexpr const char* kAdapterOperator = "lora";

}  // namespace

std::string Lora::Facts() const {
  std::string facts =
      Fact("lora_rank", static_cast<double>(rank)) + Fact("lora_alpha", alpha);
  for (const auto& [module, owner] : adapted)
    facts += Format(" {0}:{1}", module, owner);
  return facts;
}

Tensor WithAdapter(DecoderBuilder& build, const Linear& layer, const Tensor& x,
                   const Tensor& y) {
  const Lora& lora = build.recipe.lora;
  const auto owner = lora.adapted.find(layer.module);
  if (owner == lora.adapted.end()) return y;
  // Ranks divide the factor that has the axis which they divide of the matrix.
  // Where that is A, the sum over ranks that follows takes in the adapter too.
  const bool divides_inputs = layer.partition == Partition::kColumns;
  const Tensor a = TrainedParameter(
      build, {owner->second + decoder_ports::kLoraASuffix,
              {lora.rank, layer.inputs},
              divides_inputs ? layer.partition : Partition::kReplicated});
  const Tensor b = TrainedParameter(
      build, {layer.module + decoder_ports::kLoraBSuffix,
              {layer.outputs, lora.rank},
              divides_inputs ? Partition::kReplicated : layer.partition,
              layer.heads});
  build.Enter(layer.module, kAdapterOperator, "lora_A");
  const Tensor narrow = build.Temporary(x.dtype, {x.shape[0], lora.rank});
  build.Matmul(x, Transpose(a, 0, 1), narrow);
  build.Enter(layer.module, kAdapterOperator, "lora_B");
  Tensor sum = build.Temporary(y.dtype, y.shape);
  build.Matmul(
      narrow, Transpose(b, 0, 1), sum,
      {.bias = y, .alpha = lora.alpha / static_cast<double>(lora.rank)});
  return sum;
}

bool IsOfAdapter(const Graph& graph, const Node& node) {
  return graph.origins[Index(node.origin)].op == kAdapterOperator;
}

}  // namespace memplan::models

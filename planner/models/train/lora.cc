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
  // A router may compute in a wider type than the model.
  build.Matmul(x, Transpose(build.Cast(a, x.dtype), 0, 1), narrow);
  build.Enter(layer.module, kAdapterOperator, "lora_B");
  Tensor sum = build.Temporary(y.dtype, y.shape);
  build.Matmul(
      narrow, Transpose(build.Cast(b, x.dtype), 0, 1), sum,
      {.bias = y, .alpha = lora.alpha / static_cast<double>(lora.rank)});
  return sum;
}

Tensor WithAdapter(DecoderBuilder& build, const RoutedLinear& layer,
                   const Tensor& x, const Tensor& choices, const Tensor& y) {
  const Lora& lora = build.recipe.lora;
  const Linear& each = layer.each;
  const auto owner = lora.adapted.find(each.module);
  if (owner == lora.adapted.end()) return y;
  const bool is_down = each.partition == Partition::kColumns;
  const int64_t rank = is_down ? lora.rank : 2 * lora.rank;
  const Partition divided = layer.weight().partition;
  const Tensor a =
      TrainedParameter(build, {owner->second + decoder_ports::kLoraASuffix,
                               {layer.experts, rank, each.inputs},
                               is_down ? divided : Partition::kExperts});
  const Tensor b =
      TrainedParameter(build, {each.module + decoder_ports::kLoraBSuffix,
                               {layer.experts, each.outputs, rank},
                               is_down ? Partition::kExperts : divided});
  build.Enter(each.module, kAdapterOperator, "lora_A");
  const Tensor narrow =
      build.Temporary(x.dtype, WithAxis(choices.shape, 2, rank));
  build.RoutedMatmul(x, Transpose(a, 1, 2), choices, narrow);
  const Tensor scaled = build.Apply(
      Function::kMul, {narrow, lora.alpha / static_cast<double>(lora.rank)},
      x.dtype);
  build.Enter(each.module, kAdapterOperator, "lora_B");
  const Tensor change = build.Temporary(y.dtype, y.shape);
  build.RoutedMatmul(scaled, Transpose(b, 1, 2), choices, change);
  return build.Apply(Function::kAdd, {y, change}, y.dtype);
}

bool IsOfAdapter(const Graph& graph, const Node& node) {
  return graph.origins[Index(node.origin)].op == kAdapterOperator;
}

}  // namespace memplan::models

#include "planner/models/train/microbatch.h"

#include <algorithm>
#include <set>
#include <span>
#include <utility>

#include "planner/models/layers.h"
#include "planner/models/train/loss.h"
#include "planner/parallel/sequence.h"
#include "planner/transform/differentiate/checkpoints.h"
#include "planner/transform/differentiate/differentiate.h"
#include "schema/decoder_ports.h"

namespace memplan::models {
namespace {

// Selective checkpointing keeps what is expensive to compute again: attention,
// sums over ranks, and every other matrix product.
void DropFromLayer(std::span<const Node> layer, Checkpointing policy,
                   std::set<StorageId>& dropped) {
  if (policy == Checkpointing::kNone) return;
  int products = 0;
  // The last node gives the next layer's input.
  for (const Node& node : layer.first(layer.size() - 1)) {
    const bool expensive = node.op == Op::kAttention ||
                           node.op == Op::kAllReduce ||
                           node.op == Op::kReduceScatter ||
                           (node.op == Op::kMatmul && products++ % 2 == 0);
    if (expensive && policy == Checkpointing::kSelective) continue;
    for (const Operand& result : node.operands) {
      if (Writes(result.access)) dropped.insert(result.tensor.storage);
    }
  }
}

// What tensor-parallel ranks gather or sum on the way forward is saved for the
// way back, or overwritten by what is, like any other activation.
void CountAsActivations(Graph& graph, std::span<const Node> forward) {
  for (const Node& node : forward) {
    if (!Communicates(node.op)) continue;
    graph.storages[Index(node.operands.back().tensor.storage)].role =
        BufferRole::kActivation;
  }
}

// The padding token's row of the embedding gets no gradient. The embedding's
// scatter is the last one in a first stage's backward pass.
void ZeroPaddingGradient(Graph& graph, std::vector<Node>& backward,
                         const Tensor& ids, int64_t padding_id) {
  const auto place = std::ranges::find(backward.rbegin(), backward.rend(),
                                       Op::kScatter, &Node::op)
                         .base() -
                     1;
  std::vector<Node> rest(place, backward.end());
  backward.erase(place, backward.end());
  Node& scatter = rest.front();
  NodeWriter out(graph, backward);
  out.set_origin(scatter.origin);
  Tensor& values = scatter.operands[0].tensor;
  values = out.Compute(
      "", values.dtype, values.shape,
      Choose({Function::kEq, {Unsqueeze(ids, 2), padding_id}}, 0, values));
  for (Node& node : rest) out.Append(std::move(node));
}

}  // namespace

Microbatch WriteMicrobatch(Stage& stage, const TrainedParameters& parameters,
                           const StepValues& shared) {
  Graph& graph = stage.graph;
  Microbatch made{static_cast<StorageId>(graph.storages.size())};
  EntryPoint entry;
  DecoderBuilder build(
      stage, entry, SequenceTokens(stage.model.mesh, stage.model.recipe.seq));
  build.rotation = shared.rotation;
  const Recipe& recipe = build.recipe;
  const auto rows = [&](const char* name, const Tensor& whole) {
    const Tensor own =
        build.New(name, DType::kI64, {recipe.batch, build.tokens.local},
                  BufferRole::kActivation);
    made.rows[own.storage] = whole;
    return Transpose(own, 0, 1);
  };
  const auto received = [&](const char* name) {
    return build.New(name, recipe.dtype, HiddenShape(build),
                     BufferRole::kCommunication);
  };

  std::optional<Tensor> ids;
  if (stage.is_first()) {
    ids = rows(decoder_ports::kInputIds, *shared.ids);
  } else {
    made.input = received("pipeline.received");
  }
  Tensor hidden = ids ? Embed(build, *ids) : *made.input;
  std::vector<size_t> bounds = {entry.nodes.size()};
  for (const int64_t layer : stage.layers()) {
    hidden = DecoderLayer(build, layer, hidden);
    bounds.push_back(entry.nodes.size());
  }
  const Tensor result = stage.is_last() ? AllLogits(build, hidden) : hidden;
  const size_t model_nodes = entry.nodes.size();
  Tensor seed;
  if (stage.is_last()) {
    seed =
        AddLoss(build, result, rows(decoder_ports::kTargets, *shared.targets),
                shared.target_weight, shared.loss);
  } else {
    made.output = result;
    made.output_gradient = seed = received("pipeline.received_grad");
  }

  made.units = parameters.MakeUnits(build);
  std::vector<StorageId> variables;
  for (const FsdpUnit& unit : made.units) {
    for (const FsdpUnit::Member& member : unit.members)
      variables.push_back(member.placeholder.storage);
  }
  if (made.input) variables.push_back(made.input->storage);
  const std::span<Node> forward = std::span(entry.nodes).first(model_nodes);
  CountAsActivations(graph, forward);
  Derivative derivative =
      Differentiate(graph, forward, variables, result.storage, seed.storage);
  if (made.input) {
    made.input_gradient = made.input;
    made.input_gradient->storage =
        derivative.gradients.extract(made.input->storage).mapped();
  } else if (build.spec.padding_id) {
    ZeroPaddingGradient(graph, derivative.nodes, *ids, *build.spec.padding_id);
  }

  std::set<StorageId> dropped;
  for (size_t i = 0; i + 1 < bounds.size(); ++i) {
    DropFromLayer(forward.subspan(bounds[i], bounds[i + 1] - bounds[i]),
                  recipe.checkpointing, dropped);
  }
  made.backward =
      RepeatDropped(graph, forward, dropped, std::move(derivative.nodes));
  made.forward = std::move(entry.nodes);
  made.gradients = std::move(derivative.gradients);
  return made;
}

}  // namespace memplan::models

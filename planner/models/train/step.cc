// The entry points of --mode train, with the loss and a micro-batch.

#include <map>
#include <optional>
#include <span>
#include <utility>

#include "planner/models/layers.h"
#include "planner/models/train/optimizer.h"
#include "planner/models/train/trained_parameters.h"
#include "planner/parallel/pipeline.h"
#include "planner/transform/differentiate/checkpoints.h"
#include "planner/transform/differentiate/differentiate.h"
#include "schema/decoder_ports.h"

namespace memplan::models {
namespace {

using decoder_ports::kIgnoredTarget;

// Sums over the ranks that have other tokens.
Tensor SumOverTokens(DecoderBuilder& build, const Tensor& x) {
  return build.AllReduce(build.AllReduce(x, build.mesh.shard.communicator),
                         build.mesh.dp.communicator);
}

// `targets` is [rows, this rank's tokens], at `positions`[tokens, 1]. Gives
// them with the sequence's padding ignored.
Tensor RealTargets(DecoderBuilder& build, const Tensor& targets,
                   const Tensor& positions) {
  if (build.tokens.local * build.mesh.cp.size == build.tokens.count)
    return targets;
  return build.Compute(".targets", DType::kI64, targets.shape,
                       Choose(Transpose(positions, 0, 1) < build.tokens.count,
                              targets, kIgnoredTarget));
}

// One over the number of targets that count, on all ranks together.
Tensor WeightOfTarget(DecoderBuilder& build, const Tensor& targets) {
  const Tensor count = build.New(".count", DType::kI64, {});
  build.Reduce(
      Reduction::kSum,
      build.Apply(Function::kNe, {targets, kIgnoredTarget}, DType::kBool),
      {0, 1}, count);
  return build.Compute(
      ".weight", AccumulatorType(build.recipe.dtype), {},
      1 / Pointwise(Function::kMaximum, {SumOverTokens(build, count), 1}));
}

// Cross-entropy, over a vocabulary that tensor-parallel ranks divide.
// Adds `weight` times the loss of logits[tokens, batch, vocabulary] against
// targets[tokens, batch] to `total`. Gives the logits' gradient, in closed
// form: the probabilities, less one at the target.
Tensor AddLoss(DecoderBuilder& build, const Tensor& logits,
               const Tensor& targets, const Tensor& weight,
               const Tensor& total) {
  build.Enter("loss", "cross_entropy");
  const ProcessGroup& tp = build.mesh.tp;
  const DType wide = AccumulatorType(build.recipe.dtype);
  const int64_t width = logits.shape[2];
  const auto over_vocabulary = [&](Reduction reduction, const Tensor& x) {
    const Tensor own = build.New(".per_token", wide, targets.shape);
    build.Reduce(reduction, x, {2}, own);
    return build.AllReduce(own, tp.communicator, reduction);
  };
  const Tensor counts =
      build.Apply(Function::kNe, {targets, kIgnoredTarget}, DType::kBool);
  const Tensor wanted =
      build.Apply(Function::kWhere, {counts, targets, 0}, DType::kI64);
  const Tensor first = build.ValueOf(tp.member, width);
  const Tensor real = WithoutPadding(build, logits);
  const Tensor chosen =
      build.AllReduce(build.TakeOwn(real, wanted, first, build.spec.vocabulary),
                      tp.communicator);
  const Tensor largest = over_vocabulary(Reduction::kMax, real);
  const Tensor odds =
      build.Compute(".odds", wide, logits.shape,
                    {Function::kExp, {real - Unsqueeze(largest, 2)}});
  const Tensor sum = over_vocabulary(Reduction::kSum, odds);

  const Tensor share = build.Apply(Function::kWhere, {counts, weight, 0}, wide);
  const Tensor each = build.Compute(
      ".per_token", wide, targets.shape,
      share * (Pointwise(Function::kLog, {sum}) + (largest - chosen)));
  const Tensor own = build.Temporary(wide, {});
  build.Reduce(Reduction::kSum, each, {0, 1}, own);
  build.Map(Function::kAdd, {total, own}, total);

  // A vocabulary has at most 2^24 ids, which f32 holds exactly.
  const Tensor column = build.Count(width);
  const Pointwise is_target(Function::kEq,
                            {column + first, Unsqueeze(wanted, 2)});
  build.Enter("lm_head", "cross_entropy_backward", "grad");
  return build.Compute(
      "", logits.dtype, logits.shape,
      (odds / Unsqueeze(sum, 2) - is_target) * Unsqueeze(share, 2));
}

// Whether it casts or dequantises a frozen weight.
bool WidensWeight(const Graph& graph, const Node& node) {
  if (node.operands.empty()) return false;
  const Operand& result = node.operands.back();
  return result.access == Access::kWrite &&
         graph.storage(result.tensor.storage).role == BufferRole::kParameter;
}

// Such a copy would undo what its weight saves if it were kept, so each reader
// in the backward pass gets a new one.
std::vector<Node> WidenAgain(Graph& graph, std::span<const Node> forward,
                             std::vector<Node> backward) {
  std::map<StorageId, const Node*> makers;
  for (const Node& node : forward) {
    if (WidensWeight(graph, node))
      makers[node.operands.back().tensor.storage] = &node;
  }
  std::vector<Node> nodes;
  for (Node& node : backward) {
    for (Operand& operand : node.operands) {
      const auto maker = makers.find(operand.tensor.storage);
      if (!operand.present() || maker == makers.end()) continue;
      operand.tensor.storage =
          nodes.emplace_back(*maker->second).operands.back().tensor.storage =
              static_cast<StorageId>(graph.storages.size());
      graph.storages.push_back(Storage(graph.storage(maker->first)));
    }
    nodes.push_back(std::move(node));
  }
  return nodes;
}

// Selective checkpointing keeps what is expensive to compute again: attention,
// sums over ranks, and every other matrix product but the adapters'.
void DropFromLayer(const Graph& graph, std::span<const Node> layer,
                   Checkpointing policy, std::vector<const Node*>& dropped) {
  if (policy == Checkpointing::kNone) return;
  int products = 0;
  // The last node gives the next layer's input.
  for (const Node& node : layer.first(layer.size() - 1)) {
    if (WidensWeight(graph, node)) continue;
    const bool expensive = node.op == Op::kAttention ||
                           node.op == Op::kAllReduce ||
                           node.op == Op::kReduceScatter ||
                           (node.op == Op::kMatmul &&
                            !IsOfAdapter(graph, node) && products++ % 2 == 0);
    if (!expensive || policy == Checkpointing::kFull) dropped.push_back(&node);
  }
}

// What tensor-parallel ranks gather or sum on the way forward is saved for the
// way back, or overwritten by what is, like any other activation.
void CountAsActivations(Graph& graph, std::span<const Node> forward) {
  for (const Node& node : forward) {
    if (!Communicates(node.op)) continue;
    graph.storage(node.operands.back().tensor.storage).role =
        BufferRole::kActivation;
  }
}

// The padding token's row of each table of tokens gets no gradient.
void ZeroPaddingGradient(Graph& graph, std::vector<Node>& backward,
                         const Tensor& ids, int64_t padding_id) {
  NodeWriter out(graph, backward);
  for (Node& node : std::exchange(backward, {})) {
    if (node.op == Op::kScatter &&
        graph.origins[Index(node.origin)].module.starts_with(kEmbedding)) {
      out.set_origin(node.origin);
      Tensor& values = node.operands[ScatterOp::kValues].tensor;
      values = out.Compute(
          "", values.dtype, values.shape,
          Choose({Function::kEq, {Unsqueeze(ids, 2), padding_id}}, 0, values));
    }
    out.Append(std::move(node));
  }
}

// What all micro-batches of a step use.
struct StepValues {
  Positions positions;
  // The rows of all micro-batches, on the first and on the last stage.
  std::optional<Tensor> ids;
  std::optional<Tensor> targets;
  // Of the last stage; see AddLoss.
  Tensor target_weight;
  Tensor loss;
};

// The forward and backward pass of one micro-batch.
Microbatch WriteMicrobatch(Stage& stage, const StepValues& shared) {
  Graph& graph = stage.graph;
  Microbatch made{static_cast<StorageId>(graph.storages.size())};
  EntryPoint entry;
  DecoderBuilder build(
      stage, entry, SequenceTokens(stage.model->mesh, stage.model->recipe.seq));
  build.positions = shared.positions;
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

  made.units = MakeUnits(build);
  std::vector<StorageId> variables;
  for (const FsdpUnit& unit : made.units) {
    if (unit.frozen) continue;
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
  } else if (build.spec.padding_id && recipe.lora.rank == 0) {
    ZeroPaddingGradient(graph, derivative.nodes, *ids, *build.spec.padding_id);
  }

  std::vector<const Node*> dropped;
  for (size_t i = 0; i + 1 < bounds.size(); ++i) {
    DropFromLayer(graph, forward.subspan(bounds[i], bounds[i + 1] - bounds[i]),
                  recipe.checkpointing, dropped);
  }
  made.backward =
      RepeatDropped(graph, forward, dropped, std::move(derivative.nodes));
  made.backward = WidenAgain(graph, forward, std::move(made.backward));
  made.forward = std::move(entry.nodes);
  made.gradients = std::move(derivative.gradients);
  return made;
}

}  // namespace

void WriteTraining(Stage& stage, bool repeats) {
  const Recipe& recipe = stage.model->recipe;
  const Mesh& mesh = stage.model->mesh;
  Graph& graph = stage.graph;
  EntryPoint entry{.name = decoder_ports::kTrain};
  DecoderBuilder build(stage, entry, SequenceTokens(mesh, recipe.seq));
  if (recipe.lora.rank > 0) {
    graph.AddVariable({decoder_ports::kVocabulary, VariableKind::kCallScalar,
                       build.spec.vocabulary});
  }
  StepValues shared;
  if (stage.is_first())
    shared.ids =
        build.AddInput(decoder_ports::kInputIds, build.SequenceSplit());
  const Tensor settings =
      build.New(decoder_ports::kAdamW, DType::kF64,
                {decoder_ports::kAdamWElements}, BufferRole::kOptimizer);
  entry.inputs.push_back({decoder_ports::kAdamW, Write(settings)});
  // Last, so that the job's inputs have one order with and without a pipeline.
  if (stage.is_last())
    shared.targets =
        build.AddInput(decoder_ports::kTargets, build.SequenceSplit());

  const Tensor positions = build.SequencePositions();
  shared.positions = PositionsAt(build, positions);
  if (stage.is_last()) {
    build.Enter("loss", "cross_entropy");
    shared.targets = RealTargets(build, *shared.targets, positions);
    shared.target_weight = WeightOfTarget(build, *shared.targets);
    shared.loss = build.ToTensor(0, AccumulatorType(recipe.dtype));
  }
  const Microbatch microbatch = WriteMicrobatch(stage, shared);
  ShardedUnits units(build, microbatch.units, recipe.dtype, recipe.prefetch);
  WritePipeline(build, microbatch, units, recipe, stage.index, repeats);

  if (stage.is_last()) {
    build.Enter("loss", "cross_entropy");
    entry.outputs.push_back(
        {decoder_ports::kLoss, Read(SumOverTokens(build, shared.loss))});
  }
  WriteUpdate(build, settings, microbatch.units, units);
  graph.training = true;
  graph.entry_points.push_back(std::move(entry));
  graph.entry_points.push_back(ParametersEntry(stage, microbatch.units));
}

}  // namespace memplan::models

// The entry points of --mode train.

#include <utility>

#include "planner/models/entry_points.h"
#include "planner/models/train/adamw.h"
#include "planner/models/train/loss.h"
#include "planner/models/train/microbatch.h"
#include "planner/parallel/sequence.h"
#include "schema/decoder_ports.h"

namespace memplan::models {

void WriteTraining(const std::shared_ptr<const Model>& model, int64_t index,
                   bool repeats, Graph& graph) {
  const Recipe& recipe = model->recipe;
  const Mesh& mesh = model->mesh;
  TrainedParameters parameters(model);
  Stage stage{*model, index, graph, parameters};
  EntryPoint entry{.name = decoder_ports::kTrain};
  DecoderBuilder build(stage, entry, SequenceTokens(mesh, recipe.seq));
  StepValues shared;
  if (stage.is_first())
    shared.ids = build.AddInput(decoder_ports::kInputIds, SequenceSplit(mesh));
  const Tensor settings =
      build.New(decoder_ports::kAdamW, DType::kF64,
                {decoder_ports::kAdamWElements}, BufferRole::kOptimizer);
  entry.inputs.push_back({decoder_ports::kAdamW, Write(settings)});
  // Last, so that the job's inputs have one order with and without a pipeline.
  if (stage.is_last())
    shared.targets =
        build.AddInput(decoder_ports::kTargets, SequenceSplit(mesh));

  const Tensor positions = SequencePositions(build);
  shared.rotation = RotationAt(build, positions);
  if (stage.is_last()) {
    build.Enter("loss", "cross_entropy");
    shared.targets = RealTargets(build, *shared.targets, positions);
    shared.target_weight = WeightOfTarget(build, *shared.targets);
    shared.loss = build.ToTensor(0, AccumulatorType(recipe.dtype));
  }
  const Microbatch microbatch = WriteMicrobatch(stage, parameters, shared);
  ShardedUnits units(build, microbatch.units, recipe.dtype, recipe.prefetch);
  WritePipeline(build, microbatch, units,
                {.schedule = recipe.schedule,
                 .stage = index,
                 .microbatches = recipe.microbatches,
                 .repeats = repeats,
                 .reshard = recipe.reshard,
                 .sync_last = recipe.sync_last});

  if (stage.is_last()) {
    build.Enter("loss", "cross_entropy");
    entry.outputs.push_back(
        {decoder_ports::kLoss, Read(SumOverTokens(build, shared.loss))});
  }
  StepAdamW(build, settings, microbatch.units, [&](size_t i) {
    const FsdpUnit& unit = microbatch.units[i];
    // Both ends of the pipeline have a tied embedding, and must update it
    // alike.
    if (model->spec.tied_embeddings && recipe.pp > 1 && unit.name == kEmbedding)
      units.AddGradientOfStage(i, stage.is_first() ? -1 : 1);
    return units.Gradient(i);
  });
  graph.training = true;
  graph.entry_points.push_back(std::move(entry));
  graph.entry_points.push_back(ParametersEntry(mesh, microbatch.units));
}

}  // namespace memplan::models

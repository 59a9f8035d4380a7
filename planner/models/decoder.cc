#include "planner/models/decoder.h"

#include <utility>

#include "planner/models/inference.h"
#include "planner/models/train/step.h"
#include "planner/parallel/collectives.h"
#include "planner/parallel/streams.h"
#include "schema/digest.h"

namespace memplan::hf {
namespace {

// Of what the model computes and how its ranks divide it, not of how we build
// it.
uint64_t FingerprintOf(const Model& model, int64_t stage) {
  const Config& c = model.config;
  const Recipe& r = model.recipe;
  const auto list = [](const auto& values) {
    return llvm::make_range(values.begin(), values.end());
  };
  std::string facts = Format(
      "{0} {1} {2} {3} {4} {5} {6:e9} {7} {8} {9} {10} {11} {12} [{13}]",
      c.vocabulary, c.hidden, c.intermediate, c.heads, c.kv_heads, c.head_size,
      c.norm_epsilon, static_cast<int>(c.activation), c.tied_embeddings,
      c.qkv_bias, c.output_bias, c.mlp_bias, c.head_norms, list(c.windows));
  facts += Format(" {0} {1:e9} {2:e9} {3} {4:e9} {5:e9} {6:e9} {7:e9} {8:e6}",
                  c.rope.type, c.rope.theta, c.rope.factor,
                  c.rope.original_positions, c.rope.low_frequency_factor,
                  c.rope.high_frequency_factor, c.rope.beta_fast,
                  c.rope.beta_slow, c.rope.magnitude);
  facts += Format(
      " {0} {1} {2} {3} {4} {5} {6} {7} {8} {9} {10} {11} {12} [{13}] {14}",
      static_cast<int>(r.mode), r.batch, r.seq, static_cast<int>(r.dtype),
      r.last_logits, r.prefill_chunk, static_cast<int>(r.weight_dtype),
      static_cast<int>(r.kv_dtype), r.tp, r.sequence_parallel, r.cp, r.dp,
      r.lanes, list(r.stage_layers), stage);
  for (const auto* method : {&r.quantization, &r.kv_quantization}) {
    const Quantization q = method->value_or(Quantization());
    facts += Format(" {0} {1} {2} {3}", q.method, q.bits, q.block_rows,
                    q.block_columns);
  }
  if (r.mode == Mode::kDecode && c.decode_windows != c.windows) {
    facts += Format(" [{0}]", list(c.decode_windows));
  }
  if (r.mode == Mode::kTrain) {
    facts +=
        Format(" {0} {1} {2} {3} {4} {5} {6} {7}", r.fsdp, r.microbatches,
               static_cast<int>(r.schedule), static_cast<int>(r.checkpointing),
               r.reshard, r.sync_last, r.prefetch, c.padding_id.value_or(-1));
  }
  Digest digest;
  digest.AddBytes(facts);
  return digest.value();
}

Graph BuildStage(const std::shared_ptr<const Model>& model, int64_t index,
                 bool repeats) {
  const Mesh& mesh = model->mesh;
  Graph graph = mesh.blank();
  FrozenParameters parameters(model);
  Stage stage(*model, index, graph, parameters);
  if (model->recipe.mode == Mode::kTrain) {
    WriteTraining(model, index, repeats, graph);
  } else if (model->recipe.mode == Mode::kForward) {
    graph.entry_points.push_back(WriteForward(stage));
  } else {
    graph.entry_points.push_back(WritePrefill(stage));
    graph.entry_points.push_back(WriteDecode(stage));
  }
  graph.fingerprint = FingerprintOf(*model, index);
  graph = ExpandRings(std::move(graph), mesh.ring, kRingStream);
  return JoinStreams(NestCollectives(std::move(graph), mesh.members()));
}

// Those of all stages of a training step, from two short steps. Refuses a step
// that is too long before it is written.
int64_t CountTrainingSteps(const Model& model) {
  // A plan holds 2 GiB.
  constexpr int64_t kMostStepsInPlan = 8'000'000;
  const Recipe& recipe = model.recipe;
  const auto steps_with = [&](int64_t microbatches, int64_t stage) {
    const auto shorter = std::make_shared<Model>(model);
    shorter->recipe.microbatches = microbatches;
    return std::ssize(
        BuildStage(shorter, stage, /*repeats=*/false).entry_points[0].nodes);
  };
  int64_t total = 0;
  for (int64_t stage = 0; stage < recipe.pp; ++stage) {
    const int64_t of_two = steps_with(2, stage);
    const int64_t steps =
        of_two + (steps_with(3, stage) - of_two) * (recipe.microbatches - 2);
    total += steps;
    if (steps > kMaxWrittenNodes) {
      Refuse(
          "a rank would take {0:N} steps, which is more than {1:N}; raise "
          "--pp, "
          "or lower --cp or --microbatches",
          steps, kMaxWrittenNodes);
    }
    if (total > kMostStepsInPlan) {
      Refuse(
          "the stages would take more than {0:N} steps together; lower --cp or "
          "--microbatches",
          kMostStepsInPlan);
    }
  }
  return total;
}

}  // namespace

llvm::Expected<Job> BuildDecoder(const Config& config, const Recipe& recipe,
                                 std::shared_ptr<Checkpoint> checkpoint,
                                 bool may_repeat) {
  const auto model = std::make_shared<const Model>(
      Model{config, recipe, Mesh(config, recipe), std::move(checkpoint)});
  Job job = model->mesh.MakeJob();
  try {
    // With few micro-batches, counting costs as much as writing. Placing every
    // one can save a little, so that is done while it is cheap.
    constexpr int64_t kFewMicrobatches = 16;
    constexpr int64_t kMostStepsToPlace = 100'000;
    const bool is_long = recipe.microbatches > kFewMicrobatches &&
                         CountTrainingSteps(*model) > kMostStepsToPlace;
    for (int64_t index = 0; index < recipe.pp; ++index)
      job.programs.push_back(BuildStage(model, index, may_repeat && is_long));
  } catch (const Refusal& refusal) {
    return BadInput("{0}", refusal.what());
  }
  return job;
}

}  // namespace memplan::hf

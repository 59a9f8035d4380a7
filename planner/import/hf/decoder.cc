#include "planner/import/hf/decoder.h"

#include <utility>

#include "planner/import/hf/inference.h"
#include "planner/import/hf/train/step.h"
#include "planner/transform/distribute/collectives.h"
#include "planner/transform/distribute/streams.h"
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

Graph BuildStage(const std::shared_ptr<const Model>& model, int64_t index) {
  const Mesh& mesh = model->mesh;
  Graph graph = mesh.blank();
  FrozenParameters parameters(model);
  Stage stage(*model, index, graph, parameters);
  if (model->recipe.mode == Mode::kTrain) {
    WriteTraining(model, index, graph);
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

}  // namespace

llvm::Expected<Job> BuildDecoder(const Config& config, const Recipe& recipe,
                                 std::shared_ptr<Checkpoint> checkpoint) {
  const auto model = std::make_shared<const Model>(
      Model{config, recipe, Mesh(config, recipe), std::move(checkpoint)});
  Job job = model->mesh.MakeJob();
  try {
    for (int64_t index = 0; index < recipe.pp; ++index)
      job.programs.push_back(BuildStage(model, index));
  } catch (const Refusal& refusal) {
    return BadInput("{0}", refusal.what());
  }
  return job;
}

}  // namespace memplan::hf

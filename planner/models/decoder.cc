#include "planner/models/decoder.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "planner/models/decoder_builder.h"
#include "planner/models/facts.h"
#include "planner/parallel/collectives.h"
#include "planner/parallel/rings.h"
#include "planner/parallel/streams.h"
#include "schema/support/digest.h"

namespace memplan::models {
namespace {

// Baselines hold fingerprints, so the facts of a pair of mechanisms never
// change.
std::string FactsOf(const Attention& a, const Mlp& mlp, const DecoderSpec& c) {
  return Format("{0} {1} {2} {3} {4} {5} {6:e9} {7} {8} {9} {10} {11} {12}",
                c.vocabulary, c.hidden, mlp.intermediate, a.heads, a.kv_heads,
                a.head_size, c.norm.epsilon,
                static_cast<int>(mlp.activation.function), c.tied_embeddings,
                a.qkv_bias, a.output_bias, mlp.biased,
                a.qk_norm != QkNorm::kNone) +
         a.OptionFacts() + mlp.OptionFacts();
}

std::string FactsOf(const auto& mixer, const auto& feed_forward,
                    const DecoderSpec& c) {
  return Format("{0} {1} {2:e9} {3}{4}{5}", c.vocabulary, c.hidden,
                c.norm.epsilon, c.tied_embeddings, mixer.Facts(),
                feed_forward.Facts());
}

// Of what lies around the blocks.
std::string FrameFacts(const DecoderSpec& c) {
  return c.norm.Facts() + (c.layer_inputs ? c.layer_inputs->Facts() : "") +
         Fact("learned_positions", c.learned_positions) +
         Fact("embedding_multiplier", c.embedding_multiplier, 1) +
         Fact("residual_multiplier", c.residual_multiplier, 1) +
         Fact("logits_multiplier", c.logits_multiplier, 1) +
         Fact("logits_cap", c.logits_cap) +
         Fact("layer_scalars", c.layer_scalars);
}

// Of what the model computes and how its ranks divide it, not of how we build
// it.
uint64_t FingerprintOf(const Model& model, int64_t stage) {
  const DecoderSpec& c = model.spec;
  const Recipe& r = model.recipe;
  const auto list = [](const auto& values) {
    return llvm::make_range(values.begin(), values.end());
  };
  std::string facts;
  std::string first;
  std::vector<int64_t> windows;
  std::vector<int64_t> decode_windows;
  for (const LayerSpec& layer : c.layers) {
    std::string own =
        std::visit([&](const auto&... blocks) { return FactsOf(blocks..., c); },
                   layer.mixer, layer.feed_forward);
    own += layer.norms.mixer.Facts() + layer.norms.feed_forward.Facts();
    const auto* const attention = std::get_if<Attention>(&layer.mixer);
    if (attention != nullptr && attention->rope) {
      const int64_t turned = c.ropes[*attention->rope].features;
      own += Fact("still", static_cast<double>(attention->head_size - turned));
    }
    if (const auto* const state = std::get_if<RecurrentState>(&layer.cache))
      own += Format(" state {0}", static_cast<int>(state->dtype));
    if (facts.empty()) facts = first = own;
    if (own != first)
      facts += Format(" {0}: {1}", &layer - c.layers.data(), own);
    if (attention != nullptr) {
      windows.push_back(attention->window);
      decode_windows.push_back(attention->decode_window);
    }
  }
  facts += Format(" [{0}]", list(windows));
  for (const Rope& rope : c.ropes) facts += rope.Facts();
  facts += FrameFacts(c);
  facts += Format(
      " {0} {1} {2} {3} {4} {5} {6} {7} {8} {9} {10} {11} {12} [{13}] {14}",
      static_cast<int>(r.mode), r.batch, r.seq, static_cast<int>(r.dtype),
      r.last_logits, r.prefill_chunk, static_cast<int>(r.weight_dtype),
      static_cast<int>(r.kv_dtype), r.tp, r.sequence_parallel, r.cp, r.dp,
      r.lanes, list(r.stage_layers), stage);
  facts += r.quantization.value_or(QuantizedWeights()).Facts() +
           r.kv_quantization.value_or(Quantization()).Facts();
  if (r.mode == Mode::kDecode && decode_windows != windows) {
    facts += Format(" [{0}]", list(decode_windows));
  }
  if (r.mode == Mode::kTrain) {
    facts +=
        Format(" {0} {1} {2} {3} {4} {5} {6} {7}", r.fsdp, r.microbatches,
               static_cast<int>(r.schedule), static_cast<int>(r.checkpointing),
               r.reshard, r.sync_last, r.prefetch, c.padding_id.value_or(-1));
    facts += r.lora.Facts() + Fact("max_grad_norm", r.max_grad_norm) +
             Fact("moments", static_cast<int>(r.moments));
  }
  if (r.ep > 1) facts += Format(" ep {0}", r.ep);
  if (r.tower_bytes > 0) facts += Format(" towers {0}", r.tower_bytes);
  Digest digest;
  digest.AddBytes(facts);
  return digest.value();
}

Mesh MeshOf(const DecoderSpec& spec, const Recipe& recipe) {
  int64_t kv_heads = recipe.tp;
  for (const LayerSpec& layer : spec.layers) {
    if (const auto counts = layer.Heads())
      kv_heads = std::min(kv_heads, counts->shared);
  }
  return Mesh(
      {.sizes = {recipe.pp, recipe.dp, recipe.fsdp, recipe.cp, recipe.tp},
       .kv_heads = kv_heads,
       .expert_sets = std::max<int64_t>(recipe.ep, 1),
       .sequence_parallel = recipe.sequence_parallel,
       .ring_attention = recipe.mode != Mode::kDecode,
       .training = recipe.mode == Mode::kTrain});
}

Graph BuildStage(const std::shared_ptr<const Model>& model, int64_t index,
                 bool repeats) {
  const Mesh& mesh = model->mesh;
  Graph graph = mesh.blank();
  Stage stage{model, index, graph};
  if (model->recipe.mode == Mode::kTrain) {
    WriteTraining(stage, repeats);
  } else {
    WriteInference(stage);
  }
  if (stage.is_first() && model->recipe.tower_bytes > 0)
    graph.idle_weights.push_back({"towers", model->recipe.tower_bytes});
  graph.fingerprint = FingerprintOf(*model, index);
  graph = ExpandRings(std::move(graph), mesh);
  return JoinStreams(NestCollectives(std::move(graph), mesh));
}

// Those of all stages of a training step, from two short steps. Refuses a step
// that is too long before it is written.
int64_t CountTrainingSteps(const Model& model) {
  // A plan holds 2 GiB.
  constexpr int64_t kMaxStepsInPlan = 8'000'000;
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
          "--pp, or lower --cp or --microbatches",
          steps, kMaxWrittenNodes);
    }
    if (total > kMaxStepsInPlan) {
      Refuse(
          "the stages would take more than {0:N} steps together; lower --cp or "
          "--microbatches",
          kMaxStepsInPlan);
    }
  }
  return total;
}

}  // namespace

llvm::Expected<Job> BuildDecoder(
    const DecoderSpec& spec, const Recipe& recipe,
    std::shared_ptr<WeightSource> weights, bool may_repeat,
    llvm::function_ref<void(Graph&)> on_built) try {
  const auto model = std::make_shared<const Model>(
      Model{spec, recipe, MeshOf(spec, recipe), std::move(weights)});
  Job job = model->mesh.MakeJob();
  // With few micro-batches, counting costs as much as writing. Placing every
  // one can save a little, so that is done while it is cheap.
  constexpr int64_t kFewMicrobatches = 16;
  constexpr int64_t kMaxStepsToPlace = 100'000;
  const bool is_long = !recipe.abridged &&
                       recipe.microbatches > kFewMicrobatches &&
                       CountTrainingSteps(*model) > kMaxStepsToPlace;
  for (int64_t index = 0; index < recipe.pp; ++index) {
    job.programs.push_back(BuildStage(model, index, may_repeat && is_long));
    if (on_built) on_built(job.programs.back());
  }
  return job;
} catch (const Refusal& refusal) {
  return BadInput("{0}", refusal.what());
}

}  // namespace memplan::models

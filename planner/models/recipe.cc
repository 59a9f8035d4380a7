#include "planner/models/recipe.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>
#include <utility>
#include <variant>

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"
#include "planner/models/setting_reader.h"
#include "schema/limits.h"

namespace memplan::models {
namespace {

// In the order of Mode.
constexpr const char* kModeNames = "forward or decode or train";

constexpr unsigned ModeBit(Mode mode) {
  return 1U << static_cast<unsigned>(mode);
}
constexpr unsigned kInEveryMode = ~0U;
constexpr unsigned kInDecode = ModeBit(Mode::kDecode);
constexpr unsigned kInTraining = ModeBit(Mode::kTrain);
constexpr unsigned kInInference = ~kInTraining;

std::string ResolveSeq(const SettingReader& in) {
  const int64_t trained = in.spec.max_positions;
  std::string value = in.Count(in.recipe.seq, trained, kMaxPositions);
  if (in.spec.learned_positions && in.recipe.seq > trained) {
    Refuse("--seq {0} is more than the {1} positions that have an embedding",
           value, trained);
  }
  if (in.recipe.seq > in.spec.LongestSequence()) {
    in.recipe.notes.push_back(
        Format("--seq {0} is more than the {1:N} tokens that the model is made "
               "for.",
               value, in.spec.LongestSequence()));
  }
  if (!in.text) {
    in.recipe.notes.push_back(
        Format("--seq is not given, so this is for the config's "
               "max_position_embeddings, {0:N} tokens.",
               trained));
  }
  return value;
}

std::string ResolveComputeType(const SettingReader& in) {
  // MXFP4's kernels compute in bf16, and its configs do not say so.
  const bool is_mxfp4 =
      in.spec.quantization && in.spec.quantization->method == "mxfp4";
  const DType unnamed = is_mxfp4 ? DType::kBF16 : DType::kF32;
  if (!in.text && !in.spec.dtype) {
    in.recipe.notes.push_back(Format(
        "The config names no dtype, so this is for {0}; --dtype sets another.",
        is_mxfp4 ? "bf16" : "f32"));
  }
  std::string value =
      in.FloatType(in.recipe.dtype, in.spec.dtype.value_or(unnamed),
                   "bf16, f16, f32 or f64; --weight-dtype and --kv-dtype take "
                   "fewer bits");
  in.recipe.weight_dtype = in.recipe.kv_dtype = in.recipe.dtype;
  if (in.recipe.mode == Mode::kTrain && in.recipe.dtype == DType::kF16) {
    in.recipe.notes.emplace_back(
        "The loss is not scaled, so small gradients vanish in f16; --dtype "
        "bf16 needs the same memory.");
  }
  return value;
}

std::string ResolvePrefillChunk(const SettingReader& in) {
  constexpr int64_t kByDefault = 512;
  int64_t& chunk = in.recipe.prefill_chunk;
  in.Count(chunk, kByDefault, kMaxPositions);
  chunk = std::min(chunk, in.recipe.seq);
  return std::to_string(chunk);
}

// Every weight is trained, so all have the type that is computed with.
std::string ResolveTrainedType(const SettingReader& in) {
  const std::string dtype(DTypeName(in.recipe.dtype));
  if (in.text && FloatTypeNamed(*in.text) != in.recipe.dtype) {
    Refuse(
        "--weight-dtype {0} is not the --dtype, {1}, in which --mode train "
        "trains all weights; --lora-rank freezes them",
        *in.text, dtype);
  }
  if (!in.spec.quantization) return in.text ? dtype : "";
  const std::string& method = in.spec.quantization->method;
  // Makers release their only weights in these, and trainers widen them.
  if (!in.text && method != "fp8" && method != "mxfp4") {
    Refuse(
        "--mode train cannot train {0} weights; give --weight-dtype {1} to "
        "plan the full ones, or --lora-rank for adapters over these",
        method, dtype);
  }
  in.recipe.notes.push_back(
      Format("The config's {0} weights are trained as full ones, in {1}.",
             method, dtype));
  return dtype;
}

std::string ResolveWeightType(const SettingReader& in) {
  Recipe& recipe = in.recipe;
  if (recipe.mode == Mode::kTrain && recipe.lora.rank == 0)
    return ResolveTrainedType(in);
  if (in.Keeps(in.spec.quantization)) {
    recipe.quantization = in.spec.quantization;
    return recipe.quantization->method;
  }
  const auto scheme =
      QuantizationNamed(in.text.value_or(""), /*of_weights=*/true);
  if (!scheme) {
    return in.FloatType(
        recipe.weight_dtype, recipe.dtype,
        "bf16, f16, f32, f64, int8, int4, fp8, nf4, mxfp4 or nvfp4");
  }
  recipe.quantization =
      QuantizedWeights::OfLinearLayers(*scheme, ParameterShapes(in.spec));
  const int64_t group = scheme->block_columns;
  recipe.notes.push_back(Format(
      "{0} weights are sized with {1} {2:F0}-bit scale for each {3}; "
      "embeddings, lm_head and norms stay {4}.",
      scheme->method, scheme->scale_bits == 8 ? "an" : "a", scheme->scale_bits,
      group > 0 ? Format("group of {0}", group) : "row",
      std::string(DTypeName(recipe.weight_dtype))));
  if (scheme->method == "nf4" && in.spec.RoutedExperts() > 0) {
    recipe.notes.emplace_back(
        "As in transformers, nf4 leaves the routed experts as they are; "
        "--weight-dtype int4 quantises them too.");
  }
  return scheme->method;
}

std::string ResolveCacheType(const SettingReader& in) {
  Recipe& recipe = in.recipe;
  if (in.Keeps(in.spec.kv_quantization)) {
    recipe.kv_quantization = in.spec.kv_quantization;
    return recipe.kv_quantization->method;
  }
  recipe.kv_quantization =
      QuantizationNamed(in.text.value_or(""), /*of_weights=*/false);
  if (!recipe.kv_quantization) {
    return in.FloatType(recipe.kv_dtype, recipe.dtype,
                        "bf16, f16, f32, f64, int8, int4 or fp8");
  }
  recipe.notes.push_back(Format(
      "The {0} cache is sized with a 16-bit scale for each token and head.",
      recipe.kv_quantization->method));
  return recipe.kv_quantization->method;
}

std::string ResolveTextOnly(const SettingReader& in) {
  bool text_only = false;
  std::string value = in.Choice(text_only);
  const std::optional<Towers>& towers = in.spec.towers;
  if (!towers) return in.text ? value : "";
  if (text_only) return value;
  Recipe& recipe = in.recipe;
  // A flag that replaces the checkpoint's quantisation does so for them too.
  const bool packed =
      towers->packed_bytes > 0 && recipe.quantization && in.spec.quantization &&
      recipe.quantization->method == in.spec.quantization->method;
  if (!packed && !towers->uncounted.empty())
    Refuse("{0}; --text-only plans the decoder alone", towers->uncounted);
  recipe.tower_bytes = packed
                           ? towers->packed_bytes
                           : towers->values * ElementBytes(recipe.weight_dtype);
  if (recipe.tower_bytes == 0) return value;
  recipe.notes.push_back(Format(
      "The weights include {0:N} bytes of{1} towers for images or sound{2}, "
      "whole on each rank of the first stage. Their activations are not "
      "planned, so leave room with --reserve; --text-only leaves them out.",
      recipe.tower_bytes, recipe.mode == Mode::kTrain ? " frozen" : "",
      towers->by_default && !packed ? ", in transformers' default sizes" : ""));
  return value;
}

std::string ResolveLoraRank(const SettingReader& in) {
  constexpr int64_t kMaxRank = 4096;
  return in.text ? in.Count(in.recipe.lora.rank, 0, kMaxRank) : "";
}

bool HasAdapters(const SettingReader& in) {
  if (in.text && in.recipe.lora.rank == 0)
    Refuse("--{0} is for adapters; give --lora-rank too", in.name);
  return in.recipe.lora.rank > 0;
}

std::string ResolveLoraAlpha(const SettingReader& in) {
  constexpr double kOfPeft = 8;
  if (!HasAdapters(in)) return "";
  return in.Positive(in.recipe.lora.alpha = kOfPeft);
}

std::string ResolveLoraTargets(const SettingReader& in) {
  if (!HasAdapters(in) || !in.text) return "";
  std::set<std::string> names;
  for (const llvm::StringRef name : llvm::split(*in.text, ',')) {
    if (name.trim().empty())
      in.RefuseAsNot("a list of modules' names, such as q_proj,v_proj");
    names.insert(name.trim().str());
  }
  in.recipe.lora.targets.assign(names.begin(), names.end());
  return llvm::join(names, ",");
}

std::string ResolveMoments(const SettingReader& in) {
  if (!in.text) return "";
  if (in.recipe.dtype == DType::kF64)
    Refuse("--optimizer-dtype is not for --dtype f64, whose moments are f64");
  return in.Choice(in.recipe.moments);
}

template <auto kMember, int64_t kMax, int64_t kLeast = 1>
std::string ResolveCount(const SettingReader& in) {
  return in.Count(in.recipe.*kMember, 1, kMax, kLeast);
}

template <auto kMember>
std::string ResolveChoice(const SettingReader& in) {
  return in.Choice(in.recipe.*kMember);
}

struct SettingRule {
  const char* name;
  unsigned modes;
  // Gives no text for a setting that is not in use, which is not recorded.
  std::string (*resolve)(const SettingReader&);
  const char* words = nullptr;
};

// In the order in which they are resolved and shown. Their flags and help are
// in planner/driver/option_table.cc.
constexpr SettingRule kSettingRules[] = {
    {"mode", kInEveryMode, ResolveChoice<&Recipe::mode>, kModeNames},
    {"batch", kInEveryMode, ResolveCount<&Recipe::batch, 1 << 24>},
    {"seq", kInEveryMode, ResolveSeq},
    {"dtype", kInEveryMode, ResolveComputeType},
    {"logits", kInInference,
     [](const SettingReader& in) {
       in.recipe.last_logits = in.recipe.mode == Mode::kDecode;
       return in.Choice(in.recipe.last_logits);
     },
     "all or last"},
    {"prefill-chunk", kInDecode, ResolvePrefillChunk},
    {"lora-rank", kInTraining, ResolveLoraRank},
    {"lora-alpha", kInTraining, ResolveLoraAlpha},
    {"lora-targets", kInTraining, ResolveLoraTargets},
    {"weight-dtype", kInEveryMode, ResolveWeightType},
    {"kv-dtype", kInDecode, ResolveCacheType},
    {"text-only", kInEveryMode, ResolveTextOnly, "false or true"},
    {"tp", kInEveryMode, ResolveTensorParallel},
    {"sequence-parallel", kInEveryMode, ResolveSequenceParallel,
     "false or true"},
    {"cp", kInEveryMode, ResolveCount<&Recipe::cp, kMaxRing>},
    {"pp", kInEveryMode, ResolvePipeline},
    {"stage-layers", kInEveryMode, ResolveStageLayers},
    {"dp", kInEveryMode, ResolveCount<&Recipe::dp, kMaxWorldSize>},
    {"lanes", kInDecode, ResolveCount<&Recipe::lanes, 4096>},
    {"fsdp", kInTraining, ResolveCount<&Recipe::fsdp, kMaxWorldSize>},
    {"ep", kInEveryMode, ResolveExpertSets},
    {"microbatches", kInTraining,
     [](const SettingReader& in) {
       return in.Count(in.recipe.microbatches, in.recipe.pp, kMaxMicrobatches);
     }},
    {"schedule", kInTraining, ResolveChoice<&Recipe::schedule>,
     "1f1b or gpipe"},
    {"checkpoint", kInTraining, ResolveChoice<&Recipe::checkpointing>,
     "none or selective or full"},
    {"reshard", kInTraining, ResolveChoice<&Recipe::reshard>, "off or on"},
    {"grad-sync", kInTraining, ResolveChoice<&Recipe::sync_last>,
     "every or last"},
    {"prefetch", kInTraining, ResolveCount<&Recipe::prefetch, 16, 0>},
    {"clip-grad-norm", kInTraining,
     [](const SettingReader& in) {
       return in.text ? in.Positive(in.recipe.max_grad_norm) : "";
     }},
    {"optimizer-dtype", kInTraining, ResolveMoments, "f32 or bf16 or int8"},
};

[[noreturn]] void RefuseInThisMode(const SettingRule& rule, Mode mode) {
  const auto names = Alternatives(kModeNames);
  std::vector<llvm::StringRef> modes;
  for (size_t i = 0; i < names.size(); ++i) {
    if ((rule.modes >> i & 1) != 0) modes.push_back(names[i]);
  }
  Refuse(
      "--{0} is for --mode {1}, not {2}; leave it out, or if a baseline has "
      "it, start a new one",
      rule.name, llvm::join(modes, " or "), names[static_cast<size_t>(mode)]);
}

void CheckRecipeSize(const DecoderSpec& spec, const Recipe& recipe) {
  const int64_t replicas = recipe.dp * recipe.fsdp;
  const int64_t ranks = recipe.pp * recipe.cp * recipe.tp;
  if (std::cmp_greater(ranks, kMaxWorldSize / replicas)) {
    Refuse(
        "--pp {0}, --dp {1}, --fsdp {2}, --cp {3} and --tp {4} make {5:F0} "
        "ranks, past the limit of {6}",
        recipe.pp, recipe.dp, recipe.fsdp, recipe.cp, recipe.tp,
        static_cast<double>(ranks) * static_cast<double>(replicas),
        kMaxWorldSize);
  }
  // Bounds every tensor, and all the caches together, with their padding.
  const __int128 tokens = __int128{recipe.batch} * replicas * recipe.lanes *
                          recipe.microbatches *
                          (recipe.seq + 2 * recipe.cp * recipe.tp);
  const auto width_of = [](const auto& block) { return block.Width(); };
  int64_t widest = spec.vocabulary;
  if (spec.layer_inputs) {
    widest = std::max({widest, spec.layer_inputs->vocabulary,
                       std::ssize(spec.layers) * spec.layer_inputs->width});
  }
  int64_t cached = 0;
  for (const LayerSpec& layer : spec.layers) {
    const int64_t mixed = std::visit(width_of, layer.mixer);
    widest =
        std::max({widest, mixed, std::visit(width_of, layer.feed_forward)});
    cached += 2 * mixed;
  }
  const int64_t width = std::max({widest, spec.hidden, cached});
  // A step may view a matrix once for each token of a call.
  const __int128 products =
      __int128{recipe.batch} * spec.hidden *
      ((recipe.mode == Mode::kDecode ? recipe.prefill_chunk : recipe.seq) +
       2 * recipe.cp * recipe.tp) *
      widest;
  if (tokens * width > kMaxBytes / 64 || products > kMaxBytes) {
    Refuse(
        "--batch {0}, --seq {1}, --lanes {2} and --dp {3} make tensors too "
        "large to count in 64 bits; lower one of them",
        recipe.batch, recipe.seq, recipe.lanes, recipe.dp);
  }
}

}  // namespace

std::string ShortestText(double value) {
  std::array<char, 32> text{};
  return {text.data(),
          std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

std::optional<DType> FloatTypeNamed(llvm::StringRef name) {
  const std::string lower = name.lower();
  llvm::StringRef bare = lower;
  bare.consume_front("torch.");
  return llvm::StringSwitch<std::optional<DType>>(bare)
      .Cases("bf16", "bfloat16", DType::kBF16)
      .Cases("f16", "fp16", "float16", "half", DType::kF16)
      .Cases("f32", "fp32", "float32", "float", DType::kF32)
      .Cases("f64", "fp64", "float64", "double", DType::kF64)
      .Default(std::nullopt);
}

llvm::Expected<Recipe> ResolveRecipe(const DecoderSpec& spec,
                                     const Settings& settings) try {
  Recipe recipe;
  Settings left = settings;
  for (const SettingRule& rule : kSettingRules) {
    SettingReader reader{spec, recipe, rule.name, rule.words};
    if (const auto given = left.extract(rule.name)) {
      reader.text = llvm::StringRef(given.mapped()).trim().lower();
    }
    if ((rule.modes & ModeBit(recipe.mode)) != 0) {
      std::string value = rule.resolve(reader);
      if (value.empty()) continue;
      recipe.resolved.push_back({.name = rule.name,
                                 .value = std::move(value),
                                 .given = reader.text.has_value()});
    } else if (reader.text) {
      RefuseInThisMode(rule, recipe.mode);
    }
  }
  if (!left.empty()) {
    Refuse("this version of memplan has no flag --{0}", left.begin()->first);
  }
  if (recipe.mode == Mode::kTrain && !spec.untrainable.empty())
    Refuse("{0}", spec.untrainable);
  if (recipe.mode == Mode::kTrain && spec.layer_inputs && recipe.pp > 1) {
    Refuse(
        "--mode train cannot pass per-layer embeddings down a pipeline; leave "
        "out --pp");
  }
  if (spec.HasRecurrentState() &&
      (recipe.mode == Mode::kTrain || recipe.cp > 1)) {
    Refuse(
        "{0} is not built for layers with a recurrent state (delta nets and "
        "Mamba)",
        recipe.mode == Mode::kTrain ? "--mode train" : "--cp");
  }
  CheckRecipeSize(spec, recipe);
  return recipe;
} catch (const Refusal& refusal) {
  return BadInput("{0}", refusal.what());
}

}  // namespace memplan::models

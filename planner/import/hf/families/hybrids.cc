// Families with recurrent mixers.
#include <initializer_list>
#include <utility>

#include "planner/import/hf/experts_config.h"
#include "planner/import/hf/family_reader.h"
#include "planner/models/recipe.h"
#include "schema/ops/state_depth.h"

namespace memplan::hf {
namespace {

using models::DeltaNet;
using models::Experts;
using models::Mamba;

// What a layer has, by its names in a list and its letter in a pattern.
enum class BlockKind : uint8_t { kRecurrent, kAttention, kMlp, kExperts };

struct BlockName {
  const char* name;
  const char* older_name;
  char letter;
};

// In the order of BlockKind.
constexpr BlockName kBlockNames[] = {{"linear_attention", "mamba", 'M'},
                                     {"full_attention", "attention", '*'},
                                     {"mlp", "mlp", '-'},
                                     {"moe", "moe", 'E'}};

// The family has the kinds up to `last`.
std::vector<BlockKind> KindsNamed(const std::vector<JsonField>& names,
                                  BlockKind last) {
  const auto known =
      std::span(kBlockNames).first(static_cast<size_t>(last) + 1);
  std::vector<BlockKind> kinds;
  for (const JsonField& field : names) {
    const auto found = llvm::find_if(known, [&](const BlockName& block) {
      return field.Text() == block.name || field.Text() == block.older_name;
    });
    if (found == known.end()) {
      field.Reject(Format("not {0:$[ or ]}", llvm::map_range(known, [](auto b) {
                            return b.name;
                          })));
    }
    kinds.push_back(static_cast<BlockKind>(found - known.begin()));
  }
  return kinds;
}

// transformers keeps the state in f32, and servers in the type under `key`.
models::RecurrentState ReadStateType(FamilyReader& in, const char* key) {
  const std::optional<JsonField> field = in.root.Find(key);
  if (!field || field->Text() == "auto") return {};
  const std::optional<DType> dtype = models::FloatTypeNamed(field->Text());
  if (!dtype) field->Reject("not float32, bfloat16 or float16");
  return {*dtype};
}

struct RecurrentKeys {
  const char* heads;
  const char* groups;
  const char* key_size;
  const char* taps;
  const char* activation = "hidden_act";
};

models::RecurrentMixer ReadRecurrent(FamilyReader& in,
                                     const RecurrentKeys& keys,
                                     int64_t value_size) {
  const models::RecurrentMixer mixer{
      .heads = in.Size(keys.heads),
      .groups = in.Size(keys.groups),
      .key_size = in.Size(keys.key_size, kMaxStateDepth),
      .value_size = value_size,
      .taps = in.Size(keys.taps, models::kMaxTaps),
      .activation = in.ReadActivation(keys.activation)};
  if (mixer.heads % mixer.groups != 0) {
    Refuse("'{0}' ({1}) is not a multiple of '{2}' ({3})", keys.heads,
           mixer.heads, keys.groups, mixer.groups);
  }
  if (mixer.Width() > models::kMaxWidth) {
    Refuse("the heads of '{0}' and '{1}' have more than {2} features",
           keys.heads, keys.groups, models::kMaxWidth);
  }
  return mixer;
}

// `letters` name the parts of the mixer's module `part`_x, in their order.
void FuseParts(FamilyReader& in, const char* whole, const char* part,
               llvm::StringRef letters, int64_t groups = 1) {
  std::vector<std::string> parts;
  for (const char letter : letters)
    parts.push_back(Format("linear_attn.{0}_{1}", part, letter));
  in.config.saved.Fuse(Format("linear_attn.{0}", whole), std::move(parts),
                       groups);
}

// Adds the layers of Qwen3-Next or Qwen 3.5, and gives the key heads.
int64_t ReadDeltaLayers(FamilyReader& in,
                        const std::vector<models::FeedForward>& blocks) {
  in.config.norm.offset = true;
  models::Attention attention = in.Biased(
      in.ReadAttention({.partial = true}, /*nullable_head_size=*/false));
  attention.qk_norm = models::QkNorm::kEachHead;
  attention.gated = true;
  const DeltaNet net{
      ReadRecurrent(in,
                    {"linear_num_value_heads", "linear_num_key_heads",
                     "linear_key_head_dim", "linear_conv_kernel_dim"},
                    in.Size("linear_value_head_dim"))};
  const models::RecurrentState state = ReadStateType(in, "mamba_ssm_dtype");

  std::vector<BlockKind> kinds(in.Layers(), BlockKind::kRecurrent);
  if (const auto names = in.ForEachLayer("layer_types")) {
    kinds = KindsNamed(*names, BlockKind::kAttention);
  } else {
    const int64_t interval = in["full_attention_interval"].Int(1, INT32_MAX);
    for (int64_t i = interval - 1; i < std::ssize(kinds); i += interval)
      kinds[i] = BlockKind::kAttention;
  }
  for (int64_t layer = 0; layer < std::ssize(kinds); ++layer) {
    if (kinds[layer] == BlockKind::kAttention) {
      in.AddLayer(attention, blocks[layer]);
    } else {
      in.config.layers.push_back({net, blocks[layer], state});
    }
  }
  in.NoteUnappliedSwitch("attn_output_gate", true);
  in.NoteUnappliedSwitch("use_sliding_window", false);
  FuseParts(in, "conv1d", "conv1d", "qkv");
  return net.groups;
}

Experts ReadQwen35Experts(FamilyReader& in) {
  Experts experts = ReadQwenExperts(in);
  ReadQwenSharedExpert(in, experts);
  return experts;
}

Experts ReadQwen3NextExperts(FamilyReader& in) {
  Experts experts = ReadQwen35Experts(in);
  experts.router.normalized = in.Flag("norm_topk_prob");
  return experts;
}

void ReadQwen3Next(FamilyReader& in) {
  const int64_t groups =
      ReadDeltaLayers(in, ReadQwenBlocks(in, ReadQwen3NextExperts));
  FuseParts(in, "in_proj_qkvz", "in_proj", "qkvz", groups);
  FuseParts(in, "in_proj_ba", "in_proj", "ba", groups);
}

void ReadQwen35Layers(FamilyReader& in, const models::FeedForward& block) {
  ReadDeltaLayers(in, std::vector(in.Layers(), block));
  FuseParts(in, "in_proj_qkv", "in_proj", "qkv");
}

void ReadQwen35(FamilyReader& in) { ReadQwen35Layers(in, in.ReadMlp()); }

void ReadQwen35Moe(FamilyReader& in) {
  ReadQwen35Layers(in, ReadQwen35Experts(in));
  in.NoteUnappliedSwitch("norm_topk_prob", true);
  in.NoteUnappliedSwitch("mlp_only_layers", false);
}

struct MambaKeys {
  RecurrentKeys sizes;
  const char* conv_biased = "use_conv_bias";
  const char* biased = "use_bias";
  const char* step_bounds = "time_step_limit";
};

// Also says how it is saved, as the layer's module `saved`.
Mamba ReadMamba(FamilyReader& in, const MambaKeys& keys, int64_t head_size,
                const char* saved) {
  Mamba mamba{ReadRecurrent(in, keys.sizes, head_size)};
  mamba.conv_biased = in.Flag(keys.conv_biased);
  mamba.biased = in.Flag(keys.biased);
  if (const auto field = in.Find(keys.step_bounds)) {
    const std::vector<JsonField> bounds = field->Items();
    if (bounds.size() != 2) field->Reject("not two numbers");
    mamba.least_step = bounds[0].Real();
    mamba.most_step = bounds[1].RealOrInfinity();
    if (mamba.most_step < mamba.least_step) field->Reject("which is no range");
  }
  if (mamba.bounds_steps()) {
    in.config.notes.push_back(
        Format("As in transformers, '{0}' binds a prompt or a whole sequence, "
               "and not decoded tokens",
               keys.step_bounds));
  }
  FuseParts(in, "in_proj", "in_proj", "zvkqa");
  FuseParts(in, "conv1d", "conv1d", "vkq");
  in.config.saved.Rename("linear_attn", saved);
  return mamba;
}

// For the families whose heads share `expand` times the hidden size. Their size
// may be "auto".
int64_t ExpandedHeadSize(FamilyReader& in, const char* expand,
                         const char* heads, const char* head_size) {
  const int64_t width = in.Size(expand) * in.config.hidden;
  const JsonField given = in[head_size];
  const int64_t size =
      given.kind() == llvm::json::Value::String && given.Text() == "auto"
          ? width / in.Size(heads)
          : in.Size(head_size);
  if (size * in.Size(heads) != width) {
    Refuse("'{0}' times '{1}' is not '{2}' times 'hidden_size'", heads,
           head_size, expand);
  }
  return size;
}

// Of the families with one block in a layer.
void ReadBackbone(FamilyReader& in) {
  in.config.norm.epsilon = in.RealOrZero("layer_norm_epsilon");
  in.norms = {{"norm"}, {"norm"}};
  SavedForm& saved = in.config.saved;
  saved.Rename("model.embed_tokens", "model.embeddings");
  saved.Rename("model.norm", "model.norm_f");
  saved.Rename("model", "backbone");
}

void ReadMamba2(FamilyReader& in) {
  ReadBackbone(in);
  const Mamba mamba = ReadMamba(
      in, {{"num_heads", "n_groups", "state_size", "conv_kernel"}},
      ExpandedHeadSize(in, "expand", "num_heads", "head_dim"), "mixer");
  in.config.layers.assign(in.Layers(),
                          {mamba, {}, models::RecurrentState(), in.norms});
  if (!in.root.Has("max_position_embeddings")) {
    in.config.notes.emplace_back(
        "A Mamba-2 has no limit on its length, so max_position_embeddings is "
        "only memplan's default for --seq");
  }
  if (in.Flag("residual_in_fp32")) {
    in.config.notes.emplace_back(
        "Despite 'residual_in_fp32', the hidden state has the type of --dtype");
  }
}

// As in transformers, a list wins over the pattern, and either over
// num_hidden_layers.
std::vector<BlockKind> ReadNemotronBlocks(FamilyReader& in) {
  std::optional<JsonField> field;
  for (const char* key : {"layer_types", "layers_block_type"}) {
    if (!field) field = in.root.Find(key);
  }
  std::vector<BlockKind> kinds;
  if (field) {
    kinds = KindsNamed(field->Items(), BlockKind::kExperts);
  } else {
    field = in["hybrid_override_pattern"];
    for (const char letter : field->Text()) {
      const auto* found =
          std::ranges::find(kBlockNames, letter, &BlockName::letter);
      if (found == std::end(kBlockNames))
        field->Reject("which has other letters than M, *, - and E");
      kinds.push_back(static_cast<BlockKind>(found - kBlockNames));
    }
  }
  if (kinds.empty() || std::ssize(kinds) > models::kMaxLayers)
    field->Reject(Format("not 1 to {0} layers", models::kMaxLayers));
  const std::optional<JsonField> count = in.root.Find("num_hidden_layers");
  if (count && count->Int(0, INT64_MAX) != std::ssize(kinds)) {
    in.NoteUnapplied("num_hidden_layers", Format("'{0}' gives {1} layers",
                                                 field->path(), kinds.size()));
  }
  return kinds;
}

Mamba ReadNemotronMamba(FamilyReader& in) {
  // The older name of a key wins.
  const auto either = [&](const char* key, const char* older) {
    return in.root.Has(older) ? older : key;
  };
  return ReadMamba(
      in,
      {.sizes = {"mamba_num_heads", either("n_groups", "mamba_n_groups"),
                 "ssm_state_size", either("conv_kernel", "mamba_d_conv"),
                 "mamba_hidden_act"},
       .conv_biased = either("use_conv_bias", "mamba_conv_bias"),
       .step_bounds = either("time_step_limit", "mamba_dt_limit")},
      in.Size("mamba_head_dim"), "mixer");
}

models::Mlp NemotronMlp(FamilyReader& in, const char* width) {
  return {.intermediate = in.Size(width),
          .activation = in.ReadActivation("mlp_hidden_act"),
          .biased = in.Flag("mlp_bias"),
          .gated = false};
}

Experts ReadNemotronExperts(FamilyReader& in) {
  ExpertKeys keys = kDeepSeekExpertKeys;
  keys.activation = "mlp_hidden_act";
  Experts experts = ReadCorrectedExperts(in, keys);
  experts.expert.gated = false;
  experts.shared = NemotronMlp(in, "moe_shared_expert_intermediate_size");
  if (in.Find("moe_latent_size")) {
    experts.latent = in.Size("moe_latent_size");
    experts.latent_bias = experts.shared->biased;
  }
  return experts;
}

void ReadNemotronH(FamilyReader& in) {
  ReadBackbone(in);
  Config& config = in.config;
  const Mamba mamba = ReadNemotronMamba(in);
  const auto state = ReadStateType(in, "mamba_ssm_cache_dtype");
  const models::Attention attention =
      in.ReadHeads(/*nullable_head_size=*/false);
  for (const BlockKind kind : ReadNemotronBlocks(in)) {
    if (kind == BlockKind::kRecurrent) {
      config.layers.push_back({mamba, {}, state, in.norms});
    } else if (kind == BlockKind::kAttention) {
      in.AddLayer(attention, {});
    } else if (kind == BlockKind::kMlp) {
      config.layers.push_back(
          {{}, NemotronMlp(in, "intermediate_size"), {}, in.norms});
    } else {
      config.layers.push_back({{}, ReadNemotronExperts(in), {}, in.norms});
    }
  }
  // Without such layers, experts' keys mean nothing.
  in.Find("n_routed_experts");
  config.tied_embeddings = false;
  for (const char* key : {"tie_word_embeddings", "attention_bias",
                          "sliding_window", "residual_in_fp32"}) {
    in.NoteUnappliedSwitch(key, false);
  }
  in.NoteUnappliedSwitch("mamba_proj_bias", mamba.biased);
  for (const char* block : {"self_attn", "mlp"})
    config.saved.Rename(block, "mixer");
}

models::FeedForward ReadGraniteHybridBlock(FamilyReader& in) {
  const models::Mlp shared{in.Size("shared_intermediate_size"),
                           in.ReadActivation()};
  const bool has_experts = in.Size("num_local_experts", INT64_MAX, 0) > 0;
  DescribeGraniteBlocks(in.config.saved,
                        has_experts ? "mlp.shared_experts" : "mlp");
  if (!has_experts) return shared;
  ReadBalancingLoss(in);
  Experts experts = ReadExperts(in, {.count_alias = nullptr});
  experts.shared = shared;
  return experts;
}

void ReadGraniteHybrid(FamilyReader& in) {
  const models::FeedForward block = ReadGraniteHybridBlock(in);
  const Mamba mamba = ReadMamba(
      in,
      {{"mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_conv"},
       "mamba_conv_bias",
       "mamba_proj_bias"},
      ExpandedHeadSize(in, "mamba_expand", "mamba_n_heads", "mamba_d_head"),
      "mamba");
  models::Attention attention = in.Biased(in.ReadHeads());
  attention.scale = ReadGraniteMultipliers(in);
  const std::optional<JsonField> positions = in.Find("position_embedding_type");
  if (positions && positions->Text() == "rope") {
    attention.rope = in.ReadRope(attention.head_size);
  } else if (positions && positions->Text() != "nope") {
    positions->Reject("not rope or nope");
  }
  std::vector<BlockKind> kinds(in.Layers(), BlockKind::kRecurrent);
  if (const auto names = in.ForEachLayer(in.root.Find("layers_block_type")
                                             ? "layers_block_type"
                                             : "layer_types")) {
    kinds = KindsNamed(*names, BlockKind::kAttention);
  }
  for (const BlockKind kind : kinds) {
    if (kind == BlockKind::kAttention) {
      in.AddLayer(attention, block);
    } else {
      in.config.layers.push_back({mamba, block, models::RecurrentState()});
    }
  }
}

constexpr Family kHybridFamilies[] = {
    {"Qwen3-Next", "qwen3_next", "Qwen3NextForCausalLM", ReadQwen3Next, R"({
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
        "num_hidden_layers": 48, "num_attention_heads": 16, "head_dim": 256,
        "num_key_value_heads": 2, "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25, "full_attention_interval": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "linear_conv_kernel_dim": 4, "num_experts": 512,
        "num_experts_per_tok": 10, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512, "norm_topk_prob": true,
        "decoder_sparse_step": 1})"},
    {"Qwen 3.5", "qwen3_5_text", "Qwen3_5ForCausalLM", ReadQwen35, R"({
        "vocab_size": 248320, "intermediate_size": 12288, "head_dim": 256,
        "num_attention_heads": 16, "num_key_value_heads": 4,
        "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32})"},
    {"Qwen 3.5", "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", ReadQwen35Moe,
     R"({
        "vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40,
        "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
        "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "num_experts": 256, "num_experts_per_tok": 8,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})"},
    {"Nemotron-H", "nemotron_h", "NemotronHForCausalLM", ReadNemotronH, R"({
        "vocab_size": 131072, "intermediate_size": 21504, "head_dim": 128,
        "num_key_value_heads": 8, "max_position_embeddings": 4096,
        "hybrid_override_pattern": "ME*-", "layer_norm_epsilon": 1e-5,
        "mlp_hidden_act": "relu2", "mamba_hidden_act": "silu",
        "mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128,
        "n_groups": 8, "conv_kernel": 4, "use_conv_bias": true,
        "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1,
        "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 1,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688})"},
    {"Granite 4", "granitemoehybrid", "GraniteMoeHybridForCausalLM",
     ReadGraniteHybrid, R"({
        "num_local_experts": 8, "num_experts_per_tok": 2,
        "shared_intermediate_size": 1024, "mamba_n_heads": 128,
        "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_head": "auto",
        "mamba_d_conv": 4, "mamba_expand": 2, "mamba_conv_bias": true})"},
    {"Mamba-2", "mamba2", "Mamba2ForCausalLM", ReadMamba2, R"({
        "vocab_size": 32768, "num_hidden_layers": 64, "num_heads": 128,
        "head_dim": 64, "state_size": 128, "n_groups": 8, "expand": 2,
        "conv_kernel": 4, "use_conv_bias": true, "layer_norm_epsilon": 1e-5,
        "residual_in_fp32": true})"},
};

}  // namespace

std::span<const Family> HybridFamilies() { return kHybridFamilies; }

}  // namespace memplan::hf

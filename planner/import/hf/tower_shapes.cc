#include "planner/import/hf/tower_shapes.h"

#include <cmath>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "planner/models/spec.h"

namespace memplan::hf {
namespace {

double TowerSize(const JsonField& field) {
  return static_cast<double>(field.Int(1, models::kMaxWidth));
}

// One tower's config. Each method takes transformers' default.
class TowerKeys {
 public:
  // `absent` is the JSON that stands in for a missing config.
  explicit TowerKeys(const JsonField& root, const char* key = "vision_config",
                     const char* absent = "{}")
      : absent_(llvm::cantFail(llvm::json::parse(absent))),
        given_(root.Find(key)) {}

  JsonField keys() const { return given_.value_or(JsonField(absent_)); }

  double Size(const char* key, double fallback) const {
    return Size({key, key}, fallback);
  }
  // By the first of its names that the config has.
  double Size(std::initializer_list<const char*> names, double fallback) const {
    for (const char* name : names) {
      if (const auto field = keys().Find(name)) return TowerSize(*field);
    }
    return fallback;
  }
  // One number stands for two that are equal.
  std::vector<double> Pair(const char* key, std::vector<double> sides) const {
    const std::optional<JsonField> field = keys().Find(key);
    if (!field) return sides;
    if (field->kind() != llvm::json::Value::Array)
      return std::vector<double>(2, TowerSize(*field));
    const std::vector<JsonField> items = field->Items();
    if (items.size() != 2) field->Reject("not two numbers");
    return {TowerSize(items[0]), TowerSize(items[1])};
  }
  double Area(const char* key, double side) const {
    const std::vector<double> sides = Pair(key, {side, side});
    return sides[0] * sides[1];
  }
  // 1 or 0.
  double Flag(const char* key, bool fallback) const {
    return keys().BoolOr(key, fallback) ? 1 : 0;
  }
  // How many patches an image has.
  double Patches(double image, double patch) const {
    const double side =
        std::floor(Size("image_size", image) / Size("patch_size", patch));
    return side * side;
  }

 private:
  llvm::json::Value absent_;
  std::optional<JsonField> given_;
};

// A linear layer with a bias.
double Affine(double inputs, double outputs) { return (inputs + 1) * outputs; }

// Attention and an MLP with biases, and two layer norms.
double VitBlock(double width, double inner) {
  return 4 * Affine(width, width) + Affine(width, inner) +
         Affine(inner, width) + 4 * width;
}

// Two linear layers, from the features of neighbouring patches to a token.
double PatchMerger(double merged, double outputs) {
  return Affine(merged, merged) + Affine(merged, outputs);
}

// What the towers of Qwen and GLM share.
struct VideoTower {
  VideoTower(const JsonField& root, double layers, double patch_side)
      : in(root),
        depth(in.Size({"num_hidden_layers", "depth"}, layers)),
        patch(in.Size("in_channels", 3) * in.Size("temporal_patch_size", 2) *
              in.Area("patch_size", patch_side)),
        merge(in.Area("spatial_merge_size", 2)) {}

  TowerKeys in;
  double depth;
  // The values of a patch, and the patches of a token.
  double patch;
  double merge;
};

double CountQwen3Tower(const JsonField& root, double more_mergers) {
  const auto [in, depth, patch, merge] = VideoTower(root, 27, 16);
  const double width = in.Size("hidden_size", 1152);
  const double merger =
      PatchMerger(width * merge, in.Size("out_hidden_size", 3584));
  return Affine(patch, width) +
         in.Size("num_position_embeddings", 2304) * width +
         depth * VitBlock(width, in.Size("intermediate_size", 4304)) +
         2 * width + merger + more_mergers * (2 * width * merge + merger);
}

// A tower that any model may name by its model_type.
struct ImageEncoder {
  double width;
  double values;
};

ImageEncoder CountImageEncoder(const TowerKeys& in, const char* by_default) {
  const std::string type = in.keys().TextOr("model_type", by_default);
  const bool clip = type == "clip_vision_model";
  const bool pixtral = type == "pixtral";
  if (!clip && !pixtral && type != "siglip_vision_model") {
    in.keys()["model_type"].Reject(
        "a tower whose weights memplan cannot count");
  }
  const double width = in.Size("hidden_size", pixtral ? 1024 : 768);
  const double inner = in.Size("intermediate_size", pixtral ? 4096 : 3072);
  const double layers = in.Size("num_hidden_layers", pixtral ? 24 : 12);
  const double side = clip ? 32 : 16;
  const double patch = in.Size("num_channels", 3) * in.Area("patch_size", side);
  if (pixtral) {
    return {width, (patch + 1 + layers * (4 * width + 3 * inner + 2)) * width};
  }
  const double block = VitBlock(width, inner);
  const double shared =
      (patch + in.Patches(224, side)) * width + layers * block;
  // CLIP has a class token with its position, and two norms. SigLIP has a bias,
  // a norm, and perhaps a block with one norm and a query to pool the patches.
  return {width, shared + (clip ? 6 * width
                                : 3 * width + in.Flag("vision_use_head", true) *
                                                  (block - width))};
}

// Two linear layers, over the outputs of one or more of the tower's layers.
double CountLlavaProjector(const TowerSizes& model, double width, bool biased) {
  const auto chosen = model.root.Find("vision_feature_layer");
  if (chosen && chosen->kind() == llvm::json::Value::Array)
    width *= static_cast<double>(chosen->Items().size());
  const double biases =
      model.root.BoolOr("multimodal_projector_bias", biased) ? 2 : 0;
  return (width + model.text + biases) * model.text;
}

// A clipped linear layer of Gemma 4 has four bounds.
constexpr double kClipBounds = 4;

double CountGemma4Vision(const TowerKeys& in, double text) {
  const double width = in.Size("hidden_size", 768);
  const double head = in.Size("head_dim", 64);
  const double heads =
      in.Size("num_attention_heads", 12) + in.Size("num_key_value_heads", 12);
  const double layer =
      (2 * heads * head + 3 * in.Size("intermediate_size", 3072) + 4) * width +
      2 * head + 7 * kClipBounds * in.Flag("use_clipped_linears", false);
  return in.Size("num_hidden_layers", 16) * layer +
         (3 * in.Area("patch_size", 16) +
          2 * in.Size("position_embedding_size", 10240) +
          2 * in.Flag("standardize", false) + text) *
             width;
}

double CountGemma4Audio(const TowerKeys& in, double text) {
  const double width = in.Size("hidden_size", 1024);
  const double outputs = in.Size("output_proj_dims", 1536);
  const auto channels = in.Pair("subsampling_conv_channels", {128, 32});
  // Two 3 x 3 convolutions with their norms, and a linear layer.
  const double subsampler = 10 * channels[0] +
                            (9 * channels[0] + 1) * channels[1] +
                            std::floor(channels[0] / 4) * channels[1] * width;
  // In squares of the width, two MLPs have 16, attention 5 and the
  // convolution's block 3. There are 9 norms and 10 clipped layers.
  const double layer =
      (24 * width + in.Size("conv_kernel_size", 5) + 9) * width +
      std::floor(width / in.Size("num_attention_heads", 8)) +
      10 * kClipBounds * in.Flag("use_clipped_linears", true);
  return subsampler + in.Size("num_hidden_layers", 12) * layer +
         Affine(width, outputs) + outputs * text;
}

}  // namespace

double CountQwen2VlTower(const TowerSizes& model) {
  const auto [in, depth, patch, merge] = VideoTower(model.root, 32, 14);
  const double width = in.Size("embed_dim", 1280);
  const double inner = std::floor(width * in.keys().PositiveOr("mlp_ratio", 4));
  return (patch + 2) * width + depth * VitBlock(width, inner) +
         PatchMerger(width * merge, in.Size("hidden_size", 3584));
}

double CountQwen25VlTower(const TowerSizes& model) {
  const auto [in, depth, patch, merge] = VideoTower(model.root, 32, 14);
  const double width = in.Size("hidden_size", 3584);
  const double inner = in.Size("intermediate_size", 3420);
  // Its MLP has a gate, and its norms no biases.
  const double block =
      VitBlock(width, inner) + Affine(width, inner) - 2 * width;
  return (patch + 1) * width + depth * block +
         PatchMerger(width * merge, in.Size("out_hidden_size", 3584));
}

double CountQwen3VlTower(const TowerSizes& model) {
  const TowerKeys in(model.root);
  const auto layers = in.keys().Find("deepstack_visual_indexes");
  return CountQwen3Tower(
      model.root, layers ? static_cast<double>(layers->Items().size()) : 3);
}

double CountQwen35Tower(const TowerSizes& model) {
  return CountQwen3Tower(model.root, 0);
}

double CountGlm4vTower(const TowerSizes& model) {
  const auto [in, depth, patch, merge] = VideoTower(model.root, 24, 14);
  const double width = in.Size("hidden_size", 1536);
  const double outputs = in.Size("out_hidden_size", 4096);
  const double block =
      (4 * width + 3 * outputs + 3 * in.Flag("attention_bias", false) + 2) *
      width;
  const double merger =
      (outputs + 2 + 3 * in.Size("intermediate_size", 13696)) * outputs;
  return Affine(patch, width) + (in.Patches(336, 14) + 2) * width +
         depth * block + Affine(width * merge, outputs) + merger;
}

double CountGemma3Tower(const TowerSizes& model) {
  const auto [width, values] =
      CountImageEncoder(TowerKeys(model.root), "siglip_vision_model");
  return values + width * (model.text + 1);
}

double CountGemma4Towers(const TowerSizes& model) {
  double values = 0;
  if (model.root.Find("vision_config"))
    values += CountGemma4Vision(TowerKeys(model.root), model.text);
  if (model.root.Find("audio_config"))
    values +=
        CountGemma4Audio(TowerKeys(model.root, "audio_config"), model.text);
  return values;
}

double CountLlama4Tower(const TowerSizes& model) {
  const TowerKeys in(model.root);
  const double width = in.Size("hidden_size", 768);
  const double inner = in.Size("intermediate_size", 5632);
  const double patch = in.Size("num_channels", 3) * in.Area("patch_size", 14);
  const double projected = in.Size("projector_output_dim", 4096);
  // As in CLIP, a class token with its position, and two norms.
  return (patch + in.Patches(448, 14) + 6) * width +
         in.Size("num_hidden_layers", 34) * VitBlock(width, inner) +
         inner * in.Size("projector_input_dim", 4096) + projected * projected +
         in.Size("vision_output_dim", 7680) * model.text;
}

// The second names are those of the publisher's own configs.
double CountKimiTower(const TowerSizes& model) {
  const TowerKeys in(model.root);
  const double width = in.Size({"hidden_size", "vt_hidden_size"}, 1152);
  const double inner =
      in.Size({"intermediate_size", "vt_intermediate_size"}, 4304);
  const double positions =
      in.Size({"pos_emb_height", "init_pos_emb_height"}, 64) *
      in.Size({"pos_emb_width", "init_pos_emb_width"}, 64);
  const auto normed = model.root.Find("projection_hidden_size");
  return Affine(3 * in.Area("patch_size", 14), width) +
         (positions + 2) * width +
         in.Size({"num_hidden_layers", "vt_num_hidden_layers"}, 27) *
             VitBlock(width, inner) +
         2 * (normed ? TowerSize(*normed) : in.Size("mm_hidden_size", 1152)) +
         PatchMerger(width * in.Area("merge_kernel_size", 2), model.text);
}

double CountLlavaTower(const TowerSizes& model) {
  const TowerKeys in(model.root, "vision_config", R"({
      "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24,
      "patch_size": 14, "image_size": 336})");
  const auto [width, values] = CountImageEncoder(in, "clip_vision_model");
  return values + CountLlavaProjector(model, width, /*biased=*/true);
}

double CountMistral3Tower(const TowerSizes& model) {
  const TowerKeys in(model.root, "vision_config", R"({"patch_size": 14})");
  const auto [width, values] = CountImageEncoder(in, "pixtral");
  const auto given = model.root.Find("spatial_merge_size");
  const double side = given ? TowerSize(*given) : 2;
  return values + (side * side * width + 1) * width +
         CountLlavaProjector(model, width, /*biased=*/false);
}

}  // namespace memplan::hf

// What each method of quantisation stores, by a config's quantization_config.

#include <algorithm>
#include <initializer_list>
#include <string>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "planner/import/hf/module_schemes.h"
#include "planner/import/hf/readers.h"

namespace memplan::hf {
namespace {

using models::Quantization;
using Scheme = ModuleSchemes::Scheme;

// An f32 for a whole matrix, and one for its input.
constexpr double kTwoScalesBits = 64;

void RefuseIfSet(const JsonField& keys, const char* key) {
  if (const auto field = keys.FindSet(key)) RefuseToSize(*field);
}

double ModelBits(const Config& config) {
  return 8 *
         static_cast<double>(ElementBytes(config.dtype.value_or(DType::kF16)));
}

// For the linear layers and the experts, but those that one of `lists` names.
ModuleSchemes AllBut(const JsonField& keys,
                     std::initializer_list<const char*> lists,
                     const Scheme& scheme) {
  ModuleSchemes schemes;
  schemes.of_linear_layers = schemes.of_experts = scheme;
  for (const char* list : lists)
    schemes.AddList(keys.Find(list), NameSyntax::kParts);
  return schemes;
}

// -1 is a whole row.
int64_t ReadGroupColumns(const JsonField& keys, const char* key,
                         int64_t fallback) {
  return std::max<int64_t>(0, keys.IntOr(key, fallback, -1, models::kMaxWidth));
}

void ReadBlockShape(const JsonField& field, Quantization& result) {
  const std::vector<JsonField> sides = field.Items();
  if (sides.size() != 2) field.Reject("not two numbers");
  result.block_rows = sides[0].Int(1, models::kMaxWidth);
  result.block_columns = sides[1].Int(1, models::kMaxWidth);
}

// Zero points and g_idx are stored even if symmetric and in order. A module's
// `keys` override the model's, which gave `base`.
Scheme ReadGptqScheme(const JsonField& keys,
                      const Scheme& base = std::nullopt) {
  constexpr int64_t kUnquantized = 16;
  const int64_t bits =
      base ? keys.IntOr("bits", base->bits, 2, 32) : keys["bits"].Int(2, 8);
  if (bits >= kUnquantized) return std::nullopt;
  if (bits > 8) RefuseToSize(keys["bits"]);
  RefuseIfSet(keys, "adapter");
  return Quantization{.bits = bits,
                      .block_columns = ReadGroupColumns(
                          keys, "group_size", base ? base->block_columns : 128),
                      .zero_bits = static_cast<double>(bits),
                      .column_bits = 32};
}

ModuleSchemes ReadGptq(const JsonField& keys, Config& /*config*/) {
  const Scheme base = ReadGptqScheme(keys);
  const auto lists = keys.Find("modules_in_block_to_quantize");
  ModuleSchemes schemes =
      AllBut(keys, {"modules_to_not_convert"}, lists ? std::nullopt : base);
  schemes.takes_head = keys.BoolOr("lm_head", false);
  if (lists) {
    if (schemes.takes_head)
      schemes.Add(keys, "lm_head", NameSyntax::kWhole, base);
    for (const JsonField& list : lists->Items())
      schemes.AddList(list, NameSyntax::kParts, base);
  }
  const std::optional<JsonField> dynamic = keys.FindSet("dynamic");
  if (!dynamic) return schemes;
  for (const std::string& key : dynamic->Keys()) {
    llvm::StringRef pattern = key;
    const bool skips = pattern.consume_front("-:");
    pattern.consume_front("+:");
    // The key is what may be wrong.
    const llvm::json::Value text = key;
    schemes.Add(JsonField(text, dynamic->path()), "re:" + pattern.str(),
                NameSyntax::kWhole,
                skips ? std::nullopt : ReadGptqScheme((*dynamic)[key], base));
  }
  return schemes;
}

// Intel's AutoRound packs integers as GPTQ does, or in less.
ModuleSchemes ReadAutoRound(const JsonField& keys, Config& /*config*/) {
  const auto read = [](const JsonField& own, const Scheme& base) {
    Scheme scheme = ReadGptqScheme(own, base);
    if (scheme && !own.TextOr("data_type", "int").starts_with("int"))
      RefuseToSize(own["data_type"]);
    return scheme;
  };
  const Scheme base = read(keys, std::nullopt);
  ModuleSchemes schemes = AllBut(keys, {"modules_to_not_convert"}, base);
  // Naming all layers, as most configs do, leaves out nothing.
  if (const auto blocks = keys.FindSet("block_name_to_quantize")) {
    const auto is_all = [](const JsonField& block) {
      const std::string names = block.Text();
      return llvm::any_of(llvm::split(names, ','), [](auto name) {
        return ShortName(name) == "layers";
      });
    };
    if (blocks->kind() == llvm::json::Value::Array
            ? llvm::none_of(blocks->Items(), is_all)
            : !is_all(*blocks)) {
      RefuseToSize(*blocks);
    }
  }
  if (const auto extra = keys.FindSet("extra_config")) {
    for (const std::string& name : extra->Keys()) {
      const JsonField own = (*extra)[name];
      schemes.Add(own, name, NameSyntax::kParts, read(own, base));
    }
  }
  return schemes;
}

ModuleSchemes ReadAwq(const JsonField& keys, Config& /*config*/) {
  const int64_t bits = keys.IntOr("bits", keys.IntOr("w_bit", 4, 2, 8), 2, 8);
  ModuleSchemes schemes = AllBut(
      keys, {"modules_to_not_convert"},
      Quantization{
          .bits = bits,
          .block_columns = ReadGroupColumns(
              keys, "group_size", ReadGroupColumns(keys, "q_group_size", 128)),
          .zero_bits = static_cast<double>(bits)});
  // AutoAWQ and vLLM look for an entry anywhere in a name, so "shared_expert"
  // leaves out "shared_experts". A router's name still means the router alone.
  const std::optional<JsonField> list = keys.Find("modules_to_not_convert");
  if (!list) return schemes;
  for (const JsonField& item : list->Items()) {
    const std::string text = item.Text();
    if (!text.empty() && !text.ends_with("gate") &&
        llvm::all_of(text, [](char c) {
          return llvm::isAlpha(c) || c == '_' || c == '.';
        })) {
      schemes.Add(item, "*" + text + "*", NameSyntax::kWildcards, std::nullopt);
    }
  }
  return schemes;
}

ModuleSchemes ReadBitsAndBytes(const JsonField& keys, Config& config) {
  const bool four = keys.BoolOr("load_in_4bit", false);
  if (four == keys.BoolOr("load_in_8bit", false)) {
    Refuse("'{0}' must set one of 'load_in_4bit' and 'load_in_8bit'",
           keys.path());
  }
  Quantization scheme{.bits = 8, .scale_bits = 32};
  if (four) {
    scheme = *models::QuantizationNamed("nf4", /*of_weights=*/true);
    // Double quantisation keeps a scale in a byte, and an f32 for 256 of them.
    if (keys.BoolOr("bnb_4bit_use_double_quant", false))
      scheme.scale_bits = 8 + 32.0 / 256;
  } else {
    RefuseIfSet(keys, "llm_int8_has_fp16_weight");
  }
  ModuleSchemes schemes = AllBut(keys, {"llm_int8_skip_modules"}, scheme);
  // A list replaces the default.
  schemes.takes_head = keys.Find("llm_int8_skip_modules").has_value();
  schemes.of_experts.reset();
  if (config.RoutedExperts() > 0) {
    config.notes.emplace_back(
        "As in transformers, bitsandbytes leaves the routed experts as they "
        "are, unless the checkpoint's headers show them quantised");
  }
  return schemes;
}

ModuleSchemes AllButFp8Lists(const JsonField& keys, const Scheme& scheme) {
  return AllBut(keys, {"modules_to_not_convert", "ignored_layers"}, scheme);
}

ModuleSchemes ReadFp8Rows(const JsonField& keys, Config& /*config*/) {
  return AllButFp8Lists(keys, Quantization{.bits = 8, .scale_bits = 32});
}

Quantization Fp8Cache() {
  return {.method = "fp8", .bits = 8, .block_rows = 0, .scale_bits = 32};
}

ModuleSchemes ReadFp8Blocks(const JsonField& keys, Config& config) {
  constexpr int64_t kSide = 128;
  RefuseIfSet(keys, "modules_to_convert");
  RefuseIfSet(keys, "dequantize");
  if (keys.TextOr("expert_dtype", "fp8") != "fp8")
    RefuseToSize(keys["expert_dtype"]);
  Quantization scheme{.bits = 8, .scale_bits = 32};
  if (const auto block = keys.Find("weight_block_size")) {
    ReadBlockShape(*block, scheme);
  } else {
    scheme.block_rows = scheme.block_columns =
        keys.Has("weight_block_size") ? 0 : kSide;
  }
  // For blocks as large as DeepSeek's, servers keep powers of two as f32 too.
  if (keys.TextOr("scale_fmt", "float") == "ue8m0" && scheme.block_rows < kSide)
    scheme.scale_bits = 8;
  if (const auto cache = keys.FindSet("kv_cache_scheme")) {
    if (cache->Text() != "static") RefuseToSize(*cache);
    config.kv_quantization = Fp8Cache();
  }
  return AllButFp8Lists(keys, scheme);
}

// gpt-oss's, which is for experts alone.
ModuleSchemes ReadMxfp4(const JsonField& keys, Config& /*config*/) {
  RefuseIfSet(keys, "dequantize");
  ModuleSchemes schemes =
      AllBut(keys, {"modules_to_not_convert"}, models::Mxfp4());
  schemes.of_linear_layers.reset();
  return schemes;
}

Quantization Mxfp8() {
  return {.bits = 8, .block_columns = 32, .scale_bits = 8};
}

Quantization ReadMlxScheme(const JsonField& keys, const Config& config) {
  const std::string mode = keys.TextOr("mode", "affine");
  if (mode == "mxfp4") return models::Mxfp4();
  if (mode == "nvfp4") return models::Nvfp4();
  if (mode == "mxfp8") return Mxfp8();
  if (mode != "affine") RefuseToSize(keys["mode"]);
  return {.bits = keys["bits"].Int(1, 8),
          .block_columns = keys["group_size"].Int(1, models::kMaxWidth),
          .scale_bits = ModelBits(config),
          .zero_bits = ModelBits(config)};
}

// Every other key is a module's name.
ModuleSchemes ReadMlx(const JsonField& keys, Config& config) {
  constexpr const char* kSettings[] = {"bits", "group_size", "mode",
                                       "quant_method"};
  const Scheme usual = ReadMlxScheme(keys, config);
  ModuleSchemes schemes = AllBut(keys, {}, usual);
  schemes.of_embeddings = usual;
  schemes.takes_head = schemes.is_mlx = true;
  for (const std::string& name : keys.Keys()) {
    if (llvm::is_contained(kSettings, name)) continue;
    const std::optional<JsonField> own = keys.FindSet(name);
    const bool is_module =
        name.find('.') != std::string::npos || name == "lm_head";
    if (own && !is_module) RefuseToSize(*own);
    Scheme scheme;
    if (own) {
      scheme = own->kind() == llvm::json::Value::Boolean
                   ? usual
                   : ReadMlxScheme(*own, config);
    }
    schemes.Add(keys, name, NameSyntax::kWhole, scheme);
  }
  return schemes;
}

// hf_quant_config.json has the settings one level down.
JsonField ModelOptSettings(const JsonField& field) {
  return field.Find("quantization").value_or(field);
}

Scheme ReadModelOptScheme(const JsonField& keys) {
  const Quantization of_rows{.bits = 8, .scale_bits = 32};
  // AWQ and SmoothQuant scale each input first.
  const Quantization awq{.bits = 4,
                         .block_columns = 128,
                         .scale_bits = 32,
                         .column_bits = 16,
                         .matrix_bits = kTwoScalesBits};
  Quantization nvfp4_awq = models::Nvfp4();
  nvfp4_awq.column_bits = 16;
  const std::pair<const char*, Quantization> algorithms[] = {
      {"FP8", {.bits = 8, .block_rows = 0, .scale_bits = kTwoScalesBits}},
      {"FP8_PER_CHANNEL_PER_TOKEN", of_rows},
      {"FP8_PB_WO",
       {.bits = 8, .block_rows = 128, .block_columns = 128, .scale_bits = 32}},
      {"W8A16", of_rows},
      {"W8A8_SQ_PER_CHANNEL", {.bits = 8, .scale_bits = 32, .column_bits = 16}},
      {"W4A16_AWQ", awq},
      {"W4A8_AWQ", awq},
      {"NVFP4", models::Nvfp4()},
      {"W4A16_NVFP4", models::Nvfp4()},
      {"W4A8_NVFP4_FP8", models::Nvfp4()},
      {"NVFP4_AWQ", nvfp4_awq},
      {"MXFP4", models::Mxfp4()},
      {"W4A16_MXFP4", models::Mxfp4()},
      {"W4A8_MXFP4_FP8", models::Mxfp4()},
      {"MXFP8", Mxfp8()}};
  const std::optional<JsonField> name = keys.Find("quant_algo");
  if (!name) return std::nullopt;
  for (const auto& [known, usual] : algorithms) {
    if (!llvm::StringRef(name->Text()).equals_insensitive(known)) continue;
    Quantization scheme = usual;
    const int64_t group = keys.IntOr("group_size", 0, 0, models::kMaxWidth);
    if (group > 0 && scheme.block_columns > 0) {
      scheme.block_columns = group;
      if (scheme.block_rows > 1) scheme.block_rows = group;
    }
    return scheme;
  }
  RefuseToSize(*name);
}

ModuleSchemes ReadModelOpt(const JsonField& field, Config& config) {
  ReadModelOptCache(field, config);
  const JsonField keys = ModelOptSettings(field);
  if (!keys.Has("quant_algo")) RefuseToSize(keys);
  ModuleSchemes schemes;
  bool has_list = false;
  for (const char* key : {"exclude_modules", "ignore"})
    has_list |= schemes.AddList(keys.Find(key), NameSyntax::kWildcards);
  if (keys.TextOr("quant_algo", "") == "MIXED_PRECISION") {
    const JsonField layers = keys["quantized_layers"];
    for (const std::string& name : layers.Keys()) {
      const JsonField own = layers[name];
      schemes.Add(own, name, NameSyntax::kWildcards, ReadModelOptScheme(own));
    }
    return schemes;
  }
  schemes.of_linear_layers = schemes.of_experts = ReadModelOptScheme(keys);
  // NVIDIA's mixtures keep much of the rest in 16 bits, and differ in what.
  if (!has_list && schemes.of_experts && config.RoutedExperts() > 0) {
    schemes.of_linear_layers.reset();
    config.notes.emplace_back(
        "ModelOpt's settings have no exclude_modules, so without the "
        "checkpoint's headers only the routed experts count as quantised");
  }
  return schemes;
}

// compressed-tensors describes weights and caches alike.
Quantization ReadCompressedScheme(const JsonField& keys, const Config& config) {
  Quantization result{.bits = keys.IntOr("num_bits", 8, 1, 8)};
  if (keys.TextOr("type", "int") == "codebook") RefuseToSize(keys["type"]);
  RefuseIfSet(keys, "sub_block_structure");
  const bool real = keys.TextOr("type", "int") == "float";
  result.method = Format("{0}{1}", real ? "fp" : "int", result.bits);
  // Four-bit floats have one-byte scales.
  result.scale_bits = real && result.bits == 4 ? 8 : ModelBits(config);
  const std::string scale_type = keys.TextOr("scale_dtype", "");
  if (scale_type.ends_with("32")) result.scale_bits = 32;
  if (scale_type.ends_with("int8")) result.scale_bits = 8;
  if (!keys.BoolOr("symmetric", true)) {
    result.zero_bits = static_cast<double>(result.bits);
  }
  const int64_t group = keys.IntOr("group_size", 0, -1, models::kMaxWidth);
  const std::string strategy = keys.TextOr(
      "strategy", group > 0 ? "group" : (group < 0 ? "channel" : "tensor"));
  if (strategy == "tensor" || strategy == "attn_head") {
    result.block_rows = 0;
  } else if (strategy == "group" || strategy == "tensor_group") {
    result.block_columns = keys["group_size"].Int(1, models::kMaxWidth);
    if (strategy == "tensor_group") result.matrix_bits = kTwoScalesBits;
  } else if (strategy == "block") {
    ReadBlockShape(keys["block_structure"], result);
  } else if (strategy != "channel" && strategy != "token") {
    RefuseToSize(keys["strategy"]);
  }
  if (const auto order = keys.FindSet("actorder")) {
    if (order->kind() != llvm::json::Value::String ||
        order->Text() == "group" || order->Text() == "dynamic") {
      result.column_bits = 32;
    }
  }
  return result;
}

// A group that quantises only activations leaves its weights as they are.
Scheme ReadCompressedGroup(const JsonField& keys, const JsonField& group,
                           const Config& config) {
  const std::optional<JsonField> weights = group.Find("weights");
  if (!weights) return std::nullopt;
  Quantization scheme = ReadCompressedScheme(*weights, config);
  const std::optional<JsonField> format =
      group.Find("format") ? group.Find("format") : keys.Find("format");
  const std::string name = format ? format->Text() : "";
  if (name == "dense" || name.starts_with("mxfp6")) RefuseToSize(*format);
  // These keep a byte for a value of any width.
  if (name == "int-quantized" || name == "float-quantized" ||
      name == "naive-quantized") {
    scheme.bits = 8;
  }
  return scheme;
}

ModuleSchemes ReadCompressedTensors(const JsonField& keys, Config& config) {
  if (const auto sparsity = keys.FindSet("sparsity_config")) {
    if (sparsity->TextOr("format", "dense") != "dense") RefuseToSize(*sparsity);
  }
  RefuseIfSet(keys, "transform_config");
  if (const auto cache = keys.FindSet("kv_cache_scheme"))
    config.kv_quantization = ReadCompressedScheme(*cache, config);
  if (!keys.Has("config_groups") && !keys.Has("sparsity_config") &&
      !config.kv_quantization) {
    RefuseToSize(keys);
  }
  ModuleSchemes schemes = AllBut(keys, {"ignore"}, std::nullopt);
  schemes.takes_head = true;
  const std::optional<JsonField> groups = keys.FindSet("config_groups");
  if (!groups) return schemes;
  for (const std::string& name : groups->Keys()) {
    const JsonField group = (*groups)[name];
    const Scheme scheme = ReadCompressedGroup(keys, group, config);
    for (const JsonField& target : group["targets"].Items()) {
      // A name wins over a class.
      if (target.Text() != "Linear" && target.Text() != "Embedding") {
        schemes.Add(target, target.Text(), NameSyntax::kWhole, scheme);
      } else if (scheme) {
        Scheme& of_class = target.Text() == "Linear" ? schemes.of_linear_layers
                                                     : schemes.of_embeddings;
        if (of_class) target.Reject("which another group has too");
        of_class = scheme;
      }
    }
  }
  schemes.of_experts = schemes.of_linear_layers;
  return schemes;
}

// Some first files name no method.
std::string MethodOf(const JsonField& field, const char* implied) {
  if (const auto named = field.Find("quant_method")) {
    const std::string method = llvm::StringRef(named->Text()).lower();
    if (method.starts_with("modelopt")) return "modelopt";
    return method == "compressed_tensors" ? "compressed-tensors" : method;
  }
  if (implied != nullptr) return implied;
  if (field.Has("load_in_4bit") || field.Has("load_in_8bit"))
    return "bitsandbytes";
  if (ModelOptSettings(field).Has("quant_algo")) return "modelopt";
  if (field.Has("bits") && field.Has("group_size")) return "mlx";
  RefuseToSize(field);
}

}  // namespace

void ReadModelOptCache(const JsonField& field, Config& config) {
  const JsonField keys = ModelOptSettings(field);
  std::optional<JsonField> cache = keys.FindSet("kv_cache_quant_algo");
  if (!cache) cache = keys.FindSet("kv_cache_scheme");
  if (!cache) return;
  Quantization scheme = Fp8Cache();
  if (cache->kind() == llvm::json::Value::Object) {
    if ((*cache)["num_bits"].Int(1, 64) != 8) RefuseToSize(*cache);
    if (cache->TextOr("type", "float") == "int") scheme.method = "int8";
  } else {
    const std::string name = llvm::StringRef(cache->Text()).lower();
    if (name == "none") return;
    if (name != "fp8" && name != "int8" && name != "nvfp4")
      RefuseToSize(*cache);
    if (name == "nvfp4") scheme = models::Nvfp4();
    scheme.method = name;
  }
  config.kv_quantization = std::move(scheme);
}

void ReadQuantization(const JsonField& field, Config& config,
                      const char* implied) {
  constexpr struct {
    const char* name;
    ModuleSchemes (*read)(const JsonField&, Config&);
    bool reads_cache = false;
  } kMethods[] = {{"auto-round", ReadAutoRound},
                  {"awq", ReadAwq},
                  {"bitsandbytes", ReadBitsAndBytes},
                  {"compressed-tensors", ReadCompressedTensors, true},
                  {"fbgemm_fp8", ReadFp8Rows},
                  {"fp8", ReadFp8Blocks, true},
                  {"gptq", ReadGptq},
                  {"mlx", ReadMlx},
                  {"modelopt", ReadModelOpt, true},
                  {"mxfp4", ReadMxfp4}};
  const std::string name = MethodOf(field, implied);
  for (const auto& method : kMethods) {
    if (name != method.name) continue;
    if (!method.reads_cache) RefuseIfSet(field, "kv_cache_scheme");
    models::QuantizedWeights weights =
        method.read(field, config).Resolve(config, name);
    if (!weights.modules.empty()) {
      config.quantization = std::move(weights);
    } else if (!config.kv_quantization) {
      config.notes.push_back(
          Format("The {0} settings quantise none of the matrices", name));
    }
    return;
  }
  RefuseToSize(field["quant_method"]);
}

}  // namespace memplan::hf

// What each method of quantisation stores, by a config's quantization_config.

#include <algorithm>
#include <set>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/Regex.h"
#include "planner/import/hf/readers.h"
#include "schema/decoder_ports.h"

namespace memplan::hf {
namespace {

using models::Quantization;

[[noreturn]] void RefuseToSize(const JsonField& field) {
  field.Reject(
      "which memplan cannot size; remove the quantisation from a copy of the "
      "config under another name, and give --weight-dtype");
}

void RefuseIfSet(const JsonField& keys, const char* key) {
  if (const auto field = keys.FindSet(key)) RefuseToSize(*field);
}

// A list that names modules. An entry is some whole parts of a name, such as
// "mlp" or "layers.0", or a regular expression for its start.
class ModulePatterns {
 public:
  void Add(const std::string& name) { literals_.insert(name); }

  // Returns whether there was a list.
  bool AddList(const std::optional<JsonField>& list) {
    if (!list) return false;
    for (const JsonField& item : list->Items()) {
      const std::string text = item.Text();
      llvm::StringRef pattern = text;
      if (pattern.consume_front("re:")) {
        AddExpression(item, pattern);
      } else if (text.find_first_of("*+?[(|\\$^") != std::string::npos) {
        // transformers ends these at a part's end.
        AddExpression(item, "(" + pattern.rtrim("\\.").str() + ")(\\.|$)");
      } else {
        Add(pattern.trim('.').str());
      }
    }
    return true;
  }

  bool Matches(llvm::StringRef module) const {
    for (llvm::StringRef tail = module; !tail.empty();
         tail = tail.split('.').second) {
      for (llvm::StringRef run = tail;; run = run.rsplit('.').first) {
        if (literals_.contains(run)) return true;
        if (!run.contains('.')) break;
      }
    }
    return llvm::any_of(expressions_, [&](const llvm::Regex& expression) {
      return expression.match(module);
    });
  }

 private:
  // Takes the part of Python's syntax that POSIX's can express.
  void AddExpression(const JsonField& item, llvm::StringRef python) {
    constexpr size_t kMaxExpressions = 256;
    constexpr size_t kLongest = 512;
    if (expressions_.size() == kMaxExpressions || python.size() > kLongest ||
        python.contains('{')) {
      RefuseToSize(item);
    }
    std::string posix;
    while (!python.empty()) {
      if (python.consume_front("\\d")) {
        posix += "[0-9]";
      } else if (python.consume_front("(?:")) {
        posix += '(';
      } else if (python.consume_front(".*?")) {
        posix += ".*";
      } else {
        if (python.size() > 1 && python[0] == '\\' &&
            llvm::isAlnum(python[1])) {
          RefuseToSize(item);
        }
        posix += python[0];
        python = python.drop_front();
      }
    }
    if (!expressions_.emplace_back("^(" + posix + ")").isValid()) {
      RefuseToSize(item);
    }
  }

  llvm::StringSet<> literals_;
  std::vector<llvm::Regex> expressions_;
};

// Which matrices a method quantises.
struct QuantizedModules {
  // Of those that are not excluded; nothing is all.
  std::optional<ModulePatterns> included;
  ModulePatterns excluded;

  std::set<std::string> Others(const Config& config) const {
    // The head is a linear layer even where it is tied. The embedding is not.
    std::set<std::string> names = {"lm_head"};
    for (const auto& [name, shape] : ParameterShapes(config)) {
      if (shape.size() == 2 && name != decoder_ports::kEmbeddingTable)
        names.insert(name.substr(0, name.rfind('.')));
    }
    std::erase_if(names, [&](const std::string& name) {
      return (!included || included->Matches(name)) && !excluded.Matches(name);
    });
    return names;
  }
};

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

// Zero points and g_idx are stored even if symmetric and in order.
Quantization ReadGptq(const JsonField& keys, QuantizedModules& modules) {
  RefuseIfSet(keys, "dynamic");
  if (!keys.BoolOr("lm_head", false)) modules.excluded.Add("lm_head");
  if (const auto lists = keys.Find("modules_in_block_to_quantize")) {
    ModulePatterns& included = modules.included.emplace();
    included.Add("lm_head");
    for (const JsonField& list : lists->Items()) included.AddList(list);
  }
  const int64_t bits = keys["bits"].Int(2, 8);
  return {.bits = bits,
          .block_columns = ReadGroupColumns(keys, "group_size", 128),
          .zero_bits = static_cast<double>(bits),
          .column_bits = 32};
}

Quantization ReadAwq(const JsonField& keys, QuantizedModules& modules) {
  modules.excluded.Add("lm_head");
  modules.excluded.AddList(keys.Find("modules_to_not_convert"));
  const int64_t bits = keys.IntOr("bits", keys.IntOr("w_bit", 4, 2, 8), 2, 8);
  return {.bits = bits,
          .block_columns = ReadGroupColumns(
              keys, "group_size", ReadGroupColumns(keys, "q_group_size", 128)),
          .zero_bits = static_cast<double>(bits)};
}

Quantization ReadBitsAndBytes(const JsonField& keys,
                              QuantizedModules& modules) {
  // A list replaces the default.
  if (!modules.excluded.AddList(keys.Find("llm_int8_skip_modules"))) {
    modules.excluded.Add("lm_head");
  }
  const bool four = keys.BoolOr("load_in_4bit", false);
  if (four == keys.BoolOr("load_in_8bit", false)) {
    Refuse("'{0}' must set one of 'load_in_4bit' and 'load_in_8bit'",
           keys.path());
  }
  if (!four) {
    RefuseIfSet(keys, "llm_int8_has_fp16_weight");
    return {.bits = 8, .scale_bits = 32};
  }
  // Double quantisation keeps a scale in a byte, and an f32 for 256 of them.
  const bool twice = keys.BoolOr("bnb_4bit_use_double_quant", false);
  return {.bits = 4,
          .block_columns = 64,
          .scale_bits = twice ? 8 + 32.0 / 256 : 32};
}

Quantization ReadFp8Rows(const JsonField& keys, QuantizedModules& modules) {
  modules.excluded.Add("lm_head");
  modules.excluded.AddList(keys.Find("modules_to_not_convert"));
  modules.excluded.AddList(keys.Find("ignored_layers"));
  return {.bits = 8, .scale_bits = 32};
}

Quantization ReadFp8Blocks(const JsonField& keys, QuantizedModules& modules) {
  Quantization result = ReadFp8Rows(keys, modules);
  RefuseIfSet(keys, "modules_to_convert");
  RefuseIfSet(keys, "dequantize");
  if (keys.TextOr("scale_fmt", "float") == "ue8m0") result.scale_bits = 8;
  if (const auto block = keys.Find("weight_block_size")) {
    ReadBlockShape(*block, result);
  } else {
    result.block_rows = result.block_columns =
        keys.Has("weight_block_size") ? 0 : 128;
  }
  return result;
}

// compressed-tensors describes weights and caches alike.
Quantization ReadCompressedScheme(const JsonField& keys, DType model_type) {
  Quantization result{.bits = keys.IntOr("num_bits", 8, 1, 8)};
  const bool real = keys.TextOr("type", "int") == "float";
  result.method = Format("{0}{1}", real ? "fp" : "int", result.bits);
  // Four-bit floats have one-byte scales.
  result.scale_bits = real && result.bits == 4
                          ? 8
                          : 8 * static_cast<double>(ElementBytes(model_type));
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

void ReadCompressedTensors(const JsonField& keys, Config& config) {
  if (const auto sparsity = keys.FindSet("sparsity_config")) {
    if (sparsity->TextOr("format", "dense") != "dense") RefuseToSize(*sparsity);
  }
  RefuseIfSet(keys, "transform_config");
  const DType model_type = config.dtype.value_or(DType::kF16);
  if (const auto cache = keys.FindSet("kv_cache_scheme")) {
    config.kv_quantization = ReadCompressedScheme(*cache, model_type);
  }
  if (!keys.Has("config_groups") && !keys.Has("sparsity_config") &&
      !config.kv_quantization) {
    RefuseToSize(keys);
  }
  const std::optional<JsonField> groups = keys.FindSet("config_groups");
  if (!groups) return;
  for (const std::string& name : groups->Keys()) {
    const JsonField group = (*groups)[name];
    const std::optional<JsonField> weights = group.Find("weights");
    if (!weights) continue;
    // One description holds for every matrix.
    if (config.quantization) RefuseToSize(group);
    QuantizedModules modules;
    ModulePatterns& included = modules.included.emplace();
    included.AddList(group["targets"]);
    if (included.Matches("Embedding") ||
        included.Matches("model.embed_tokens")) {
      RefuseToSize(group["targets"]);
    }
    if (included.Matches("Linear")) modules.included.reset();
    modules.excluded.AddList(keys.Find("ignore"));
    Quantization result = ReadCompressedScheme(*weights, model_type);
    result.method = "compressed-tensors";
    result.skipped = modules.Others(config);
    config.quantization = std::move(result);
  }
}

}  // namespace

void ReadQuantization(const JsonField& field, Config& config,
                      const char* implied) {
  using Reader = Quantization (*)(const JsonField&, QuantizedModules&);
  constexpr std::pair<const char*, Reader> kMethods[] = {
      {"gptq", ReadGptq},
      {"awq", ReadAwq},
      {"bitsandbytes", ReadBitsAndBytes},
      {"fp8", ReadFp8Blocks},
      {"fbgemm_fp8", ReadFp8Rows}};
  // The first files of bitsandbytes name no method.
  const bool unnamed = implied == nullptr && !field.Find("quant_method");
  if (unnamed && !field.Has("load_in_4bit") && !field.Has("load_in_8bit")) {
    RefuseToSize(field);
  }
  const std::string method =
      llvm::StringRef(field.TextOr("quant_method", implied != nullptr
                                                       ? implied
                                                       : "bitsandbytes"))
          .lower();
  if (method == "compressed-tensors" || method == "compressed_tensors") {
    return ReadCompressedTensors(field, config);
  }
  for (const auto& [name, read] : kMethods) {
    if (method != name) continue;
    QuantizedModules modules;
    Quantization result = read(field, modules);
    result.method = method;
    result.skipped = modules.Others(config);
    config.quantization = std::move(result);
    if (const auto cache = field.FindSet("kv_cache_scheme")) {
      if (method != "fp8" || cache->Text() != "static") RefuseToSize(*cache);
      config.kv_quantization = {
          .method = "fp8", .bits = 8, .block_rows = 0, .scale_bits = 32};
    }
    return;
  }
  RefuseToSize(field["quant_method"]);
}

}  // namespace memplan::hf

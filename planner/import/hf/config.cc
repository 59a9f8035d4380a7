#include "planner/import/hf/config.h"

#include <algorithm>
#include <utility>

#include "planner/import/hf/family_reader.h"
#include "planner/import/hf/readers.h"
#include "planner/import/hf/towers.h"
#include "planner/models/recipe.h"
#include "schema/support/text_limit.h"

namespace memplan::hf {
namespace {

Family IdentifyFamily(const JsonField& root) {
  std::vector<JsonField> architectures;
  if (const auto list = root.Find("architectures")) {
    architectures = list->Items();
  }
  const std::optional<JsonField> type = root.FindSet("model_type");
  if (!type && architectures.empty()) {
    Refuse(
        "it has neither 'model_type' nor 'architectures', so it is not a "
        "model's config.json");
  }
  const JsonField& key = type ? *type : architectures[0];
  const std::vector<Family> families = AllFamilies();
  const auto found = llvm::find_if(families, [&](const auto& f) {
    return key.Text() == (type ? f.model_type : f.architecture);
  });
  if (found == families.end()) RefuseUnknownFamily(root);
  for (const JsonField& architecture : architectures) {
    // Early Llama files have LLaMAForCausalLM.
    const std::string name = architecture.Text();
    if (llvm::none_of(families, [&](const Family& f) {
          return llvm::StringRef(name).equals_insensitive(f.architecture);
        })) {
      architecture.Reject(Format("but only {0} is built from a config; {1}",
                                 found->architecture, kExportAdvice));
    }
  }
  return *found;
}

// Keys that show a mechanism, unless the family has read them.
void RefuseOtherArithmetic(FamilyReader& in) {
  constexpr std::pair<const char*, const char*> kKeys[] = {
      {"num_local_experts", "a mixture of experts"},
      {"num_experts", "a mixture of experts"},
      {"n_routed_experts", "a mixture of experts"},
      {"attention_chunk_size", "chunked attention"},
      {"attn_logit_softcapping", "a cap on attention scores"},
      {"final_logit_softcapping", "a cap on logits"},
      {"per_layer_config", "a model whose layers differ in size"},
      {"is_encoder_decoder", "an encoder"},
      {"add_cross_attention", "cross attention"},
  };
  const auto refuse = [](const JsonField& field, const char* what) {
    field.Reject(
        Format("but {0} is not built from a config; {1}", what, kExportAdvice));
  };
  for (const auto& [key, what] : kKeys) {
    const auto field = in.root.FindSet(key);
    if (field && !in.WasRead(key)) refuse(*field, what);
  }
  if (const auto causal = in.Find("is_causal"); causal && !causal->Bool())
    refuse(*causal, "attention in both directions");
}

std::optional<DType> ReadConfigType(FamilyReader& in) {
  std::optional<JsonField> field = in.root.Find("dtype");
  if (!field) field = in.Find("torch_dtype");
  if (!field || field->Text() == "auto") return std::nullopt;
  const std::optional<DType> dtype = models::FloatTypeNamed(field->Text());
  if (!dtype) field->Reject("not bfloat16, float16, float32 or float64");
  return dtype;
}

std::string ReadWeightsName(const JsonField& root) {
  const std::optional<JsonField> field = root.Find("transformers_weights");
  if (!field) return "";
  std::string name = field->Text();
  if (!IsWithinFolder(name) || !(name.ends_with(".safetensors") ||
                                 name.ends_with(".safetensors.index.json"))) {
    field->Reject("not a safetensors file or index in the model's folder");
  }
  return name;
}

bool ClaimsTying(const JsonField& whole) {
  constexpr const char* kKey = "tie_word_embeddings";
  return whole.FindSet(kKey) ||
         whole.FindSet("text_config").value_or(whole).FindSet(kKey);
}

}  // namespace

std::vector<Family> AllFamilies() {
  std::vector<Family> all;
  for (const auto rows : {DenseFamilies(), GemmaFamilies(), ExpertFamilies(),
                          LatentFamilies(), HybridFamilies()}) {
    llvm::append_range(all, rows);
  }
  return all;
}

llvm::Expected<Config> ReadConfig(std::string_view json, bool untied) try {
  MEMPLAN_RETURN_IF_ERROR(
      RefuseOverMib(json.size(), 16, "a model's config.json"));
  const llvm::json::Value document = ParsePythonJson(json);
  Config config;
  const auto decoder = UnwrapDecoder(document, config.notes);
  const JsonField root(decoder ? *decoder : document);
  const Family family = IdentifyFamily(root);
  FamilyReader in(root, family, config);
  family.read(in);
  in.Finish();
  RefuseOtherArithmetic(in);
  config.model_type = decoder ? JsonField(document).TextOr("model_type", "")
                              : family.model_type;
  if (decoder) ReadWrapper(JsonField(document), config);
  config.claims_tying = ClaimsTying(JsonField(document));
  if (untied) config.tied_embeddings = false;
  if (root.FindSet("auto_map")) {
    config.notes.emplace_back(
        "The code that auto_map names is not read: this is the model that "
        "transformers builds without trust_remote_code");
  }
  config.weights_name = ReadWeightsName(root);
  config.dtype = ReadConfigType(in);
  if (const auto mlx = root.FindSet("quantization")) {
    ReadQuantization(*mlx, config, "mlx");
    return config;
  }
  // The second is compressed-tensors' earlier key.
  for (const char* key : {"quantization_config", "compression_config"}) {
    if (const auto field = in.Find(key); field && field->Truthy()) {
      ReadQuantization(*field, config);
      break;
    }
  }
  return config;
} catch (const Refusal& refusal) {
  return BadInput("{0}", refusal.what());
}

}  // namespace memplan::hf

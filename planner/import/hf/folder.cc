#include "planner/import/hf/folder.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "planner/import/hf/header_audit.h"
#include "planner/import/hf/readers.h"
#include "planner/import/hf/towers.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan::hf {
namespace {

constexpr const char* kModelOptFile = "hf_quant_config.json";

// Where quantisers leave their settings, and the method that each implies.
constexpr std::pair<const char*, const char*> kQuantizationFiles[] = {
    {"quantize_config.json", "gptq"},
    {"quant_config.json", "awq"},
    {"quantization_config.json", nullptr},
    {kModelOptFile, "modelopt"}};

// Whatever the format, its values have some bits each, and its scales and the
// like are spread over them.
models::Quantization MeasurePacked(const PackedMatrix& matrix) {
  const auto values = static_cast<double>(ElementCount(matrix.shape));
  const double bits = 8 * static_cast<double>(matrix.value_bytes) / values;
  // The experts of a stack may differ.
  if (bits < 1 ||
      (matrix.shape[0] == 1 && (bits != std::floor(bits) || bits > 8))) {
    Refuse(
        "'{0}' is stored in {1:F2} bits a value, which memplan cannot size: a "
        "quantised matrix must have a whole number up to 8; {2}",
        matrix.saved_module, bits, kSizeAloneAdvice);
  }
  const double whole = std::min(std::floor(bits), 8.0);
  return {.bits = static_cast<int64_t>(whole),
          .block_columns = 1,
          .scale_bits = 8 * static_cast<double>(matrix.bytes) / values - whole};
}

// The config's scheme, if it gives about the matrix's size and not much less.
std::optional<models::Quantization> ConfirmScheme(
    const models::Quantization* described, const PackedMatrix& matrix) {
  // Formats add tables and shapes that no method's description counts.
  constexpr int64_t kMaxExtraBytes = 2048;
  if (described == nullptr) return std::nullopt;
  const int64_t implied = QuantizedBytes(*described, matrix.shape);
  const int64_t extra = DivideUp(matrix.bytes, matrix.shape[0]) - implied;
  if (std::abs(extra) > implied / 20 + kMaxExtraBytes) return std::nullopt;
  models::Quantization scheme = *described;
  if (extra > kMaxExtraBytes)
    scheme.matrix_bits += 8 * static_cast<double>(extra);
  return scheme;
}

void SizeAsStored(const std::vector<PackedMatrix>& packed, Config& config) {
  const std::optional<models::QuantizedWeights>& given = config.quantization;
  if (packed.empty() && given) {
    Refuse(
        "it describes {0} weights, but the checkpoint's are all floating-point "
        "numbers; {1}",
        given->method, kSizeAloneAdvice);
  }
  if (packed.empty()) return;
  models::QuantizedWeights stored{.method = given ? given->method : "packed"};
  std::vector<std::string> differing;
  for (const PackedMatrix& matrix : packed) {
    const auto* const described = given ? given->Find(matrix.module) : nullptr;
    const auto confirmed = ConfirmScheme(described, matrix);
    if (described != nullptr && !confirmed)
      differing.push_back(matrix.saved_module);
    models::Quantization& scheme = stored.modules[matrix.module];
    scheme = confirmed ? *confirmed : MeasurePacked(matrix);
    scheme.method = stored.method;
  }
  if (!given) {
    config.notes.push_back(
        Format("The config names no quantisation, but the checkpoint has {0} "
               "quantised matrices, which are sized as stored",
               packed.size()));
  } else if (!differing.empty()) {
    config.notes.push_back(
        Format("{0} of the checkpoint's matrices, such as '{1}', differ from "
               "the config's {2} settings, and are sized as stored",
               differing.size(), differing[0], stored.method));
  }
  config.quantization = std::move(stored);
}

// Where all headers are at hand they say more than a side file does, except of
// the cache.
void ResolveQuantization(const std::string& folder,
                         const std::optional<HeaderAudit>& audit,
                         Config& config) {
  if (audit && audit->complete) {
    if (!config.quantization) {
      ReadSideFile(folder, kModelOptFile, [&](const JsonField& root) {
        ReadModelOptCache(root, config);
      });
    }
    return SizeAsStored(audit->packed, config);
  }
  if (!config.quantization) {
    for (const auto& file : kQuantizationFiles) {
      const auto read = [&](const JsonField& root) {
        ReadQuantization(root, config, file.second);
      };
      if (!ReadSideFile(folder, file.first, read)) continue;
      config.notes.push_back(
          Format("The weights are quantised as {0} says", file.first));
      break;
    }
  }
  if (!audit || audit->packed.empty()) return;
  if (!config.quantization) {
    Refuse(
        "the checkpoint's index has '{0}' quantised, but nothing says how; "
        "download its files, or {1}",
        audit->packed[0].saved_module, kSizeAloneAdvice);
  }
  // A matrix that the index lists without scales is not quantised.
  std::set<std::string> listed;
  for (const PackedMatrix& matrix : audit->packed) listed.insert(matrix.module);
  std::erase_if(config.quantization->modules, [&](const auto& module) {
    return !listed.contains(module.first);
  });
}

// transformers ties two saved matrices only if they are equal.
bool HasOwnHead(const HeaderAudit& audit, Config& config) {
  if (audit.packs_a_table) {
    config.notes.emplace_back(
        "The checkpoint has an lm_head beside its embedding, and quantises "
        "either, so they are not tied, despite tie_word_embeddings");
    return true;
  }
  if (audit.second_table == nullptr) return false;
  if (audit.complete && !EqualAs(*audit.table, *audit.second_table,
                                 config.dtype.value_or(DType::kF32))) {
    config.notes.emplace_back(
        "The checkpoint's lm_head differs from its embedding, so as in "
        "transformers they are not tied, despite tie_word_embeddings");
    return true;
  }
  if (audit.complete) return false;
  config.notes.emplace_back(
      config.claims_tying
          ? "The index lists an lm_head beside the tied embedding. It counts "
            "as tied; if its values differ, it takes memory of its own"
          : "The index lists an lm_head, and the config does not say that it "
            "is tied, so it takes memory of its own");
  return !config.claims_tying;
}

// That of its largest tensor; nothing if the folder has no weights.
std::optional<DType> StoredType(Checkpoint& checkpoint) try {
  SavedTensor largest;
  for (const auto& [name, x] : checkpoint.Tensors()) {
    if (x.float_type() && x.data.size() > largest.data.size()) largest = x;
  }
  return largest.float_type();
} catch (const Refusal& refusal) {
  Refuse(
      "it names no dtype, nor does --dtype, and its weights are unreadable: "
      "{0}",
      refusal.what());
}

// Not where the file's links lead: the Hub's cache keeps those apart.
std::string FolderOfConfig(const std::string& path) {
  return llvm::sys::path::parent_path(path).str();
}

}  // namespace

bool ReadSideFile(const std::string& folder, const char* name,
                  llvm::function_ref<void(const JsonField&)> read) {
  const std::string path = PathInFolder(folder, name);
  if (!llvm::sys::fs::is_regular_file(path)) return false;
  ReadJsonFile(path, 16, "such a file", read);
  return true;
}

llvm::Expected<Folder> ReadFolder(const std::string& path,
                                  std::string_view json, bool needs_dtype,
                                  bool with_weights, bool trains_adapter) try {
  MEMPLAN_ASSIGN_OR_RETURN(Config config, ReadConfig(json));
  const std::string folder = FolderOfConfig(path);
  auto checkpoint = std::make_shared<Checkpoint>(folder, config.weights_name);
  if (!config.dtype && needs_dtype) config.dtype = StoredType(*checkpoint);
  if (llvm::sys::path::filename(path) != "config.json" && !with_weights) {
    auto weights = std::make_shared<SavedWeights>(checkpoint, config);
    return Folder{std::move(config), std::move(weights)};
  }
  bool has_headers = false;
  try {
    has_headers = !checkpoint->Tensors().empty();
  } catch (const Refusal& refusal) {
    if (with_weights) throw;
    config.notes.push_back(Format(
        "The config is not held against its weights: {0}", refusal.what()));
  }
  std::optional<HeaderAudit> audit;
  if (has_headers) {
    audit = AuditHeaders(*checkpoint, config);
    if (HasOwnHead(*audit, config)) {
      // The quantisation may have a rule for the head.
      MEMPLAN_ASSIGN_OR_RETURN(Config untied,
                               ReadConfig(json, /*untied=*/true));
      config.quantization = std::move(untied.quantization);
      config.tied_embeddings = false;
    }
    MeasureTowers(checkpoint->Tensors(), audit->has_unread, config);
    llvm::append_range(config.notes, audit->notes);
  }
  ResolveQuantization(folder, audit, config);
  std::optional<Adapter> adapter = ReadAdapter(folder, config);
  const bool merges = adapter && !trains_adapter;
  if (merges && config.quantization) {
    Refuse(
        "the adapter of {0} cannot be merged into {1} weights; plan a copy of "
        "the config under another name, and --reserve the adapter's size",
        kAdapterConfig, config.quantization->method);
  }
  if (merges) {
    config.notes.push_back(
        Format("The LoRA adapter of {0} is merged into {1} matrices",
               kAdapterConfig, adapter->factors.size()));
  }
  auto weights = std::make_shared<SavedWeights>(checkpoint, config,
                                                merges ? *adapter : Adapter());
  return Folder{std::move(config), std::move(weights), std::move(adapter)};
} catch (const Refusal& refusal) {
  return BadInput("{0}", refusal.what());
}

llvm::Expected<std::vector<std::string>> FolderPaths(
    const std::string& path, std::string_view json) try {
  // What is wrong with a config is for its planning to say.
  const auto config = llvm::expectedToOptional(ReadConfig(json));
  const std::string folder = FolderOfConfig(path);
  Checkpoint checkpoint(folder, config ? config->weights_name : "");
  std::vector<std::string> names = {checkpoint.IndexName()};
  llvm::append_range(names, checkpoint.FileNames());
  names.insert(names.end(), {kAdapterConfig, kAdapterWeights});
  for (const auto& [name, method] : kQuantizationFiles) names.push_back(name);
  for (std::string& name : names) name = PathInFolder(folder, name);
  return names;
} catch (const Refusal& refusal) {
  return BadInput("{0}", refusal.what());
}

}  // namespace memplan::hf

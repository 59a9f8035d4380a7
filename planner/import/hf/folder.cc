#include "planner/import/hf/folder.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "planner/import/hf/readers.h"
#include "schema/decoder_ports.h"
#include "schema/support/error.h"

namespace memplan::hf {
namespace {

constexpr const char* kTableName = decoder_ports::kEmbeddingTable;
constexpr const char* kHeadName = "lm_head.weight";
constexpr const char* kSizeAloneAdvice =
    "to size the config alone, copy it to another name";

// Where quantisers leave their settings, and the method that each implies. The
// last is NVIDIA's ModelOpt, which only its tensors can size.
constexpr std::pair<const char*, const char*> kQuantizationFiles[] = {
    {"quantize_config.json", "gptq"},
    {"quant_config.json", "awq"},
    {"quantization_config.json", nullptr},
    {"hf_quant_config.json", nullptr}};

// A matrix that is saved in another form than as floating-point numbers.
struct PackedMatrix {
  std::string module;
  Dims shape;
  // Of its largest tensor, and of all that belong to it.
  int64_t value_bytes = 0;
  int64_t bytes = 0;
};

// Compares the parameters that a config implies with a checkpoint's tensors.
class HeaderAudit {
 public:
  HeaderAudit(const SavedTensors& saved, const Config& config) {
    for (const auto& [name, header] : saved) {
      // A model saved without its head has no prefix.
      const bool bare = name.starts_with("layers.") ||
                        name.starts_with("embed_tokens.") ||
                        name.starts_with("norm.");
      unread[bare ? "model." + name : name] = header;
      complete &= !header.type.empty();
      path_ = header.path;
    }
    if (config.tied_embeddings) TakeSecondTable(config);
    for (const auto& [name, shape] : ParameterShapes(config)) Take(name, shape);
    std::erase_if(unread, [](const auto& tensor) {
      return tensor.first.ends_with("rotary_emb.inv_freq");
    });
  }

  // Whether every file was there. Otherwise an index has given some names.
  bool complete = true;
  // Whether a tied embedding is saved under both of its names.
  bool has_second_table = false;
  std::vector<PackedMatrix> packed;
  // The modules with a matrix of floating-point numbers.
  std::set<std::string> plain;
  SavedTensors unread;

 private:
  // Either of two tied matrices may be the one that was saved.
  void TakeSecondTable(const Config& config) {
    plain.insert("lm_head");
    const auto head = unread.find(kHeadName);
    if (head == unread.end()) return;
    has_second_table = !unread.try_emplace(kTableName, head->second).second;
    CheckHeader(kHeadName, head->second, {config.vocabulary, config.hidden});
    unread.erase(head);
  }

  void Take(const std::string& name, const Dims& shape) {
    const std::string module = llvm::StringRef(name).rsplit('.').first.str();
    const auto found = unread.find(name);
    const bool is_matrix = shape.size() == 2 && name != kTableName;
    // bitsandbytes may pack into floats, and an index gives no types.
    const bool is_plain =
        found != unread.end() &&
        ((found->second.float_type() && found->second.shape == shape) ||
         (CountParts(module) == 1 &&
          (found->second.type.empty() || found->second.float_type())));
    if (is_matrix && !is_plain && TakePacked(module, shape)) return;
    if (found == unread.end()) {
      Refuse("{0} has no tensor '{1}', which the config implies; {2}", path_,
             name, kSizeAloneAdvice);
    }
    CheckHeader(name, found->second, shape);
    unread.erase(found);
    if (is_matrix) plain.insert(module);
  }

  // The last character of the names' prefix, '.', is followed by '/'.
  ptrdiff_t CountParts(const std::string& module) const {
    return std::distance(unread.lower_bound(module + "."),
                         unread.lower_bound(module + "/"));
  }

  // The module's bias comes first by name, and has been taken.
  bool TakePacked(const std::string& module, const Dims& shape) {
    if (CountParts(module) == 0) return false;
    PackedMatrix matrix{module, shape};
    for (auto part = unread.lower_bound(module + ".");
         part != unread.end() && part->first.starts_with(module + ".");
         part = unread.erase(part)) {
      matrix.value_bytes =
          std::max(matrix.value_bytes, std::ssize(part->second.data));
      matrix.bytes += std::ssize(part->second.data);
    }
    packed.push_back(std::move(matrix));
    return true;
  }

  static void CheckHeader(const std::string& name, const SavedTensor& header,
                          const Dims& shape) {
    if (header.type.empty()) return;
    if (!header.float_type()) {
      Refuse("{0}: tensor '{1}' is {2}, which memplan cannot size; {3}",
             header.path, name, header.type, kSizeAloneAdvice);
    }
    if (header.shape != shape) {
      Refuse("{0}: tensor '{1}' is {2}, but the config implies {3}; {4}",
             header.path, name, FormatShape(header.shape), FormatShape(shape),
             kSizeAloneAdvice);
    }
  }

  std::string path_;
};

// Whatever the format, its values have some bits each, and its scales and the
// like are spread over them.
models::Quantization MeasurePacked(const std::vector<PackedMatrix>& packed) {
  const auto bits_of = [](const PackedMatrix& matrix) {
    return 8 * static_cast<double>(matrix.value_bytes) /
           static_cast<double>(ElementCount(matrix.shape));
  };
  const double bits = bits_of(packed[0]);
  double values = 0;
  double other_bits = 0;
  for (const PackedMatrix& matrix : packed) {
    if (bits_of(matrix) != bits || bits != std::floor(bits) || bits < 1 ||
        bits > 8) {
      Refuse(
          "'{0}' is stored in {1:F2} bits a value, which memplan cannot size: "
          "all quantised matrices must have one whole number up to 8; {2}",
          matrix.module, bits_of(matrix), kSizeAloneAdvice);
    }
    values += static_cast<double>(ElementCount(matrix.shape));
    other_bits += 8 * static_cast<double>(matrix.bytes - matrix.value_bytes);
  }
  return {.method = "packed",
          .bits = static_cast<int64_t>(bits),
          .block_columns = 1,
          .scale_bits = other_bits / values};
}

void CheckPackedSizes(const models::Quantization& method,
                      const std::vector<PackedMatrix>& packed) {
  if (packed.empty()) {
    Refuse(
        "it describes {0} weights, but the checkpoint's are all floating-point "
        "numbers; {1}",
        method.method, kSizeAloneAdvice);
  }
  // Formats add tables and shapes that no method's description counts.
  constexpr int64_t kMaxExtraBytes = 2048;
  for (const PackedMatrix& matrix : packed) {
    const int64_t implied = QuantizedBytes(method, matrix.shape);
    if (std::abs(matrix.bytes - implied) > implied / 20 + kMaxExtraBytes) {
      Refuse(
          "the checkpoint has {0:N} bytes for '{1}', but its {2} settings "
          "imply {3:N}; {4}",
          matrix.bytes, matrix.module, method.method, implied,
          kSizeAloneAdvice);
    }
  }
}

// Where all headers are at hand they say more than a side file does.
void ResolveQuantization(const std::string& folder,
                         const std::optional<HeaderAudit>& audit,
                         Config& config) {
  if (!audit || !audit->complete) {
    if (config.quantization) return;
    for (const auto& file : kQuantizationFiles) {
      const auto read = [&](const JsonField& root) {
        ReadQuantization(root, config, file.second);
      };
      if (!ReadSideFile(folder, file.first, read)) continue;
      config.notes.push_back(
          Format("The weights are quantised as {0} says", file.first));
      break;
    }
    if (audit && !audit->packed.empty() && !config.quantization) {
      Refuse(
          "the checkpoint's index has '{0}' quantised, but nothing says how; "
          "download its files, or {1}",
          audit->packed[0].module, kSizeAloneAdvice);
    }
    return;
  }
  if (config.quantization) {
    CheckPackedSizes(*config.quantization, audit->packed);
  } else if (!audit->packed.empty()) {
    config.quantization = MeasurePacked(audit->packed);
    config.notes.push_back(
        Format("The config names no quantisation, but the checkpoint has {0} "
               "matrices in {1} bits, which are sized as stored",
               audit->packed.size(), config.quantization->bits));
  }
  if (config.quantization) config.quantization->skipped = audit->plain;
}

// transformers ties two saved matrices only if they are equal.
void ResolveTying(const HeaderAudit& audit, Checkpoint& checkpoint,
                  Config& config) {
  if (!audit.has_second_table) return;
  if (!audit.complete) {
    config.notes.emplace_back(
        "The index lists an lm_head beside the tied embedding. It counts as "
        "tied; if its values differ, it takes memory of its own");
  } else if (!checkpoint.Equal(kTableName, kHeadName,
                               {config.vocabulary, config.hidden},
                               config.dtype.value_or(DType::kF32))) {
    config.tied_embeddings = false;
    config.notes.emplace_back(
        "The checkpoint's lm_head differs from its embedding, so as in "
        "transformers they are not tied, despite tie_word_embeddings");
  }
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
                                  bool with_weights) try {
  MEMPLAN_ASSIGN_OR_RETURN(Config config, ReadConfig(json));
  const std::string folder = FolderOfConfig(path);
  auto checkpoint = std::make_shared<Checkpoint>(folder, config.weights_name);
  if (!config.dtype && needs_dtype) config.dtype = StoredType(*checkpoint);
  if (llvm::sys::path::filename(path) != "config.json" && !with_weights) {
    return Folder{std::move(config), std::move(checkpoint)};
  }
  SavedTensors saved;
  try {
    saved = checkpoint->Tensors();
  } catch (const Refusal& refusal) {
    if (with_weights) throw;
    config.notes.push_back(Format(
        "The config is not held against its weights: {0}", refusal.what()));
  }
  std::optional<HeaderAudit> audit;
  if (!saved.empty()) {
    audit.emplace(saved, config);
    ResolveTying(*audit, *checkpoint, config);
    if (!audit->unread.empty()) {
      config.notes.push_back(
          Format("The config has no use for {0} of the checkpoint's tensors, "
                 "such as '{1}'; as in transformers, they are left out",
                 audit->unread.size(), audit->unread.begin()->first));
    }
  }
  ResolveQuantization(folder, audit, config);
  std::optional<Adapter> adapter = ReadAdapter(folder, config);
  if (adapter) {
    config.notes.push_back(
        Format("The LoRA adapter of {0} is merged into {1} matrices",
               kAdapterConfig, adapter->factors.size()));
    checkpoint->set_adapter(*adapter);
  }
  return Folder{std::move(config), std::move(checkpoint), adapter.has_value()};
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

// The tensors that a model stores, in its own file or beside it.

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "planner/import/onnx/model.h"
#include "planner/import/onnx/type.h"
#include "planner/ir/refusal.h"
#include "schema/limits.h"

namespace memplan::onnx {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kChunkBytes = 1 << 20;

bool IsWithin(const fs::path& file, const fs::path& folder) {
  return !folder.empty() &&
         std::ranges::mismatch(folder, file).in1 == folder.end();
}

// Links are followed only to where the model itself is. In a Hub cache every
// file of a snapshot is a link into the repository's `blobs`, whose entries may
// be links into the `blobs` of the whole cache.
bool IsBeside(const fs::path& data, const fs::path& model) {
  std::error_code ignored;
  const fs::path folder = fs::canonical(model.parent_path(), ignored);
  if (IsWithin(data, folder) ||
      IsWithin(data, fs::canonical(model, ignored).parent_path())) {
    return true;
  }
  for (fs::path at = folder; at.has_relative_path(); at = at.parent_path()) {
    const fs::path repository = at.parent_path();
    if (at.filename() == "snapshots" &&
        repository.filename().string().starts_with("models--")) {
      return IsWithin(data, repository / "blobs") ||
             IsWithin(data, repository.parent_path() / "blobs");
    }
  }
  return false;
}

llvm::Error StreamFile(const fs::path& model, const std::string& location,
                       int64_t offset, int64_t size_bytes, ByteSink sink) {
  std::error_code error;
  const fs::path path = fs::canonical(model.parent_path() / location, error);
  if (error) return BadInput("{0}; put it beside the model", error.message());
  if (!IsBeside(path, model)) {
    return BadInput("it is a link out of the model's folder; copy it there");
  }
  if (!fs::is_regular_file(path, error)) return BadInput("it is not a file");
  const auto file_bytes = static_cast<int64_t>(fs::file_size(path, error));
  if (error || offset > file_bytes || size_bytes > file_bytes - offset) {
    return BadInput("it has {0} bytes, too few for {1} at offset {2}",
                    file_bytes, size_bytes, offset);
  }
  std::ifstream file(path, std::ios::binary);
  file.seekg(offset);
  std::string chunk;
  for (int64_t left = size_bytes; left > 0; left -= kChunkBytes) {
    chunk.resize(std::min(left, kChunkBytes));
    if (!file.read(chunk.data(), std::ssize(chunk))) {
      return BadInput("cannot read it");
    }
    sink(chunk);
  }
  return llvm::Error::success();
}

int64_t SavedBytes(const SourceTensor& tensor) {
  const std::optional<int64_t> count = CheckedElementCount(tensor.shape);
  try {
    const Type type = Type::FromCode(tensor.type_code);
    if (!count) return 0;
    // As many as the pads of a tensor of the highest rank.
    if (type == DType::kI64 && tensor.shape.size() <= 1 &&
        *count <= 2 * static_cast<int64_t>(kMaxRank)) {
      return 0;
    }
    return static_cast<int64_t>(std::min<__int128>(
        (__int128{*count} * type.bits() + 7) / 8, kMaxBytes));
  } catch (const Refusal&) {
    // An unused tensor may be of any type.
    return tensor.stored_bytes.value_or(0);
  }
}

using TensorVisitor =
    llvm::function_ref<void(const std::string& name, const SourceTensor&)>;

void VisitTensors(const SourceGraph& graph, TensorVisitor visit);

void VisitTensors(const std::vector<Attribute>& attributes,
                  llvm::ArrayRef<std::string> outputs, TensorVisitor visit) {
  for (const Attribute& attribute : attributes) {
    for (const SourceTensor& tensor : attribute.tensors) {
      visit(outputs.empty() ? tensor.name : outputs[0], tensor);
    }
    for (const SourceGraph& inner : attribute.graphs)
      VisitTensors(inner, visit);
  }
}

void VisitTensors(const SourceGraph& graph, TensorVisitor visit) {
  for (const auto& [name, tensor] : graph.initializers) visit(name, tensor);
  for (const SourceNode& node : graph.nodes)
    VisitTensors(node.attributes, node.outputs, visit);
}

}  // namespace

Contents ExternalContents(const std::string& model_path,
                          const SourceTensor& tensor, int64_t size_bytes) {
  const fs::path relative = fs::path(tensor.location).lexically_normal();
  if (relative.is_absolute() || *relative.begin() == ".." ||
      tensor.location.find('\0') != std::string::npos) {
    Refuse(
        "its external data '{0}' is outside the model's folder; save the model "
        "with its data beside it",
        tensor.location);
  }
  std::error_code ignored;
  return [model = fs::absolute(model_path, ignored), name = tensor.name,
          location = relative.string(), offset = tensor.offset,
          size_bytes](ByteSink sink) {
    return WithContext(Format("external data '{0}' of '{1}'", location, name),
                       StreamFile(model, location, offset, size_bytes, sink));
  };
}

std::vector<SavedWeight> ListSavedWeights(const Model& model) {
  std::vector<SavedWeight> saved;
  const auto add = [&](const std::string& name, const SourceTensor& tensor) {
    saved.push_back({name, SavedBytes(tensor)});
  };
  VisitTensors(model.graph, add);
  for (const auto& [key, function] : model.functions)
    VisitTensors(function.body, add);
  return saved;
}

std::vector<std::string> DataFiles(const std::string& path) {
  const Model model = ParseModel(path);
  std::set<std::string> files;
  const auto add = [&](const std::string&, const SourceTensor& tensor) {
    if (tensor.location.empty()) return;
    files.insert((fs::path(path).parent_path() / tensor.location).string());
  };
  VisitTensors(model.graph, add);
  for (const auto& [key, function] : model.functions) {
    VisitTensors(function.body, add);
    VisitTensors(function.defaults, {}, add);
  }
  return {files.begin(), files.end()};
}

}  // namespace memplan::onnx

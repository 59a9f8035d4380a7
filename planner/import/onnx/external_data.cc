#include <algorithm>
#include <filesystem>
#include <fstream>

#include "planner/import/onnx/model.h"
#include "planner/ir/refusal.h"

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

}  // namespace memplan::onnx

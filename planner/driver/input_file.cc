#include "planner/driver/input_file.h"

#include <cerrno>
#include <cstdio>
#include <utility>

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// LLVM would read one that never ends until memory does.
llvm::ErrorOr<std::unique_ptr<llvm::MemoryBuffer>> ReadStream(
    const std::string& path) {
  constexpr size_t kMaxStreamBytes = size_t{1} << 30;
  const std::unique_ptr<FILE, int (*)(FILE*)> stream(
      std::fopen(path.c_str(), "rbe"), std::fclose);
  if (!stream) return std::error_code(errno, std::generic_category());
  std::string bytes;
  std::string chunk(size_t{1} << 20, '\0');
  while (!std::feof(stream.get())) {
    const size_t got = std::fread(chunk.data(), 1, chunk.size(), stream.get());
    if (std::ferror(stream.get())) {
      return std::error_code(errno, std::generic_category());
    }
    if (bytes.size() + got > kMaxStreamBytes) return std::errc::file_too_large;
    bytes.append(chunk, 0, got);
  }
  return llvm::MemoryBuffer::getMemBufferCopy(bytes);
}

}  // namespace

llvm::Expected<InputFile> InputFile::Open(const std::string& path) {
  if (llvm::sys::fs::is_directory(path)) {
    llvm::SmallString<256> config(path);
    llvm::sys::path::append(config, "config.json");
    if (llvm::sys::fs::is_regular_file(config)) return Open(config.str().str());
    return BadInput(
        "{0}: cannot read it: this folder has no config.json; name {1}", path,
        llvm::sys::fs::is_directory(path + "/snapshots")
            ? "a folder in its snapshots/"
            : "a file, or a Hugging Face model's folder");
  }
  bool is_stream = false;
  auto buffer =
      !llvm::sys::fs::is_other(path, is_stream) && is_stream
          ? ReadStream(path)
          : llvm::MemoryBuffer::getFile(path, /*IsText=*/false,
                                        /*RequiresNullTerminator=*/false);
  if (buffer.getError() == std::errc::file_too_large) {
    return BadInput("{0}: a pipe or a device may give 1 GiB; name a file",
                    path);
  }
  if (!buffer) {
    return BadInput("{0}: cannot read it: {1}", path,
                    buffer.getError().message());
  }
  if (std::string_view((*buffer)->getBuffer())
          .starts_with("version https://git-lfs")) {
    return BadInput(
        "{0}: this is a Git LFS pointer; fetch the file with `git lfs pull`",
        path);
  }
  InputFile file;
  file.path_ = path;
  file.buffer_ = std::move(*buffer);
  return file;
}

}  // namespace memplan

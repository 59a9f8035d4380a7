#include "planner/driver/input_file.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "planner/driver/foreign_files.h"
#include "runtime/core/plan.h"
#include "schema/error.h"

namespace memplan {
namespace {

// LLVM would read one that never ends until memory does.
llvm::ErrorOr<std::unique_ptr<llvm::MemoryBuffer>> ReadStream(
    const std::string& path) {
  constexpr size_t kMostStreamBytes = size_t{1} << 30;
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
    if (bytes.size() + got > kMostStreamBytes) return std::errc::file_too_large;
    bytes.append(chunk, 0, got);
  }
  return llvm::MemoryBuffer::getMemBufferCopy(bytes);
}

// A spreadsheet may write UTF-16, with or without its mark.
bool BeginsAsText(std::string_view bytes) {
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff"))
    return true;
  const llvm::StringRef head = bytes.substr(0, 16);
  return !head.contains(llvm::StringRef("\0\0\0\0", 4)) &&
         std::ranges::none_of(head, [](unsigned char c) {
           return c != 0 && c < ' ' && c != '\t' && c != '\n' && c != '\r';
         });
}

llvm::Error RefuseForeign(const std::string& path, const ForeignFile& file) {
  return BadInput(
      "{0}: this is {1}{2}. memplan plans .pt2, .onnx, .tflite and .pte files, "
      "Hugging Face folders and buffer lists (CSV)",
      path, file.what, file.remedy ? Format("; {0}", file.remedy) : "");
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

llvm::Expected<InputFile::Kind> InputFile::Classify() const {
  const std::string extension = llvm::sys::path::extension(path_).lower();
  const llvm::StringRef contents = text();
  if (LooksLikePlan(bytes())) return Kind::kPlan;
  if (contents.substr(4, 4) == "TFL3") return Kind::kTflite;
  if (contents.substr(4, 4) == "ET12") return Kind::kPte;
  if (const auto foreign = ForeignByContents(contents)) {
    return RefuseForeign(path_, *foreign);
  }
  if (extension == ".mplan") return Kind::kPlan;
  if (extension == ".onnx") return Kind::kOnnx;
  if (extension == ".tflite") return Kind::kTflite;
  if (extension == ".pte") return Kind::kPte;
  if (extension == ".pt2") return Kind::kPt2;
  const bool zipped = text().starts_with("PK\3\4");
  // torch.export.save takes any name, and the reader tells its files apart.
  constexpr std::string_view kZipNames[] = {".pt", ".pth", ".ckpt", ".zip"};
  if (zipped && llvm::is_contained(kZipNames, extension)) return Kind::kPt2;
  if (const auto foreign = ForeignByExtension(extension)) {
    return RefuseForeign(path_, *foreign);
  }
  if (zipped) return Kind::kPt2;
  if (extension == ".json") return Kind::kConfig;
  const std::string_view trimmed = contents.trim();
  if (trimmed.starts_with('{') && trimmed.ends_with('}')) {
    return RefuseForeign(path_, {"JSON", "a config's name must end in .json"});
  }
  if (BeginsAsText(contents)) return Kind::kBufferList;
  return RefuseForeign(path_, {"binary data of no format that memplan knows",
                               "an ONNX model's name must end in .onnx"});
}

}  // namespace memplan

#include "cli/replacing.h"

#include <sys/xattr.h>

#include <filesystem>
#include <optional>
#include <vector>

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "planner/driver/formats.h"
#include "runtime/core/plan.h"
#include "schema/digest.h"
#include "schema/error.h"
#include "schema/safetensors/safetensors.h"
#include "schema/weights_stamp.h"

namespace memplan {
namespace {

constexpr const char* kAppliedAttribute = "user.memplan.applied";
constexpr size_t kBytesToJudgeBy = 1 << 16;

std::string AppliedMark(std::string_view contents) {
  Digest digest;
  digest.AddBytes(contents);
  return Format("{0:x-16}", digest.value());
}

bool WasApplied(const std::string& path, std::string_view contents) {
  std::string mark(16, '\0');
  return getxattr(path.c_str(), kAppliedAttribute, mark.data(), mark.size()) >
             0 &&
         mark == AppliedMark(contents);
}

bool IsPlainText(llvm::StringRef head) {
  // The last character may be cut.
  size_t fault = 0;
  return !head.contains('\0') &&
         (llvm::json::isUTF8(head, &fault) || fault + 4 > kBytesToJudgeBy);
}

// What would be lost with the file, if anything.
std::optional<std::string> LostWith(const std::string& path,
                                    llvm::StringRef contents, Product product) {
  const llvm::StringRef head = contents.take_front(kBytesToJudgeBy);
  const std::string_view start = head;
  const std::string_view json = head.substr(kWeightsLengthBytes);
  const std::string extension = llvm::sys::path::extension(path).lower();
  if (head.empty() || LooksLikePlan(std::as_bytes(std::span(start))) ||
      json.starts_with(R"({"__metadata__":{"memplan_layout":)")) {
    return std::nullopt;
  }
  if (json.starts_with(kTrainedStamp)) {
    if (product == Product::kTrained) return std::nullopt;
    return "what `memplan train` saved";
  }
  if (product == Product::kArray && start.starts_with("\x93NUMPY")) {
    return std::nullopt;
  }
  const InputFormat* format =
      FormatByContents(head, extension, Match::kCertain);
  if (format != nullptr && format->host != nullptr) {
    if (product != Product::kApplied) return "a model";
    if (WasApplied(path, contents)) return std::nullopt;
    return "another model, which `memplan apply` did not write here";
  }
  format = FormatByExtension(extension);
  const std::optional<ForeignFile> named = ForeignByExtension(extension);
  if ((named && named->is_model) || (format != nullptr && format->is_model()) ||
      start.starts_with("version https://git-lfs")) {
    return "a model or weights that memplan did not write";
  }
  if (!IsPlainText(head)) return "data that memplan did not write";
  if (head.ltrim().take_front() == "{" &&
      (head.contains(R"("model_type":)") || head.contains(R"("weight_map":)") ||
       head.contains(R"("peft_type":)"))) {
    return "a model's configuration";
  }
  return std::nullopt;
}

// transformers takes the first of these that a folder has.
llvm::Error RefuseShadow(const std::filesystem::path& path) {
  std::vector<std::string> hidden = {path.string() + ".index.json"};
  if (path.filename() == "model.safetensors") {
    hidden.push_back(path.parent_path() / "pytorch_model.bin");
    hidden.push_back(path.parent_path() / "pytorch_model.bin.index.json");
  } else if (path.filename() == "adapter_model.safetensors") {
    hidden.push_back(path.parent_path() / "adapter_model.bin");
  }
  for (const std::string& other : hidden) {
    if (!llvm::sys::fs::exists(other)) continue;
    return BadInput(
        "{0}: a file of this name would hide the checkpoint {1}; choose "
        "another place for the output",
        path.string(), other);
  }
  return llvm::Error::success();
}

}  // namespace

llvm::Error RefuseLoss(const std::string& path, Product product) {
  if (product == Product::kSameModel) return llvm::Error::success();
  if (llvm::sys::fs::is_regular_file(path)) {
    const auto old = llvm::MemoryBuffer::getFile(
        path, /*IsText=*/false, /*RequiresNullTerminator=*/false);
    const std::optional<std::string> lost =
        old ? LostWith(path, (*old)->getBuffer(), product)
            : "something that cannot be read: " + old.getError().message();
    if (lost) {
      return BadInput(
          "{0}: it holds {1}; choose another place for the output, or delete "
          "the file first",
          path, *lost);
    }
  }
  return RefuseShadow(path);
}

void MarkAsApplied(const std::string& path, std::string_view contents) {
  const std::string mark = AppliedMark(contents);
  // Without the mark the file is only safer.
  setxattr(path.c_str(), kAppliedAttribute, mark.data(), mark.size(), 0);
}

}  // namespace memplan

#include "cli/output_files.h"

#include <fcntl.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <optional>

#include "llvm/ADT/SmallString.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Signals.h"
#include "planner/driver/formats.h"
#include "planner/emit/c_firmware.h"
#include "runtime/core/plan.h"
#include "schema/support/digest.h"
#include "schema/support/error.h"
#include "schema/support/safetensors.h"
#include "schema/weights_stamp.h"

namespace memplan {
namespace {

namespace fs = llvm::sys::fs;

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

// Also JSON Lines, and an object that is cut short. Markdown and logs may begin
// with a bracket too, but seldom end with one.
bool LooksLikeJson(llvm::StringRef text) {
  text.consume_front("\xEF\xBB\xBF");
  const std::string_view trimmed = text.trim();
  return trimmed.starts_with('{') ||
         (trimmed.starts_with('[') && trimmed.ends_with(']'));
}

// What would be lost with the file, if anything.
std::optional<std::string> LostWith(const std::string& path,
                                    llvm::StringRef contents, Product product) {
  const llvm::StringRef head = contents.take_front(kBytesToJudgeBy);
  const std::string_view start = head;
  const std::string_view json = head.substr(kWeightsLengthBytes);
  const std::string extension = llvm::sys::path::extension(path).lower();
  if (product == Product::kFirmware && !head.empty()) {
    if (start.starts_with(kFirmwareStamp)) return std::nullopt;
    return "something that --firmware did not write";
  }
  if (product == Product::kApplied && !head.empty()) {
    if (WasApplied(path, contents)) return std::nullopt;
    return "something that `memplan apply` did not write here";
  }
  if (head.empty() || product == Product::kBaseline ||
      LooksLikePlan(std::as_bytes(std::span(start))) ||
      json.starts_with(R"({"__metadata__":{"memplan_layout":)")) {
    return std::nullopt;
  }
  if (json.starts_with(kTrainedStamp) || start.starts_with(kAdapterStamp)) {
    if (product == Product::kTrained) return std::nullopt;
    return "what `memplan train` saved";
  }
  if (product == Product::kArray && start.starts_with("\x93NUMPY")) {
    return std::nullopt;
  }
  const InputFormat* format =
      FormatByContents(head, extension, Match::kCertain);
  if (format != nullptr && format->host != nullptr) return "a model";
  format = FormatByExtension(extension);
  const std::optional<ForeignFile> named = ForeignByExtension(extension);
  if ((named && named->is_model) || (format != nullptr && format->is_model()) ||
      start.starts_with("version https://git-lfs")) {
    return "a model or weights that memplan did not write";
  }
  if (!IsPlainText(head)) return "data that memplan did not write";
  if (start.starts_with(R"({"displayTimeUnit":"ns","traceEvents":[)")) {
    if (product == Product::kTrace) return std::nullopt;
    return "a trace";
  }
  if (!LooksLikeJson(contents)) return std::nullopt;
  if (head.contains(R"("memplan_baseline")")) return "a baseline";
  return "JSON, such as a model, a config or a tokenizer";
}

bool HoldsPlan(const std::string& path) {
  if (!fs::is_regular_file(path)) return false;
  const auto file = llvm::MemoryBuffer::getFile(
      path, /*IsText=*/false, /*RequiresNullTerminator=*/false);
  if (!file) return false;
  const std::string_view contents = (*file)->getBuffer();
  return LooksLikePlan(std::as_bytes(std::span(contents)));
}

// transformers and diffusers take a whole file before an index, and safetensors
// before a pickle.
llvm::Error RefuseShadow(const std::filesystem::path& path) {
  std::vector<std::string> hidden = {path.string() + ".index.json"};
  if (path.extension() == ".safetensors") {
    std::vector<std::string> pickles = {path.stem().string() + ".bin"};
    // Also a variant, such as model.fp16.safetensors.
    if (pickles[0].starts_with("model."))
      pickles.push_back("pytorch_" + pickles[0]);
    for (const std::string& name : pickles) {
      // They load no other names; such a .bin may be an ONNX model's data.
      if (llvm::StringRef(name).contains("_model."))
        hidden.push_back(path.parent_path() / name);
      hidden.push_back(path.parent_path() / (name + ".index.json"));
    }
  }
  for (const std::string& other : hidden) {
    if (!fs::exists(other) || HoldsPlan(other)) continue;
    return BadInput(
        "{0}: a file of this name would hide the checkpoint {1}; choose "
        "another place for the output",
        path.string(), other);
  }
  return llvm::Error::success();
}

// Text and memplan's own files may be replaced; a model, weights, JSON or other
// data may not. Also refuses a new file that transformers would load in place
// of a checkpoint beside it.
llvm::Error RefuseLoss(const std::string& path, Product product) {
  if (product == Product::kLossless) return llvm::Error::success();
  if (fs::is_regular_file(path)) {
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

llvm::Error Fill(llvm::raw_fd_ostream& out, const std::string& path,
                 OutputFiles::Writer writer) {
  // The default of one block costs a long list ten thousand system calls.
  out.SetBufferSize(size_t{1} << 18);
  llvm::Error error = writer(out);
  out.flush();
  const std::error_code code = out.error();
  out.clear_error();
  if (error) return error;
  return code ? CannotWrite(path, code) : llvm::Error::success();
}

// The file gets its name only when it is whole, so that not even SIGKILL leaves
// a part behind. File systems such as NFS cannot do that, and name it at once.
llvm::Error WriteNew(const std::string& name, const std::string& shown,
                     fs::perms permissions, OutputFiles::Writer writer) {
  const auto last_error = [&] {
    return CannotWrite(shown, {errno, std::generic_category()});
  };
  constexpr int kFlags = O_WRONLY | O_CLOEXEC;
  const std::string folder = std::filesystem::path(name).parent_path();
  int descriptor = fs::exists("/proc/self/fd")
                       ? open(folder.c_str(), kFlags | O_TMPFILE, 0666)
                       : -1;
  const bool unnamed = descriptor >= 0;
  if (!unnamed)
    descriptor = open(name.c_str(), kFlags | O_CREAT | O_EXCL, 0666);
  if (descriptor < 0) return last_error();

  llvm::raw_fd_ostream out(descriptor, /*shouldClose=*/true);
  if (permissions != fs::perms_not_known) {
    const std::error_code code = fs::setPermissions(descriptor, permissions);
    // Some file systems have no permissions to set.
    if (code && code != std::errc::operation_not_permitted &&
        code != std::errc::operation_not_supported) {
      return CannotWrite(shown, code);
    }
  }
  MEMPLAN_RETURN_IF_ERROR(Fill(out, shown, writer));
  if (fsync(descriptor) != 0) return last_error();
  const std::string handle = Format("/proc/self/fd/{0}", descriptor);
  if (unnamed && linkat(AT_FDCWD, handle.c_str(), AT_FDCWD, name.c_str(),
                        AT_SYMLINK_FOLLOW) != 0) {
    return last_error();
  }
  return llvm::Error::success();
}

// Also where the last link's target does not exist yet.
std::filesystem::path FollowLinks(const std::string& path,
                                  std::error_code& code) {
  std::filesystem::path place = std::filesystem::absolute(path, code);
  while (!code) {
    // This fails on a cycle of links.
    place = std::filesystem::weakly_canonical(place, code);
    if (code || !fs::is_symlink_file(place.string())) break;
    place = place.parent_path() / std::filesystem::read_symlink(place, code);
  }
  return place;
}

}  // namespace

llvm::Error CannotWrite(const std::string& path, std::error_code code) {
  const std::string message =
      Format("{0}: cannot write it: {1}", path, code.message());
  for (const int cause : {ENOSPC, EDQUOT, EFBIG, EIO, ENOMEM, EMFILE, EPIPE}) {
    if (code.value() == cause) return EnvironmentFailure("{0}", message);
  }
  return BadInput("{0}", message);
}

OutputFiles::~OutputFiles() {
  for (const Staged& staged : staged_) unlink(staged.temporary.c_str());
}

llvm::Error OutputFiles::Write(const std::string& path, Writer writer,
                               Product product) {
  if (path.empty()) return BadInput("an output's path is empty");
  std::error_code code;
  fs::file_status status;
  const bool exists = !fs::status(path, status);
  if (exists && !fs::is_regular_file(status)) {
    // Renaming over /dev/null or a pipe would replace it.
    llvm::raw_fd_ostream out(path, code);
    return code ? CannotWrite(path, code) : Fill(out, path, writer);
  }
  for (const std::string& input : inputs_) {
    if (!fs::equivalent(path, input)) continue;
    return BadInput(
        "{0}: it is also an input; choose another place for the output", path);
  }
  if (path == "/dev/stderr" ||
      (path == "/dev/stdout" && exists && status.getSize() > 0)) {
    // The shell has opened a log, which a rename would replace.
    llvm::raw_fd_ostream out(
        path == "/dev/stderr" ? STDERR_FILENO : STDOUT_FILENO,
        /*shouldClose=*/false);
    return Fill(out, path, writer);
  }

  MEMPLAN_RETURN_IF_ERROR(RefuseLoss(path, product));

  // Through symbolic links, so that they survive.
  const std::filesystem::path target = FollowLinks(path, code);
  if (code) return CannotWrite(path, code);
  if (fs::is_symlink_file(path)) {
    MEMPLAN_RETURN_IF_ERROR(RefuseLoss(target, product));
  }
  for (const Staged& staged : staged_) {
    if (staged.target == target) {
      return BadInput("{0}: two outputs have this path", path);
    }
  }
  // LLVM's TempFile would replace a '%' in the folder's name too.
  llvm::SmallString<32> name;
  fs::createUniquePath(".memplan-%%%%%%%%%%%%", name, /*MakeAbsolute=*/false);
  const std::string temporary = target.parent_path() / name.c_str();
  staged_.push_back({temporary, target});
  llvm::sys::RemoveFileOnSignal(temporary);
  return WriteNew(temporary, path,
                  exists ? status.permissions() : fs::perms_not_known, writer);
}

llvm::Error OutputFiles::Commit() {
  for (; !staged_.empty(); staged_.pop_back()) {
    const auto& [temporary, target] = staged_.back();
    if (const std::error_code code = fs::rename(temporary, target)) {
      return CannotWrite(target, code);
    }
  }
  return llvm::Error::success();
}

void MarkAsApplied(const std::string& path, std::string_view contents) {
  const std::string mark = AppliedMark(contents);
  // Without the mark the file is only safer.
  setxattr(path.c_str(), kAppliedAttribute, mark.data(), mark.size(), 0);
}

}  // namespace memplan

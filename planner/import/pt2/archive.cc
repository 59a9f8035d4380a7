#include "planner/import/pt2/archive.h"

#include <zip.h>

#include <algorithm>
#include <vector>

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "planner/ir/refusal.h"
#include "schema/limits.h"

namespace memplan::pt2 {
namespace {

// A graph of half a million nodes. Parsing takes a few times as much.
constexpr int64_t kMaxTextBytes = int64_t{1} << 30;
constexpr int64_t kChunkBytes = int64_t{1} << 18;

zip_t* Open(const std::string& path) {
  llvm::sys::fs::file_status status;
  if (const std::error_code error = llvm::sys::fs::status(path, status)) {
    Refuse("cannot open it: {0}", error.message());
  }
  if (!llvm::sys::fs::is_regular_file(status)) Refuse("not a regular file");
  int code = 0;
  if (zip_t* opened = zip_open(path.c_str(), ZIP_RDONLY, &code)) return opened;
  zip_error_t error;
  zip_error_init_with_code(&error, code);
  const std::string cause = zip_error_strerror(&error);
  zip_error_fini(&error);
  if (code == ZIP_ER_OPEN) Refuse("{0}", cause);
  Refuse(
      "not a whole .pt2 archive ({0}); it may be cut off: copy it again, or "
      "write it with torch.export.save",
      cause);
}

std::vector<llvm::StringRef> EntryNames(zip_t* zip) {
  std::vector<llvm::StringRef> names;
  const zip_int64_t count = zip_get_num_entries(zip, 0);
  for (zip_int64_t i = 0; i < count; ++i) {
    if (const char* name = zip_get_name(zip, i, 0)) names.emplace_back(name);
  }
  return names;
}

[[noreturn]] void RefuseDamaged(const std::string& entry, const char* cause) {
  Refuse("cannot unpack '{0}' ({1}); the file is damaged: copy it again", entry,
         cause);
}

}  // namespace

Archive::Archive(const std::string& path) : zip_(Open(path), zip_discard) {
  FindRoot();
  if (const std::string version = ReadText("archive_version"); version != "0") {
    Refuse("archive version '{0}' is newer than 0; update memplan",
           version.substr(0, 16));
  }
  if (SizeBytes("byteorder") && ReadText("byteorder") != "little") {
    Refuse("it is big-endian; export it on a little-endian machine");
  }
  FindModel();
}

void Archive::FindRoot() {
  constexpr std::string_view kMarker = "archive_format";
  for (const std::string_view name : EntryNames(zip_.get())) {
    const std::string_view leaf = name.substr(name.rfind('/') + 1);
    if (leaf == kMarker) {
      root_ = name.substr(0, name.size() - leaf.size());
      return;
    }
    if (leaf == "serialized_exported_program.json") {
      Refuse(
          "it has the format of PyTorch 2.7 or older; export it again with "
          "PyTorch 2.9 or newer");
    }
  }
  Refuse(
      "a zip file, but not one from torch.export.save; torch.save and "
      "torch.jit.save do not write the graph that memplan needs");
}

void Archive::FindModel() {
  std::vector<llvm::StringRef> models;
  const std::string folder = root_ + "models/";
  for (llvm::StringRef name : EntryNames(zip_.get())) {
    if (name.consume_front(folder) && name.consume_back(".json")) {
      models.push_back(name);
    }
  }
  if (models.size() != 1) {
    Refuse(
        "it holds {0} exported programs [{1}]; save exactly one with "
        "torch.export.save",
        models.size(), llvm::join(models, ", "));
  }
  model_ = models.front().str();
}

std::optional<int64_t> Archive::SizeBytes(const std::string& entry) const {
  const std::lock_guard lock(mutex_);
  zip_stat_t stat;
  if (zip_stat(zip_.get(), (root_ + entry).c_str(), 0, &stat) != 0) return {};
  return static_cast<int64_t>(std::min<uint64_t>(stat.size, kMaxBytes));
}

std::string Archive::ReadText(const std::string& entry) const {
  const std::optional<int64_t> size = SizeBytes(entry);
  if (!size) Refuse("it lacks '{0}'; save it with torch.export.save", entry);
  if (*size > kMaxTextBytes) {
    Refuse("'{0}' unpacks to {1} bytes, over the limit of {2}", entry, *size,
           kMaxTextBytes);
  }
  std::string text;
  // With room for the padding that spares the JSON parser a copy.
  text.reserve(*size + 128);
  Stream(entry, {0, *size}, [&](std::string_view bytes) { text += bytes; });
  return text;
}

void Archive::Stream(const std::string& entry, ByteRange range,
                     ByteSink sink) const {
  const std::lock_guard lock(mutex_);
  const std::string name = root_ + entry;
  zip_stat_t stat;
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(
      zip_fopen(zip_.get(), name.c_str(), 0), zip_fclose);
  if (!file || zip_stat(zip_.get(), name.c_str(), 0, &stat) != 0) {
    RefuseDamaged(entry, zip_strerror(zip_.get()));
  }
  int64_t at = 0;
  if (range.begin > 0 && stat.comp_method == ZIP_CM_STORE) {
    if (zip_fseek(file.get(), range.begin, SEEK_SET) != 0) {
      RefuseDamaged(entry, zip_file_strerror(file.get()));
    }
    at = range.begin;
  }
  std::string chunk(std::clamp<int64_t>(range.end, 1, kChunkBytes), '\0');
  while (at < range.end) {
    const bool skipping = at < range.begin;
    const int64_t left = (skipping ? range.begin : range.end) - at;
    const int64_t got =
        zip_fread(file.get(), chunk.data(), std::min(left, kChunkBytes));
    if (got < 0) RefuseDamaged(entry, zip_file_strerror(file.get()));
    if (got == 0) RefuseDamaged(entry, "it ends early");
    if (!skipping) sink({chunk.data(), static_cast<size_t>(got)});
    at += got;
  }
  // libzip compares the checksum when a read reaches the end.
  if (zip_fread(file.get(), chunk.data(), 1) < 0) {
    RefuseDamaged(entry, zip_file_strerror(file.get()));
  }
}

}  // namespace memplan::pt2

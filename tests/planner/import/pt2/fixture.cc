#include "tests/planner/import/pt2/fixture.h"

#include <zip.h>

#include <algorithm>
#include <cstdio>
#include <stdexcept>

#include "llvm/Support/FileSystem.h"
#include "planner/import/pt2/reader.h"

namespace memplan {

std::string FixturePath(const std::string& name) {
  return MEMPLAN_SOURCE_DIR "/tests/fixtures/pt2/" + name + "/model.pt2";
}

Graph Accepted(const std::string& path, const std::vector<DimBinding>& dims) {
  llvm::Expected<Graph> graph = ReadPt2(path, dims);
  if (!graph) throw std::runtime_error(llvm::toString(graph.takeError()));
  return std::move(*graph);
}

std::string Refused(const std::string& path,
                    const std::vector<DimBinding>& dims) {
  std::string message = "(accepted)";
  llvm::handleAllErrors(
      ReadPt2(path, dims).takeError(), [&](const llvm::ErrorInfoBase& error) {
        message = error.convertToErrorCode() == std::errc::invalid_argument
                      ? error.message()
                      : "(not blamed on the input)";
      });
  return message;
}

const Storage& StorageNamed(const Graph& graph, const std::string& name) {
  const auto found = std::ranges::find(graph.storages, name, &Storage::name);
  if (found == graph.storages.end()) throw std::runtime_error("no " + name);
  return *found;
}

std::vector<std::string> StorageNames(const Graph& graph, Space space) {
  std::vector<std::string> names;
  for (const Storage& storage : graph.storages) {
    if (storage.space == space) names.push_back(storage.name);
  }
  return names;
}

std::string ContentsOf(const Storage& storage) {
  std::string bytes;
  llvm::Error error =
      storage.contents([&](std::string_view piece) { bytes += piece; });
  return error ? llvm::toString(std::move(error)) : bytes;
}

EditedFixture::EditedFixture(const std::string& name) {
  llvm::SmallString<128> path;
  zip_t* zip = zip_open(FixturePath(name).c_str(), ZIP_RDONLY, nullptr);
  if (zip == nullptr || llvm::sys::fs::createTemporaryFile(name, "pt2", path)) {
    throw std::runtime_error("cannot copy fixture " + name);
  }
  path_ = path.str();
  for (zip_int64_t i = 0; i < zip_get_num_entries(zip, 0); ++i) {
    zip_stat_t stat;
    zip_stat_index(zip, i, 0, &stat);
    std::string& bytes =
        entries[llvm::StringRef(stat.name).split('/').second.str()];
    bytes.resize(stat.size);
    zip_file_t* file = zip_fopen_index(zip, i, 0);
    zip_fread(file, bytes.data(), bytes.size());
    zip_fclose(file);
  }
  zip_discard(zip);
}

EditedFixture::~EditedFixture() { std::remove(path_.c_str()); }

EditedFixture& EditedFixture::Replace(const std::string& old_text,
                                      const std::string& new_text) {
  std::string& json = entries.at("models/model.json");
  size_t at = json.find(old_text);
  if (at == std::string::npos) throw std::runtime_error("no " + old_text);
  for (; at != std::string::npos;
       at = json.find(old_text, at + new_text.size())) {
    json.replace(at, old_text.size(), new_text);
  }
  return *this;
}

const std::string& EditedFixture::Write(const std::string& top_folder) {
  zip_t* zip = zip_open(path_.c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr);
  for (const auto& [name, bytes] : entries) {
    const zip_int64_t index =
        zip_file_add(zip, (top_folder + name).c_str(),
                     zip_source_buffer(zip, bytes.data(), bytes.size(), 0), 0);
    zip_set_file_compression(zip, index, ZIP_CM_STORE, 0);
  }
  if (zip_close(zip) != 0) throw std::runtime_error("cannot write " + path_);
  return path_;
}

}  // namespace memplan

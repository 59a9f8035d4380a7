// The models in tests/fixtures/pt2, as they are and altered.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "planner/ir/graph.h"

namespace memplan {

std::string FixturePath(const std::string& name);

// Throws, failing the test, if the file is refused.
Graph Accepted(const std::string& path,
               const std::vector<DimBinding>& dims = {});

// The message of a BadInput, or else a note of what happened instead.
std::string Refused(const std::string& path,
                    const std::vector<DimBinding>& dims = {});

// Throws if there is none.
const Storage& StorageNamed(const Graph& graph, const std::string& name);

std::vector<std::string> StorageNames(const Graph& graph, Space space);

// A storage's bytes, or the error's message.
std::string ContentsOf(const Storage& storage);

// A fixture unpacked, to be edited and written to a temporary file.
class EditedFixture {
 public:
  explicit EditedFixture(const std::string& name);
  EditedFixture(const EditedFixture&) = delete;
  EditedFixture& operator=(const EditedFixture&) = delete;
  ~EditedFixture();

  // Replaces every occurrence in model.json, and throws if there is none.
  EditedFixture& Replace(const std::string& old_text,
                         const std::string& new_text);

  // Returns the path. Entries are stored, as PyTorch does, not deflated.
  const std::string& Write(const std::string& top_folder = "archive/");

  std::map<std::string, std::string> entries;

 private:
  std::string path_;
};

}  // namespace memplan

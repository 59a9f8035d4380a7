// What the files beside a config.json add to its meaning.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/import/hf/config.h"
#include "planner/import/hf/saved_weights.h"

namespace memplan::hf {

struct Folder {
  Config config;
  std::shared_ptr<models::WeightSource> checkpoint;
  // It is merged into the checkpoint's matrices, unless it is to be trained.
  std::optional<Adapter> adapter;
};

// Reads the config `json` of the file at `path`. Checks it against the
// checkpoint's headers, and takes from them and from the other files what it
// leaves out: a head of its own, quantisation, an adapter and, if
// `needs_dtype`, the type. Unless `with_weights`, unreadable headers are only
// noted, and a config under another name than config.json stands alone. Errors
// do not name the config.
llvm::Expected<Folder> ReadFolder(const std::string& path,
                                  std::string_view json, bool needs_dtype,
                                  bool with_weights, bool trains_adapter);

// Every other file that ReadFolder or its checkpoint may open.
llvm::Expected<std::vector<std::string>> FolderPaths(const std::string& path,
                                                     std::string_view json);

}  // namespace memplan::hf

// What the files beside a config.json add to its meaning.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/import/hf/config.h"

namespace memplan::hf {

struct Folder {
  Config config;
  std::shared_ptr<models::WeightSource> checkpoint;
  // Whether an adapter is merged into the checkpoint's matrices.
  bool adapted = false;
};

// Reads the config `json` of the file at `path`. Checks it against the
// checkpoint's headers, and takes from them and from the other files what it
// leaves out: a head of its own, quantisation, an adapter and, if
// `needs_dtype`, the type. Unless `with_weights`, unreadable headers are only
// noted, and a config under another name than config.json stands alone. Errors
// do not name the config.
llvm::Expected<Folder> ReadFolder(const std::string& path,
                                  std::string_view json, bool needs_dtype,
                                  bool with_weights);

// Every other file that ReadFolder or its checkpoint may open.
llvm::Expected<std::vector<std::string>> FolderPaths(const std::string& path,
                                                     std::string_view json);

}  // namespace memplan::hf

// What the files beside a config.json add to its meaning.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/import/hf/checkpoint.h"
#include "planner/import/hf/config.h"

namespace memplan::hf {

struct Folder {
  Config config;
  std::shared_ptr<Checkpoint> checkpoint;
  // Whether an adapter is merged into the checkpoint's matrices.
  bool adapted = false;
};

// Checks the config against the checkpoint's headers, and takes from them and
// from the other files what it leaves out: a head of its own, quantisation and
// an adapter. Unless `with_weights`, unreadable headers are only noted.
llvm::Expected<Folder> ReadFolder(Config config, const std::string& folder,
                                  bool with_weights);

// Every file that ReadFolder or its checkpoint may open.
llvm::Expected<std::vector<std::string>> FolderPaths(
    const std::string& folder, const std::string& weights_name);

}  // namespace memplan::hf

// A Hugging Face config.json, and the weights beside it, as an input.
#pragma once

#include <string>
#include <vector>

#include "planner/driver/parked_nodes.h"
#include "planner/driver/planner.h"
#include "planner/import/hf/folder.h"

namespace memplan {

// Errors here and below do not name the config.
inline llvm::Expected<hf::Folder> ReadConfigFile(const InputFile& file,
                                                 const PlanOptions& options) {
  return hf::ReadFolder(
      file.path(), file.text(), !options.settings.contains("dtype"),
      options.with_weights, options.settings.contains("lora-rank"));
}

struct ConfigJob {
  // Normalised, with the resolved settings.
  Job job;
  std::vector<std::string> notes;
  // See Recipe::ep.
  int64_t expert_sets = 0;
};

// If `parked` is given, it gets each program's nodes as soon as they are built.
llvm::Expected<ConfigJob> BuildFromConfig(
    const InputFile& file, const PlanOptions& options,
    std::vector<ParkedNodes>* parked = nullptr);

llvm::Expected<Planned> PlanConfigFile(const InputFile& file,
                                       const PlanOptions& options);

// The files beside the config that its weights would be read from.
inline llvm::Expected<std::vector<std::string>> CheckpointPaths(
    const InputFile& file) {
  return hf::FolderPaths(file.path(), file.text());
}

}  // namespace memplan

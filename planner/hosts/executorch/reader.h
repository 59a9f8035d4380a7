// An ExecuTorch program as a host's model, and where its file keeps the plan.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/hosts/executorch/program.h"
#include "planner/hosts/host.h"

namespace memplan::pte {

// A planned tensor, or a delegate's scratch.
struct Allocation {
  // Where the file keeps the reference to it.
  size_t reference_at = 0;
  int64_t offset = 0;
  int64_t size_bytes = 0;
  // It moves with this. Without one nothing touches it, and it need only fit.
  std::optional<StorageId> storage;
};

struct FileArena {
  uint32_t memory_id = 0;
  // Where the file keeps its size.
  size_t size_at = 0;
  std::vector<Allocation> allocations;
};

struct PlannedFile {
  HostModel model;
  // One for each of the model's arenas.
  std::vector<FileArena> arenas;
  FileLayout layout;
};

llvm::Expected<PlannedFile> ReadFile(std::span<const std::byte> file,
                                     Sharing sharing);

}  // namespace memplan::pte

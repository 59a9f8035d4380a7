// Reads an ExecuTorch program. docs/tflite-executorch.md gives the rules.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/ir/host_model.h"

namespace memplan {

// `file` is aligned to 16.
llvm::Expected<HostModel> ReadPte(std::span<const std::byte> file,
                                  Sharing sharing);

// A planned tensor, or a delegate's scratch.
struct PteAllocation {
  // Where the file keeps the reference to it.
  size_t reference_at = 0;
  int64_t offset = 0;
  int64_t size_bytes = 0;
  // It moves with this. Without one nothing touches it, and it need only fit.
  std::optional<StorageId> storage;
};

struct PteArena {
  uint32_t memory_id = 0;
  // Where the file keeps its size.
  size_t size_at = 0;
  std::vector<PteAllocation> allocations;
};

// A model, and where its file holds the plan.
struct PteFile {
  HostModel model;
  // As the model's.
  std::vector<PteArena> arenas;
  size_t program_bytes = 0;
  bool has_header = false;
  // 0 without segments.
  size_t segment_base = 0;
};

llvm::Expected<PteFile> ReadPteFile(std::span<const std::byte> file,
                                    Sharing sharing);

}  // namespace memplan

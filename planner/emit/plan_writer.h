// Writes plans.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "llvm/ADT/StringMap.h"
#include "planner/emit/weights_file.h"
#include "planner/ir/graph.h"
#include "planner/placement/pools/pools.h"

namespace memplan {

// What a program keeps outside the arena.
struct StoredLayout {
  int64_t weight_bytes = 0;
  int64_t state_bytes = 0;
  // By storage; 0 for those that are not state.
  std::vector<int64_t> state_offsets;
  int64_t workspace_bytes = 0;
};

StoredLayout LayOutStored(const Graph& graph, int64_t alignment);

// What planning decided for one program.
struct ArenaLayout {
  Problem problem;
  PoolPlacement placement;
  // One for each of the placement's arenas.
  std::vector<std::string> arena_names;
  // The storage behind each of the problem's buffers; none for a buffer list.
  std::vector<StorageId> storages;
  StoredLayout stored;
  int64_t as_given_bytes = 0;
  // See Program in plan.fbs.
  fb::Ending ending = fb::Ending::kNotSearched;
  int64_t work_limit = 0;
  std::optional<int64_t> host_bytes;
  std::optional<int64_t> applied_bytes;
  std::vector<fb::RewriteT> rewrites;
  double flops = 0;
  std::optional<int64_t> smallest_bytes;
  std::optional<int64_t> balanced_arena_bytes;
  std::optional<int64_t> stored_weight_bytes;
  std::vector<SavedWeight> unread_weights;
  std::optional<int64_t> gradient_bytes;
  // What `as_given_bytes` grows by if the caller holds the inputs for the whole
  // call. It is for the gate.
  std::optional<int64_t> held_input_bytes;
};

// The same calls give the same bytes.
class PlanWriter {
 public:
  // Borrows `weights`.
  PlanWriter(int64_t alignment, fb::OptionsT options,
             const WeightsFile& weights);

  // Programs are numbered in the order of these calls. Every storage of the
  // graph must be in use, and its versions numbered.
  void AddGraph(const Graph& graph, const ArenaLayout& layout);
  void AddBufferList(const ArenaLayout& layout, uint64_t fingerprint);

  // Takes all of the job but its programs.
  std::vector<std::byte> Finish(const Job& job);

 private:
  fb::ProgramT& AddProgram(const ArenaLayout& layout, uint64_t fingerprint);
  void AddBuffers(const Graph& graph, const ArenaLayout& layout,
                  fb::ProgramT& program);
  uint32_t Intern(const std::string& text);

  const WeightsFile* weights_;
  fb::PlanT plan_;
  llvm::StringMap<uint32_t> strings_;
};

std::vector<std::byte> Serialize(const fb::PlanT& plan);

}  // namespace memplan

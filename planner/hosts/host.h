// A model that another runtime executes, with the memory plan that it has.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "planner/ir/graph.h"

namespace memplan {

// Which operands and results of one operator share bytes.
enum class Sharing : uint8_t {
  // Only those that the host itself makes one.
  kHost,
  // Also a result and a dying input, where the reference kernel allows it.
  kInPlace,
  // Those that the file's plan lays on each other, where that is allowed.
  kAsInFile,
};

// One block of memory that the host's caller supplies.
struct HostArena {
  std::string name;
  // What the host needs for the file as it is, state and slack included.
  int64_t host_bytes = 0;
  // Must stay free after the last buffer.
  int64_t slack_bytes = 0;
};

// Where the host puts a storage when it runs the file as it is.
struct HostSlot {
  uint32_t arena = 0;
  int64_t offset = 0;
  // A new plan cannot set it: state that must stay, or a buffer that the host
  // always places by itself.
  bool fixed = false;
};

struct HostModel {
  // Opaque steps, whose lifetimes are those of the host's rules. Versions are
  // not numbered, and every storage is in use.
  Graph graph;
  std::vector<HostArena> arenas;
  // By storage. Every arena storage has one, and so has state that the host
  // keeps in one of the arenas.
  std::vector<std::optional<HostSlot>> slots;
  // What a new plan keeps to, unless the user asks otherwise.
  int64_t alignment = 16;
  // Below this, the buffers that the host places after ours would be
  // misaligned.
  int64_t least_alignment = 1;
  // False if the slots are what the host's own planner would choose at load.
  bool has_plan = false;
  // Why that plan must be left alone, if so.
  std::optional<std::string> untouchable;
  // Faults of the file's plan that its slots do not show.
  std::vector<std::string> findings;
  // What else a user should be told.
  std::vector<std::string> notes;
};

// A new plan for a HostModel.
struct HostPlan {
  // By storage; meaningless for one without a slot.
  std::vector<int64_t> offsets;
  // By arena, state and slack included. One that could not be made smaller has
  // the host's size and offsets.
  std::vector<int64_t> arena_bytes;
  // It repairs the file's plan or was asked for, so it may be the larger.
  bool at_any_size = false;
};

}  // namespace memplan

// A host is another runtime, whose model files carry a memory plan that we can
// read, check and replace. Each has a folder here, which defines one `Host`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/Support/Error.h"
#include "planner/ir/graph.h"
#include "planner/ir/port_scales.h"

namespace memplan {

struct Problem;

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

// A model as its host runs it, with the memory plan that it has.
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
  // Of the inputs and outputs that Host::lower gives the model.
  PortScales port_scales;

  StorageId AddStorage(Storage storage, std::optional<HostSlot> slot = {});
  Tensor Whole(StorageId id) const;

  // Of all arenas, as the file has them.
  int64_t host_bytes() const;
};

// Slots that are misaligned or leave their arena, and state that shares bytes.
// Lifetimes are the plan verifier's to check.
std::vector<std::string> SlotFaults(const HostModel& model, int64_t alignment);

// A new plan for a HostModel.
struct HostPlan {
  // By storage; meaningless for one without a slot.
  std::vector<int64_t> offsets;
  // By arena, state and slack included. One that could not be made smaller has
  // the host's size and offsets.
  std::vector<int64_t> arena_bytes;
};

// A target that a plan is for.
struct TargetGoal {
  fb::Target target = fb::Target::kNone;
  // The host's whole need for the file as it is, and the most that it may be.
  int64_t bytes = 0;
  int64_t most_bytes = 0;
};

// Asks for the plan with the least need on the target that needs most.
struct ReplanGoal {
  std::vector<TargetGoal> targets;
  Sharing sharing = Sharing::kHost;
  int64_t alignment = 1;
  // It repairs the file's plan or was asked for, so it may be the larger.
  bool at_any_size = false;
  // Finds offsets, with one part in `divisor` of the work for the whole plan.
  llvm::function_ref<llvm::Expected<std::vector<int64_t>>(const Problem&,
                                                          int64_t divisor)>
      place;
};

// What `apply --arena-budget` asks of a host's model.
struct RewriteGoal {
  // Of the largest need among the targets. None asks for the smallest that a
  // little more arithmetic gives.
  std::optional<int64_t> budget_bytes;
  std::span<const fb::Target> targets;
  Sharing sharing = Sharing::kHost;
  // The largest need of a file once it has a plan, or nothing if that file
  // must not be chosen. It is slow.
  llvm::function_ref<llvm::Expected<std::optional<int64_t>>(
      std::span<const std::byte> file)>
      measure;
};

// A model with other operators and the same results.
struct RewrittenModel {
  // It has no plan yet. Empty if the model is best left as it is.
  std::string file;
  // As a share of the model's own arithmetic.
  double extra_flops_ratio = 0;
  // What was done, a sentence each.
  std::vector<std::string> changes;
  // Those that the model did not use before.
  std::vector<std::string> new_operators;
  // What keeps it from being smaller, as a sentence.
  std::string held_by;
};

struct Host {
  // As a plan records it.
  fb::Host id;
  // What the host allocates for a file. `file` must be aligned to 16 and
  // outlive the result.
  llvm::Expected<HostModel> (*read)(std::span<const std::byte> file, Sharing);
  // The file with a new plan, which is for what `read` makes of the same file
  // and sharing.
  llvm::Expected<std::string> (*write)(std::span<const std::byte> file, Sharing,
                                       const HostPlan&) = nullptr;
  // In place of `write`, for a host that puts buffers of its own among ours and
  // so must judge placements itself. Nothing if the file is best as it is.
  llvm::Expected<std::optional<std::string>> (*replan)(
      std::span<const std::byte> file, const ReplanGoal&) = nullptr;
  // The model in primitives, for memplan's runtime, or else why it cannot be.
  // Null if no model of the host's runs there. `file` must outlive the result.
  llvm::Expected<std::variant<Graph, std::string>> (*lower)(
      std::span<const std::byte> file) = nullptr;
  // All that the host takes on a target for files that share their memory.
  llvm::Expected<fb::HostNeedT> (*need)(
      std::span<const std::span<const std::byte>> files, fb::Target) = nullptr;
  // The least changed model that meets the goal, or else the smallest. Null if
  // the host's models cannot be rewritten.
  llvm::Expected<RewrittenModel> (*rewrite)(std::span<const std::byte> file,
                                            const RewriteGoal&) = nullptr;
  // Only a file's offsets tell which of its tensors are aliases, so a faulty
  // plan cannot be redone.
  bool aliases_by_offset = false;
};

}  // namespace memplan

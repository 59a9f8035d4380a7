#include "planner/driver/host_layout.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "profiler/verify/findings.h"
#include "runtime/session/names.h"
#include "schema/error.h"
#include "schema/limits.h"

namespace memplan {
namespace {

const HostSlot& SlotOf(const HostModel& model, StorageId id) {
  return model.slots[Index(id)].value();
}

// With the host's arenas as its pools, all empty.
ArenaLayout EmptyLayout(const HostModel& model, LayoutTask task) {
  ArenaLayout layout{.problem = std::move(task.problem),
                     .storages = std::move(task.storages),
                     .stored = std::move(task.stored),
                     .host_bytes = HostBytes(model)};
  for (const HostArena& arena : model.arenas)
    layout.pool_names.push_back(arena.name);
  if (model.arenas.empty()) layout.pool_names.emplace_back(kDefaultPool);
  PoolPlacement& placement = layout.placement;
  placement.pools.resize(layout.pool_names.size());
  placement.offsets.resize(layout.storages.size());
  for (const StorageId id : layout.storages) {
    placement.pool_of.push_back(SlotOf(model, id).arena);
  }
  layout.as_given_bytes = placement.live_peak_bytes = LivePeak(layout.problem);
  return layout;
}

// Of the bytes that a storage's views may touch at once.
int64_t NaturalAlignment(const Storage& storage) {
  constexpr int64_t kWidest = 8;
  return std::min<int64_t>(ElementBytes(storage.dtype), kWidest);
}

void CheckStateApart(const HostModel& model, Findings& findings) {
  const std::vector<Storage>& storages = model.graph.storages;
  std::vector<std::tuple<uint32_t, int64_t, size_t>> order;
  for (size_t i = 0; i < storages.size(); ++i) {
    if (!model.slots[i] || storages[i].size_bytes() == 0) continue;
    order.emplace_back(model.slots[i]->arena, model.slots[i]->offset, i);
  }
  std::ranges::sort(order);
  // The slot that reaches highest so far, and the state that does.
  using Reach = std::tuple<uint32_t, int64_t, size_t>;
  Reach any;
  Reach state;
  for (const auto& [arena, offset, i] : order) {
    const bool is_state = storages[i].space == Space::kState;
    const auto [other_arena, end, other] = is_state ? any : state;
    if (other_arena == arena && end > offset) {
      findings.Add(
          "'{0}' and '{1}' share bytes from {2} on, and one of them must keep "
          "its value between calls",
          Printable(storages[other].name), Printable(storages[i].name), offset);
    }
    const Reach reach{arena, offset + storages[i].size_bytes(), i};
    any = std::max(any, reach);
    if (is_state) state = std::max(state, reach);
  }
}

}  // namespace

int64_t HostBytes(const HostModel& model) {
  int64_t bytes = 0;
  for (const HostArena& arena : model.arenas) bytes += arena.host_bytes;
  return bytes;
}

llvm::Expected<ArenaLayout> LayOutForHost(const HostModel& model,
                                          LayoutTask task,
                                          PlanOptions options) {
  ArenaLayout layout = EmptyLayout(model, std::move(task));
  PoolPlacement& placement = layout.placement;
  std::vector<LayoutTask> tasks(placement.pools.size());
  for (size_t i = 0; i < layout.storages.size(); ++i) {
    tasks[placement.pool_of[i]].problem.buffers.push_back(
        layout.problem.buffers[i]);
  }
  if (tasks.size() == 1) {
    tasks[0].stored = layout.stored;
  } else {
    // They bound the sum, which is least when each arena is.
    options.arena_budget = options.capacity = std::nullopt;
  }
  MEMPLAN_ASSIGN_OR_RETURN(const std::vector<ArenaLayout> arenas,
                           LayOut(std::move(tasks), options));
  std::vector<size_t> taken(arenas.size());
  for (size_t i = 0; i < layout.storages.size(); ++i) {
    const uint32_t arena = placement.pool_of[i];
    placement.offsets[i] = arenas[arena].placement.offsets[taken[arena]++];
  }
  for (size_t i = 0; i < arenas.size(); ++i) {
    placement.pools[i].size_bytes = arenas[i].placement.total_bytes;
    placement.total_bytes += arenas[i].placement.total_bytes;
    placement.floor_bytes += arenas[i].placement.floor_bytes;
    layout.ending = std::max(layout.ending, arenas[i].ending);
    layout.work_limit = arenas[i].work_limit;
  }
  return layout;
}

ArenaLayout LayoutInFile(const HostModel& model, LayoutTask task,
                         int64_t alignment) {
  ArenaLayout layout = EmptyLayout(model, std::move(task));
  PoolPlacement& placement = layout.placement;
  // State below the other buffers is counted as state, not again as arena.
  std::vector<int64_t> bases(placement.pools.size(), kMaxBytes);
  for (const StorageId id : layout.storages) {
    const HostSlot& slot = SlotOf(model, id);
    bases[slot.arena] = std::min(bases[slot.arena], slot.offset);
  }
  std::vector<int64_t> state_tops(bases.size());
  for (size_t i = 0; i < model.slots.size(); ++i) {
    const Storage& storage = model.graph.storages[i];
    if (!model.slots[i] || storage.space != Space::kState) continue;
    const auto [arena, offset, fixed] = *model.slots[i];
    const int64_t top = RoundUp(offset + storage.size_bytes(), alignment);
    if (top <= bases[arena])
      state_tops[arena] = std::max(state_tops[arena], top);
  }
  for (size_t i = 0; i < layout.storages.size(); ++i) {
    const HostSlot& slot = SlotOf(model, layout.storages[i]);
    placement.offsets[i] = slot.offset - state_tops[slot.arena];
    int64_t& bytes = placement.pools[slot.arena].size_bytes;
    bytes = std::max(
        bytes, placement.offsets[i] + layout.problem.buffers[i].size_bytes);
  }
  for (const auto& pool : placement.pools)
    placement.total_bytes += pool.size_bytes;
  placement.floor_bytes = placement.live_peak_bytes;
  return layout;
}

std::vector<std::string> SlotFaults(const HostModel& model, int64_t alignment) {
  Findings findings;
  for (size_t i = 0; i < model.slots.size(); ++i) {
    if (!model.slots[i]) continue;
    const Storage& storage = model.graph.storages[i];
    const HostArena& arena = model.arenas[model.slots[i]->arena];
    const int64_t offset = model.slots[i]->offset;
    const int64_t multiple = std::max(alignment, NaturalAlignment(storage));
    if (offset < 0 || offset > arena.host_bytes - storage.size_bytes()) {
      findings.Add(
          "'{0}' has {1} bytes at offset {2}, outside the {3} of arena '{4}'",
          Printable(storage.name), storage.size_bytes(), offset,
          arena.host_bytes, Printable(arena.name));
    } else if (offset % multiple != 0) {
      findings.Add("'{0}' is at offset {1}, which is not a multiple of {2}",
                   Printable(storage.name), offset, multiple);
    }
  }
  if (findings.messages().empty()) CheckStateApart(model, findings);
  return findings.messages();
}

HostPlan ToHostPlan(const HostModel& model, const ArenaLayout& layout,
                    int64_t alignment, bool keep_smaller) {
  const std::vector<Storage>& storages = model.graph.storages;
  HostPlan plan{std::vector<int64_t>(storages.size()),
                std::vector<int64_t>(model.arenas.size()), !keep_smaller};
  for (const bool fixed : {true, false}) {
    for (size_t i = 0; i < storages.size(); ++i) {
      const std::optional<HostSlot>& slot = model.slots[i];
      if (!slot || storages[i].space != Space::kState || slot->fixed != fixed)
        continue;
      int64_t& top = plan.arena_bytes[slot->arena];
      plan.offsets[i] = fixed ? slot->offset : top;
      top = std::max(
          top, RoundUp(plan.offsets[i] + storages[i].size_bytes(), alignment));
    }
  }
  for (size_t i = 0; i < layout.storages.size(); ++i) {
    plan.offsets[Index(layout.storages[i])] =
        plan.arena_bytes[layout.placement.pool_of[i]] +
        layout.placement.offsets[i];
  }
  std::vector<bool> kept;
  for (size_t i = 0; i < model.arenas.size(); ++i) {
    const HostArena& arena = model.arenas[i];
    int64_t& bytes = plan.arena_bytes[i];
    bytes += layout.placement.pools[i].size_bytes + arena.slack_bytes;
    kept.push_back(keep_smaller && bytes >= arena.host_bytes);
    if (kept.back()) bytes = arena.host_bytes;
  }
  for (size_t i = 0; i < storages.size(); ++i) {
    const std::optional<HostSlot>& slot = model.slots[i];
    if (slot && kept[slot->arena]) plan.offsets[i] = slot->offset;
  }
  return plan;
}

}  // namespace memplan

#include "planner/hosts/host.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "profiler/verify/findings.h"
#include "runtime/session/names.h"

namespace memplan {
namespace {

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

StorageId HostModel::AddStorage(Storage storage, std::optional<HostSlot> slot) {
  graph.storages.push_back(std::move(storage));
  slots.push_back(slot);
  return static_cast<StorageId>(slots.size() - 1);
}

Tensor HostModel::Whole(StorageId id) const {
  const Storage& storage = graph.storage(id);
  return {id, storage.dtype, storage.shape, ContiguousStrides(storage.shape)};
}

int64_t HostModel::host_bytes() const {
  int64_t bytes = 0;
  for (const HostArena& arena : arenas) bytes += arena.host_bytes;
  return bytes;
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

}  // namespace memplan

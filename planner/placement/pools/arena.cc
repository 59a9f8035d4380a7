#include "planner/placement/pools/arena.h"

#include <algorithm>
#include <optional>

namespace memplan {

void Arena::Add(const Problem& problem, uint32_t id, int64_t offset) {
  ids.push_back(id);
  offsets.push_back(offset);
  const int64_t bytes = NeededBytes(problem.buffers[id]);
  if (bytes > 0) size_bytes = std::max(size_bytes, offset + bytes);
}

int64_t TotalBytes(const Arenas& arenas) {
  int64_t total = 0;
  for (const Arena& arena : arenas) total += arena.size_bytes;
  return total;
}

Ids IdsOf(const Arenas& arenas) {
  Ids ids;
  for (const Arena& arena : arenas) ids = Joined(std::move(ids), arena.ids);
  std::ranges::sort(ids);
  return ids;
}

Ids Joined(Ids first, const Ids& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Ids Without(Ids ids, const Ids& sorted) {
  std::erase_if(
      ids, [&](uint32_t id) { return std::ranges::binary_search(sorted, id); });
  return ids;
}

Problem Subproblem(const Problem& problem, std::span<const uint32_t> sorted) {
  Problem part;
  part.buffers.reserve(sorted.size());
  for (const uint32_t id : sorted) {
    const Buffer& buffer = problem.buffers[id];
    part.buffers.push_back({.live = buffer.live,
                            .size_bytes = buffer.size_bytes,
                            .alignment = buffer.alignment,
                            .pinned_offset = buffer.pinned_offset,
                            .hint = buffer.hint,
                            .gaps = buffer.gaps});
  }
  const auto renumber = [&](BufferId id) -> std::optional<BufferId> {
    const auto wanted = static_cast<uint32_t>(id);
    const auto found = std::ranges::lower_bound(sorted, wanted);
    if (found == sorted.end() || *found != wanted) return std::nullopt;
    return static_cast<BufferId>(found - sorted.begin());
  };
  for (const Conflict& conflict : problem.conflicts) {
    const std::optional<BufferId> first = renumber(conflict.first);
    const std::optional<BufferId> second = renumber(conflict.second);
    if (first && second) part.conflicts.push_back({*first, *second});
  }
  return part;
}

}  // namespace memplan

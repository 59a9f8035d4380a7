#include "planner/placement/pools/arena.h"

#include <algorithm>
#include <optional>

namespace memplan {
namespace {

// Never empty.
std::vector<int64_t> TimesOf(const Problem& problem, const Ids& ids) {
  std::vector<int64_t> times;
  for (const uint32_t id : ids) {
    ForEachPiece(problem.buffers[id], [&](const Piece& piece) {
      times.push_back(piece.live.begin);
      times.push_back(piece.live.end);
    });
  }
  if (times.empty()) return {0};
  std::ranges::sort(times);
  times.erase(std::unique(times.begin(), times.end()), times.end());
  return times;
}

}  // namespace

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
    part.buffers.push_back(Unnamed(problem.buffers[id]));
  }
  const auto renumber = [&](BufferId id) -> std::optional<BufferId> {
    const auto found = std::ranges::lower_bound(sorted, id);
    if (found == sorted.end() || *found != id) return std::nullopt;
    return found - sorted.begin();
  };
  for (const Conflict& conflict : problem.conflicts) {
    const std::optional<BufferId> first = renumber(conflict.first);
    const std::optional<BufferId> second = renumber(conflict.second);
    if (first && second) part.conflicts.push_back({*first, *second});
  }
  return part;
}

Load::Load(const Problem& problem, const Ids& ids)
    : problem_(&problem),
      times_(TimesOf(problem, ids)),
      sections_(section_count()) {}

Lifetime Load::SectionsOf(Lifetime live) const {
  const auto at = [&](int64_t time) -> int64_t {
    return std::ranges::lower_bound(times_, time) - times_.begin();
  };
  return {at(live.begin), at(live.end)};
}

void Load::Change(uint32_t id, int64_t sign) {
  ForEachPiece(problem_->buffers[id], [&](const Piece& piece) {
    sections_.Add(SectionsOf(piece.live), sign * (piece.high - piece.low));
  });
}

int64_t Load::PeakWith(uint32_t id) const {
  int64_t peak = 0;
  ForEachPiece(problem_->buffers[id], [&](const Piece& piece) {
    peak = std::max(peak,
                    PeakOver(SectionsOf(piece.live)) + piece.high - piece.low);
  });
  return peak;
}

}  // namespace memplan

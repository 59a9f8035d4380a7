#include "planner/placement/problem.h"

#include <utility>

namespace memplan {

std::vector<std::vector<uint32_t>> ConflictLists(const Problem& problem) {
  std::vector<std::vector<uint32_t>> lists(
      problem.conflicts.empty() ? 0 : problem.buffers.size());
  for (const auto& [a, b] : problem.conflicts) {
    lists[a].push_back(b);
    lists[b].push_back(a);
  }
  return lists;
}

int64_t LivePeak(const Problem& problem) {
  std::vector<std::pair<int64_t, int64_t>> changes;
  changes.reserve(2 * problem.buffers.size());
  for (const Buffer& buffer : problem.buffers) {
    ForEachPiece(buffer, [&](const Piece& piece) {
      changes.emplace_back(piece.live.begin, piece.high - piece.low);
      changes.emplace_back(piece.live.end, piece.low - piece.high);
    });
  }
  // At one time, deaths sort before births.
  std::ranges::sort(changes);
  int64_t live = 0;
  int64_t peak = 0;
  for (const auto& [time, bytes] : changes) {
    live += bytes;
    peak = std::max(peak, live);
  }
  return peak;
}

}  // namespace memplan

#include "planner/placement/pools/load.h"

#include <algorithm>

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

void Load::AddAll(const Ids& ids) {
  for (const uint32_t id : ids) Add(id);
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

int64_t LivePeakOf(const Problem& problem, const Ids& ids) {
  Load load(problem, ids);
  load.AddAll(ids);
  return load.peak_bytes();
}

}  // namespace memplan

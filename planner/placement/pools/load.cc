#include "planner/placement/pools/load.h"

#include <algorithm>
#include <bit>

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
      leaves_(std::bit_ceil(times_.size())),
      nodes_(2 * leaves_) {}

std::pair<size_t, size_t> Load::SectionsOf(Lifetime live) const {
  const auto at = [&](int64_t time) -> size_t {
    return std::ranges::lower_bound(times_, time) - times_.begin();
  };
  return {at(live.begin), at(live.end)};
}

void Load::AddAll(const Ids& ids) {
  for (const uint32_t id : ids) Add(id);
}

void Load::Refresh(size_t node) {
  for (node /= 2; node > 0; node /= 2) {
    nodes_[node].peak_bytes =
        nodes_[node].own_bytes +
        std::max(nodes_[2 * node].peak_bytes, nodes_[2 * node + 1].peak_bytes);
  }
}

void Load::Change(uint32_t id, int64_t sign) {
  ForEachPiece(problem_->buffers[id], [&](const Piece& piece) {
    const auto add = [&](size_t node) {
      nodes_[node].own_bytes += sign * (piece.high - piece.low);
      nodes_[node].peak_bytes += sign * (piece.high - piece.low);
    };
    const auto [first, last] = SectionsOf(piece.live);
    for (size_t low = first + leaves_, high = last + leaves_; low < high;
         low /= 2, high /= 2) {
      if (low % 2 == 1) add(low++);
      if (high % 2 == 1) add(--high);
    }
    Refresh(first + leaves_);
    Refresh(last - 1 + leaves_);
  });
}

// Climbs from both ends. `left` is the peak over the wanted sections under
// `low`, and `right` under `high`.
int64_t Load::PeakOver(size_t first, size_t last) const {
  size_t low = first + leaves_;
  size_t high = last - 1 + leaves_;
  int64_t left = nodes_[low].peak_bytes;
  int64_t right = nodes_[high].peak_bytes;
  while (low > 1) {
    if (low / 2 != high / 2) {
      if (low % 2 == 0) left = std::max(left, nodes_[low + 1].peak_bytes);
      if (high % 2 == 1) right = std::max(right, nodes_[high - 1].peak_bytes);
    }
    low /= 2;
    high /= 2;
    left += nodes_[low].own_bytes;
    right += nodes_[high].own_bytes;
  }
  return std::max(left, right);
}

int64_t Load::PeakWith(uint32_t id) const {
  int64_t peak = 0;
  ForEachPiece(problem_->buffers[id], [&](const Piece& piece) {
    const auto [first, last] = SectionsOf(piece.live);
    peak = std::max(peak, PeakOver(first, last) + piece.high - piece.low);
  });
  return peak;
}

int64_t LivePeakOf(const Problem& problem, const Ids& ids) {
  Load load(problem, ids);
  load.AddAll(ids);
  return load.peak_bytes();
}

}  // namespace memplan

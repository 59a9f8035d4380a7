#include "planner/placement/occupancy.h"

#include <algorithm>
#include <bit>

namespace memplan {
namespace {

void Add(std::vector<Range>& set, Range range) {
  const auto first = std::ranges::lower_bound(set, range.low, {}, &Range::high);
  auto last = first;
  for (; last != set.end() && last->low <= range.high; ++last) {
    range = {std::min(range.low, last->low), std::max(range.high, last->high)};
  }
  if (first == last) {
    set.insert(first, range);
  } else {
    *first = range;
    set.erase(first + 1, last);
  }
}

// Visits the fewest nodes that together have the leaves [first, last).
template <typename Visit>
void ForEachTile(size_t first, size_t last, Visit visit) {
  for (; first < last; first /= 2, last /= 2) {
    if (first % 2 == 1) visit(first++);
    if (last % 2 == 1) visit(--last);
  }
}

// Ranges that bytes [low, high) of the buffer must avoid.
struct Obstacles {
  std::span<const Range> ahead;
  int64_t low = 0;
  int64_t high = 0;
};

}  // namespace

Occupancy::Occupancy(std::span<const Buffer> buffers) {
  for (const Buffer& buffer : buffers) {
    ForEachPiece(buffer, [&](const Piece& piece) {
      births_.push_back(piece.live.begin);
    });
  }
  std::ranges::sort(births_);
  births_.erase(std::unique(births_.begin(), births_.end()), births_.end());
  covering_.resize(2 * births_.size());
  born_.resize(2 * births_.size());
  for (const Buffer& buffer : buffers) {
    ForEachPiece(buffer, [&](const Piece& piece) {
      const auto [first, last] = Leaves(piece.live);
      levels_ =
          std::max(levels_, static_cast<int>(std::bit_width(last - first)));
    });
  }
}

std::pair<size_t, size_t> Occupancy::Leaves(Lifetime live) const {
  const auto leaf = [&](int64_t time) {
    return births_.size() +
           (std::ranges::lower_bound(births_, time) - births_.begin());
  };
  return {leaf(live.begin), leaf(live.end)};
}

void Occupancy::Insert(const Buffer& buffer, int64_t offset) {
  ForEachPiece(buffer, [&](const Piece& piece) {
    const Range range{offset + piece.low, offset + piece.high};
    work_ += 200 + 50 * levels_;
    const auto [first, last] = Leaves(piece.live);
    ForEachTile(first, last, [&](size_t node) { Add(covering_[node], range); });
    for (int level = 0; level < levels_; ++level) {
      Add(born_[first >> level], range);
    }
  });
}

int64_t Occupancy::LowestFit(const Buffer& buffer, int64_t from,
                             std::span<const Range> avoid) const {
  std::vector<Obstacles> sets;
  const auto look_at = [&](std::span<const Range> set, const Piece& piece) {
    if (!set.empty()) sets.push_back({set, piece.low, piece.high});
  };
  if (buffer.size_bytes > 0) look_at(avoid, {{}, 0, buffer.size_bytes});
  ForEachPiece(buffer, [&](const Piece& piece) {
    const auto [first, last] = Leaves(piece.live);
    ForEachTile(first, last, [&](size_t node) { look_at(born_[node], piece); });
    for (int level = 0; level < levels_; ++level) {
      look_at(covering_[first >> level], piece);
    }
  });

  const auto align = [&](int64_t offset) {
    return AlignUp(offset, buffer.alignment);
  };
  // Each set in turn pushes the offset up, until all have accepted it.
  int64_t offset = align(from);
  for (size_t i = 0, accepted = 0; accepted < sets.size(); ++accepted) {
    auto& [ahead, low, high] = sets[i];
    for (; !ahead.empty() && ahead[0].low < offset + high;
         ahead = ahead.subspan(1)) {
      work_ += 2;
      if (ahead[0].high <= offset + low) continue;
      offset = align(ahead[0].high - low);
      accepted = 0;
    }
    work_ += 2;
    if (++i == sets.size()) i = 0;
  }
  return offset;
}

}  // namespace memplan

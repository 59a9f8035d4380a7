#include "planner/placement/skyline.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

namespace memplan {
namespace {

using Leaf = Skyline::Leaf;

// Halves along the longer side, down to single leaves, so that the order does
// not depend on how the library selects.
void Arrange(std::span<Leaf> leaves) {
  if (leaves.size() < 2) return;
  const auto spread = [&](int32_t Leaf::* side) {
    const auto [least, most] = std::ranges::minmax(leaves, {}, side);
    return most.*side - least.*side;
  };
  const auto side =
      spread(&Leaf::begin) >= spread(&Leaf::end) ? &Leaf::begin : &Leaf::end;
  const size_t half = std::bit_ceil(leaves.size()) / 2;
  std::ranges::nth_element(
      leaves, leaves.begin() + static_cast<ptrdiff_t>(half), {},
      [&](const Leaf& leaf) { return int64_t{leaf.*side} << 32 | leaf.id; });
  Arrange(leaves.first(half));
  Arrange(leaves.subspan(half));
}

// The buffers that are not yet placed. Node i has children 2i and 2i + 1.
class Waiting {
 public:
  Waiting(std::span<const Leaf> leaves, std::span<const int64_t> priorities)
      : leaves_(leaves),
        first_leaf_(std::bit_ceil(leaves.size())),
        nodes_(2 * first_leaf_) {
    for (uint32_t i = 0; i < leaves.size(); ++i) {
      const auto [begin, end, id] = leaves[i];
      const int64_t priority =
          std::clamp<int64_t>(priorities[id], -INT32_MAX, INT32_MAX);
      nodes_[first_leaf_ + i] = {-priority * (int64_t{1} << 32) + i, begin,
                                 end};
    }
    for (size_t i = first_leaf_; i-- > 1;) Refresh(i);
  }

  // Removes and returns the best buffer that lies within the sections.
  std::optional<uint32_t> Take(Lifetime within) {
    within_ = within;
    best_ = INT64_MAX;
    if (Promising(1)) Descend(1);
    if (best_ == INT64_MAX) return std::nullopt;
    const auto leaf = static_cast<uint32_t>(best_);
    nodes_[first_leaf_ + leaf] = {};
    size_t node = (first_leaf_ + leaf) / 2;
    while (node > 0 && Refresh(node)) node /= 2;
    return leaves_[leaf].id;
  }

  int64_t visits() const { return visits_; }

 private:
  // Over the leaves below: the least key, which is the negated priority above
  // the leaf's index, the latest birth and the earliest death.
  struct Node {
    int64_t key = INT64_MAX;
    int32_t begin = -1;
    int32_t end = INT32_MAX;

    bool operator==(const Node&) const = default;
  };

  bool Refresh(size_t node) {
    const Node& left = nodes_[2 * node];
    const Node& right = nodes_[2 * node + 1];
    const Node both{std::min(left.key, right.key),
                    std::max(left.begin, right.begin),
                    std::min(left.end, right.end)};
    return std::exchange(nodes_[node], both) != both;
  }

  bool Within(const Node& node) const {
    return (node.begin >= within_.begin) & (node.end <= within_.end);
  }

  bool Promising(size_t node) const {
    return nodes_[node].key < best_ && Within(nodes_[node]);
  }

  void Descend(size_t node) {
    for (;; ++visits_) {
      const int64_t key = nodes_[node].key;
      if (Within(nodes_[first_leaf_ + static_cast<uint32_t>(key)])) {
        best_ = key;
        return;
      }
      node = 2 * node + (nodes_[2 * node].key != key);
      const bool better = Promising(node);
      const bool worse = Promising(node ^ 1);
      if (better & worse) {
        Descend(node);
        if (!Promising(node ^= 1)) return;
      } else {
        if (!(better | worse)) return;
        node ^= worse;
      }
    }
  }

  std::span<const Leaf> leaves_;
  size_t first_leaf_;
  std::vector<Node> nodes_;
  Lifetime within_;
  int64_t best_ = 0;
  int64_t visits_ = 0;
};

struct Terrace {
  Lifetime sections;
  int64_t height = 0;
};

constexpr Terrace kWall{{}, INT64_MAX};

Terrace Pop(std::vector<Terrace>& terraces) {
  const Terrace last = terraces.back();
  terraces.pop_back();
  return last;
}

}  // namespace

Skyline::Skyline(const Part& part) : part_(part) {
  leaves_.reserve(part.ids.size());
  for (const Buffer& buffer : part.problem.buffers) {
    leaves_.push_back({static_cast<int32_t>(buffer.live.begin),
                       static_cast<int32_t>(buffer.live.end),
                       static_cast<uint32_t>(leaves_.size())});
  }
  Arrange(leaves_);
}

std::vector<int64_t> Skyline::Fill(std::span<const int64_t> priorities,
                                   int64_t& work) const {
  // Valleys do not affect each other, so the nearest is filled rather than the
  // lowest. The skyline is `left`, then `here`, then `right` in reverse.
  std::vector<Terrace> left = {kWall};
  std::vector<Terrace> right = {kWall};
  if (part_.ground.empty()) right.push_back({{0, part_.sections()}, 0});
  for (int64_t s = std::ssize(part_.ground); s-- > 0;) {
    right.push_back({{s, s + 1}, part_.ground[s]});
  }
  Waiting waiting(leaves_, priorities);
  std::vector<int64_t> offsets(priorities.size());
  Terrace here = Pop(right);
  for (size_t placed = 0; placed < offsets.size();) {
    if (left.back().height == here.height) {
      here.sections.begin = Pop(left).sections.begin;
    } else if (right.back().height == here.height) {
      here.sections.end = Pop(right).sections.end;
    } else if (left.back().height < here.height) {
      right.push_back(std::exchange(here, Pop(left)));
    } else if (right.back().height < here.height) {
      left.push_back(std::exchange(here, Pop(right)));
    } else if (const auto id = waiting.Take(here.sections)) {
      const Buffer& buffer = part_.problem.buffers[*id];
      const Lifetime before{here.sections.begin, buffer.live.begin};
      const Lifetime after{buffer.live.end, here.sections.end};
      if (!before.empty()) left.push_back({before, here.height});
      if (!after.empty()) right.push_back({after, here.height});
      offsets[*id] = AlignUp(here.height, buffer.alignment);
      here = {buffer.live, offsets[*id] + buffer.size_bytes};
      ++placed;
    } else {
      here.height = std::min(left.back().height, right.back().height);
    }
  }
  // Steps in a deep tree miss the cache.
  const int64_t depth = std::bit_width(offsets.size());
  work += (30 * std::ssize(offsets) + waiting.visits()) *
          std::max<int64_t>(4, depth - 10);
  return offsets;
}

}  // namespace memplan

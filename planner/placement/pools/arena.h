// Parts of a problem, and where they lie.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "planner/placement/problem.h"

namespace memplan {

// Indices into a problem's buffers.
using Ids = std::vector<uint32_t>;

// The buffers of one allocation.
struct Arena {
  Ids ids;
  // One for each id.
  std::vector<int64_t> offsets;
  int64_t size_bytes = 0;

  void Add(const Problem& problem, uint32_t id, int64_t offset);
};

using Arenas = std::vector<Arena>;

int64_t TotalBytes(const Arenas& arenas);

// In ascending order.
Ids IdsOf(const Arenas& arenas);

Ids Joined(Ids first, const Ids& second);

// Those of `ids` that are not in `sorted`, in their order.
Ids Without(Ids ids, const Ids& sorted);

// The highest key first, and equal keys by id. Computes each key once.
template <typename Key>
Ids Descending(Ids ids, Key key) {
  std::vector<std::pair<decltype(key(0)), uint32_t>> keyed;
  keyed.reserve(ids.size());
  for (const uint32_t id : ids) keyed.emplace_back(key(id), id);
  std::sort(keyed.begin(), keyed.end(), [](const auto& a, const auto& b) {
    return a.first != b.first ? a.first > b.first : a.second < b.second;
  });
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = keyed[i].second;
  return ids;
}

// Those buffers, without their names, and the conflicts among them. `sorted`
// ascends.
Problem Subproblem(const Problem& problem, std::span<const uint32_t> sorted);

}  // namespace memplan

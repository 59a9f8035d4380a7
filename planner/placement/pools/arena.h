// Parts of a problem, and where they lie.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "planner/placement/live_profile.h"
#include "planner/placement/problem.h"

namespace memplan {

using Ids = std::vector<BufferId>;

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

// Live bytes over time, of a set of buffers that changes. Each change and query
// takes logarithmic time. Borrows the problem.
class Load {
 public:
  // Empty at first. Only the buffers `ids` may be passed later.
  Load(const Problem& problem, const Ids& ids);

  void Add(uint32_t id) { Change(id, 1); }
  void AddAll(const Ids& ids) {
    for (const uint32_t id : ids) Add(id);
  }
  void Remove(uint32_t id) { Change(id, -1); }

  int64_t peak_bytes() const { return sections_.Peak(); }
  // The peak over the buffer's own steps, were it added.
  int64_t PeakWith(uint32_t id) const;

  // Time falls into sections, within which nothing is born or dies.
  int64_t section_count() const { return std::ssize(times_) - 1; }
  Lifetime SectionsOf(Lifetime live) const;
  int64_t PeakOver(Lifetime sections) const { return sections_.Peak(sections); }

 private:
  void Change(uint32_t id, int64_t sign);

  const Problem* problem_;
  std::vector<int64_t> times_;
  LiveProfile sections_;
};

}  // namespace memplan

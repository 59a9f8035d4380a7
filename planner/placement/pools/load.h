// Live bytes over time, of a set of buffers that changes.
#pragma once

#include <cstdint>
#include <vector>

#include "planner/placement/live_profile.h"
#include "planner/placement/pools/arena.h"

namespace memplan {

// Each change and query takes logarithmic time. Borrows the problem.
class Load {
 public:
  // Empty at first. Only the buffers `ids` may be passed later.
  Load(const Problem& problem, const Ids& ids);

  void Add(uint32_t id) { Change(id, 1); }
  void AddAll(const Ids& ids);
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

// The most bytes of these buffers that are live at once.
int64_t LivePeakOf(const Problem& problem, const Ids& ids);

}  // namespace memplan

// Live bytes over time, of a set of buffers that changes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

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

  int64_t peak_bytes() const { return nodes_[1].peak_bytes; }
  // The peak over the buffer's own steps, were it added.
  int64_t PeakWith(uint32_t id) const;

  // Time falls into sections, within which nothing is born or dies.
  size_t section_count() const { return times_.size() - 1; }
  std::pair<size_t, size_t> SectionsOf(Lifetime live) const;
  int64_t PeakOver(size_t first, size_t last) const;

 private:
  struct Node {
    // Live over all of the node's sections, and in no ancestor.
    int64_t own_bytes = 0;
    // Of its own and its descendants' bytes.
    int64_t peak_bytes = 0;
  };

  void Change(uint32_t id, int64_t sign);
  void Refresh(size_t node);

  const Problem* problem_;
  std::vector<int64_t> times_;
  // A power of two. Node i has children 2i and 2i + 1.
  size_t leaves_;
  std::vector<Node> nodes_;
};

// The most bytes of these buffers that are live at once.
int64_t LivePeakOf(const Problem& problem, const Ids& ids);

}  // namespace memplan

// Which elements of a whole tensor one rank's port holds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/core/plan.h"
#include "runtime/session/array.h"

namespace memplan {

enum class PortSide : uint8_t { kInput, kOutput };

// See Sharding in plan.fbs. Borrows the plan.
class PortPart {
 public:
  PortPart(const Plan& plan, uint32_t rank, uint32_t entry_point, PortSide side,
           uint32_t index);

  DType dtype() const { return layout_.dtype; }
  std::span<const int64_t> whole_shape() const { return whole_shape_; }
  int64_t size_bytes() const;
  bool is_whole() const { return splits_.empty(); }

  // Equal for parts of one tensor that hold the same elements in the same way.
  std::vector<int64_t> Identity() const;

  // `whole` must have the whole's shape, and may have any type. Padding is 0.
  Array Cut(const Array& whole) const;
  // `part` must be size_bytes() long, and `whole` of the port's type.
  void Paste(std::span<const std::byte> part, Array& whole) const;
  Array WithoutPadding(Array part) const;

 private:
  // Elements that are adjacent in both the part and the whole, in C order.
  struct Segment {
    int64_t in_part = 0;
    int64_t in_whole = 0;
    int64_t count = 0;
  };

  // For each split, where each of its `width`-long pieces begins on its axis.
  std::vector<int64_t> Starts(const fb::Split& split) const;
  // In the part's order.
  std::vector<Segment> Segments() const;

  Program program_;
  const fb::Rank* rank_;
  Layout layout_;
  std::span<const int64_t> whole_shape_;
  std::span<const fb::Split> splits_;
};

}  // namespace memplan

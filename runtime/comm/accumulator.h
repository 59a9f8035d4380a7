// The arithmetic of a reduction across ranks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "runtime/comm/transfer.h"

namespace memplan::comm {

// Combines one run of elements from each member, in host memory. 16-bit floats
// are combined in f32 and rounded once.
class Accumulator {
 public:
  explicit Accumulator(int64_t max_elements)
      : totals_(static_cast<size_t>(max_elements) * sizeof(double)) {}

  // The longest run.
  int64_t MaxBytes(DType dtype) const {
    return static_cast<int64_t>(totals_.size() / sizeof(double)) *
           ElementBytes(dtype);
  }

  // Member 0 starts afresh.
  void Add(const Transfer& transfer, uint32_t member, const std::byte* run,
           int64_t bytes);
  void Store(const Transfer& transfer, std::byte* run, int64_t bytes) const;

 private:
  std::vector<std::byte> totals_;
};

}  // namespace memplan::comm

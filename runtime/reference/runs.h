// How the kernels that must be quick to start walk their operands. Offsets have
// the size of a pointer, which is exact since each lies within a buffer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/core/backend.h"

namespace memplan::reference {

// Of a tensor with elements. It is zero along an axis of one element, whose
// stride may hold anything.
inline ptrdiff_t StepOf(const TensorRef& tensor, size_t axis) {
  return tensor.shape[axis] != 1 ? static_cast<ptrdiff_t>(tensor.strides[axis])
                                 : 0;
}

// Evenly spaced elements of each operand.
struct Run {
  static constexpr size_t kMostOperands = kMaxChainInputs + 1;

  ptrdiff_t count = 1;
  std::byte* data[kMostOperands];
  // In bytes.
  ptrdiff_t steps[kMostOperands];
};

// Cuts operands of one shape into runs that are as long as their layouts allow.
// The last operand is the result, and has elements.
//
//   Runs runs(call.operands);
//   do Process(runs.run()); while (runs.Next());
class Runs {
 public:
  explicit Runs(std::span<const TensorRef> operands);

  const Run& run() const { return run_; }
  bool Next() { return outer_axes_ != 0 && Advance(); }

 private:
  // Makes the run longer by an axis, if all operands continue along it.
  bool Absorb(size_t axis);
  bool Advance();

  std::span<const TensorRef> operands_;
  Run run_;
  ptrdiff_t widths_[Run::kMostOperands];
  // A bit for each axis that has several runs, and the index along it.
  uint32_t outer_axes_ = 0;
  ptrdiff_t place_[kMaxRank];
};

}  // namespace memplan::reference

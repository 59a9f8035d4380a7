// What the steps of both libraries share.
#pragma once

#include <array>
#include <cstdint>

#include "runtime/cuda/kernels/kernels.h"
#include "runtime/cuda/step.h"

namespace memplan::cuda {

// The most that one step may ask for.
inline constexpr int64_t kLibraryWorkspaceBytes = int64_t{32} << 20;
// The most library calls that one step may be split into.
inline constexpr int64_t kMaxLibraryCalls = 64;
// Assumed of every buffer at load, and the most that a library is promised.
inline constexpr int64_t kBufferAlignment = 16;

// The largest power of two, up to kBufferAlignment, that divides `bytes`.
inline int64_t AlignmentOf(int64_t bytes) {
  const int64_t bits = bytes | kBufferAlignment;
  return bits & -bits;
}

// What to expect of `data`, before there is any.
inline int64_t ExpectedAlignment(const TensorRef& tensor) {
  return AlignmentOf(tensor.offset * ElementBytes(tensor.dtype));
}

inline int64_t ActualAlignment(const TensorRef& tensor) {
  return AlignmentOf(reinterpret_cast<intptr_t>(tensor.data));
}

inline bool IsLibraryType(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kF16 || dtype == DType::kBF16;
}

// Both libraries' kernels index with 32 bits.
inline bool FitsInt(int64_t value) { return value >= 0 && value <= INT32_MAX; }

// Enqueues y = x, as a part of `call`, unless they are the same elements.
inline Status CopyBetween(const Call& call, const TensorRef& x,
                          const TensorRef& y, const Context& context) noexcept {
  if (x.data == y.data) return {};
  const std::array operands = {x, y};
  Call copy = call;
  copy.op = Op::kCopy;
  copy.operands = operands;
  return Copy(copy, context);
}

// A failed launch that has changed no input; see LibraryStep::Launch.
inline Status Refusal(Status failure) {
  failure.code = Code::kNoKernel;
  return failure;
}

// The one owner of a library's handle or descriptor.
template <typename Handle, auto Destroy>
class Owned {
 public:
  Owned() = default;
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    // A destructor has nobody to report a failure to.
    if (handle_ != nullptr) static_cast<void>(Destroy(handle_));
  }

  Handle get() const { return handle_; }
  // For the library's create function, once.
  Handle* out() { return &handle_; }

 private:
  Handle handle_ = nullptr;
};

}  // namespace memplan::cuda

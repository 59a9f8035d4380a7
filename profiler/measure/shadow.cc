#include "profiler/measure/shadow.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <iterator>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/SmallVector.h"
#include "runtime/core/executor.h"
#include "schema/layout.h"

namespace memplan {
namespace {

// Visits each run of adjacent elements, from the lowest address up and counted
// from there.
void ForEachRunByAddress(const TensorRef& tensor,
                         llvm::function_ref<void(ByteRange)> visit) {
  llvm::SmallVector<int64_t, kMaxRank> shape;
  llvm::SmallVector<int64_t, kMaxRank> strides;
  for (size_t axis = 0; axis < tensor.rank(); ++axis) {
    const int64_t stride = std::abs(tensor.strides[axis]);
    if (stride == 0) continue;
    const auto place =
        std::ranges::upper_bound(strides, stride, std::greater<>());
    shape.insert(shape.begin() + (place - strides.begin()), tensor.shape[axis]);
    strides.insert(place, stride);
  }
  ForEachByteRun(
      {tensor.dtype, shape, strides},
      [&](int64_t offset, int64_t bytes) { visit({offset, offset + bytes}); });
}

std::span<const std::byte> SpannedMemory(const TensorRef& tensor) {
  const ByteRange extent = ExtentFromData(tensor);
  return {tensor.data + extent.begin, tensor.data + extent.end};
}

// Makes `copy` equal `bytes` over the run. Returns where they first differed,
// or else the run's end.
int64_t Reconcile(const std::byte* bytes, std::byte* copy, ByteRange run) {
  if (std::memcmp(bytes + run.begin, copy + run.begin, run.size()) == 0) {
    return run.end;
  }
  int64_t first = run.begin;
  while (bytes[first] == copy[first]) ++first;
  std::memcpy(copy + first, bytes + first, run.end - first);
  return first;
}

}  // namespace

Status Shadow::Cover(std::span<const std::byte> memory) {
  std::vector<std::byte>& copy = copies_[memory.data()];
  copy.resize(memory.size());
  return device_.Copy(memory, copy.data());
}

std::byte* Shadow::CopyOf(const std::byte* address) {
  auto& [begin, copy] = *std::prev(copies_.upper_bound(address));
  return copy.data() + (address - begin);
}

Status Shadow::Fetch(std::span<const std::byte> range,
                     const std::byte*& bytes) {
  bytes = range.data();
  if (device_.is_host()) return {};
  staged_.resize(std::max(staged_.size(), range.size()));
  bytes = staged_.data();
  return device_.Copy(range, staged_.data());
}

Status Shadow::Check(std::span<const std::byte> range,
                     const std::byte*& changed) {
  // So that a whole arena is not held on the host twice.
  constexpr size_t kPieceBytes = 16 << 20;
  changed = nullptr;
  while (!range.empty()) {
    const auto piece = range.first(std::min(range.size(), kPieceBytes));
    const std::byte* bytes = nullptr;
    MEMPLAN_TRY(Fetch(piece, bytes));
    const int64_t at =
        Reconcile(bytes, CopyOf(piece.data()), {0, std::ssize(piece)});
    if (changed == nullptr && at < std::ssize(piece)) changed = &piece[at];
    range = range.subspan(piece.size());
  }
  return {};
}

Status Shadow::Check(const TensorRef& tensor, const std::byte*& changed) {
  const std::span<const std::byte> memory = SpannedMemory(tensor);
  const std::byte* bytes = nullptr;
  MEMPLAN_TRY(Fetch(memory, bytes));
  std::byte* const copy = CopyOf(memory.data());
  changed = nullptr;
  ForEachRunByAddress(tensor, [&](ByteRange run) {
    const int64_t at = Reconcile(bytes, copy, run);
    if (changed == nullptr && at < run.end) changed = &memory[at];
  });
  return {};
}

Status Shadow::Accept(const TensorRef& tensor) {
  const std::byte* expected_change = nullptr;
  return Check(tensor, expected_change);
}

Status Shadow::Fill(std::span<std::byte> range, std::byte value) {
  std::memset(CopyOf(range.data()), static_cast<int>(value), range.size());
  return device_.Fill(range, value);
}

}  // namespace memplan

#include "schema/layout.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "schema/limits.h"

namespace memplan {
namespace {

// Stands for step * x, where x may be 0 to most.
struct Summand {
  int64_t step = 0;
  int64_t most = 0;
};

// Decides whether a sum of bounded multiples can equal a target.
class BoundedSum {
 public:
  void Add(int64_t step, int64_t most) {
    if (step == 0 || most == 0) return;
    size_t at = 0;
    while (at < count_ && summands_[at].step > step) ++at;
    if (at == count_ || summands_[at].step != step) {
      for (size_t i = count_++; i > at; --i) summands_[i] = summands_[i - 1];
      summands_[at] = {step, 0};
    }
    summands_[at].most += most;
  }

  // Also true once the work runs out.
  bool MayReach(int64_t target, size_t first = 0) {
    if (first == count_) return target == 0;
    int64_t rest = 0;
    int64_t divisor = summands_[first].step;
    for (size_t i = first + 1; i < count_; ++i) {
      rest += summands_[i].step * summands_[i].most;
      divisor = std::gcd(divisor, summands_[i].step);
    }
    if (target % divisor != 0) return false;
    const auto [step, most] = summands_[first];
    for (int64_t x = std::min(most, target / step);
         x >= 0 && target - x * step <= rest; --x) {
      if (--work_ < 0 || MayReach(target - x * step, first + 1)) return true;
    }
    return false;
  }

 private:
  // By falling step.
  std::array<Summand, 2 * kMaxRank + 2> summands_;
  size_t count_ = 0;
  int work_ = 4096;
};

void AddAxes(const Layout& layout, BoundedSum& sum) {
  const int64_t width = ElementBytes(layout.dtype);
  sum.Add(1, width - 1);
  for (size_t axis = 0; axis < layout.rank(); ++axis) {
    if (layout.shape[axis] == 1) continue;
    sum.Add(std::abs(layout.strides[axis]) * width, layout.shape[axis] - 1);
  }
}

bool HasNoElements(std::span<const int64_t> shape) {
  return std::ranges::find(shape, 0) != shape.end();
}

}  // namespace

std::optional<int64_t> CheckedElementCount(std::span<const int64_t> shape) {
  // Zeros are skipped so that any product of the other extents is safe too.
  int64_t count = 1;
  for (const int64_t extent : shape) {
    if (extent < 0 ||
        __builtin_mul_overflow(count, std::max<int64_t>(extent, 1), &count) ||
        count > kMaxBytes) {
      return std::nullopt;
    }
  }
  return HasNoElements(shape) ? 0 : count;
}

std::optional<ByteRange> CheckedExtent(const Layout& layout) {
  if (!CheckedElementCount(layout.shape)) return std::nullopt;
  if (HasNoElements(layout.shape)) return ByteRange{};
  int64_t low = layout.offset;
  int64_t high = layout.offset;
  for (size_t axis = 0; axis < layout.rank(); ++axis) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(layout.shape[axis] - 1, layout.strides[axis],
                               &reach)) {
      return std::nullopt;
    }
    int64_t& side = reach < 0 ? low : high;
    if (__builtin_add_overflow(side, reach, &side)) return std::nullopt;
  }
  const int64_t width = ElementBytes(layout.dtype);
  if (low < -kMaxBytes / width || high >= kMaxBytes / width) {
    return std::nullopt;
  }
  return ByteRange{low * width, (high + 1) * width};
}

int64_t ElementCount(std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1},
                         std::multiplies<>());
}

ByteRange Extent(const Layout& layout) { return *CheckedExtent(layout); }

bool IsContiguous(const Layout& layout) {
  if (HasNoElements(layout.shape)) return true;
  int64_t expected = 1;
  for (size_t axis = layout.rank(); axis-- > 0;) {
    if (layout.shape[axis] != 1 && layout.strides[axis] != expected) {
      return false;
    }
    expected *= layout.shape[axis];
  }
  return true;
}

bool IsDense(const Layout& layout) {
  const int64_t count = ElementCount(layout.shape);
  for (int64_t covered = 1; covered < count;) {
    size_t axis = 0;
    while (axis < layout.rank() &&
           (layout.shape[axis] == 1 || layout.strides[axis] != covered)) {
      ++axis;
    }
    if (axis == layout.rank()) return false;
    covered *= layout.shape[axis];
  }
  return true;
}

bool SameElements(const Layout& a, const Layout& b) {
  if (ElementBytes(a.dtype) != ElementBytes(b.dtype) || a.offset != b.offset ||
      !std::ranges::equal(a.shape, b.shape)) {
    return false;
  }
  for (size_t axis = 0; axis < a.rank(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

bool MayOverlap(const Layout& a, const Layout& b) {
  const ByteRange in_a = Extent(a);
  const ByteRange in_b = Extent(b);
  if (std::max(in_a.begin, in_b.begin) >= std::min(in_a.end, in_b.end)) {
    return false;
  }
  // Walk up from the first byte of `a` and down from the last byte of `b`:
  // they share a byte if the two walks can add up to the distance.
  BoundedSum sum;
  AddAxes(a, sum);
  AddAxes(b, sum);
  return sum.MayReach(in_b.end - 1 - in_a.begin);
}

}  // namespace memplan

// kTopK, a line at a time. The indices result serves as a heap whose root is
// the worst element kept, so a line takes N log K steps and no workspace.
#pragma once

#include "runtime/math/element.h"
#include "runtime/math/function.h"
#include "runtime/math/operands.h"

namespace memplan::math {

// T holds every value of x. Trivially copyable, for CUDA.
template <typename T>
class TopKLines {
 public:
  explicit TopKLines(const Call& call)
      : largest_(call.attributes->reduction() == Reduction::kMax) {
    const auto o = call.operands;
    const size_t last = o[kX].rank() - 1;
    starts_ = SpaceOf<kCount>({&o[kX], &o[kValues], &o[kIndices]}, 0, last);
    for (int i = 0; i < kCount; ++i) {
      data_[i] = o[i].data;
      steps_[i] = StrideOf(o[i], last);
    }
    dtype_ = o[kX].dtype;
    length_ = o[kX].shape[last];
    k_ = o[kValues].shape[last];
  }

  MEMPLAN_HOST_DEVICE int64_t count() const { return starts_.count; }

  MEMPLAN_HOST_DEVICE int64_t length() const { return length_; }

  // Stores one element if it is among the best, by counting those that precede
  // it. That takes more steps than Select, but the elements are independent.
  MEMPLAN_HOST_DEVICE void Rank(int64_t line, int64_t element) const {
    const Offsets<kCount> at = starts_.At(line);
    const T own = Value(at, element);
    int64_t place = 0;
    for (int64_t i = 0; i < length_ && place < k_; ++i) {
      const T other = Value(at, i);
      place += i < element ? !Beats(own, other) : Beats(other, own);
    }
    if (place == k_) return;
    Slot(at, place) = element;
    Store(dtype_, data_[kValues], at[kValues] + place * steps_[kValues], own);
  }

  MEMPLAN_HOST_DEVICE void Select(int64_t line) const {
    const Offsets<kCount> at = starts_.At(line);
    for (int64_t i = 0; i < k_; ++i) Slot(at, i) = i;
    for (int64_t i = k_ / 2; i-- > 0;) SiftDown(at, i, i, k_);
    T worst = Value(at, Slot(at, 0));
    for (int64_t i = k_; i < length_; ++i) {
      if (!Beats(Value(at, i), worst)) continue;
      SiftDown(at, i, 0, k_);
      worst = Value(at, Slot(at, 0));
    }
    // Moving the worst to the end, again and again, sorts them.
    for (int64_t size = k_; size-- > 0;) {
      const int64_t root = Slot(at, 0);
      SiftDown(at, Slot(at, size), 0, size);
      Slot(at, size) = root;
      Store(dtype_, data_[kValues], at[kValues] + size * steps_[kValues],
            Value(at, root));
    }
  }

 private:
  using enum TopKOp::Operand;

  MEMPLAN_HOST_DEVICE T Value(const Offsets<kCount>& at, int64_t i) const {
    // A damaged plan may let the values overwrite the heap.
    if (i < 0 || i >= length_) i = 0;
    return Load<T>(dtype_, data_[kX], at[kX] + i * steps_[kX]);
  }

  MEMPLAN_HOST_DEVICE int64_t& Slot(const Offsets<kCount>& at,
                                    int64_t i) const {
    return static_cast<int64_t*>(
        data_[kIndices])[at[kIndices] + i * steps_[kIndices]];
  }

  MEMPLAN_HOST_DEVICE bool Beats(T a, T b) const {
    return largest_ ? !IsNan(b) && !(a <= b) : !IsNan(a) && !(b <= a);
  }

  MEMPLAN_HOST_DEVICE bool Precedes(const Offsets<kCount>& at, int64_t i,
                                    int64_t j) const {
    return i < j ? !Beats(Value(at, j), Value(at, i))
                 : Beats(Value(at, i), Value(at, j));
  }

  // Puts `index` at the heap's `place`, or as far below it as it belongs.
  MEMPLAN_HOST_DEVICE void SiftDown(const Offsets<kCount>& at, int64_t index,
                                    int64_t place, int64_t size) const {
    for (int64_t child = 2 * place + 1; child < size; child = 2 * place + 1) {
      if (child + 1 < size &&
          Precedes(at, Slot(at, child), Slot(at, child + 1)))
        ++child;
      if (Precedes(at, Slot(at, child), index)) break;
      Slot(at, place) = Slot(at, child);
      place = child;
    }
    Slot(at, place) = index;
  }

  IndexSpace<kCount> starts_;
  void* data_[kCount];
  Offsets<kCount> steps_;
  DType dtype_;
  int64_t length_;
  int64_t k_;
  bool largest_;
};

}  // namespace memplan::math

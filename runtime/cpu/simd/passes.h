// Vectorised passes over arrays, for reductions, pools, norms and attention.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "runtime/cpu/row.h"
#include "schema/limits.h"

namespace memplan::cpu {

constexpr bool HasVectorFold(Reduction reduction) {
  return reduction == Reduction::kSum || reduction == Reduction::kNorm2 ||
         reduction == Reduction::kMax || reduction == Reduction::kMin;
}

// Each reduces x[i] - center in T, as math::Reducer does.
template <typename Stored, typename T>
struct Folds {
  using Loop = T (*)(const Stored* x, int64_t count, T center);

  template <Reduction R>
  Loop Of() const {
    if constexpr (R == Reduction::kSum) return sum;
    if constexpr (R == Reduction::kNorm2) return squares;
    return R == Reduction::kMax ? maximum : minimum;
  }

  Loop sum;
  Loop squares;
  Loop maximum;
  Loop minimum;
};

template <typename T>
inline constexpr T kHidden = -std::numeric_limits<T>::infinity();

enum class Masks : uint8_t {
  kNothing,
  kByZeros,
  kByAdding,
  kByAddingOrReplacing
};

// Products of attention's queries, a row for each, and keys.
template <typename T>
struct Scores {
  // A row has room for a whole number of the widest vectors.
  static int64_t PitchOf(int64_t columns) { return RoundUp(columns, 16); }

  // How many of its keys `causal` leaves to a row.
  int64_t Seen(int64_t row) const {
    return std::clamp<int64_t>(seen_by_first + row, 0, size.columns);
  }

  T* data;
  int64_t pitch;
  Size size;
  int64_t seen_by_first;
  T alpha;
  Masks masks;
  Source<T> mask;
};

// Throughout, y may be any array that is read.
template <typename T>
struct Passes {
  Folds<T, T> folds;
  // y = exp(x - shift), or 0 where that is nearly subnormal. Returns y's sum.
  T (*exp_and_sum)(const T* x, int64_t count, T shift, T* y);
  // y = (x - center) * scale + shift.
  void (*affine)(const T* x, int64_t count, T center, T scale, T shift, T* y);
  // The same, with those four as sheets.
  void (*affine_sheet)(const Source<T>* arguments, Size size, Sink<T> y);
  // y = (x - center) * scale * weight + bias. The last two may be null.
  void (*normalise)(const T* x, int64_t count, T center, T scale,
                    const T* weight, const T* bias, T* y);
  // y = alpha * y + beta * x.
  void (*blend)(T alpha, T* y, T beta, const T* x, int64_t count);
  // x = tanh(x * scale).
  void (*squash)(T* x, int64_t count, T scale);
  // Scales and masks the products in place, and raises each row's peak to them.
  void (*score)(const Scores<T>& scores, T* peaks);
  // After that, replaces each by exp(score - shift), and sums the rows.
  void (*weigh)(const Scores<T>& scores, const T* shifts, T* sums);
};

// Arrays of `width` elements, laid out on a grid: the pixels under a window of
// a channels-last image, for one.
struct Stack {
  static constexpr int kAxes = 3;

  static bool Holds(DType type) {
    return type == DType::kF32 || type == DType::kBF16;
  }

  // Calls visit(offset) for each array of the first stack.
  template <typename Visitor>
  [[gnu::always_inline]] void ForEachArray(const Visitor& visit) const {
    for (int64_t i = 0; i < counts[0]; ++i) {
      for (int64_t j = 0; j < counts[1]; ++j) {
        for (int64_t k = 0; k < counts[2]; ++k) {
          visit(i * steps[0] + j * steps[1] + k * steps[2]);
        }
      }
    }
  }

  const std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int64_t width = 0;
  int64_t counts[kAxes] = {1, 1, 1};
  int64_t steps[kAxes] = {};
  // So many such stacks lie `pitch` apart, and their results `result_pitch`.
  int64_t repeats = 1;
  int64_t pitch = 0;
  int64_t result_pitch = 0;
};

struct PassesOfFloats : Passes<float> {
  Folds<float, double> wide_folds;
  // y[i] = scale times the sum, in double, of element i of each array.
  void (*sum_stack)(const Stack& stack, double scale, float* y);
  // The same in float, for so few arrays that it is as good.
  void (*sum_short_stack)(const Stack& stack, double scale, float* y);
  // The same for their maximum, with no scale.
  void (*max_stack)(const Stack& stack, double scale, float* y);
};

// For this processor.
const PassesOfFloats& FloatPasses();
const Passes<double>& DoublePasses();

template <typename T>
const Passes<T>& PassesOf() {
  if constexpr (std::is_same_v<T, float>) {
    return FloatPasses();
  } else {
    return DoublePasses();
  }
}

}  // namespace memplan::cpu

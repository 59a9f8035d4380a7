// kPool.

#include <limits>

#include "runtime/cpu/fold.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/walk.h"
#include "runtime/math/image.h"
#include "runtime/math/reduction.h"

namespace memplan::cpu {
namespace {

using math::Progression;

// One window, axis by axis.
struct Patch {
  std::array<Progression, math::kSpatialAxes> inputs;
  std::array<int64_t, math::kSpatialAxes> divisors{};

  // What an average's sum is divided by.
  double Divisor() const {
    double divisor = 1;
    for (const int64_t taps : divisors) divisor *= static_cast<double>(taps);
    return divisor;
  }
};

template <typename Stored>
class Pooler {
 public:
  explicit Pooler(const Call& call)
      : x_(call.operands[PoolOp::kX]),
        y_(call.operands[PoolOp::kY]),
        indices_(call.operands[PoolOp::kIndices]),
        pooling_(call.attributes->pooling()),
        windows_(math::PoolWindowsOf(*call.attributes, x_, y_)),
        x_strides_(math::SpatialStridesOf(x_)),
        y_strides_(math::SpatialStridesOf(y_)),
        index_strides_(math::SpatialStridesOf(indices_)) {}

  void PoolAll(Context& context) const {
    if (Stack::Holds(x_.dtype) && StrideOf(x_, 1) == 1 && !indices_.present()) {
      return PoolAcrossChannels(context);
    }
    ParallelForEachLine(context, SpaceOf<3>({&x_, &y_, &indices_}, 0, 2),
                        ElementCount(x_.shape.subspan(2)),
                        [&](const Offsets<3>& plane) { PoolPlane(plane); });
  }

 private:
  using T = math::Widened<Stored>;
  static constexpr T kLowest = -std::numeric_limits<T>::infinity();

  static constexpr int64_t kWidestRow = 2 * kBlock;

  void Place(Patch& patch, int axis, int64_t place) const {
    const math::WindowAxis& window = windows_[axis];
    patch.inputs[axis] = window.Inputs(pooling_, place);
    patch.divisors[axis] = pooling_ == Pooling::kAverage
                               ? window.PaddedTaps(place)
                               : patch.inputs[axis].count;
  }

  // For channels-last images. An item of work is some channels of a row of y.
  void PoolAcrossChannels(Context& context) const {
    const int64_t rows = x_.shape[0] * windows_[0].output * windows_[1].output;
    // A global pool has only its channels to share among threads.
    const int64_t width = std::min(x_.shape[1], rows < 8 ? 64 : kBlock);
    const int64_t parts = DivideUp(x_.shape[1], width);
    const double cost = static_cast<double>(ElementCount(x_.shape)) /
                        static_cast<double>(rows * parts);
    context.ParallelFor(
        rows * parts, cost, [&](int64_t begin, int64_t end, int) {
          for (int64_t i = begin; i < end; ++i) {
            const int64_t first = i % parts * width;
            PoolRow(i / parts, {first, std::min(first + width, x_.shape[1])});
          }
        });
  }

  void PoolRow(int64_t row, math::Interval channels) const {
    const int64_t h = row % windows_[1].output;
    const int64_t d = row / windows_[1].output % windows_[0].output;
    const int64_t image = row / windows_[1].output / windows_[0].output;
    const int64_t x_first = image * StrideOf(x_, 0) + channels.begin;
    const int64_t y_stride = StrideOf(y_, 1);
    const Sheet y{RowOf(y_,
                        image * StrideOf(y_, 0) + channels.begin * y_stride +
                            d * y_strides_[0] + h * y_strides_[1],
                        y_stride),
                  y_strides_[2]};
    const bool sums = pooling_ != Pooling::kMax;
    const auto fold = sums ? FloatPasses().sum_stack : FloatPasses().max_stack;
    Stack stack{.dtype = x_.dtype, .width = channels.size()};
    Patch patch;
    Place(patch, 0, d);
    Place(patch, 1, h);
    for (int64_t w = 0; w < windows_[2].output; ++w) {
      Place(patch, 2, w);
      int64_t offset = x_first;
      for (int axis = 0; axis < Stack::kAxes; ++axis) {
        const auto [first, step, count] = patch.inputs[axis];
        if (count > 0) offset += first * x_strides_[axis];
        stack.counts[axis] = count;
        stack.steps[axis] = count > 1 ? step * x_strides_[axis] : 0;
      }
      stack.data = x_.data + offset * static_cast<int64_t>(sizeof(Stored));
      alignas(64) float block[kBlock];
      float* staged = Staging(y[w], block);
      fold(stack, sums ? 1 / std::max(patch.Divisor(), 1.0) : 1, staged);
      if (staged == block) Store(staged, stack.width, y[w]);
    }
  }

  void PoolPlane(const Offsets<3>& plane) const {
    const Stored* x = reinterpret_cast<const Stored*>(x_.data) + plane[0];
    Stored* y = reinterpret_cast<Stored*>(y_.data) + plane[1];
    Patch patch;
    for (int64_t d = 0; d < windows_[0].output; ++d) {
      Place(patch, 0, d);
      for (int64_t h = 0; h < windows_[1].output; ++h) {
        Place(patch, 1, h);
        if (TakesWholeRows()) {
          MaximumOfRows(
              plane[0], patch,
              RowOf(y_, plane[1] + d * y_strides_[0] + h * y_strides_[1],
                    y_strides_[2]));
          continue;
        }
        for (int64_t w = 0; w < windows_[2].output; ++w) {
          Place(patch, 2, w);
          const auto offset = [&](const math::SpatialStrides& strides) {
            return d * strides[0] + h * strides[1] + w * strides[2];
          };
          const T value =
              pooling_ == Pooling::kMax ? Maximum(x, patch) : Average(x, patch);
          y[offset(y_strides_)] = math::Cast<Stored>(value);
          if (!indices_.present()) continue;
          auto* indices = reinterpret_cast<int64_t*>(indices_.data) + plane[2];
          indices[offset(index_strides_)] = PlaceOfMaximum(x, patch);
        }
      }
    }
  }

  bool TakesWholeRows() const {
    const math::WindowAxis& width = windows_[2];
    return std::is_same_v<T, float> && pooling_ == Pooling::kMax &&
           !indices_.present() && width.taps <= width.output &&
           width.input > 0 && PaddedWidth() <= kWidestRow;
  }

  // The places in a row at which a window would start if the stride were 1.
  int64_t Starts() const {
    return (windows_[2].output - 1) * windows_[2].stride + 1;
  }

  int64_t PaddedWidth() const {
    const math::WindowAxis& width = windows_[2];
    return std::max(Starts() + (width.taps - 1) * width.dilation,
                    width.pad_before + width.input);
  }

  // A row of maxima with vectors: first down the window's rows, then across.
  void MaximumOfRows(int64_t plane, const Patch& patch, const Row& y) const {
    const auto& [depths, heights, unused] = patch.inputs;
    const math::WindowAxis& width = windows_[2];
    const auto maximum = FloatPasses().max_stack;
    // A padded row, and then another.
    alignas(64) float rows[2 * kWidestRow];
    float* inside = rows + width.pad_before;
    float* other = rows + kWidestRow;
    const auto stack_at = [](const float* first, int64_t length, int64_t count,
                             int64_t step) {
      return Stack{reinterpret_cast<const std::byte*>(first),
                   DType::kF32,
                   length,
                   {1, 1, count},
                   {0, 0, step}};
    };
    const auto row_at = [&](int64_t i, int64_t j) {
      return RowOf(x_,
                   plane + (depths.first + i * depths.step) * x_strides_[0] +
                       (heights.first + j * heights.step) * x_strides_[1],
                   x_strides_[2]);
    };
    const bool stacks = Stack::Holds(x_.dtype) && x_strides_[2] == 1 &&
                        depths.count == 1 && heights.count > 1;
    std::fill(rows, inside, kLowest);
    std::fill(stacks ? inside + width.input : inside, rows + PaddedWidth(),
              kLowest);
    if (stacks) {
      maximum({row_at(0, 0).data,
               x_.dtype,
               width.input,
               {1, 1, heights.count},
               {0, 0, heights.step * x_strides_[1]}},
              1, inside);
    }
    for (int64_t i = 0; !stacks && i < depths.count; ++i) {
      for (int64_t j = 0; j < heights.count; ++j) {
        Load(row_at(i, j), width.input, other);
        maximum(stack_at(inside, width.input, 2, other - inside), 1, inside);
      }
    }
    maximum(stack_at(rows, Starts(), width.taps, width.dilation), 1, other);
    float* staged = Staging(y, rows);
    Load({reinterpret_cast<std::byte*>(other), DType::kF32, width.stride},
         width.output, staged);
    if (staged == rows) Store(staged, width.output, y);
  }

  // Calls visit(value, place in the plane), in C order.
  template <typename Visitor>
  void ForEachInput(const Stored* x, const Patch& patch,
                    const Visitor& visit) const {
    const auto& [depths, heights, widths] = patch.inputs;
    for (int64_t i = 0; i < depths.count; ++i) {
      const int64_t d = depths.first + i * depths.step;
      for (int64_t j = 0; j < heights.count; ++j) {
        const int64_t h = heights.first + j * heights.step;
        const Stored* row = x + d * x_strides_[0] + h * x_strides_[1];
        for (int64_t k = 0; k < widths.count; ++k) {
          const int64_t w = widths.first + k * widths.step;
          visit(math::Cast<T>(row[w * x_strides_[2]]),
                (d * windows_[1].input + h) * windows_[2].input + w);
        }
      }
    }
  }

  T Maximum(const Stored* x, const Patch& patch) const {
    T best = kLowest;
    ForEachInput(x, patch,
                 [&](T value, int64_t) { best = math::Maximum(best, value); });
    return best;
  }

  // 0 for a window that holds only padding, so that it can still index.
  int64_t PlaceOfMaximum(const Stored* x, const Patch& patch) const {
    std::optional<int64_t> first;
    T best = 0;
    ForEachInput(x, patch, [&](T value, int64_t place) {
      if (first && !math::Beats(value, best, true)) return;
      best = value;
      first = place;
    });
    return first.value_or(0);
  }

  // The plane's elements, if they are an array of T and the patch has them all.
  // Otherwise 0.
  int64_t WholePlaneCount(const Patch& patch) const {
    int64_t count = std::is_same_v<Stored, T> ? 1 : 0;
    for (int axis = math::kSpatialAxes - 1; axis >= 0; --axis) {
      const int64_t extent = windows_[axis].input;
      if (patch.inputs[axis].count != extent) return 0;
      if (extent > 1 && x_strides_[axis] != count) return 0;
      count *= extent;
    }
    return count;
  }

  T Average(const Stored* x, const Patch& patch) const {
    double sum = 0;
    if (const int64_t count = WholePlaneCount(patch); count > 0) {
      if constexpr (std::is_same_v<Stored, T>) {
        sum = Fold<Reduction::kSum>(x, count, 0.0);
      }
    } else {
      ForEachInput(x, patch, [&](T value, int64_t) { sum += value; });
    }
    const double divisor = patch.Divisor();
    return static_cast<T>(divisor == 0 ? 0 : sum / divisor);
  }

  const TensorRef& x_;
  const TensorRef& y_;
  const TensorRef& indices_;
  Pooling pooling_;
  math::Windows windows_;
  math::SpatialStrides x_strides_;
  math::SpatialStrides y_strides_;
  math::SpatialStrides index_strides_;
};

}  // namespace

Status Pool(const Call& call, Context& context) {
  math::VisitFloat(call.operands[PoolOp::kX].dtype, [&](auto zero) {
    Pooler<decltype(zero)>(call).PoolAll(context);
  });
  return {};
}

}  // namespace memplan::cpu

// kPool.

#include <limits>

#include "runtime/cpu/boxes.h"
#include "runtime/cpu/fold.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/simd/integers.h"
#include "runtime/cpu/walk.h"
#include "runtime/math/image.h"
#include "runtime/math/reduction.h"
#include "runtime/reference/kernels.h"

namespace memplan::cpu {
namespace {

using math::Progression;

// One window, axis by axis.
struct Patch {
  std::array<Progression, math::kSpatialAxes> inputs;
  std::array<int64_t, math::kSpatialAxes> divisors{};

  void Place(const math::Windows& windows, Pooling pooling, int axis,
             int64_t place) {
    inputs[axis] = windows[axis].Inputs(pooling, place);
    divisors[axis] = pooling == Pooling::kAverage
                         ? windows[axis].PaddedTaps(place)
                         : inputs[axis].count;
  }

  // What an average's sum is divided by.
  double Divisor() const {
    double divisor = 1;
    for (const int64_t taps : divisors) divisor *= static_cast<double>(taps);
    return divisor;
  }
};

// With vectors across the channels, for which other layouts of floats are
// staged.
class ChannelPooler {
 public:
  explicit ChannelPooler(const Call& call)
      : x_(Image::Of(&call.operands[PoolOp::kX])),
        y_(Image::Of(&call.operands[PoolOp::kY])),
        shape_(call.operands[PoolOp::kY].shape),
        pooling_(call.attributes->pooling()),
        windows_(math::PoolWindowsOf(*call.attributes,
                                     call.operands[PoolOp::kX],
                                     call.operands[PoolOp::kY])),
        positions_(ElementCount(shape_) / shape_[1]),
        of_floats_(IsFloat(x_.dtype)),
        stages_x_(of_floats_ &&
                  (!Stack::Holds(x_.dtype) || x_.channel_stride != 1)),
        stages_y_(of_floats_ &&
                  (y_.dtype != DType::kF32 || y_.channel_stride != 1)),
        suits_(of_floats_ ? SuitsFloats(call) : SuitsIntegers()) {}

  bool suits() const { return suits_; }

  ScratchSizes Scratch() const {
    return {.left = stages_x_ ? Boxes::StagedElements(windows_, shape_[0]) : 0,
            .result =
                stages_y_ ? std::min(positions_, 2 * kRows) * kPanelWidth : 0};
  }

  void PoolAll(Context& context) const {
    // A global pool has only its channels to share among threads.
    const bool narrow = stages_x_ || stages_y_ || positions_ < kRows;
    const Tiling channels(shape_[1], narrow ? kPanelWidth : shape_[1]);
    const Boxes boxes(windows_, false, shape_[0], kRows, stages_x_);
    const int64_t tasks = boxes.count() * channels.count();
    double inputs = static_cast<double>(shape_[0] * shape_[1]);
    for (const auto& axis : windows_) inputs *= static_cast<double>(axis.input);
    ForEachTile<float>(context, Scratch(), tasks,
                       inputs / static_cast<double>(tasks),
                       [&](int64_t task, TileWorker<float>& worker) {
                         PoolBox(boxes[task / channels.count()],
                                 channels[task % channels.count()], worker);
                       });
  }

 private:
  static constexpr int64_t kRows = 128;
  static constexpr double kFewTaps = 64;

  bool SuitsFloats(const Call& call) const {
    return x_.dtype != DType::kF64 &&
           !call.operands[PoolOp::kIndices].present() &&
           (!stages_x_ || (pooling_ != Pooling::kAdaptiveAverage &&
                           Boxes::CanStage(windows_, false)));
  }

  bool SuitsIntegers() const {
    double taps = 1;
    for (const math::WindowAxis& axis : windows_) {
      taps *= static_cast<double>(
          pooling_ == Pooling::kAdaptiveAverage ? axis.input : axis.taps);
    }
    return (shape_[1] == 1 ||
            (x_.channel_stride == 1 && y_.channel_stride == 1)) &&
           SumFitsWord(x_.dtype, taps);
  }

  void PoolBox(const Box& box, Interval channels,
               TileWorker<float>& worker) const {
    Image x = x_.FromChannel(channels.begin);
    if (stages_x_) {
      x = StageInputs(x, InputsOf(windows_, false, box), channels.size(),
                      worker.left());
    }
    const Image y = y_.FromChannel(channels.begin);
    const Image results = stages_y_ ? Image::Staged(worker.result(), box) : y;
    Patch patch;
    for (int64_t n = box[0].begin; n < box[0].end; ++n) {
      for (int64_t d = box[1].begin; d < box[1].end; ++d) {
        patch.Place(windows_, pooling_, 0, d);
        for (int64_t h = box[2].begin; h < box[2].end; ++h) {
          patch.Place(windows_, pooling_, 1, h);
          Image line = results;
          line.origin +=
              n * line.strides[0] + d * line.strides[1] + h * line.strides[2];
          PoolLine(x, n, patch, box[3], channels.size(), line);
        }
      }
    }
    if (!stages_y_) return;
    ForEachSheet(std::array{results, y}, box, channels.size(),
                 [](const auto& m) { StoreMatrix<float>(m[0], m[1]); });
  }

  // The windows that lie wholly inside the line are done together.
  void PoolLine(const Image& x, int64_t image, Patch& patch, Interval outputs,
                int64_t channels, const Image& y) const {
    const math::WindowAxis& across = windows_[2];
    const PassesOfFloats& passes = FloatPasses();
    Stack stack{
        .dtype = x.dtype, .width = channels, .result_pitch = y.strides[3]};
    for (int64_t w = outputs.begin; w < outputs.end; w += stack.repeats) {
      patch.Place(windows_, pooling_, 2, w);
      int64_t offset = x.origin + image * x.strides[0];
      bool empty = false;
      for (int axis = 0; axis < Stack::kAxes; ++axis) {
        const auto [first, step, count] = patch.inputs[axis];
        empty |= count == 0;
        if (count > 0) offset += first * x.strides[1 + axis];
        stack.counts[axis] = count;
        stack.steps[axis] = count > 1 ? step * x.strides[1 + axis] : 0;
      }
      stack.data = x.data + (empty ? 0 : offset * ElementBytes(x.dtype));
      stack.repeats = 1;
      const auto [first, step, count] = patch.inputs[2];
      if (pooling_ != Pooling::kAdaptiveAverage && count == across.taps) {
        stack.repeats =
            math::StepsWithin(first + (count - 1) * step, across.stride,
                              outputs.end - w, {0, across.input})
                .end;
        stack.pitch = stack.repeats > 1 ? across.stride * x.strides[3] : 0;
      }
      const double divisor = std::max(patch.Divisor(), 1.0);
      std::byte* const to =
          y.data + (y.origin + w * y.strides[3]) * ElementBytes(y.dtype);
      if (!of_floats_) {
        Integers().fold_stack(stack, pooling_ == Pooling::kMax,
                              static_cast<int64_t>(divisor), y.dtype, to);
        continue;
      }
      const auto fold = pooling_ == Pooling::kMax ? passes.max_stack
                        : divisor <= kFewTaps     ? passes.sum_short_stack
                                                  : passes.sum_stack;
      fold(stack, 1 / divisor, reinterpret_cast<float*>(to));
    }
  }

  Image x_;
  Image y_;
  std::span<const int64_t> shape_;
  Pooling pooling_;
  math::Windows windows_;
  int64_t positions_;
  bool of_floats_;
  bool stages_x_;
  bool stages_y_;
  bool suits_;
};

// For the rest, an output at a time.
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
    ParallelForEachLine(context, SpaceOf<3>({&x_, &y_, &indices_}, 0, 2),
                        ElementCount(x_.shape.subspan(2)),
                        [&](const Offsets<3>& plane) { PoolPlane(plane); });
  }

 private:
  using T = math::Widened<Stored>;
  static constexpr T kLowest = -std::numeric_limits<T>::infinity();

  void PoolPlane(const Offsets<3>& plane) const {
    const Stored* x = reinterpret_cast<const Stored*>(x_.data) + plane[0];
    Stored* y = reinterpret_cast<Stored*>(y_.data) + plane[1];
    Patch patch;
    for (int64_t d = 0; d < windows_[0].output; ++d) {
      patch.Place(windows_, pooling_, 0, d);
      for (int64_t h = 0; h < windows_[1].output; ++h) {
        patch.Place(windows_, pooling_, 1, h);
        for (int64_t w = 0; w < windows_[2].output; ++w) {
          patch.Place(windows_, pooling_, 2, w);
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

int64_t PoolScratchBytes(const Call& call) {
  const ChannelPooler pooler(call);
  return pooler.suits() ? TileWorker<float>::Bytes(pooler.Scratch()) : 0;
}

Status Pool(const Call& call, Context& context) {
  if (const ChannelPooler pooler(call); pooler.suits()) {
    pooler.PoolAll(context);
    return {};
  }
  if (!IsFloat(call.operands[PoolOp::kX].dtype))
    return reference::IntegerPool(call);
  math::VisitFloat(call.operands[PoolOp::kX].dtype, [&](auto zero) {
    Pooler<decltype(zero)>(call).PoolAll(context);
  });
  return {};
}

}  // namespace memplan::cpu

// kPool.

#include <limits>

#include "runtime/cpu/image.h"
#include "runtime/cpu/kernels.h"
#include "runtime/math/reduction.h"

namespace memplan::cpu {
namespace {

using math::Progression;

// One window, or its extent along some of the axes.
struct Patch {
  std::array<Progression, kSpatialAxes> inputs;
  std::array<int64_t, kSpatialAxes> divisors{};
};

template <typename Stored>
class Pooler {
 public:
  explicit Pooler(const Call& call)
      : x_(call.operands[0]),
        y_(call.operands[1]),
        indices_(call.operands[2]),
        pooling_(call.attributes->pooling()),
        windows_(WindowsOf(*call.attributes, x_, y_,
                           pooling_ == Pooling::kAdaptiveAverage
                               ? std::span<const int64_t>()
                               : AsSpan(call.attributes->window()))),
        x_strides_(SpatialStridesOf(x_)),
        y_strides_(SpatialStridesOf(y_)),
        index_strides_(SpatialStridesOf(indices_)) {}

  void PoolAll(Context& context) const {
    ParallelForEachLine(context, SpaceOf<3>({&x_, &y_, &indices_}, 0, 2),
                        ElementCount(x_.shape.subspan(2)),
                        [&](const Offsets<3>& plane) { PoolPlane(plane); });
  }

 private:
  using T = math::Widened<Stored>;

  void Place(Patch& patch, int axis, int64_t place) const {
    const math::WindowAxis& window = windows_[axis];
    patch.inputs[axis] = pooling_ == Pooling::kAdaptiveAverage
                             ? window.AdaptiveInputs(place)
                             : window.Inputs(place);
    patch.divisors[axis] = pooling_ == Pooling::kAverage
                               ? window.PaddedTaps(place)
                               : patch.inputs[axis].count;
  }

  void PoolPlane(const Offsets<3>& plane) const {
    const Stored* x = reinterpret_cast<const Stored*>(x_.data) + plane[0];
    Stored* y = reinterpret_cast<Stored*>(y_.data) + plane[1];
    Patch patch;
    for (int64_t d = 0; d < windows_[0].output; ++d) {
      Place(patch, 0, d);
      for (int64_t h = 0; h < windows_[1].output; ++h) {
        Place(patch, 1, h);
        for (int64_t w = 0; w < windows_[2].output; ++w) {
          Place(patch, 2, w);
          const auto offset = [&](const SpatialStrides& strides) {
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
    T best = -std::numeric_limits<T>::infinity();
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

  T Average(const Stored* x, const Patch& patch) const {
    double sum = 0;
    ForEachInput(x, patch, [&](T value, int64_t) { sum += value; });
    double divisor = 1;
    for (const int64_t taps : patch.divisors) {
      divisor *= static_cast<double>(taps);
    }
    return static_cast<T>(divisor == 0 ? 0 : sum / divisor);
  }

  const TensorRef& x_;
  const TensorRef& y_;
  const TensorRef& indices_;
  Pooling pooling_;
  Windows windows_;
  SpatialStrides x_strides_;
  SpatialStrides y_strides_;
  SpatialStrides index_strides_;
};

}  // namespace

Status Pool(const Call& call, Context& context) {
  math::VisitFloat(call.operands[0].dtype, [&](auto zero) {
    Pooler<decltype(zero)>(call).PoolAll(context);
  });
  return {};
}

}  // namespace memplan::cpu

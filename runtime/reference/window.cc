// kConv and kPool.

#include <cmath>

#include "runtime/math/attributes.h"
#include "runtime/math/image.h"
#include "runtime/math/reduction.h"
#include "runtime/reference/elements.h"
#include "runtime/reference/kernels.h"

namespace memplan::reference {
namespace {

template <typename T>
void ConvIn(const Call& call, const math::Windows& windows) {
  using enum ConvOp::Operand;
  const auto o = call.operands;
  const bool transposed = call.attributes->transposed();
  // Of one group.
  const int64_t inputs = o[kX].shape[1] / call.attributes->groups();
  const int64_t outputs = o[kY].shape[1] / call.attributes->groups();
  const auto panels = math::PanelsOf(call);
  Place output;
  for (Walk walk(output, o[kY].shape); walk; ++walk) {
    const int64_t group = output[1] / outputs;
    Place input = {output[0], group * inputs};
    Place tap = {transposed ? input[1] : output[1],
                 transposed ? output[1] - group * outputs : 0};
    const Line filter = {o[kWeight], tap, transposed ? 0U : 1U, panels};
    T sum = 0;
    for (Walk taps(tap, o[kWeight].shape, AxesFrom(2)); taps; ++taps) {
      if (!FindInput(call, windows, tap, output, input)) continue;
      sum += Dot<T>({o[kX], input, 1}, filter, inputs);
    }
    sum += AddendAt(call, output);
    Set(o[kY], output, sum + Get<T>(o[kBias], {output[1]}));
  }
}

// The inputs under the window of one output.
class PoolWindow {
 public:
  PoolWindow(const Call& call, const math::Windows& windows,
             const Place& output)
      : x_(call.operands[PoolOp::kX]), input_(output) {
    const Pooling pooling = call.attributes->pooling();
    for (size_t i = 0; i < axes(); ++i) {
      const math::WindowAxis& window = WindowAlong(windows, x_, 2 + i);
      const int64_t place = output[2 + i];
      inputs_[i] = window.Inputs(pooling, place);
      shape_[i] = inputs_[i].count;
      divisor_ *= static_cast<double>(
          pooling == Pooling::kAverage ? window.PaddedTaps(place) : shape_[i]);
    }
  }

  std::span<const int64_t> shape() const {
    return std::span(shape_).first(axes());
  }
  double divisor() const { return divisor_; }

  // Goes to an input, and gives its position in the plane.
  int64_t MoveTo(const Place& tap) {
    int64_t position = 0;
    for (size_t i = 0; i < axes(); ++i) {
      input_[2 + i] = inputs_[i].first + tap[i] * inputs_[i].step;
      position = position * x_.shape[2 + i] + input_[2 + i];
    }
    return position;
  }
  const Place& input() const { return input_; }

 private:
  size_t axes() const { return x_.rank() - 2; }

  const TensorRef& x_;
  Place input_;
  std::array<math::Progression, math::kSpatialAxes> inputs_;
  std::array<int64_t, math::kSpatialAxes> shape_;
  double divisor_ = 1;
};

// A window that holds only padding gives position 0, so that it can still
// index.
template <typename T>
void PoolMaximum(const Call& call, PoolWindow& window, const Place& output) {
  T best = -INFINITY;
  int64_t first = 0;
  Place tap;
  for (Walk walk(tap, window.shape()); walk; ++walk) {
    const int64_t position = window.MoveTo(tap);
    const T value = Get<T>(call.operands[PoolOp::kX], window.input());
    if (walk.index() > 0 && !math::Beats(value, best, true)) continue;
    best = value;
    first = position;
  }
  Set(call.operands[PoolOp::kY], output, best);
  Set(call.operands[PoolOp::kIndices], output, first);
}

void PoolAverage(const Call& call, PoolWindow& window, const Place& output) {
  double sum = 0;
  Place tap;
  for (Walk walk(tap, window.shape()); walk; ++walk) {
    window.MoveTo(tap);
    sum += Get<double>(call.operands[PoolOp::kX], window.input());
  }
  Set(call.operands[PoolOp::kY], output,
      window.divisor() == 0 ? 0 : sum / window.divisor());
}

}  // namespace

Status Conv(const Call& call) {
  const math::Windows windows = math::ConvWindowsOf(call);
  math::VisitPrecision(
      call, [&](auto zero) { ConvIn<decltype(zero)>(call, windows); });
  return {};
}

Status Pool(const Call& call) {
  const TensorRef& y = call.operands[PoolOp::kY];
  const math::Windows windows =
      math::PoolWindowsOf(*call.attributes, call.operands[PoolOp::kX], y);
  const auto maximum = math::VisitPrecision(
      call, [](auto zero) { return &PoolMaximum<decltype(zero)>; });
  const auto pool =
      call.attributes->pooling() == Pooling::kMax ? maximum : PoolAverage;
  Place output = {};
  for (Walk walk(output, y.shape); walk; ++walk) {
    PoolWindow window(call, windows, output);
    pool(call, window, output);
  }
  return {};
}

}  // namespace memplan::reference

// The kernels that take statistics along axes. Sums are kept in 64 bits. Each
// finishes a line's statistics before it writes the line, so y may be x.

#include <cmath>

#include "runtime/math/attributes.h"
#include "runtime/math/reduction.h"
#include "runtime/math/top_k.h"
#include "runtime/reference/elements.h"
#include "runtime/reference/kernels.h"

namespace memplan::reference {
namespace {

// A math::Reducer that is chosen at run time.
template <typename T>
class Total {
 public:
  explicit Total(Reduction reduction) {
    math::VisitFold(reduction, [this]<Reduction R>() {
      using Reducer = math::Reducer<R, T>;
      value_ = Reducer::Identity();
      absorb_ = [](T total, T x) {
        return Reducer::Combine(total, Reducer::Map(x));
      };
    });
  }

  T Absorb(T x) { return value_ = absorb_(value_, x); }
  T value() const { return value_; }

 private:
  T value_;
  T (*absorb_)(T total, T x);
};

template <typename T>
T Fold(Reduction reduction, const TensorRef& x, Place& place, Axes axes) {
  Total<T> total(reduction);
  for (Walk walk(place, x.shape, axes); walk; ++walk) {
    total.Absorb(Get<T>(x, place));
  }
  return total.value();
}

template <typename T>
int64_t FirstExtreme(bool maximum, const TensorRef& x, Place& place,
                     Axes axes) {
  T best = 0;
  int64_t first = 0;
  for (Walk walk(place, x.shape, axes); walk; ++walk) {
    const T value = Get<T>(x, place);
    if (walk.index() > 0 && !math::Beats(value, best, maximum)) continue;
    best = value;
    first = walk.index();
  }
  return first;
}

struct LineMoments : math::Moments {
  int64_t count = 0;

  double Variance(double correction) const {
    return math::Variance(squares, count, correction);
  }
};

double MeanOf(const TensorRef& x, Place& place, Axes axes) {
  double sum = 0;
  Walk walk(place, x.shape, axes);
  for (; walk; ++walk) sum += Get<double>(x, place);
  return sum / static_cast<double>(walk.index());
}

// Unless `centered`, the mean is taken to be zero.
LineMoments MomentsOf(const TensorRef& x, Place& place, Axes axes,
                      bool centered) {
  LineMoments moments{{centered ? MeanOf(x, place, axes) : 0}};
  for (Walk walk(place, x.shape, axes); walk; ++walk, ++moments.count) {
    const double deviation = Get<double>(x, place) - moments.mean;
    moments.squares += deviation * deviation;
  }
  return moments;
}

void ReduceLine(const Call& call, Place& place) {
  const TensorRef& x = call.operands[ReduceOp::kX];
  const TensorRef& y = call.operands[ReduceOp::kY];
  const Axes axes = AxesFrom(y.rank());
  const bool real = math::ReducesReals(call);
  switch (const Reduction reduction = math::ReductionOf(call)) {
    case Reduction::kMean:
      return Set(y, place, MeanOf(x, place, axes));
    case Reduction::kVariance:
      return Set(y, place,
                 MomentsOf(x, place, axes, true)
                     .Variance(call.attributes->correction()));
    case Reduction::kNorm2:
      return Set(y, place, std::sqrt(MomentsOf(x, place, axes, false).squares));
    case Reduction::kArgMax:
    case Reduction::kArgMin:
      return Set(y, place,
                 (real ? FirstExtreme<double>
                       : FirstExtreme<int64_t>)(reduction == Reduction::kArgMax,
                                                x, place, axes));
    default:
      return real ? Set(y, place, Fold<double>(reduction, x, place, axes))
                  : Set(y, place, Fold<int64_t>(reduction, x, place, axes));
  }
}

using LineKernel = void (*)(const Call& call, Place& place);

// For each place along the first operand's axes but the last `axes`.
Status ForEachLine(const Call& call, size_t axes, LineKernel kernel) {
  const TensorRef& x = call.operands[ReduceOp::kX];
  Place place;
  for (Walk walk(place, x.shape, AxesBefore(x.rank() - axes)); walk; ++walk) {
    kernel(call, place);
  }
  return {};
}

template <typename T>
void ScanLine(const Call& call, Place& place) {
  const TensorRef& x = call.operands[ScanOp::kX];
  Total<T> total(math::ReductionOf(call));
  for (Walk walk(place, x.shape, AxesFrom(x.rank() - 1)); walk; ++walk) {
    Set(call.operands[ScanOp::kY], place, total.Absorb(Get<T>(x, place)));
  }
}

template <typename T>
void SoftmaxLine(const Call& call, Place& place) {
  const TensorRef& x = call.operands[SoftmaxOp::kX];
  const Axes last = AxesFrom(x.rank() - 1);
  const auto peak =
      static_cast<T>(Fold<double>(Reduction::kMax, x, place, last));
  const bool hidden = call.attributes->safe() && peak == -INFINITY;
  double sum = 0;
  for (Walk walk(place, x.shape, last); walk; ++walk) {
    sum += math::Exp(Get<T>(x, place) - peak);
  }
  const bool log = call.attributes->log();
  const auto scale = static_cast<T>(log ? std::log(sum) : sum);
  for (Walk walk(place, x.shape, last); walk; ++walk) {
    const T shifted = Get<T>(x, place) - peak;
    const T value = log ? shifted - scale : math::Exp(shifted) / scale;
    Set<T>(call.operands[SoftmaxOp::kY], place, hidden ? 0 : value);
  }
}

template <typename T>
void NormLine(const Call& call, Place& place) {
  using enum NormOp::Operand;
  const auto o = call.operands;
  const Axes axes = AxesFrom(o[kX].rank() - call.attributes->axes());
  const LineMoments moments =
      MomentsOf(o[kX], place, axes, call.attributes->centered());
  const auto mean = static_cast<T>(moments.mean);
  const auto rstd =
      static_cast<T>(math::ReciprocalDeviation(moments.Variance(0), call));
  Set(o[kMean], place, mean);
  Set(o[kRstd], place, rstd);
  for (Walk walk(place, o[kX].shape, axes); walk; ++walk) {
    Set(o[kY], place,
        (Get<T>(o[kX], place) - mean) * rstd * Get<T>(o[kWeight], place, 1) +
            Get<T>(o[kBias], place));
  }
}

void NormaliseChannel(const Call& call, int64_t index) {
  using enum BatchNormOp::Operand;
  constexpr Axes kOthers = ~(Axes{1} << 1);
  const auto o = call.operands;
  const Place channel = {index};
  Place place = {0, index};
  double mean = Get<double>(o[kMean], channel);
  double variance = Get<double>(o[kVariance], channel);
  if (call.attributes->training()) {
    const LineMoments batch = MomentsOf(o[kX], place, kOthers, true);
    const double momentum = call.attributes->momentum();
    // As in PyTorch, an empty batch teaches nothing.
    if (batch.count > 0) {
      Set(o[kMean], channel, (1 - momentum) * mean + momentum * batch.mean);
      Set(o[kVariance], channel,
          (1 - momentum) * variance + momentum * batch.Variance(1));
    }
    mean = batch.mean;
    variance = batch.Variance(0);
  }
  const double rstd = math::ReciprocalDeviation(variance, call);
  Set(o[kUsedMean], channel, mean);
  Set(o[kUsedRstd], channel, rstd);
  math::VisitPrecision(call, [&](auto zero) {
    using T = decltype(zero);
    const auto center = static_cast<T>(mean);
    const T scale = static_cast<T>(rstd) * Get<T>(o[kWeight], channel, 1);
    const T shift = Get<T>(o[kBias], channel);
    for (Walk walk(place, o[kX].shape, kOthers); walk; ++walk) {
      Set(o[kY], place, (Get<T>(o[kX], place) - center) * scale + shift);
    }
  });
}

}  // namespace

Status Reduce(const Call& call) {
  return ForEachLine(call, call.attributes->axes(), ReduceLine);
}

Status Scan(const Call& call) {
  return ForEachLine(
      call, 1, math::ReducesReals(call) ? ScanLine<double> : ScanLine<int64_t>);
}

Status TopK(const Call& call) {
  const auto select = [](const auto& lines) {
    for (int64_t i = 0; i < lines.count(); ++i) lines.Select(i);
  };
  IsFloat(call.operands[TopKOp::kX].dtype)
      ? select(math::TopKLines<double>(call))
      : select(math::TopKLines<int64_t>(call));
  return {};
}

Status Softmax(const Call& call) {
  return math::VisitPrecision(call, [&](auto zero) {
    return ForEachLine(call, 1, SoftmaxLine<decltype(zero)>);
  });
}

Status Norm(const Call& call) {
  return math::VisitPrecision(call, [&](auto zero) {
    return ForEachLine(call, call.attributes->axes(), NormLine<decltype(zero)>);
  });
}

Status BatchNorm(const Call& call) {
  for (int64_t channel = 0; channel < call.operands[BatchNormOp::kX].shape[1];
       ++channel) {
    NormaliseChannel(call, channel);
  }
  return {};
}

}  // namespace memplan::reference

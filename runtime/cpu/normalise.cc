// kSoftmax, kNorm and kBatchNorm. Each finishes a line's statistics before it
// writes the line, and reads an element before it writes it, so y may be x.

#include <array>
#include <cmath>
#include <limits>

#include "runtime/cpu/fold.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/walk.h"
#include "runtime/math/attributes.h"

namespace memplan::cpu {
namespace {

void StoreIfPresent(const TensorRef& tensor, int64_t offset, double value) {
  if (tensor.present()) Store(&value, 1, RowOf(tensor, offset, 1));
}

template <typename T>
void SoftmaxLine(const Call& call, const IndexSpace<2>& line,
                 const Offsets<2>& base) {
  const TensorRef& x = call.operands[SoftmaxOp::kX];
  const TensorRef& y = call.operands[SoftmaxOp::kY];
  const bool log = call.attributes->log();
  alignas(64) T block[kBlock];
  const auto peak = static_cast<T>(FoldLine<Reduction::kMax, T>(x, line, base));
  if (call.attributes->safe() && peak == -std::numeric_limits<T>::infinity()) {
    std::fill_n(block, std::min(kBlock, line.count), 0);
    ForEachRun(line, base, [&](const Run<2>& run) {
      Store(block, run.count, run.In(y, 1));
    });
    return;
  }
  // y keeps the exponentials for the last pass, unless it would round them.
  const bool keeps = !log && y.dtype == math::kDTypeOf<T>;
  double sum = 0;
  ForEachRun(line, base, [&](const Run<2>& run) {
    T* powers = keeps ? Staging(run.In(y, 1), block) : block;
    sum += ExpAndSum(Read(run.In(x, 0), run.count, block), run.count, peak,
                     powers);
    if (keeps) Store(powers, run.count, run.In(y, 1));
  });
  ForEachRun(line, base, [&](const Run<2>& run) {
    const Row row = run.In(y, 1);
    const T* values = Read(keeps ? row : run.In(x, 0), run.count, block);
    T* staged = Staging(row, block);
    if (log) {
      Affine<T>(values, run.count, peak, 1, -std::log(sum), staged);
    } else {
      if (!keeps) ExpAndSum(values, run.count, peak, staged);
      Scale<T>(staged, run.count, 1 / sum);
    }
    Store(staged, run.count, row);
  });
}

template <typename T>
void NormIn(const Call& call, Context& context) {
  using enum NormOp::Operand;
  const auto o = call.operands;
  const auto lines = math::LinesOf<kCount>(call, call.attributes->axes());
  const auto& line = lines.inner;

  const auto normalise = [&](const Offsets<kCount>& base) {
    const Moments moments =
        MomentsOf<T>(o[kX], line, base, call.attributes->centered());
    const double rstd = math::ReciprocalDeviation(
        math::Variance(moments.squares, line.count, 0), call);
    StoreIfPresent(o[kMean], base[kMean], moments.mean);
    StoreIfPresent(o[kRstd], base[kRstd], rstd);
    ForEachRun(line, base, [&](const Run<kCount>& run) {
      alignas(64) T block[kBlock];
      alignas(64) T results[kBlock];
      const auto read = [&](int i) {
        return Read(run.In(o[i], i), run.count, block);
      };
      const Row row = run.In(o[kY], kY);
      // Not staged in y, which in place may also be the weight or the bias.
      Affine<T>(read(kX), run.count, moments.mean, rstd, 0, results);
      if (o[kWeight].present())
        Multiply(results, read(kWeight), run.count, results);
      if (o[kBias].present()) Blend<T>(1, results, 1, read(kBias), run.count);
      Store(results, run.count, row);
    });
  };
  ParallelForEachLine(context, lines.outer, line.count, normalise);
}

// Takes up to kBlock channels at a time, so that their factors fit the stack
// and their elements can be walked in memory order, whatever the layout.
template <typename T>
class BatchNormaliser {
 public:
  BatchNormaliser(const Call& call, int64_t first, int64_t count)
      : call_(call), o_(call.operands), first_(first), count_(count) {}

  void Normalise(Context& context) {
    IndexSpace<1> channel;
    for (size_t axis = 0; axis < o_[kX].rank(); ++axis) {
      if (axis != 1) AppendAxis<1>(channel, {&o_[kX]}, axis);
    }
    const double cost =
        call_.attributes->training() ? static_cast<double>(channel.count) : 1;
    context.ParallelFor(count_, cost, [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i) FindFactors(channel, i);
    });
    if (channel.count > 0) ApplyFactors(context);
  }

 private:
  using enum BatchNormOp::Operand;

  double Get(int operand, int64_t channel, double fallback) const {
    const TensorRef& tensor = o_[operand];
    if (!tensor.present()) return fallback;
    return math::Load<double>(tensor.dtype, tensor.data,
                              channel * StrideOf(tensor, 0));
  }

  void Set(int operand, int64_t channel, double value) const {
    StoreIfPresent(o_[operand], channel * StrideOf(o_[operand], 0), value);
  }

  void FindFactors(const IndexSpace<1>& elements, int64_t i) {
    const int64_t channel = first_ + i;
    double mean = Get(kMean, channel, 0);
    double variance = Get(kVariance, channel, 0);
    if (call_.attributes->training()) {
      const Moments batch = MomentsOf<T>(
          o_[kX], elements, {{channel * StrideOf(o_[kX], 1)}}, true);
      const double momentum = call_.attributes->momentum();
      const auto update = [&](int operand, double old, double value) {
        Set(operand, channel, (1 - momentum) * old + momentum * value);
      };
      // As in PyTorch, an empty batch teaches nothing.
      if (elements.count > 0) {
        update(kMean, mean, batch.mean);
        update(kVariance, variance,
               math::Variance(batch.squares, elements.count, 1));
      }
      mean = batch.mean;
      variance = math::Variance(batch.squares, elements.count, 0);
    }
    const double rstd = math::ReciprocalDeviation(variance, call_);
    Set(kUsedMean, channel, mean);
    Set(kUsedRstd, channel, rstd);
    center_[i] = static_cast<T>(mean);
    scale_[i] = static_cast<T>(rstd * Get(kWeight, channel, 1));
    shift_[i] = static_cast<T>(Get(kBias, channel, 0));
  }

  void ApplyFactors(Context& context) const {
    std::array<int64_t, kMaxRank> shape;
    std::ranges::copy(o_[kX].shape, shape.begin());
    shape[1] = count_;
    const auto narrowed = [&](TensorRef tensor) {
      tensor.data = RowOf(tensor, first_ * StrideOf(tensor, 1), 1).data;
      tensor.shape = std::span(shape).first(tensor.rank());
      return tensor;
    };
    const TensorRef x = narrowed(o_[kX]);
    const TensorRef y = narrowed(o_[kY]);
    // Its offset is the channel.
    constexpr std::array<int64_t, kMaxRank> kChannelStrides = {0, 1};
    TensorRef channels = x;
    channels.strides = std::span(kChannelStrides).first(x.rank());

    const auto space = MemoryOrderSpace<3>({&y, &x, &channels});
    ParallelForEachRun(context, space, [&](const Run<3>& run) {
      alignas(64) T block[kBlock];
      const T* values = Read(run.In(x, 1), run.count, block);
      T* staged = Staging(run.In(y, 0), block);
      const int64_t c = run.offsets[2];
      if (run.strides[2] == 0) {
        Affine(values, run.count, center_[c], scale_[c], shift_[c], staged);
      } else {
#pragma omp simd
        for (int64_t i = 0; i < run.count; ++i) {
          staged[i] =
              (values[i] - center_[c + i]) * scale_[c + i] + shift_[c + i];
        }
      }
      Store(staged, run.count, run.In(y, 0));
    });
  }

  const Call& call_;
  std::span<const TensorRef> o_;
  int64_t first_;
  int64_t count_;
  T center_[kBlock];
  T scale_[kBlock];
  T shift_[kBlock];
};

}  // namespace

Status Softmax(const Call& call, Context& context) {
  const auto lines = math::LinesOf<2>(call, 1);
  const auto softmax =
      math::HasDoubles(call) ? SoftmaxLine<double> : SoftmaxLine<float>;
  ParallelForEachLine(
      context, lines.outer, lines.inner.count,
      [&](const Offsets<2>& base) { softmax(call, lines.inner, base); });
  return {};
}

Status Norm(const Call& call, Context& context) {
  VisitPrecision(call,
                 [&](auto zero) { NormIn<decltype(zero)>(call, context); });
  return {};
}

Status BatchNorm(const Call& call, Context& context) {
  const int64_t channels = call.operands[BatchNormOp::kX].shape[1];
  VisitPrecision(call, [&](auto zero) {
    for (int64_t first = 0; first < channels; first += kBlock) {
      BatchNormaliser<decltype(zero)>(call, first,
                                      std::min(kBlock, channels - first))
          .Normalise(context);
    }
  });
  return {};
}

}  // namespace memplan::cpu

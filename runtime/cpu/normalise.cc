// kSoftmax, kNorm and kBatchNorm. Each finishes a line's statistics before it
// writes the line, and reads an element before it writes it, so y may be x.

#include <array>
#include <cmath>
#include <limits>

#include "runtime/cpu/fold.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/pieces.h"
#include "runtime/cpu/walk.h"
#include "runtime/math/attributes.h"

namespace memplan::cpu {
namespace {

void StoreIfPresent(const TensorRef& tensor, int64_t offset, double value) {
  if (tensor.present()) Store(&value, 1, RowOf(tensor, offset, 1));
}

template <typename T>
void SoftmaxIn(const Call& call, Context& context) {
  const TensorRef& x = call.operands[SoftmaxOp::kX];
  const TensorRef& y = call.operands[SoftmaxOp::kY];
  const auto lines = math::LinesOf<2>(call, 1);
  const auto& line = lines.inner;
  const bool log = call.attributes->log();
  const bool safe = call.attributes->safe();
  // y keeps the exponentials for the last pass, unless it would round them.
  const bool keeps = !log && y.dtype == math::kDTypeOf<T>;
  const Passes<T>& passes = PassesOf<T>();
  struct State {
    T peak;
    double sum;
  };

  const auto find_peak = [&](const Offsets<2>& base, State& state) {
    state = {static_cast<T>(FoldLine<Reduction::kMax, T>(x, line, base)), 0};
  };
  const auto find_sum = [&](const Offsets<2>& base, State& state) {
    ForEachRun(line, base, [&](const Run<2>& run) {
      alignas(64) T block[kBlock];
      T* powers = keeps ? Staging(run.In(y, 1), block) : block;
      state.sum += passes.exp_and_sum(Read(run.In(x, 0), run.count, block),
                                      run.count, state.peak, powers);
      if (keeps && powers == block) Store(powers, run.count, run.In(y, 1));
    });
  };
  const auto write = [&](const Offsets<2>& base, const State& state) {
    ForEachRun(line, base, [&](const Run<2>& run) {
      alignas(64) T block[kBlock];
      const Row row = run.In(y, 1);
      const T* values = Read(keeps ? row : run.In(x, 0), run.count, block);
      T* staged = Staging(row, block);
      if (safe && state.peak == -std::numeric_limits<T>::infinity()) {
        std::fill_n(staged, run.count, 0);
      } else if (log) {
        passes.affine(values, run.count, state.peak, 1, -std::log(state.sum),
                      staged);
      } else {
        if (!keeps) passes.exp_and_sum(values, run.count, state.peak, staged);
        passes.affine(staged, run.count, 0, 1 / state.sum, 0, staged);
      }
      if (staged == block) Store(staged, run.count, row);
    });
  };
  ParallelForEachLineInStages<State>(context, lines.outer, line.count,
                                     find_peak, find_sum, write);
}

template <typename T>
void NormIn(const Call& call, Context& context) {
  using enum NormOp::Operand;
  const auto o = call.operands;
  const auto lines = math::LinesOf<kCount>(call, call.attributes->axes());
  const auto& line = lines.inner;
  const bool centered = call.attributes->centered();
  const Passes<T>& passes = PassesOf<T>();
  struct State {
    double mean;
    double rstd;
  };

  const auto find_mean = [&](const Offsets<kCount>& base, State& state) {
    state.mean = centered ? MeanOf<T>(o[kX], line, base) : 0;
  };
  const auto find_rstd = [&](const Offsets<kCount>& base, State& state) {
    const double squares = FoldLine<Reduction::kNorm2>(
        o[kX], line, base, static_cast<T>(state.mean));
    state.rstd =
        math::ReciprocalDeviation(math::Variance(squares, line.count, 0), call);
  };
  const auto write = [&](const Offsets<kCount>& base, const State& state) {
    StoreIfPresent(o[kMean], base[kMean], state.mean);
    StoreIfPresent(o[kRstd], base[kRstd], state.rstd);
    ForEachRun(line, base, [&](const Run<kCount>& run) {
      alignas(64) T blocks[3][kBlock];
      const auto read = [&](int i, T* block) {
        return o[i].present() ? Read(run.In(o[i], i), run.count, block)
                              : nullptr;
      };
      const Row row = run.In(o[kY], kY);
      T* staged = Staging(row, blocks[0]);
      passes.normalise(read(kX, blocks[0]), run.count, state.mean, state.rstd,
                       read(kWeight, blocks[1]), read(kBias, blocks[2]),
                       staged);
      if (staged == blocks[0]) Store(staged, run.count, row);
    });
  };
  ParallelForEachLineInStages<State>(context, lines.outer, line.count,
                                     find_mean, find_rstd, write);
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

    const Pieces<3> pieces({&y, &x, &channels}, 2 * kBlock);
    pieces.ParallelForEach(context, [&](const Piece<3>& piece) {
      alignas(64) T blocks[2][2 * kBlock];
      const auto factors = [&](const T* all) {
        return Source<T>{all + piece.offsets[2], piece.pitches[2],
                         piece.strides[2]};
      };
      const Source<T> arguments[] = {
          Read(piece.In(x, 1), piece.size, blocks[0]), factors(center_),
          factors(scale_), factors(shift_)};
      const Sink<T> staged = Staging(piece.In(y, 0), piece.size, blocks[1]);
      PassesOf<T>().affine_sheet(arguments, piece.size, staged);
      Store(staged.data, piece.size, piece.In(y, 0));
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
  VisitPrecision(call,
                 [&](auto zero) { SoftmaxIn<decltype(zero)>(call, context); });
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

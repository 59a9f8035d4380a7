// kBatchNorm. Inference walks the elements in memory order; training gives each
// channel to a group, which needs no room for the batch's statistics.

#include <array>
#include <cmath>

#include "runtime/cuda/kernels/kernels.h"
#include "runtime/cuda/kernels/lines.cuh"

namespace memplan::cuda {
namespace {

using enum BatchNormOp::Operand;

template <typename T>
__device__ __forceinline__ T ReciprocalRoot(T x) {
#ifdef __CUDA_ARCH__
  return rsqrt(x);
#else
  return 1 / std::sqrt(x);
#endif
}

struct InferenceArguments {
  Packs<kY + 1> packs;
  Elements operands[kY + 1];
  double epsilon = 0;
};

template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    InferenceKernel(const InferenceArguments a) {
  ForEachIndex(a.packs.count(), [&](int64_t index) {
    const auto pack = a.packs.At(index);
    const auto epsilon = static_cast<T>(a.epsilon);
    T values[kPackWidth];
    T other[kPackWidth];
    a.operands[kX].Load(pack[kX], values);
    a.operands[kMean].Load(pack[kMean], other);
    MEMPLAN_UNROLLED
    for (int i = 0; i < kPackWidth; ++i) values[i] -= other[i];
    a.operands[kVariance].Load(pack[kVariance], other);
    MEMPLAN_UNROLLED
    for (int i = 0; i < kPackWidth; ++i) {
      values[i] *= ReciprocalRoot(other[i] + epsilon);
    }
    a.operands[kWeight].LoadOr(T{1}, pack[kWeight], other);
    MEMPLAN_UNROLLED
    for (int i = 0; i < kPackWidth; ++i) values[i] *= other[i];
    a.operands[kBias].LoadOr(T{0}, pack[kBias], other);
    MEMPLAN_UNROLLED
    for (int i = 0; i < kPackWidth; ++i) values[i] += other[i];
    a.operands[kY].Store(pack[kY], values);
  });
}

struct ChannelArguments {
  Lines<kCount> channels;
  Elements operands[kCount];
  double epsilon = 0;
  double momentum = 0;
  bool training = false;
};

// In inference the lines are empty, and this only reports the statistics.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    ChannelKernel(const ChannelArguments a) {
  ForEachLine(a.channels, [&](const ThreadGroup<kCount>& group) {
    const auto get = [&](const Elements& operand, int64_t offset,
                         double fallback) {
      return operand.present() ? operand.Get<double>(offset) : fallback;
    };
    const auto update = [&](const Elements& running, int64_t offset,
                            double value) {
      running.Set(offset, (1 - a.momentum) * get(running, offset, 0) +
                              a.momentum * value);
    };
    const int64_t length = a.channels.length;
    double mean = 0;
    double variance = 0;
    if (a.training) {
      const Moments batch = group.MomentsOf<T>(a.operands[kX], true);
      mean = batch.mean;
      variance = math::Variance(batch.squares, length, 0);
      // As in PyTorch, an empty batch teaches nothing.
      if (group.leads() && length > 0) {
        update(a.operands[kMean], group.start(kMean), mean);
        update(a.operands[kVariance], group.start(kVariance),
               math::Variance(batch.squares, length, 1));
      }
    } else {
      mean = get(a.operands[kMean], group.start(kMean), 0);
      variance = get(a.operands[kVariance], group.start(kVariance), 0);
    }
    const double rstd = ReciprocalRoot(variance + a.epsilon);
    if (group.leads()) {
      a.operands[kUsedMean].Set(group.start(kUsedMean), mean);
      a.operands[kUsedRstd].Set(group.start(kUsedRstd), rstd);
    }
    const auto center = static_cast<T>(mean);
    const auto scale = static_cast<T>(
        rstd * get(a.operands[kWeight], group.start(kWeight), 1));
    const auto shift =
        static_cast<T>(get(a.operands[kBias], group.start(kBias), 0));
    group.ForEachPack([&](const Pack<kCount>& pack, int64_t) {
      T values[kPackWidth];
      a.operands[kX].Load(pack[kX], values);
      MEMPLAN_UNROLLED
      for (int i = 0; i < kPackWidth; ++i) {
        values[i] = (values[i] - center) * scale + shift;
      }
      a.operands[kY].Store(pack[kY], values);
    });
  });
}

// Each operand's stride from one channel to the next.
math::Offsets<kCount> ChannelStrides(const Call& call) {
  math::Offsets<kCount> strides;
  for (int i = 0; i < kCount; ++i) {
    strides[i] = math::StrideOf(call.operands[i], i == kX || i == kY ? 1 : 0);
  }
  return strides;
}

Status LaunchInference(const Call& call, const Context& context) {
  const auto o = call.operands;
  const math::Offsets<kCount> channel_strides = ChannelStrides(call);
  InferenceArguments a;
  // The statistics and factors, broadcast to x's shape.
  std::array<std::array<int64_t, kMaxRank>, kY> strides{};
  std::array<TensorRef, kY> broadcast;
  math::Walkers<kY + 1> tensors{&o[kX]};
  tensors[kY] = &o[kY];
  for (int i = kWeight; i < kY; ++i) {
    strides[i][1] = channel_strides[i];
    broadcast[i] = o[kX];
    broadcast[i].strides = std::span(strides[i]).first(o[kX].rank());
    tensors[i] = &broadcast[i];
  }
  a.packs = {math::MemoryOrderSpace<kY + 1>(tensors), kPackWidth};
  for (int i = 0; i <= kY; ++i) a.operands[i] = Elements(o[i]);
  a.epsilon = call.attributes->epsilon();
  return LaunchThreads(
      math::HasDoubles(call) ? InferenceKernel<double> : InferenceKernel<float>,
      a.packs.count(), context, a);
}

Status LaunchChannels(const Call& call, const Context& context) {
  const auto o = call.operands;
  ChannelArguments a;
  a.training = call.attributes->training();
  math::IndexSpace<kCount> channels;
  channels.Append(o[kX].shape[1], ChannelStrides(call));
  math::IndexSpace<kCount> elements;
  math::Walkers<kCount> tensors{&o[kX]};
  tensors[kY] = &o[kY];
  for (size_t axis = 0; axis < o[kX].rank(); ++axis) {
    if (axis != 1) math::AppendAxis<kCount>(elements, tensors, axis);
  }
  if (!a.training) elements.count = 0;
  a.channels = Lines<kCount>({channels, elements});
  for (int i = 0; i < kCount; ++i) a.operands[i] = Elements(o[i]);
  a.epsilon = call.attributes->epsilon();
  a.momentum = call.attributes->momentum();
  return LaunchThreads(
      math::HasDoubles(call) ? ChannelKernel<double> : ChannelKernel<float>,
      a.channels.threads(), context, a);
}

}  // namespace

Status BatchNorm(const Call& call, const Context& context) noexcept {
  if (call.attributes->training()) return LaunchChannels(call, context);
  if (call.operands[kUsedMean].present() ||
      call.operands[kUsedRstd].present()) {
    MEMPLAN_TRY(LaunchChannels(call, context));
  }
  return LaunchInference(call, context);
}

}  // namespace memplan::cuda

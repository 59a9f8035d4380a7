// kLinearAttention. The columns of a state never meet, so a few lanes of one
// warp keep a column in their registers through all the tokens. A thread block
// has neighbouring columns of one head, and shares the tokens' operands.

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/cuda/kernels/launch.cuh"
#include "runtime/math/operands.h"
#include "schema/limits.h"
#include "schema/ops/state_depth.h"

namespace memplan::cuda {
namespace {

using enum LinearAttentionOp::Operand;

constexpr int kCarryThreads = 256;
// Lane l of n has the rows l, l + n and so on.
constexpr int kHeldRows = kMaxStateDepth / kWarp;
constexpr int kFewestLanes = 4;
// A block loads so many tokens at a time, or as many as its room for keys has.
constexpr int kStagedTokens = 16;
constexpr int kStagedKeyElements = 2048;

// An operand of three or four axes.
struct Heads {
  Elements elements;
  int64_t strides[4] = {};

  __device__ __forceinline__ int64_t At(int64_t batch, int64_t head,
                                        int64_t row, int64_t column) const {
    return batch * strides[0] + head * strides[1] + row * strides[2] +
           column * strides[3];
  }
};

struct CarryArguments {
  Heads operands[kCount];
  int64_t blocks = 0;
  int64_t heads = 0;
  // The heads of a group.
  int64_t sharers = 0;
  int64_t tokens = 0;
  int64_t columns = 0;
  int64_t blocks_a_head = 0;
  int depth = 0;
  // Of a column: a power of two.
  int lanes = 0;
  double scale = 1;
};

// Zeros pad the queries and keys to the rows that the lanes hold.
template <typename T>
struct Staged {
  T queries[kStagedKeyElements];
  T keys[kStagedKeyElements];
  // The results replace them.
  T values[kStagedTokens * kCarryThreads / kFewestLanes];
  T decays[kStagedTokens];
  T strengths[kStagedTokens];
};

template <typename T>
__device__ __forceinline__ T SumOfLanes(T x, int lanes) {
  for (int step = 1; step < lanes; step *= 2)
    x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

// Takes one token through this lane's part of a column, and gives the column's
// result. `query` and `key` start at the lane's first row.
template <typename T>
__device__ __forceinline__ T TakeToken(const T* query, const T* key, T value,
                                       T decay, const T* strength, int lanes,
                                       T (&state)[kHeldRows]) {
  MEMPLAN_UNROLLED
  for (int i = 0; i < kHeldRows; ++i)
    state[i] = decay == 0 ? 0 : decay * state[i];
  if (strength != nullptr) {
    T recalled = 0;
    MEMPLAN_UNROLLED
    for (int i = 0; i < kHeldRows; ++i) recalled += key[i * lanes] * state[i];
    value = *strength * (value - SumOfLanes(recalled, lanes));
  }
  T sum = 0;
  MEMPLAN_UNROLLED
  for (int i = 0; i < kHeldRows; ++i) {
    state[i] += key[i * lanes] * value;
    sum += query[i * lanes] * state[i];
  }
  return SumOfLanes(sum, lanes);
}

template <typename T>
__device__ __forceinline__ void Carry(const CarryArguments& a, int64_t block,
                                      Staged<T>& staged) {
  const int thread = static_cast<int>(threadIdx.x);
  const int lane = thread % a.lanes;
  const int own = thread / a.lanes;
  const int width = kCarryThreads / a.lanes;
  const int rows = a.lanes * kHeldRows;
  const int64_t left = block % a.blocks_a_head * width;
  const int64_t head = block / a.blocks_a_head % a.heads;
  const int64_t batch = block / a.blocks_a_head / a.heads;
  const auto get = [&](int operand, int64_t in, int64_t row, int64_t column) {
    const Heads& x = a.operands[operand];
    return x.elements.Get<T>(x.At(batch, in, row, column));
  };
  const auto set = [&](int operand, int64_t row, int64_t column, T value) {
    const Heads& y = a.operands[operand];
    if (column < a.columns)
      y.elements.Set(y.At(batch, head, row, column), value);
  };
  const bool is_delta = a.operands[kStrengths].elements.present();

  T state[kHeldRows] = {};
  MEMPLAN_ROLLED
  for (int row = lane; row < rows; row += a.lanes) {
    detail::ShiftIn(state, row < a.depth && left + own < a.columns
                               ? get(kState, head, row, left + own)
                               : T{0});
  }
  const int most = rows * kStagedTokens <= kStagedKeyElements
                       ? kStagedTokens
                       : kStagedKeyElements / rows;
  for (int64_t first = 0; first < a.tokens; first += most) {
    const int count =
        a.tokens - first < most ? static_cast<int>(a.tokens - first) : most;
    __syncthreads();
    for (int i = thread; i < count * rows; i += kCarryThreads) {
      const int64_t token = first + i / rows;
      const bool real = i % rows < a.depth;
      staged.queries[i] = real ? get(kQ, head / a.sharers, token, i % rows) : 0;
      staged.keys[i] = real ? get(kK, head / a.sharers, token, i % rows) : 0;
    }
    for (int i = thread; i < count * width; i += kCarryThreads) {
      const int64_t column = left + i % width;
      staged.values[i] =
          column < a.columns ? get(kV, head, first + i / width, column) : 0;
    }
    if (thread < count) {
      staged.decays[thread] = get(kDecays, head, first + thread, 0);
      if (is_delta)
        staged.strengths[thread] = get(kStrengths, head, first + thread, 0);
    }
    __syncthreads();
    for (int t = 0; t < count; ++t) {
      T& place = staged.values[t * width + own];
      const T result =
          TakeToken(staged.queries + t * rows + lane,
                    staged.keys + t * rows + lane, place, staged.decays[t],
                    is_delta ? staged.strengths + t : nullptr, a.lanes, state);
      __syncwarp();
      if (lane == 0) place = static_cast<T>(a.scale) * result;
    }
    __syncthreads();
    for (int i = thread; i < count * width; i += kCarryThreads)
      set(kY, first + i / width, left + i % width, staged.values[i]);
  }
  MEMPLAN_ROLLED
  for (int row = lane; row < a.depth; row += a.lanes) {
    set(kState, row, left + own, state[0]);
    detail::ShiftIn(state, T{0});
  }
}

template <typename T>
__global__ void __launch_bounds__(kCarryThreads)
    CarryKernel(const CarryArguments a) {
  __shared__ Staged<T> staged;
  for (int64_t block = blockIdx.x; block < a.blocks; block += gridDim.x)
    Carry(a, block, staged);
}

}  // namespace

Status LinearAttention(const Call& call, const Context& context) noexcept {
  const auto o = call.operands;
  CarryArguments a;
  for (int i = 0; i < kCount; ++i) {
    a.operands[i].elements = Elements(o[i]);
    for (size_t axis = 0; axis < o[i].rank(); ++axis)
      a.operands[i].strides[axis] = math::StrideOf(o[i], axis);
  }
  a.heads = o[kV].shape[1];
  a.sharers = a.heads / o[kK].shape[1];
  a.tokens = o[kV].shape[2];
  a.columns = o[kV].shape[3];
  a.depth = static_cast<int>(o[kK].shape[3]);
  for (a.lanes = kFewestLanes; a.lanes * kHeldRows < a.depth;) a.lanes *= 2;
  a.blocks_a_head = DivideUp(a.columns, kCarryThreads / a.lanes);
  a.blocks = o[kV].shape[0] * a.heads * a.blocks_a_head;
  a.scale = call.attributes->alpha();
  return Launch(
      math::HasDoubles(call) ? CarryKernel<double> : CarryKernel<float>,
      a.blocks, kCarryThreads, context, a);
}

}  // namespace memplan::cuda

// kAttentionBackward, and its kernel for any float type and head size. That
// takes a square of pairs at a time, with a thread for each pair.

#include "runtime/cuda/kernels/attention_backward.cuh"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/cuda/kernels/packs.cuh"

namespace memplan::cuda::attention {
namespace {

constexpr int kSide = 16;
static_assert(kSide * kSide == kBlockThreads);
// Wider gradients take several thread blocks, each weighing the pairs anew.
constexpr int kOwnedColumns = 128;
constexpr int kSums = kOwnedColumns / kSide;

// The odd width keeps a column's elements in different banks.
template <typename T>
using Square = T[kSide][kSide + 1];

template <typename T>
struct Squares {
  Square<T> left;
  Square<T> right;
  // By the row that the block owns, then the row that it meets.
  Square<T> weights;
  Square<T> d_scores;
};

__device__ __forceinline__ int ThreadRow() {
  return static_cast<int>(threadIdx.x) / kSide;
}

__device__ __forceinline__ int ThreadColumn() {
  return static_cast<int>(threadIdx.x) % kSide;
}

__device__ __forceinline__ int64_t OffsetIn(const Operand& x, const Band& band,
                                            int row, int64_t column) {
  return band.batch * x.batch_stride + band.head * x.head_stride +
         (band.top + row) * x.row_stride + column * x.column_stride;
}

// Zero outside the band and the `width`.
template <typename T>
__device__ __forceinline__ T ElementOf(const Operand& x, const Band& band,
                                       int row, int64_t column, int64_t width) {
  if (row >= band.height || column >= width) return 0;
  return math::Load<T>(x.dtype, x.data, OffsetIn(x, band, row, column));
}

// Row i of one band times row j of another. The whole block calls it together.
template <typename T>
__device__ T DotOfRows(const Operand& a, const Band& a_band, int i,
                       const Operand& b, const Band& b_band, int j,
                       int64_t width, Squares<T>& shared) {
  const int row = ThreadRow();
  const int column = ThreadColumn();
  T sum = 0;
  for (int64_t first = 0; first < width; first += kSide) {
    shared.left[row][column] =
        ElementOf<T>(a, a_band, row, first + column, width);
    shared.right[row][column] =
        ElementOf<T>(b, b_band, row, first + column, width);
    __syncthreads();
    for (int k = 0; k < kSide; ++k) {
      sum += shared.left[i][k] * shared.right[j][k];
    }
    __syncthreads();
  }
  return sum;
}

// Fills `weights`, and `d_scores` with the gradient of q @ k^T. Gives the whole
// block false instead if every pair is hidden.
template <typename T>
__device__ __forceinline__ bool Weigh(const Gradients& a, const Band& queries,
                                      const Band& keys, Squares<T>& shared) {
  const Problem& p = a.forward;
  const int i = a.of_keys ? ThreadColumn() : ThreadRow();
  const int j = a.of_keys ? ThreadRow() : ThreadColumn();
  bool seen = i < queries.height && j < keys.height &&
              !(p.causal && keys.top + j > queries.top + i);
  T bias = 0;
  if (seen && p.mask.data != nullptr) {
    const T value = ElementOf<T>(p.mask, queries, i, keys.top + j, p.keys);
    if (p.mask.dtype == DType::kBool) {
      seen = value != 0;
    } else {
      bias = value;
    }
  }
  const T shift = ElementOf<T>(p.log_sum_exp, queries, i, 0, 1);
  seen = seen && shift != -T(INFINITY);
  // Also the barrier between the last square's readers and this one's writers.
  if (__syncthreads_or(seen) == 0) return false;

  const auto alpha = static_cast<T>(p.alpha);
  T product = DotOfRows(p.q, queries, i, p.k, keys, j, p.depth, shared);
  T slope = alpha;
  if (p.capped) {
    product = math::Tanh(product * static_cast<T>(p.tanh_scale));
    slope *= static_cast<T>(p.tanh_scale) * (1 - product * product);
  }
  const T gain = DotOfRows(a.g, queries, i, p.v, keys, j, p.features, shared);
  const T mean =
      DotOfRows(a.g, queries, i, p.y, queries, i, p.features, shared);
  const T weight = FastExp(product * alpha + bias - shift);
  shared.weights[ThreadRow()][ThreadColumn()] = seen ? weight : 0;
  shared.d_scores[ThreadRow()][ThreadColumn()] =
      seen ? (gain - mean) * slope * weight : 0;
  __syncthreads();
  return true;
}

// One thread's part of a row of a gradient: every kSide-th column.
template <typename T>
class RowSums {
 public:
  __device__ __forceinline__ RowSums(int64_t left, int64_t width)
      : first_(left + ThreadColumn()), width_(width) {}

  // Adds factors @ x.
  __device__ __forceinline__ void Add(const Square<T>& factors,
                                      const Operand& x, const Band& band) {
    for (int row = 0; row < band.height; ++row) {
      const T factor = factors[ThreadRow()][row];
      MEMPLAN_UNROLLED
      for (int i = 0; i < kSums; ++i) {
        sums_[i] += factor * ElementOf<T>(x, band, row, Column(i), width_);
      }
    }
  }

  __device__ __forceinline__ void Store(const Operand& x,
                                        const Band& band) const {
    MEMPLAN_UNROLLED
    for (int i = 0; i < kSums; ++i) {
      if (ThreadRow() >= band.height || Column(i) >= width_) continue;
      math::Store(x.dtype, x.data, OffsetIn(x, band, ThreadRow(), Column(i)),
                  sums_[i]);
    }
  }

 private:
  __device__ __forceinline__ int64_t Column(int i) const {
    return first_ + int64_t{i} * kSide;
  }

  int64_t first_;
  int64_t width_;
  T sums_[kSums] = {};
};

template <typename T>
__device__ __forceinline__ void Differentiate(const Gradients& a,
                                              const Band& own, int64_t left,
                                              Squares<T>& shared) {
  const Problem& p = a.forward;
  const Reach reach(p, own, a.of_keys);
  RowSums<T> of_scores(left, p.depth);
  RowSums<T> of_values(left, p.features);
  for (int64_t head = reach.first_head; head < reach.end_head; ++head) {
    for (int64_t top = reach.begin; top < reach.end; top += kSide) {
      const Band met{own.batch, head, top, CountBefore(reach.end, top, kSide)};
      if (!Weigh(a, a.of_keys ? met : own, a.of_keys ? own : met, shared)) {
        continue;
      }
      of_scores.Add(shared.d_scores, a.of_keys ? p.q : p.k, met);
      if (a.of_keys) of_values.Add(shared.weights, a.g, met);
    }
  }
  of_scores.Store(a.of_keys ? a.dk : a.dq, own);
  if (a.of_keys) of_values.Store(a.dv, own);
}

template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    AttentionBackwardKernel(const Gradients a) {
  __shared__ Squares<T> shared;
  const int64_t rows = a.of_keys ? a.forward.keys : a.forward.queries;
  for (int64_t b = blockIdx.x; b < a.blocks; b += gridDim.x) {
    const int64_t top = b / a.parts % a.bands * kSide;
    const int64_t matrix = b / a.parts / a.bands;
    const Band own{matrix / a.heads, matrix % a.heads, top,
                   CountBefore(rows, top, kSide)};
    Differentiate(a, own, b % a.parts * kOwnedColumns, shared);
  }
}

using enum AttentionBackwardOp::Operand;

bool GradientsSuitTensorCores(const Call& call) {
  const auto o = call.operands;
  const Problem p = ProblemOf(*call.attributes, o.subspan(kQ));
  return SuitsTensorCores(p) &&
         std::max({p.heads, p.queries, p.keys}) <= 1 << 30 &&
         !(o[kMask].present() && o[kMask].dtype == DType::kF64) &&
         std::ranges::all_of(std::array{kG, kDq, kDk, kDv},
                             [&](int i) { return o[i].dtype == o[kQ].dtype; });
}

}  // namespace
}  // namespace memplan::cuda::attention

namespace memplan::cuda {

int64_t AttentionBackwardWorkspaceBytes(const Call& call) noexcept {
  if (!attention::GradientsSuitTensorCores(call)) return 0;
  const auto q = call.operands[attention::kQ].shape;
  return q[0] * q[1] * RoundUp(q[2], attention::kTileQueries) *
         int64_t{sizeof(attention::QueryTerms)};
}

Status AttentionBackward(const Call& call, const Context& context) noexcept {
  using namespace attention;
  const auto o = call.operands;
  Gradients a{.forward = ProblemOf(*call.attributes, o.subspan(kQ)),
              .g = Describe(o[kG]),
              .dq = Describe(o[kDq]),
              .dk = Describe(o[kDk]),
              .dv = Describe(o[kDv]),
              .terms = reinterpret_cast<QueryTerms*>(context.workspace.data())};
  const bool on_tensor_cores = GradientsSuitTensorCores(call);
  const auto general = math::VisitPrecision(
      call, [](auto zero) { return &AttentionBackwardKernel<decltype(zero)>; });
  for (const bool of_keys : {false, true}) {
    const auto shape = o[of_keys ? kDk : kDq].shape;
    a.of_keys = of_keys;
    a.parts = DivideUp(std::max(shape[3], of_keys ? o[kDv].shape[3] : 0),
                       kOwnedColumns);
    a.bands = DivideUp(shape[2], on_tensor_cores ? kTileQueries : kSide);
    a.heads = shape[1];
    a.blocks = shape[0] * a.heads * a.bands * a.parts;
    if (a.blocks == 0) continue;
    MEMPLAN_TRY(on_tensor_cores
                    ? LaunchGradientsOnTensorCores(a, context)
                    : Launch(general, a.blocks, kBlockThreads, context, a));
  }
  return {};
}

}  // namespace memplan::cuda

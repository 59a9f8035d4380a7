// Attention's gradients on tensor cores. Each warp keeps its 16 rows of two
// operands in registers, and meets the rows of the other two in shared memory,
// where the next band arrives while this one is used:
//
//   finds    owns  meets  scores   gains    adds
//   dq       q g   k v    q @ k^T  g @ v^T  d_scores @ k
//   dk, dv   k v   q g    k @ q^T  v @ g^T  d_scores @ q, weights @ g
//
// Sums are in f32; weights and d_scores are rounded to the operands' type.

#include "runtime/cuda/kernels/attention_backward.cuh"
#include "runtime/cuda/kernels/attention_fragments.cuh"

namespace memplan::cuda::attention {
namespace {

// The height of the bands that are met. Two of two operands fit in 48 KiB.
template <int kHead>
constexpr int kMet = kHead == 64 ? 64 : 32;

template <int kHead>
struct GradientStorage {
  __align__(16) uint16_t rows[4 * kMet<kHead> * SharedRows<kHead>::kPitch];
  __align__(16) QueryTerms terms[2][kMet<kHead>];

  __device__ __forceinline__ SharedRows<kHead> From(int row) {
    return {rows + row * SharedRows<kHead>::kPitch};
  }
};

// A band, and which of the lane's pairs with it are seen. Bit 8s + 4h + i is
// for element i of the upper (h = 0) or lower row, in square s.
struct BandMask {
  int head = 0;
  int top = 0;
  int height = 0;  // Zero after the last.
  uint32_t seen = 0;
};

// The bands in which a thread block sees anything. All its threads walk
// together.
template <int kHeight, bool kOfKeys>
class BandWalk {
 public:
  __device__ __forceinline__ BandWalk(const Problem& p, const Band& own)
      : p_(p),
        own_(own),
        reach_(p, own, kOfKeys),
        head_(static_cast<int>(reach_.first_head)),
        top_(static_cast<int>(reach_.begin)) {}

  __device__ __forceinline__ BandMask Next() {
    while (head_ < reach_.end_head && reach_.begin < reach_.end) {
      BandMask met{head_, top_, CountBefore(reach_.end, top_, kHeight), ~0U};
      top_ += kHeight;
      if (top_ >= reach_.end) {
        top_ = static_cast<int>(reach_.begin);
        ++head_;
      }
      const bool hides =
          p_.mask.data != nullptr && p_.mask.dtype == DType::kBool;
      const bool crosses =
          p_.causal && (kOfKeys ? own_.top + own_.height > met.top
                                : met.top + met.height > own_.top);
      if (hides || crosses || met.height < kHeight ||
          own_.height < kTileQueries) {
        met.seen = Seen(met, hides);
      }
      if (!hides || __syncthreads_or(met.seen != 0) != 0) return met;
    }
    return {};
  }

  // The mask's element for the pair of this bit.
  template <typename Stored>
  __device__ __forceinline__ Stored MaskAt(const BandMask& met, int bit) const {
    const auto [query, key] = PairOf(met, bit);
    return *p_.mask.At<const Stored>(own_.batch, kOfKeys ? met.head : own_.head,
                                     query, key);
  }

 private:
  struct Pair {
    int64_t query;
    int64_t key;
  };

  __device__ __forceinline__ Pair PairOf(const BandMask& met, int bit) const {
    const int64_t row = own_.top + UpperRow() + bit / 4 % 2 * 8;
    const int64_t other = met.top + bit / 8 * kSquare + ColumnOf(bit % 4);
    return kOfKeys ? Pair{other, row} : Pair{row, other};
  }

  __device__ __forceinline__ uint32_t Seen(const BandMask& met,
                                           bool hides) const {
    uint32_t seen = 0;
#pragma unroll 4
    for (int bit = 0; bit < kHeight / 2; ++bit) {
      const auto [query, key] = PairOf(met, bit);
      bool sees =
          query < p_.queries && key < p_.keys && !(p_.causal && key > query);
      if (sees && hides) sees = MaskAt<uint8_t>(met, bit) != 0;
      seen |= static_cast<uint32_t>(sees) << bit;
    }
    return seen;
  }

  const Problem& p_;
  const Band& own_;
  Reach reach_;
  int head_;
  int top_;
};

__device__ __forceinline__ QueryTerms* TermsOf(const Gradients& a,
                                               int64_t batch, int64_t head,
                                               int64_t query) {
  const Problem& p = a.forward;
  return a.terms + (batch * p.heads + head) * RoundUp(p.queries, kTileQueries) +
         query;
}

// Of the upper (0) or the lower (1) rows.
template <typename Element, int kHead>
__device__ __forceinline__ float DotOfOwnRows(const OwnRows<Element, kHead>& a,
                                              const OwnRows<Element, kHead>& b,
                                              int half) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kHead / kRowLanes; ++i) {
    const auto element = [&](const OwnRows<Element, kHead>& x) {
      return math::ToFloat(Element{static_cast<uint16_t>(
          x.squares[i / 4][i / 2 % 2 * 2 + half] >> (i % 2 * 16))});
    };
    sum += element(a) * element(b);
  }
  sum += __shfl_xor_sync(kAllLanes, sum, 1);
  return sum + __shfl_xor_sync(kAllLanes, sum, 2);
}

template <typename Element, int kHead, bool kOfKeys>
__device__ __forceinline__ void DifferentiateBand(
    const Gradients& a, const Band& own, GradientStorage<kHead>& shared) {
  constexpr int kHeight = kMet<kHead>;
  const Problem& p = a.forward;
  const auto load_own = [&](int row, const Operand& from) {
    shared.From(row).template StartLoad<kTileQueries>(from, own.batch, own.head,
                                                      own.top, own.height);
  };
  load_own(0, kOfKeys ? p.k : p.q);
  load_own(kTileQueries, kOfKeys ? p.v : a.g);
  AwaitCopies();
  const OwnRows<Element, kHead> for_scores(shared.From(0));
  const OwnRows<Element, kHead> for_gains(shared.From(kTileQueries));
  __syncthreads();
  QueryTerms own_terms[2] = {};
  if constexpr (!kOfKeys) {
    load_own(0, p.y);
    AwaitCopies();
    const OwnRows<Element, kHead> y(shared.From(0));
    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t query = own.top + UpperRow() + 8 * half;
      const float shift = query < p.queries ? *p.log_sum_exp.At<const float>(
                                                  own.batch, own.head, query)
                                            : INFINITY;
      own_terms[half] = {shift == -INFINITY ? INFINITY : shift,
                         DotOfOwnRows(for_gains, y, half)};
      if (ColumnOf(0) != 0) continue;
      *TermsOf(a, own.batch, own.head, query) = own_terms[half];
    }
  }

  const auto start_load = [&](int stage, const BandMask& met) {
    if (met.height == 0) return;
    shared.From(2 * stage * kHeight)
        .template StartLoad<kHeight>(kOfKeys ? p.q : p.k, own.batch, met.head,
                                     met.top, met.height);
    shared.From((2 * stage + 1) * kHeight)
        .template StartLoad<kHeight>(kOfKeys ? a.g : p.v, own.batch, met.head,
                                     met.top, met.height);
    // A copy moves the terms of two queries.
    const int query = 2 * static_cast<int>(threadIdx.x);
    if (!kOfKeys || query >= kHeight) return;
    StartCopy(&shared.terms[stage][query],
              TermsOf(a, own.batch, met.head, met.top + query));
  };

  const auto alpha = static_cast<float>(p.alpha);
  const bool adds_mask = p.mask.data != nullptr && p.mask.dtype != DType::kBool;
  float of_scores[2][kHead / kRowLanes] = {};
  float of_values[2][kHead / kRowLanes] = {};
  BandWalk<kHeight, kOfKeys> walk(p, own);
  BandMask met = walk.Next();
  start_load(0, met);
  for (int stage = 0; met.height > 0; stage ^= 1) {
    const BandMask next = walk.Next();
    // It completes this stage, and frees the other.
    AwaitCopies();
    start_load(stage ^ 1, next);
    const SharedRows<kHead> first = shared.From(2 * stage * kHeight);
    const SharedRows<kHead> second = shared.From((2 * stage + 1) * kHeight);
#pragma unroll 1
    for (int top = 0; top < kHeight; top += kSquare) {
      const uint32_t seen = met.seen >> (top / 2);
      // Upper, then lower. Scores become weights, and gains d_scores.
      float scores[8] = {};
      float gains[8] = {};
      for_scores.template AddProducts<kSquare>(first, top, scores, scores + 4);
      for_gains.template AddProducts<kSquare>(second, top, gains, gains + 4);
#pragma unroll
      for (int i = 0; i < 8; ++i) scores[i] *= alpha;
      if (adds_mask) {
        math::VisitFloat(p.mask.dtype, [&](auto zero) {
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            if ((seen >> i & 1) == 0) continue;
            scores[i] += math::Cast<float>(
                walk.template MaskAt<decltype(zero)>(met, top / 2 + i));
          }
        });
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const QueryTerms terms =
            kOfKeys ? shared.terms[stage][top + ColumnOf(i % 4)]
                    : own_terms[i / 4];
        const bool counts = (seen >> i & 1) != 0;
        scores[i] = counts ? FastExp(scores[i] - terms.shift) : 0;
        gains[i] = counts ? (gains[i] - terms.mean) * scores[i] : 0;
      }
      AddWeighted<Element>(gains, gains + 4, first, top, of_scores[0],
                           of_scores[1]);
      if constexpr (kOfKeys) {
        AddWeighted<Element>(scores, scores + 4, second, top, of_values[0],
                             of_values[1]);
      }
    }
    met = next;
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = UpperRow() + 8 * half;
    if (row >= own.height) continue;
    const auto store = [&](const auto& sums, float scale, const Operand& to) {
      StoreRow<Element>(sums, scale, to,
                        to.At<uint16_t>(own.batch, own.head, own.top + row));
    };
    store(of_scores[half], alpha, kOfKeys ? a.dk : a.dq);
    if constexpr (kOfKeys) store(of_values[half], 1, a.dv);
  }
  __syncthreads();
}

template <typename Element, int kHead, bool kOfKeys>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<kHead>)
    TensorCoreGradients(const Gradients a) {
  __shared__ GradientStorage<kHead> shared;
  const int64_t matrices = a.blocks / a.bands;
  for (int64_t b = blockIdx.x; b < a.blocks; b += gridDim.x) {
    // Under a causal mask the first keys and the last queries take longest.
    const int64_t band = kOfKeys ? b / matrices : a.bands - 1 - b / matrices;
    const int64_t top = band * kTileQueries;
    const Band own{b % matrices / a.heads, b % a.heads, top,
                   CountBefore(kOfKeys ? a.forward.keys : a.forward.queries,
                               top, kTileQueries)};
    DifferentiateBand<Element, kHead, kOfKeys>(a, own, shared);
  }
}

template <typename Element, int kHead>
Status LaunchGradients(const Gradients& a, const Context& context) {
  return Launch(a.of_keys ? TensorCoreGradients<Element, kHead, true>
                          : TensorCoreGradients<Element, kHead, false>,
                a.blocks, kThreads, context, a);
}

template <typename Element>
Status LaunchGradients(const Gradients& a, const Context& context) {
  return a.forward.depth == 64 ? LaunchGradients<Element, 64>(a, context)
                               : LaunchGradients<Element, 128>(a, context);
}

}  // namespace

Status LaunchGradientsOnTensorCores(const Gradients& gradients,
                                    const Context& context) noexcept {
  return gradients.forward.q.dtype == DType::kF16
             ? LaunchGradients<math::Half>(gradients, context)
             : LaunchGradients<math::BFloat16>(gradients, context);
}

}  // namespace memplan::cuda::attention

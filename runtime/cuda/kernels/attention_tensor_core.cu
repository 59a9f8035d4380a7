// Attention on tensor cores, after Dao's FlashAttention-2, for 16-bit floats
// and heads of 64 or 128. Each warp keeps 16 queries in registers. A block's
// values arrive while its keys are scored, and the next keys while the values
// are weighed. Sums are in f32; weights are rounded to the operands' type.

#include "runtime/cuda/kernels/attention_fragments.cuh"

namespace memplan::cuda::attention {
namespace {

constexpr int kKeys = 64;

template <typename Element, int kHead>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<kHead>)
    TensorCoreAttention(Problem p) {
  using Rows = SharedRows<kHead>;
  __shared__ __align__(16) uint16_t storage[2][kKeys * Rows::kPitch];
  __shared__ KeyWalk<kKeys>::Survey survey;
  const Rows keys{storage[0]};
  const Rows values{storage[1]};

  for (int64_t b = blockIdx.x; b < p.tiles * p.splits; b += gridDim.x) {
    const Tile tile(p, b);
    const bool works = tile.WarpHasQueries();
    const auto start_load = [&](Rows to, const Operand& from,
                                const KeyBlock& block) {
      if (block.count == 0) return;
      to.template StartLoad<kKeys>(from, tile.batch, tile.group, block.first,
                                   block.count);
    };

    // The queries pass through the values' rows on their way to registers.
    static_assert(kTileQueries == kKeys);
    values.template StartLoad<kTileQueries>(p.q, tile.rows, [&](int row) {
      return tile.At<const uint16_t>(p.q, row);
    });
    KeyWalk<kKeys> walk(p, tile, survey);
    KeyBlock block = walk.Next();
    start_load(keys, p.k, block);
    AwaitCopies();
    const OwnRows<Element, kHead> queries(values);
    Query<float, kRowLanes, kKeys, kHead> upper;
    Query<float, kRowLanes, kKeys, kHead> lower;

    // Each barrier completes one set of rows and frees the other.
    while (block.count > 0) {
      const KeyBlock next = walk.Next();
      AwaitCopies();
      start_load(values, p.v, block);
      upper.ClearScores();
      lower.ClearScores();
      if (works) {
        queries.template AddProducts<kKeys>(keys, 0, upper.scores,
                                            lower.scores);
      }
      AwaitCopies();
      start_load(keys, p.k, next);
      if (works) {
        upper.Absorb(p, tile, UpperRow(), block);
        lower.Absorb(p, tile, UpperRow() + 8, block);
#pragma unroll
        for (int key = 0; key < kKeys; key += kSquare) {
          AddWeighted<Element>(upper.scores + key / kRowLanes,
                               lower.scores + key / kRowLanes, values, key,
                               upper.totals, lower.totals);
        }
      }
      block = next;
    }
    const auto store = [&](auto& query, int row) {
      if (!works || !query.Finish(p, tile, row, 0)) return;
      StoreRow<Element>(query.totals, 1, p.y, tile.At<uint16_t>(p.y, row));
    };
    store(upper, UpperRow());
    store(lower, UpperRow() + 8);
    __syncthreads();
  }
}

template <typename Element>
Status LaunchFor(const Problem& problem, const Context& context) {
  return Launch(problem.depth == 64 ? TensorCoreAttention<Element, 64>
                                    : TensorCoreAttention<Element, 128>,
                problem.tiles * problem.splits, kThreads, context, problem);
}

}  // namespace

bool SuitsTensorCores(const Problem& problem) noexcept {
  const DType dtype = problem.q.dtype;
  // A wider result would show the rounding of the weights.
  return (dtype == DType::kF16 || dtype == DType::kBF16) && !problem.capped &&
         problem.y.dtype == dtype && problem.features == problem.depth &&
         (problem.depth == 64 || problem.depth == 128);
}

Status LaunchOnTensorCores(const Problem& problem,
                           const Context& context) noexcept {
  return problem.q.dtype == DType::kF16
             ? LaunchFor<math::Half>(problem, context)
             : LaunchFor<math::BFloat16>(problem, context);
}

}  // namespace memplan::cuda::attention

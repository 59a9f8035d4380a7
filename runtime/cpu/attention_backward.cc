// kAttentionBackward. A tile of weights is found again from its scores and the
// log-sum-exp whenever it is needed: once for dq, and once for dk and dv. In
// return each tile of a gradient has one owner, which sums it in a fixed order
// and at full precision, in a workspace that does not grow with the sequence.

#include "runtime/cpu/fold.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/scores.h"
#include "runtime/cpu/tile.h"

namespace memplan::cpu {
namespace {

template <typename T>
class AttentionDifferentiator {
 public:
  explicit AttentionDifferentiator(const Call& call)
      : o_(call.operands),
        attributes_(*call.attributes),
        heads_(o_[kQ].shape[1]),
        groups_(o_[kK].shape[1]),
        queries_(o_[kQ].shape[2], kTileRows),
        keys_(o_[kK].shape[2], kTileRows),
        depth_(o_[kQ].shape[3], kTileColumns),
        features_(o_[kV].shape[3], kTileColumns) {}

  ScratchSizes Scratch() const {
    const int64_t rows = std::max(queries_.largest(), keys_.largest());
    const int64_t columns =
        std::min(std::max(o_[kQ].shape[3], o_[kV].shape[3]), kTileDepth);
    return {
        .left = rows * std::max(rows, columns),
        .right = PanelElements(std::max(rows, columns)),
        .result = rows * (depth_.largest() + features_.largest()),
        .extra = 2 * queries_.largest() * Scores<T>::PitchOf(keys_.largest())};
  }

  void FindAll(Context& context) const {
    const int64_t batches = o_[kQ].shape[0];
    const int64_t columns = std::max(depth_.count(), features_.count());
    const int64_t of_keys = batches * groups_ * keys_.count() * columns;
    const int64_t of_queries =
        batches * heads_ * queries_.count() * depth_.count();
    // Tiles of keys take longer, so they go first.
    ForEachTile<T>(
        context, Scratch(), of_keys + of_queries,
        ProductCost(queries_.largest(), o_[kK].shape[2],
                    2 * depth_.largest() + features_.largest()),
        [&](int64_t tile, TileWorker<T>& worker) {
          if (tile < of_keys) {
            const int64_t column = TakeDigit(tile, columns);
            const Interval keys = keys_[TakeDigit(tile, keys_.count())];
            FindForKeys(tile / groups_, tile % groups_, keys, column, worker);
            return;
          }
          tile -= of_keys;
          const Interval depth = depth_[TakeDigit(tile, depth_.count())];
          const Interval queries = queries_[TakeDigit(tile, queries_.count())];
          FindForQueries(tile / heads_, tile % heads_, queries, depth, worker);
        });
  }

 private:
  using enum AttentionBackwardOp::Operand;

  // Of some queries against the keys that they see.
  struct ScoreTile {
    Interval keys;
    Matrix weights;
    // The gradient of q @ k^T.
    Matrix d_scores;
  };

  int64_t GroupOf(int64_t head) const { return head / (heads_ / groups_); }

  // For each query, g . y: the mean, by weight, of its weights' gradients.
  void FindMeans(int64_t batch, int64_t head, Interval queries,
                 T* means) const {
    const Matrix g = HeadOf(o_[kG], batch, head).Rows(queries);
    const Matrix y = HeadOf(o_[kY], batch, head).Rows(queries);
    for (int64_t i = 0; i < g.rows; ++i) {
      means[i] = 0;
      for (int64_t j = 0; j < g.columns; j += kBlock) {
        means[i] += Dot<T>(g.RowAt(i, j), y.RowAt(i, j),
                           std::min(kBlock, g.columns - j));
      }
    }
  }

  ScoreTile Weigh(int64_t batch, int64_t head, Interval queries, Interval keys,
                  TileWorker<T>& worker) const {
    const Masking<T> masking(attributes_, HeadOf(o_[kMask], batch, head));
    keys = masking.Visible(queries, keys);
    const int64_t count = keys.size();
    if (count == 0) return {};
    const int64_t apart = queries.size() * Scores<T>::PitchOf(count);
    const ScoreTile tile{
        keys, ScoreMatrix(worker.extra(), queries.size(), count),
        ScoreMatrix(worker.extra() + apart, queries.size(), count)};
    const auto multiply = [&](int of_queries, int of_keys,
                              const Matrix& product) {
      worker.Multiply(
          HeadOf(o_[of_queries], batch, head).Rows(queries),
          HeadOf(o_[of_keys], batch, GroupOf(head)).Rows(keys).Transposed(),
          false, product);
    };
    multiply(kQ, kK, tile.weights);
    multiply(kG, kV, tile.d_scores);
    T means[kTileRows];
    FindMeans(batch, head, queries, means);
    if (masking.Cap(tile.weights)) {
      // The weights are about to replace the tanh, whose slope is thus applied
      // now.
      for (int64_t i = 0; i < queries.size(); ++i) {
        const T* tanh = reinterpret_cast<T*>(tile.weights.RowAt(i).data);
        T* d = reinterpret_cast<T*>(tile.d_scores.RowAt(i).data);
        for (int64_t j = 0; j < count; ++j)
          d[j] = (d[j] - means[i]) * (1 - tanh[j] * tanh[j]);
        means[i] = 0;
      }
    }
    const Passes<T>& passes = PassesOf<T>();
    const auto alpha = static_cast<T>(attributes_.alpha());
    T unused[kTileRows] = {};
    const auto differentiate = [&](const Scores<T>& scores, Interval rows) {
      const auto log_sum_exp = [&](int64_t i) -> T {
        return LogSumExpAt(o_[kLogSumExp], batch, head,
                           queries.begin + rows.begin + i);
      };
      T shifts[Masking<T>::kRows];
      for (int64_t i = 0; i < rows.size(); ++i)
        shifts[i] = ShiftFor(log_sum_exp(i));
      passes.weigh(scores, shifts, unused);
      for (int64_t i = 0; i < rows.size(); ++i) {
        T* weights = scores.data + i * scores.pitch;
        T* d = weights + apart;
        const int64_t seen = log_sum_exp(i) == kHidden<T> ? 0 : scores.Seen(i);
        passes.normalise(d, seen, means[rows.begin + i], alpha, weights,
                         nullptr, d);
        std::fill(d + seen, d + count, 0);
      }
    };
    masking.Apply(tile.weights, queries.begin, keys.begin, unused,
                  differentiate);
    return tile;
  }

  static void StoreAll(const T* totals, const Matrix& gradient) {
    if (gradient.columns == 0) return;
    Store(totals, {gradient.rows, gradient.columns}, SheetOf(gradient));
  }

  void FindForQueries(int64_t batch, int64_t head, Interval queries,
                      Interval depth, TileWorker<T>& worker) const {
    const Matrix k = HeadOf(o_[kK], batch, GroupOf(head));
    T* dq = worker.result();
    std::fill_n(dq, queries.size() * depth.size(), 0);
    for (int64_t i = 0; i < keys_.count(); ++i) {
      const ScoreTile tile = Weigh(batch, head, queries, keys_[i], worker);
      if (tile.keys.size() == 0) continue;
      worker.Multiply(tile.d_scores, k.Block(tile.keys, depth), true, dq);
    }
    StoreAll(dq, HeadOf(o_[kDq], batch, head).Block(queries, depth));
  }

  void FindForKeys(int64_t batch, int64_t group, Interval keys, int64_t column,
                   TileWorker<T>& worker) const {
    const Interval depth = depth_[column];
    const Interval features = features_[column];
    T* dk = worker.result();
    T* dv = dk + keys.size() * depth.size();
    std::fill(dk, dv + keys.size() * features.size(), 0);
    const int64_t sharers = heads_ / groups_;
    for (int64_t head = group * sharers; head < (group + 1) * sharers; ++head) {
      for (int64_t i = 0; i < queries_.count(); ++i) {
        const Interval queries = queries_[i];
        const ScoreTile tile = Weigh(batch, head, queries, keys, worker);
        const auto add = [&](const Matrix& factors, int operand,
                             Interval columns, T* totals) {
          if (tile.keys.size() == 0 || columns.size() == 0) return;
          worker.Multiply(
              factors.Transposed(),
              HeadOf(o_[operand], batch, head).Block(queries, columns), true,
              totals + (tile.keys.begin - keys.begin) * columns.size());
        };
        add(tile.d_scores, kQ, depth, dk);
        add(tile.weights, kG, features, dv);
      }
    }
    StoreAll(dk, HeadOf(o_[kDk], batch, group).Block(keys, depth));
    StoreAll(dv, HeadOf(o_[kDv], batch, group).Block(keys, features));
  }

  std::span<const TensorRef> o_;
  const fb::Attributes& attributes_;
  int64_t heads_;
  int64_t groups_;
  Tiling queries_;
  Tiling keys_;
  Tiling depth_;
  Tiling features_;
};

}  // namespace

int64_t AttentionBackwardScratchBytes(const Call& call) {
  return VisitPrecision(call, [&](auto zero) {
    using T = decltype(zero);
    return TileWorker<T>::Bytes(AttentionDifferentiator<T>(call).Scratch());
  });
}

Status AttentionBackward(const Call& call, Context& context) {
  VisitPrecision(call, [&](auto zero) {
    AttentionDifferentiator<decltype(zero)>(call).FindAll(context);
  });
  return {};
}

}  // namespace memplan::cpu

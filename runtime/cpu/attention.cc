// kAttention, a tile of queries against a tile of keys at a time. Each query
// keeps a running maximum and sum, so its scores never exist all at once.

#include <cmath>

#include "runtime/cpu/fold.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/scores.h"
#include "runtime/cpu/tile.h"

namespace memplan::cpu {
namespace {

// The softmax of one query's scores so far.
template <typename T>
struct RunningSoftmax {
  T peak = kHidden<T>;
  T sum = 0;

  // Replaces scores by their weights, and returns the factor that brings the
  // earlier weights to the same scale.
  T Absorb(T* scores, int64_t count) {
    const T higher = math::Maximum(peak, Fold<Reduction::kMax>(scores, count));
    const T shift = higher == kHidden<T> ? 0 : higher;
    const T factor = math::Exp(peak - shift);
    sum = sum * factor + ExpAndSum(scores, count, shift, scores);
    peak = higher;
    return factor;
  }
};

template <typename T>
class Attender {
 public:
  explicit Attender(const Call& call)
      : o_(call.operands),
        attributes_(*call.attributes),
        keys_(o_[kK].shape[2]),
        depth_(o_[kQ].shape[3]),
        queries_(o_[kQ].shape[2], kTileRows),
        features_(o_[kV].shape[3], kTileColumns) {}

  ScratchSizes Scratch() const {
    const int64_t keys = std::min(keys_, kTileColumns);
    const int64_t depth = std::min(depth_, kTileDepth);
    return {.left = queries_.largest() * depth,
            .right = std::max(PanelElements(depth, keys),
                              PanelElements(keys, features_.largest())),
            .result = queries_.largest() * features_.largest(),
            .extra = queries_.largest() * keys};
  }

  void AttendAll(Context& context) const {
    // Without features there is still the log-sum-exp.
    const int64_t feature_tiles = std::max<int64_t>(features_.count(), 1);
    const int64_t heads = o_[kQ].shape[1];
    ForEachTile<T>(
        context, Scratch(),
        o_[kQ].shape[0] * heads * queries_.count() * feature_tiles,
        ProductCost(queries_.largest(), keys_, depth_ + features_.largest()),
        [&](int64_t tile, TileWorker<T>& worker) {
          const Interval features = features_[TakeDigit(tile, feature_tiles)];
          const Interval queries = queries_[TakeDigit(tile, queries_.count())];
          Attend(tile / heads, tile % heads, queries, features, worker);
        });
  }

 private:
  using enum AttentionOp::Operand;

  void Attend(int64_t batch, int64_t head, Interval queries, Interval features,
              TileWorker<T>& worker) const {
    const int64_t group = head / (o_[kQ].shape[1] / o_[kK].shape[1]);
    const int64_t top = queries.begin;
    const int64_t height = queries.size();
    const int64_t width = features.size();
    const Matrix q = HeadOf(o_[kQ], batch, head).Rows(queries);
    const Matrix k = HeadOf(o_[kK], batch, group).Transposed();
    const Matrix v = HeadOf(o_[kV], batch, group);
    const Masking<T> masking(attributes_, o_[kMask], batch, head);

    RunningSoftmax<T> softmax[kTileRows];
    T* totals = worker.result();
    std::fill_n(totals, height * width, 0);
    for (int64_t tile = 0; tile < keys_; tile += kTileColumns) {
      const auto [first, end] = masking.Visible(
          queries, {tile, std::min(tile + kTileColumns, keys_)});
      const int64_t count = end - first;
      if (count == 0) continue;
      worker.Multiply(q, k.Columns({first, end}), false, worker.extra());
      for (int64_t i = 0; i < height; ++i) {
        T* scores = worker.extra() + i * count;
        const T factor = softmax[i].Absorb(
            scores, masking.Apply(top + i, first, count, scores));
        if (first > 0) Scale(totals + i * width, width, factor);
      }
      if (width == 0) continue;
      worker.Multiply(Matrix::Dense(worker.extra(), height, count),
                      v.Block({first, end}, features), true, totals);
    }

    const Matrix y = HeadOf(o_[kY], batch, head);
    const TensorRef& log_sum_exp = o_[kLogSumExp];
    for (int64_t i = 0; i < height; ++i) {
      const auto [peak, sum] = softmax[i];
      T* row = totals + i * width;
      if (IsZeroed(attributes_.guard(), sum)) {
        std::fill_n(row, width, 0);
      } else {
        Scale(row, width, 1 / sum);
      }
      Store(row, width, y.RowAt(top + i, features.begin));
      if (!log_sum_exp.present() || features.begin != 0) continue;
      LogSumExpAt(log_sum_exp, batch, head, top + i) =
          static_cast<float>(peak + std::log(sum));
    }
  }

  std::span<const TensorRef> o_;
  const fb::Attributes& attributes_;
  int64_t keys_;
  int64_t depth_;
  Tiling queries_;
  Tiling features_;
};

}  // namespace

int64_t AttentionScratchBytes(const Call& call) {
  return VisitPrecision(call, [&](auto zero) {
    using T = decltype(zero);
    return TileWorker<T>::Bytes(Attender<T>(call).Scratch());
  });
}

Status Attention(const Call& call, Context& context) {
  VisitPrecision(call, [&](auto zero) {
    Attender<decltype(zero)>(call).AttendAll(context);
  });
  return {};
}

}  // namespace memplan::cpu

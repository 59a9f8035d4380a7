// kAttention, a tile of queries against a tile of keys at a time. Each query
// keeps a running maximum and sum, so its scores never exist all at once.

#include <cmath>

#include "runtime/cpu/fold.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/scores.h"
#include "runtime/cpu/tile.h"

namespace memplan::cpu {
namespace {

// The softmax of each query's scores so far.
template <typename T>
class RunningSoftmax {
 public:
  explicit RunningSoftmax(int64_t rows) : rows_(rows) {
    std::fill_n(peaks_, rows, kHidden<T>);
    std::fill_n(sums_, rows, 0);
  }

  T sum(int64_t row) const { return sums_[row]; }
  T LogSumExp(int64_t row) const { return peaks_[row] + std::log(sums_[row]); }

  // Replaces products by their weights. `factors` bring each row's earlier
  // weights to the same scale.
  void Absorb(const Masking<T>& masking, const Matrix& products, int64_t query,
              int64_t key, T* factors) {
    const Passes<T>& passes = PassesOf<T>();
    T sums[kTileRows];
    std::copy_n(peaks_, rows_, factors);
    masking.Apply(products, query, key, peaks_,
                  [&](const Scores<T>& scores, Interval rows) {
                    T shifts[Masking<T>::kRows];
                    for (int64_t i = rows.begin; i < rows.end; ++i) {
                      factors[i] -= shifts[i - rows.begin] =
                          ShiftFor(peaks_[i]);
                    }
                    passes.weigh(scores, shifts, sums + rows.begin);
                  });
    passes.exp_and_sum(factors, rows_, 0, factors);
    for (int64_t i = 0; i < rows_; ++i)
      sums_[i] = sums_[i] * factors[i] + sums[i];
  }

 private:
  int64_t rows_;
  T peaks_[kTileRows];
  T sums_[kTileRows];
};

// Multiplies each row of the dense x by its factor.
template <typename T>
void ScaleRows(const T* x, Size size, const T* factors, Sink<T> y) {
  const T zero = 0;
  const Source<T> arguments[] = {
      {x, size.columns, 1}, {&zero, 0, 0}, {factors, 1, 0}, {&zero, 0, 0}};
  PassesOf<T>().affine_sheet(arguments, size, y);
}

template <typename T>
class Attender {
 public:
  explicit Attender(const Call& call)
      : o_(call.operands),
        attributes_(*call.attributes),
        keys_(o_[kK].shape[2], kTileColumns, kPanelWidth),
        depth_(o_[kQ].shape[3]),
        sharers_(o_[kQ].shape[1] / o_[kK].shape[1]),
        stacked_(o_[kQ].shape[2] == 1 && !attributes_.causal() ? sharers_ : 1),
        queries_(o_[kQ].shape[2] * stacked_, MostQueries()),
        features_(o_[kV].shape[3], kTileColumns) {}

  ScratchSizes Scratch() const {
    const int64_t keys = keys_.largest();
    return {.left = queries_.largest() * std::min(depth_, kTileDepth),
            .right = PanelElements(std::max(depth_, keys)),
            .result = queries_.largest() * features_.largest(),
            .extra = queries_.largest() * Scores<T>::PitchOf(keys)};
  }

  void AttendAll(Context& context) const {
    // Without features there is still the log-sum-exp.
    const int64_t feature_tiles = std::max<int64_t>(features_.count(), 1);
    const int64_t stacks = o_[kQ].shape[1] / stacked_;
    ForEachTile<T>(
        context, Scratch(),
        o_[kQ].shape[0] * stacks * queries_.count() * feature_tiles,
        ProductCost(queries_.largest(), keys_.extent(),
                    depth_ + features_.largest()),
        [&](int64_t tile, TileWorker<T>& worker) {
          const Interval features = features_[TakeDigit(tile, feature_tiles)];
          // Later queries may see more keys. Threads finish together if the
          // short tiles come last.
          const Interval queries = queries_[queries_.count() - 1 -
                                            TakeDigit(tile, queries_.count())];
          Attend(tile / stacks, tile % stacks * stacked_, queries, features,
                 worker);
        });
  }

 private:
  using enum AttentionOp::Operand;

  // Half of a tile on a causal diagonal is wasted, which matters while there
  // are few others.
  int64_t MostQueries() const {
    const bool may_be_causal =
        attributes_.causal() ||
        (o_[kMask].present() && o_[kMask].dtype == DType::kBool &&
         StrideOf(o_[kMask], 2) != 0);
    return may_be_causal && keys_.extent() <= 2 * kTileColumns ? kTileRows / 2
                                                               : kTileRows;
  }

  // Of an operand that has one for each query.
  Matrix RowsOf(int operand, int64_t batch, int64_t head) const {
    Matrix rows = HeadOf(o_[operand], batch, head);
    if (stacked_ > 1) {
      rows.rows = stacked_;
      rows.row_stride = StrideOf(o_[operand], 1);
    }
    return rows;
  }

  void Attend(int64_t batch, int64_t head, Interval queries, Interval features,
              TileWorker<T>& worker) const {
    const Size size{queries.size(), features.size()};
    const Matrix q = RowsOf(kQ, batch, head).Rows(queries);
    const Matrix k = HeadOf(o_[kK], batch, head / sharers_).Transposed();
    const Matrix v = HeadOf(o_[kV], batch, head / sharers_);
    const Masking<T> masking(attributes_, RowsOf(kMask, batch, head));

    RunningSoftmax<T> softmax(size.rows);
    T factors[kTileRows];
    T* totals = worker.result();
    bool begun = false;
    for (int64_t tile = 0; tile < keys_.count(); ++tile) {
      const Interval keys = masking.Visible(queries, keys_[tile]);
      if (keys.size() == 0) continue;
      const Matrix scores = ScoreMatrix(worker.extra(), size.rows, keys.size());
      worker.Multiply(q, k.Columns(keys), false, scores);
      masking.Cap(scores);
      softmax.Absorb(masking, scores, queries.begin, keys.begin, factors);
      if (size.columns == 0) continue;
      if (begun) ScaleRows(totals, size, factors, {totals, size.columns});
      worker.Multiply(scores, v.Block(keys, features), begun, totals);
      begun = true;
    }

    for (int64_t i = 0; i < size.rows; ++i) {
      const bool zeroed = IsZeroed(attributes_.guard(), softmax.sum(i));
      if (zeroed || !begun)
        std::fill_n(totals + i * size.columns, size.columns, 0);
      factors[i] = zeroed ? 0 : 1 / softmax.sum(i);
    }
    if (size.columns > 0) {
      const Sheet y = SheetOf(RowsOf(kY, batch, head).Block(queries, features));
      const Sink<T> staged = Staging(y, size, totals);
      ScaleRows(totals, size, factors, staged);
      Store(staged.data, size, y);
    }
    if (!o_[kLogSumExp].present() || features.begin != 0) return;
    for (int64_t i = 0; i < size.rows; ++i) {
      const int64_t row = queries.begin + i;
      LogSumExpAt(o_[kLogSumExp], batch, head + row % stacked_,
                  row / stacked_) = static_cast<float>(softmax.LogSumExp(i));
    }
  }

  std::span<const TensorRef> o_;
  const fb::Attributes& attributes_;
  Tiling keys_;
  int64_t depth_;
  // The heads of a group.
  int64_t sharers_;
  // In decoding, those heads' single queries are the rows of one product, which
  // reads their cache once. Otherwise this is 1.
  int64_t stacked_;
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

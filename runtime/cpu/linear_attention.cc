// kLinearAttention. A task carries some columns of one head's state through all
// the tokens, in a copy that stays in the cache.

#include <algorithm>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/scores.h"
#include "runtime/cpu/simd/recurrence.h"
#include "runtime/cpu/tile.h"

namespace memplan::cpu {
namespace {

template <typename T>
class StateCarrier {
 public:
  explicit StateCarrier(const Call& call)
      : o_(call.operands),
        scale_(static_cast<T>(call.attributes->alpha())),
        depth_(o_[kK].shape[3]),
        tokens_(o_[kV].shape[2], kMostTokens, 1),
        columns_(o_[kV].shape[3], kStateColumns, kStateColumns) {}

  ScratchSizes Scratch() const {
    return {.left = tokens_.largest() * depth_,
            .right = tokens_.largest() * depth_,
            .result = tokens_.largest() * kStateColumns,
            .extra = depth_ * kStateColumns};
  }

  void CarryAll(Context& context) const {
    const int64_t heads = o_[kV].shape[1];
    ForEachTile<T>(
        context, Scratch(), o_[kV].shape[0] * heads * columns_.count(),
        ProductCost(4 * tokens_.extent(), columns_.largest(), depth_),
        [&](int64_t tile, const TileWorker<T>& worker) {
          const Interval columns = columns_[TakeDigit(tile, columns_.count())];
          Carry(tile / heads, tile % heads, columns, worker);
        });
  }

 private:
  using enum LinearAttentionOp::Operand;

  // Converted at a time.
  static constexpr int64_t kMostTokens = 16;

  static void LoadRows(const Matrix& x, T* to, int64_t pitch) {
    if (x.columns < pitch) std::fill_n(to, x.rows * pitch, 0);
    if (x.rows > 0 && x.columns > 0)
      Load(SheetOf(x), {x.rows, x.columns}, Sink<T>{to, pitch});
  }

  static void StoreColumns(T* from, const Matrix& y) {
    if (y.rows == 0) return;
    StoreMatrix<T>(
        Matrix::Dense(from, y.rows, kStateColumns).Columns({0, y.columns}), y);
  }

  void Carry(int64_t batch, int64_t head, Interval columns,
             const TileWorker<T>& worker) const {
    const int64_t group = head / (o_[kV].shape[1] / o_[kK].shape[1]);
    T decays[kMostTokens];
    T strengths[kMostTokens];
    Recurrence<T> r{
        .depth = depth_,
        .columns = columns.size(),
        .scale = scale_,
        .state = worker.extra(),
        .queries = worker.left(),
        .keys = worker.right(),
        .values = worker.result(),
        .decays = decays,
        .strengths = o_[kStrengths].present() ? strengths : nullptr};
    const Matrix state = HeadOf(o_[kState], batch, head).Columns(columns);
    LoadRows(state, r.state, kStateColumns);
    for (int64_t i = 0; i < tokens_.count(); ++i) {
      const Interval tokens = tokens_[i];
      const auto load_numbers = [&](const TensorRef& x, T* to) {
        const int64_t first = batch * StrideOf(x, 0) + head * StrideOf(x, 1) +
                              tokens.begin * StrideOf(x, 2);
        Load(RowOf(x, first, StrideOf(x, 2)), tokens.size(), to);
      };
      r.tokens = tokens.size();
      LoadRows(HeadOf(o_[kQ], batch, group).Rows(tokens), r.queries, depth_);
      LoadRows(HeadOf(o_[kK], batch, group).Rows(tokens), r.keys, depth_);
      LoadRows(HeadOf(o_[kV], batch, head).Block(tokens, columns), r.values,
               kStateColumns);
      load_numbers(o_[kDecays], decays);
      if (r.strengths != nullptr) load_numbers(o_[kStrengths], strengths);
      Advance(r);
      StoreColumns(r.values,
                   HeadOf(o_[kY], batch, head).Block(tokens, columns));
    }
    StoreColumns(r.state, state);
  }

  std::span<const TensorRef> o_;
  T scale_;
  int64_t depth_;
  Tiling tokens_;
  Tiling columns_;
};

}  // namespace

int64_t LinearAttentionScratchBytes(const Call& call) {
  return VisitPrecision(call, [&](auto zero) {
    using T = decltype(zero);
    return TileWorker<T>::Bytes(StateCarrier<T>(call).Scratch());
  });
}

Status LinearAttention(const Call& call, Context& context) {
  VisitPrecision(call, [&](auto zero) {
    StateCarrier<decltype(zero)>(call).CarryAll(context);
  });
  return {};
}

}  // namespace memplan::cpu

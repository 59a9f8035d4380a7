// kGather, kScatter and kCacheWrite.

#include <atomic>
#include <cstring>
#include <type_traits>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/pieces.h"
#include "runtime/cpu/walk.h"
#include "runtime/math/cache_write.h"
#include "runtime/math/function.h"

namespace memplan::cpu {
namespace {

constexpr Status kBadIndex{Code::kIndexOutOfRange, "an index is out of range"};

// Pairs each value with its element of the table.
class Lookup {
 public:
  Lookup(const Call& call, const TensorRef& values, const TensorRef& table)
      : values_(values),
        table_(table),
        indices_(call.operands.subspan(GatherOp::kIndices,
                                       call.operands.size() - 2)),
        wrap_negative_(call.attributes->wrap_negative()) {
    Walkers<kWalkers> tensors{&values, &table};
    for (size_t i = 0; i < indices_.size(); ++i) {
      tensors[kFirstIndex + i] = &indices_[i];
      table_strides_[i] = StrideOf(table, values.rank() + i);
    }
    space_ = MemoryOrderSpace<kWalkers>(tensors);
    const int64_t* strides = space_.inner_strides().of;
    whole_runs_ = std::all_of(strides + kFirstIndex, strides + kWalkers,
                              [](int64_t stride) { return stride == 0; });
  }

  int64_t count() const { return space_.count; }

  // Copies from the table to the values. Passes over those with a bad index,
  // and then returns false.
  bool Gather(Context& context) const {
    std::atomic<bool> valid = true;
    const Pieces<kWalkers> pieces(space_, kLongest, kBlock);
    pieces.ParallelForEach(context, [&](const Piece<kWalkers>& piece) {
      if (!(whole_runs_ ? GatherRows(piece) : GatherElements(piece))) {
        valid = false;
      }
    });
    return valid;
  }

  // Calls visit(values, table, count) with matching rows, for values [begin,
  // end). Passes over those with a bad index, and then returns false.
  template <typename Visitor>
  bool ForEachPair(int64_t begin, int64_t end, const Visitor& visit) const {
    bool valid = true;
    ForEachRun(space_, {}, begin, end, [&](const Run<kWalkers>& run) {
      const int64_t length = whole_runs_ ? run.count : 1;
      for (int64_t i = 0; i < run.count; i += length) {
        const auto offset = TableOffset(run, i);
        if (!offset) {
          valid = false;
          continue;
        }
        visit(
            RowOf(values_, run.offsets[0] + i * run.strides[0], run.strides[0]),
            RowOf(table_, *offset, run.strides[1]), length);
      }
    });
    return valid;
  }

 private:
  // The values, the table, and an index for each axis that a table can have.
  static constexpr int kFirstIndex = 2;
  static constexpr int kWalkers = kFirstIndex + kMaxRank;

  static constexpr int64_t kLongest = 8 * kBlock;

  bool GatherRows(const Piece<kWalkers>& piece) const {
    const Sheet y = piece.In(values_, 0);
    const Run<kWalkers> down{0, piece.size.rows, piece.offsets, piece.pitches};
    bool valid = true;
    for (int64_t row = 0; row < down.count; ++row) {
      if (const auto offset = TableOffset(down, row)) {
        CopyRow(RowOf(table_, *offset, piece.strides[1]), piece.size.columns,
                y[row]);
      } else {
        valid = false;
      }
    }
    return valid;
  }

  // An index that is the same in every row is resolved once, and one that is
  // the same all along a row once for each. Those of a resize are all so.
  bool GatherElements(const Piece<kWalkers>& piece) const {
    const auto [rows, columns] = piece.size;
    bool separable = true;
    for (int walker = kFirstIndex; walker < kWalkers; ++walker) {
      separable &= piece.pitches[walker] == 0 || piece.strides[walker] == 0;
    }
    const Run<kWalkers> down{0, rows, piece.offsets, piece.pitches};
    Run<kWalkers> across{0, columns, piece.offsets, piece.strides};
    const Sheet y = piece.In(values_, 0);
    // From the first element of a row in the table.
    int64_t places[kBlock];
    bool known = false;
    bool valid = true;
    for (int64_t row = 0; row < rows; ++row) {
      const auto first = TableOffset(down, row);
      if (known && first) {
        Pick(RowOf(table_, *first, 1), places, columns, y[row]);
        continue;
      }
      across.offsets = piece.offsets;
      across.offsets.Advance(piece.pitches, row);
      const Row to = y[row];
      bool whole = true;
      for (int64_t i = 0; i < columns; ++i) {
        const auto offset = TableOffset(across, i);
        whole = whole && offset;
        if (whole) places[i] = *offset - *first;
        if (offset) {
          CopyRow(RowOf(table_, *offset, 1), 1, Sheet{to, to.stride}[i]);
        }
      }
      valid = valid && whole;
      known = separable && whole;
    }
    return valid;
  }

  static void Pick(Row from, const int64_t* places, int64_t count, Row to) {
    const auto pick = [&](auto bytes) {
      for (int64_t i = 0; i < count; ++i) {
        std::memcpy(to.data + i * to.stride * bytes,
                    from.data + places[i] * bytes, bytes);
      }
    };
    const int64_t bytes = ElementBytes(from.dtype);
    if (bytes == 4) return pick(std::integral_constant<int64_t, 4>());
    if (bytes == 2) return pick(std::integral_constant<int64_t, 2>());
    pick(bytes);
  }

  std::optional<int64_t> TableOffset(const Run<kWalkers>& run,
                                     int64_t i) const {
    int64_t offset = run.offsets[1] + i * run.strides[1];
    for (size_t k = 0; k < indices_.size(); ++k) {
      const int walker = kFirstIndex + static_cast<int>(k);
      auto index =
          math::Load<int64_t>(indices_[k].dtype, indices_[k].data,
                              run.offsets[walker] + i * run.strides[walker]);
      if (!math::ResolveIndex(index, table_.shape[values_.rank() + k],
                              wrap_negative_)) {
        return std::nullopt;
      }
      offset += index * table_strides_[k];
    }
    return offset;
  }

  const TensorRef& values_;
  const TensorRef& table_;
  std::span<const TensorRef> indices_;
  bool wrap_negative_;
  std::array<int64_t, kMaxRank> table_strides_{};
  IndexSpace<kWalkers> space_;
  // Whether the indices are constant along a run, as an embedding's are.
  bool whole_runs_;
};

// One element at a time, since the table's row may repeat one.
void AddRow(const Row& from, int64_t count, const Row& to) {
  math::VisitDType(to.dtype, [&](auto zero) {
    using Stored = decltype(zero);
    using T = math::Widened<Stored>;
    const auto* values = reinterpret_cast<const Stored*>(from.data);
    auto* table = reinterpret_cast<Stored*>(to.data);
    for (int64_t i = 0; i < count; ++i) {
      Stored& total = table[i * to.stride];
      total = math::Cast<Stored>(math::Add(
          math::Cast<T>(total), math::Cast<T>(values[i * from.stride])));
    }
  });
}

}  // namespace

Status Gather(const Call& call, Context& context) {
  const Lookup lookup(call, call.operands.back(), call.operands.front());
  return lookup.Gather(context) ? Status{} : kBadIndex;
}

// On one thread, so that values with one destination meet in a fixed order.
Status Scatter(const Call& call, Context& /*context*/) {
  const Lookup lookup(call, call.operands.front(), call.operands.back());
  const auto write = call.attributes->accumulate() ? AddRow : CopyRow;
  const bool valid = lookup.ForEachPair(
      0, lookup.count(), [&](Row values, Row table, int64_t count) {
        write(values, count, table);
      });
  return valid ? Status{} : kBadIndex;
}

Status CacheWrite(const Call& call, Context& /*context*/) {
  using enum math::CacheWrite::Walker;
  for (size_t which = 0; which < math::CacheWrite::CountOf(call); ++which) {
    const math::CacheWrite w(call, which);
    for (int64_t i = 0; w.elements.count > 0 && i < w.rows.count; ++i) {
      const auto at = w.rows.At(i);
      if (w.keeps.data[at[kKeeps]] == std::byte{0}) continue;
      auto slot = math::Load<int64_t>(DType::kI64, w.slots.data, at[kSlot]);
      if (!math::ResolveIndex(slot, w.slot_count, false)) return kBadIndex;
      CopyRow(RowOf(w.fresh, at[kFresh], StrideOf(w.fresh, 3)),
              w.fresh.shape[3],
              RowOf(w.cache, at[kCache] + slot * w.slot_stride,
                    StrideOf(w.cache, 3)));
    }
  }
  return {};
}

}  // namespace memplan::cpu

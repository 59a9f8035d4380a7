// Walking several operands together, a small matrix at a time. Short rows then
// share the cost of a step, and an operand that lies the other way round is
// read a cache line at a time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "runtime/cpu/walk.h"

namespace memplan::cpu {

template <int N>
struct Piece {
  Size size;
  Offsets<N> offsets;
  Offsets<N> pitches;  // From one row to the next.
  Offsets<N> strides;  // Along a row.

  Sheet In(const TensorRef& tensor, int walker) const {
    return {RowOf(tensor, offsets[walker], strides[walker]), pitches[walker]};
  }
};

// A space, cut into pieces whose rows run along its innermost axis.
template <int N>
class Pieces {
 public:
  // Of at most `most` elements and `widest` columns, both multiples of 16.
  Pieces(const IndexSpace<N>& space, int64_t most, int64_t widest) {
    const int inner = space.rank - 1;
    whole_.size.columns = space.shape[inner];
    whole_.strides = space.strides[inner];
    const int crossing = CrossingAxis(space);
    const int down = crossing >= 0 ? crossing : RowAxis(space);
    for (int axis = 0; axis < inner; ++axis) {
      if (axis != down) outer_.Append(space.shape[axis], space.strides[axis]);
    }
    if (down >= 0) {
      whole_.size.rows = space.shape[down];
      whole_.pitches = space.strides[down];
    }
    if (space.count == 0) return;
    if (crossing >= 0) {
      const int64_t rows =
          std::min<int64_t>(whole_.size.rows, most < kBlock ? 16 : 32);
      widest = std::min(widest, std::max<int64_t>(most / rows / 16 * 16, 16));
    }
    size_.columns = std::min(whole_.size.columns, widest);
    size_.rows = std::min(whole_.size.rows, most / size_.columns);
    if (size_.rows > 16 && size_.rows < whole_.size.rows)
      size_.rows -= size_.rows % 16;
    counts_ = {DivideUp(whole_.size.rows, size_.rows),
               DivideUp(whole_.size.columns, size_.columns)};
  }

  // In the order in which the first tensor lies in memory.
  Pieces(const Walkers<N>& tensors, int64_t most)
      : Pieces(MemoryOrderSpace<N>(tensors), most, most) {}

  template <typename Visitor>
  void ParallelForEach(Context& context, const Visitor& visit) const {
    const auto body = [&](int64_t begin, int64_t end, int) {
      int64_t sheet = begin / counts_.count();
      int64_t row = begin % counts_.count() / counts_.columns * size_.rows;
      int64_t column = begin % counts_.columns * size_.columns;
      Offsets<N> base = outer_.At(sheet);
      Piece<N> piece = whole_;
      for (int64_t i = begin; i < end; ++i) {
        if (column >= whole_.size.columns) {
          column = 0;
          row += size_.rows;
        }
        if (row >= whole_.size.rows) {
          row = 0;
          base = outer_.At(++sheet);
        }
        piece.size = {std::min(size_.rows, whole_.size.rows - row),
                      std::min(size_.columns, whole_.size.columns - column)};
        piece.offsets = base;
        piece.offsets.Advance(piece.pitches, row);
        piece.offsets.Advance(piece.strides, column);
        visit(piece);
        column += size_.columns;
      }
    };
    context.ParallelFor(outer_.count * counts_.count(),
                        static_cast<double>(size_.count()), body);
  }

 private:
  // An outer axis along which lies an operand that the innermost strides over.
  // Negative if there is none.
  static int CrossingAxis(const IndexSpace<N>& space) {
    for (int walker = 0; walker < N; ++walker) {
      if (std::abs(space.inner_strides()[walker]) <= 1) continue;
      for (int axis = 0; axis < space.rank - 1; ++axis) {
        if (space.strides[axis][walker] == 1) return axis;
      }
    }
    return -1;
  }

  // The axis next to the innermost, or a longer one if pieces would be tiny.
  static int RowAxis(const IndexSpace<N>& space) {
    constexpr int64_t kTiny = 256;
    const int64_t columns = space.shape[space.rank - 1];
    int best = space.rank - 2;
    for (int axis = best - 1; axis >= 0; --axis) {
      if (space.shape[best] * columns < kTiny &&
          space.shape[axis] > space.shape[best]) {
        best = axis;
      }
    }
    return best;
  }

  IndexSpace<N> outer_;
  // The matrix at each of its places.
  Piece<N> whole_;
  Size size_;
  // Of pieces, down and across such a matrix.
  Size counts_;
};

}  // namespace memplan::cpu

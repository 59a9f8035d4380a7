#include "runtime/cpu/tile.h"

#include <array>
#include <cstring>
#include <type_traits>

#include "runtime/math/function.h"

namespace memplan::cpu {
namespace {

// Other types take plain loops.
template <typename T>
constexpr bool kHasKernels = std::is_same_v<T, float>;

template <typename T>
RowSet DenseRows(T* values, int64_t pitch) {
  return {reinterpret_cast<std::byte*>(values), pitch * int64_t{sizeof(T)}};
}

RowSet RowsAt(const Matrix& m, const int64_t* offsets) {
  return {m.data, m.AsRows().pitch, offsets};
}

std::byte* AddressOf(const Weights& b, int64_t offset) {
  return b.data + offset * ElementBytes(b.dtype);
}

// Of a chunk of a packed panel.
std::byte* PackedChunk(const Weights& b, Interval columns, Interval chunk) {
  return AddressOf(
      b, columns.begin * b.terms.count + chunk.begin * columns.size());
}

template <typename T>
void MultiplyPlainly(const PanelProduct& p) {
  const int64_t across = p.pairing == Pairing::kColumnwise ? 1 : 0;
  for (int64_t i = 0; i < p.rows; ++i) {
    std::array<T, kPanelWidth> sums{};
    const auto add = [&](const T* a, int64_t a_stride, const T* b) {
      for (int64_t j = 0; j < p.b.width; ++j) {
        sums[j] = math::Add(sums[j], math::Mul(a[j * a_stride], b[j]));
      }
    };
    for (const Stretch& stretch : p.stretches) {
      for (int64_t k = 0; k < stretch.count; ++k) {
        add(reinterpret_cast<const T*>(p.a[i] + stretch.offset + k * p.a_step),
            across,
            reinterpret_cast<const T*>(p.b.data) +
                (stretch.first + k * p.b_step) * p.b.pitch);
      }
    }
    const T one = 1;
    for (const RowSet& term : p.terms) {
      if (term.data != nullptr) add(&one, 0, reinterpret_cast<T*>(term[i]));
    }
    std::copy_n(sums.begin(), p.b.width, reinterpret_cast<T*>(p.c[i]));
  }
}

template <typename T>
void MultiplyIn(const PanelProduct& product) {
  kHasKernels<T> ? Gemm().multiply(product) : MultiplyPlainly<T>(product);
}

// Copies what `p.rows` rows of the left operand hold along the stretches, and
// returns the product that reads the copy.
template <typename T>
PanelProduct WithLeftIn(T* values, PanelProduct p, DType dtype,
                        std::span<Stretch> stretches, int64_t terms) {
  const int64_t bytes = ElementBytes(dtype);
  // A transposed operand stays so, since its columns convert faster. Only such
  // a one is here to be paired.
  const bool by_columns = p.a.offsets == nullptr && p.a.pitch == bytes;
  const int64_t step = by_columns ? p.rows : 1;
  const int64_t pitch = by_columns ? 1 : terms;
  int64_t done = 0;
  for (size_t s = 0; s < p.stretches.size(); ++s) {
    const auto [offset, first, count] = p.stretches[s];
    const int64_t stride = p.a_step / bytes;
    T* to = values + done * step;
    if (p.pairing == Pairing::kOuterPairs) {
      Gemm().pair_rows({p.a[0] + offset, p.a_step / 2}, count, p.rows,
                       DenseRows(to, step));
    } else if (by_columns) {
      Load({{p.a[0] + offset, dtype, 1}, stride}, {count, p.rows},
           Sink<T>{to, step});
    }
    for (int64_t i = 0; !by_columns && i < p.rows; ++i) {
      Load({p.a[i] + offset, dtype, stride}, count, to + i * pitch);
    }
    stretches[s] = {done * step * int64_t{sizeof(T)}, first, count};
    done += count;
  }
  p.a = DenseRows(values, pitch);
  p.a_step = step * int64_t{sizeof(T)};
  p.stretches = stretches.first(p.stretches.size());
  return p;
}

// Of `count` columns of words that lie `pitch` apart, into a panel's rows.
template <typename T>
void TransposeInto(std::byte* columns, int64_t pitch, int64_t count,
                   int64_t depth, T* panel) {
  CopySheet({{columns, math::kDTypeOf<T>, pitch}, 1}, {depth, count},
            {{reinterpret_cast<std::byte*>(panel), math::kDTypeOf<T>, 1},
             kPanelWidth});
}

// Of a packed panel of 16-bit floats.
template <typename T>
void SplitPairs(Row words, int64_t depth, int64_t width, T* panel) {
  for (int64_t k = 0; k < depth; k += 2) {
    alignas(64) T pairs[2 * kPanelWidth];
    Load(words, 2 * width, pairs);
    words.data += width * kPanelWordBytes;
    for (int half = 0; half < 2; ++half) {
      Load({reinterpret_cast<std::byte*>(pairs + half), math::kDTypeOf<T>, 2},
           width, panel + (k + half) * kPanelWidth);
    }
  }
}

// Reads a few outputs' terms at a time, in whatever order they lie.
template <typename T>
void GatherColumns(const Weights& b, Interval columns, Interval chunk,
                   T* panel) {
  constexpr int64_t kTogether = 16;
  alignas(64) T block[kTogether][kTileDepth];
  for (int64_t first = 0; first < columns.size(); first += kTogether) {
    const int64_t count = std::min(kTogether, columns.size() - first);
    ForEachRun(b.terms, {}, chunk.begin, chunk.end, [&](const Run<1>& run) {
      for (int64_t j = 0; j < count; ++j) {
        const int64_t output = (columns.begin + first + j) * b.output_stride;
        Load({AddressOf(b, output + run.offsets[0]), b.dtype, run.strides[0]},
             run.count, &block[j][run.index - chunk.begin]);
      }
    });
    TransposeInto(reinterpret_cast<std::byte*>(block), kTileDepth, count,
                  chunk.size(), panel + first);
  }
}

Interval Within(Interval chunk, const Weights& b) {
  return {chunk.begin, std::min(chunk.end, b.terms.count)};
}

}  // namespace

Grid::Grid(const Sizes& sizes, int threads) {
  // Multiply-adds that make a task's own costs small.
  constexpr double kEnoughWork = 1 << 20;
  constexpr int64_t kManyRounds = 8;
  constexpr int64_t kLeastRows = 6;
  int64_t bands = DivideUp(sizes.rows, sizes.most_rows);
  const auto is_uneven = [&](int64_t tasks) {
    return tasks % threads != 0 && tasks < kManyRounds * threads;
  };
  rows_outer = sizes.rows > sizes.panels * sizes.width ||
               is_uneven(sizes.copies * bands * sizes.panels);
  if (rows_outer && is_uneven(sizes.copies * bands)) {
    bands = std::clamp(sizes.rows / kLeastRows, bands, RoundUp(bands, threads));
  }
  rows = DivideUp(sizes.rows, bands);
  const double work = static_cast<double>(rows * sizes.width) *
                      (static_cast<double>(sizes.depth) + 1);
  int64_t groups = DivideUp(
      sizes.panels, static_cast<int64_t>(std::max(kEnoughWork / work, 1.0)));
  if (sizes.copies * bands % threads != 0) groups = RoundUp(groups, threads);
  panels = DivideUp(sizes.panels, groups);
  cost = ProductCost(rows, panels * sizes.width, sizes.depth);
}

Matrix Matrix::Of(const TensorRef& tensor, int64_t offset) {
  const size_t axis = tensor.rank() - 2;
  return {RowOf(tensor, offset, 1).data,
          tensor.dtype,
          tensor.shape[axis],
          tensor.shape[axis + 1],
          StrideOf(tensor, axis),
          StrideOf(tensor, axis + 1)};
}

Weights Weights::Of(const Matrix& b, bool packed) {
  Weights weights{b.data, b.dtype, b.columns, b.column_stride, {}, packed};
  weights.terms.Append(b.rows, {{b.row_stride}});
  return weights;
}

bool Weights::TakesPairs() const {
  const bool in_words = HasAdjacentTerms() && output_stride % 2 == 0;
  return dtype == DType::kBF16 && terms.count % 2 == 0 && Gemm().has_pairs &&
         (in_words || (terms.rank == 1 && output_stride == 1));
}

Upcoming Weights::After(int64_t panel, Interval chunk) const {
  if (!HasAdjacentTerms() || output_stride != terms.count) return {};
  const Interval columns = ColumnsOf(panel);
  const int64_t row_bytes = columns.size() * ElementBytes(dtype);
  // Unpacked, each chunk reads all over the panel's part of the weight.
  const int64_t ahead = packed ? chunk.size() : terms.count;
  return {reinterpret_cast<uintptr_t>(PackedChunk(*this, columns, chunk)) +
              ahead * row_bytes,
          chunk.size() * row_bytes};
}

template <typename T>
std::optional<Panel> TileWorker<T>::PanelInPlace(const Weights& b,
                                                 int64_t panel, Interval chunk,
                                                 int64_t rows, bool pairs) {
  const Interval columns = b.ColumnsOf(panel);
  const int64_t width = columns.size();
  if ((b.dtype != math::kDTypeOf<T> && !pairs) ||
      (kHasKernels<T> && width % Gemm().panel_multiple != 0)) {
    return std::nullopt;
  }
  if (b.packed) return Panel{PackedChunk(b, columns, chunk), width, width};
  const int64_t pitch = b.terms.strides[0][0];
  // Many distant rows would compete for the same lines of the cache.
  const bool cached = rows <= kFewRows || chunk.size() <= kPanelWidth ||
                      std::abs(pitch) <= 2 * kPanelWidth;
  if (pairs || b.terms.rank > 1 || (b.output_stride != 1 && width > 1) ||
      !cached) {
    return std::nullopt;
  }
  return Panel{
      AddressOf(b, columns.begin * b.output_stride + chunk.begin * pitch),
      pitch, width};
}

template <typename T>
Panel TileWorker<T>::PanelOf(const Weights& b, int64_t panel, Interval chunk,
                             int64_t rows, bool pairs) {
  const Interval columns = b.ColumnsOf(panel);
  const int64_t width = columns.size();
  chunk = Within(chunk, b);
  const Panel copy{reinterpret_cast<std::byte*>(right_), kPanelWidth, width};
  if (chunk.size() == 0) return copy;
  if (const auto own = PanelInPlace(b, panel, chunk, rows, pairs)) return *own;
  const int64_t depth = pairs ? chunk.size() / 2 : chunk.size();
  // Whatever else lay beyond the width might be subnormal, and slow.
  const int64_t padded = RoundUp(width, Gemm().panel_multiple);
  for (int64_t k = 0; k < depth && padded > width; ++k) {
    std::fill_n(right_ + k * kPanelWidth + width, padded - width, 0);
  }
  const int64_t bytes = ElementBytes(b.dtype);
  if (b.packed && bytes < kPanelWordBytes) {
    SplitPairs({PackedChunk(b, columns, chunk), b.dtype, 1}, depth, width,
               right_);
  } else if (b.packed) {
    for (int64_t k = 0; k < depth; ++k) {
      Load({PackedChunk(b, columns, chunk) + k * width * bytes, b.dtype, 1},
           width, right_ + k * kPanelWidth);
    }
  } else if (pairs && b.output_stride == 1) {
    const int64_t pitch = b.terms.strides[0][0];
    Gemm().pair_rows(
        {AddressOf(b, columns.begin + chunk.begin * pitch), pitch * bytes},
        depth, width, DenseRows(right_, kPanelWidth));
  } else if (b.HasAdjacentTerms() && (pairs || b.dtype == math::kDTypeOf<T>)) {
    TransposeInto(AddressOf(b, columns.begin * b.output_stride + chunk.begin),
                  b.output_stride / (pairs ? 2 : 1), width, depth, right_);
  } else if (width > 1 && std::abs(b.output_stride) <=
                              std::abs(b.terms.inner_strides()[0])) {
    const Offsets<1> first{{columns.begin * b.output_stride}};
    ForEachRun(b.terms, first, chunk.begin, chunk.end, [&](const auto& run) {
      Load<T>({{AddressOf(b, run.offsets[0]), b.dtype, b.output_stride},
               run.strides[0]},
              {run.count, width},
              {right_ + (run.index - chunk.begin) * kPanelWidth, kPanelWidth});
    });
  } else {
    GatherColumns(b, columns, chunk, right_);
  }
  return copy;
}

template <typename T>
void TileWorker<T>::Run(const PanelProduct& product, DType dtype) {
  if (dtype == math::kDTypeOf<T> || product.stretches.empty() ||
      (product.pairing == Pairing::kOuterPairs &&
       product.a_step == kPanelWordBytes)) {
    return MultiplyIn<T>(product);
  }
  int64_t terms = 0;
  for (const Stretch& stretch : product.stretches) terms += stretch.count;
  const Tiling slabs(product.rows, (right_ - left_) / terms, 6);
  std::array<Stretch, kTileDepth> stretches;
  for (int64_t i = 0; i < slabs.count(); ++i) {
    PanelProduct slab = product;
    slab.rows = slabs[i].size();
    for (RowSet* rows : {&slab.a, &slab.c, &slab.terms[0], &slab.terms[1]}) {
      *rows = rows->From(slabs[i].begin);
    }
    MultiplyIn<T>(WithLeftIn(left_, slab, dtype, stretches, terms));
  }
}

template <typename T>
bool TileWorker<T>::SuitsDots(const Matrix& a, const Weights& b) {
  return kHasKernels<T> && a.rows <= kFewRows && !b.packed &&
         b.terms.count > 1 && b.HasAdjacentTerms() &&
         (a.column_stride == 1 || a.dtype != DType::kF32);
}

template <typename T>
void TileWorker<T>::MultiplyDots(const Matrix& a, const Weights& b,
                                 int64_t panel, bool accumulate,
                                 const RowSet& c, const int64_t* offsets) {
  const Interval columns = b.ColumnsOf(panel);
  const bool pairs =
      a.dtype == DType::kBF16 && a.column_stride == 1 && b.TakesPairs();
  const bool converts = !pairs && a.dtype != DType::kF32;
  const Tiling chunks(a.columns,
                      converts ? (right_ - left_) / a.rows : a.columns);
  for (int64_t k = 0; k < chunks.count(); ++k) {
    const Matrix part = a.Columns(chunks[k]);
    const RowSet rows = RowsAt(part, offsets);
    for (int64_t i = 0; converts && i < a.rows; ++i) {
      Load({rows[i], a.dtype, a.column_stride}, part.columns,
           left_ + i * part.columns);
    }
    Gemm().dots(
        {.a = converts ? DenseRows(left_, part.columns) : rows,
         .b = {AddressOf(b, columns.begin * b.output_stride + chunks[k].begin),
               b.output_stride * ElementBytes(b.dtype)},
         .c = c,
         .b_dtype = b.dtype,
         .rows = a.rows,
         .columns = columns.size(),
         .depth = part.columns,
         .pairs = pairs,
         .accumulate = accumulate || k > 0});
  }
}

template <typename T>
void TileWorker<T>::MultiplyPanel(const Matrix& a, const Weights& b,
                                  int64_t panel, const Destination& to,
                                  const int64_t* offsets) {
  const bool pairs = kHasKernels<T> && a.dtype == DType::kBF16 &&
                     (a.column_stride == 1 || a.row_stride == 1) &&
                     b.TakesPairs();
  const int64_t word = pairs ? 2 : 1;
  const Tiling chunks = b.Chunks(pairs);
  for (int64_t k = 0; k < chunks.count(); ++k) {
    const Interval chunk = Within(chunks[k], b);
    const Stretch all{0, 0, static_cast<int32_t>(chunk.size() / word)};
    PanelProduct product{
        .pairing = pairs ? Pairing::kOuterPairs : Pairing::kOuter,
        .rows = a.rows,
        .a = RowsAt(a.Columns(chunk), offsets),
        .a_step = a.column_stride * ElementBytes(a.dtype) * word,
        .stretches = {&all, all.count > 0 ? 1U : 0U},
        .b = PanelOf(b, panel, chunk, a.rows, pairs),
        .upcoming = b.After(panel, chunk)};
    to.Receive(product, chunk, a.columns);
    Run(product, a.dtype);
  }
}

template <typename T>
void TileWorker<T>::Multiply(const Matrix& a, const Matrix& b, bool accumulate,
                             const Matrix& c) {
  if (a.rows == 0) return;
  const Weights weights = Weights::Of(b);
  for (int64_t panel = 0; panel < weights.panels(); ++panel) {
    const RowSet sums = c.Columns(weights.ColumnsOf(panel)).AsRows();
    if (SuitsDots(a, weights)) {
      MultiplyDots(a, weights, panel, accumulate, sums);
    } else {
      MultiplyPanel(a, weights, panel, {sums, {accumulate ? sums : RowSet{}}});
    }
  }
}

template class TileWorker<float>;
template class TileWorker<double>;
template class TileWorker<int64_t>;

}  // namespace memplan::cpu

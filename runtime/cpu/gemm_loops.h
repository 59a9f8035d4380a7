// GemmKernels for any vector width. All of it must be inlined into functions
// that are compiled for those vectors.
#pragma once

#include <algorithm>
#include <cstring>

#include "runtime/cpu/gemm.h"

namespace memplan::cpu {

// A block of kBlockRows x PanelVectors sums stays in registers.
template <int Lanes, int PanelVectors>
class GemmLoops {
 public:
  [[gnu::always_inline]] static void PackRow(const float* values, int64_t row,
                                             const Panels& panels) {
    float* to = panels.data + row * kPanel;
    const int64_t pitch = panels.depth * kPanel;
    int64_t left = panels.width;
    for (; left >= kPanel; left -= kPanel, values += kPanel, to += pitch) {
#pragma GCC unroll 4
      for (int i = 0; i < kPanel; i += Lanes) At(to + i) = At(values + i);
    }
    for (; left >= Lanes; left -= Lanes, values += Lanes, to += Lanes) {
      At(to) = At(values);
    }
    if (left == 0) return;
    // Whatever else lay there might be subnormal, and slow.
    At(to) = Vector{};
    CopyFew(values, left, to);
  }

  [[gnu::always_inline]] static void PackColumns(const float* const* columns,
                                                 int64_t first,
                                                 const Panels& panels) {
    float* to = panels.data + OffsetOf(panels, first);
    const int64_t depth = panels.depth;
    if (Lanes > kColumnGroup && first % Lanes == 0 &&
        first + kColumnGroup >= panels.width) {
      for (int64_t k = 0; k < depth; ++k) At(to + k * kPanel) = Vector{};
    }
    const float* from[kColumnGroup];
    std::copy_n(columns, kColumnGroup, from);
    int64_t k = 0;
    for (; k + 4 <= depth; k += 4) TransposeFour(from, k, to + k * kPanel);
    for (; k < depth; ++k) {
      for (int j = 0; j < kColumnGroup; ++j) to[k * kPanel + j] = from[j][k];
    }
  }

  [[gnu::always_inline]] static void Multiply(PanelProduct product) {
    alignas(64) float last[kFewColumns][kMaxPanelDepth];
    const int64_t few = TakeLastColumns(product, last);
    const int64_t blocks =
        DivideUp(product.rows, kBlockRows) * DivideUp(product.b.width, kPanel);
    Fetcher fetcher(product.upcoming, blocks);
    for (int64_t top = 0; top < product.rows; top += kBlockRows) {
      for (int64_t left = 0; left < product.b.width; left += kPanel) {
        fetcher.FetchShare();
        ChooseBlock<kBlockRows, PanelVectors>(product, top, left);
      }
      for (int64_t j = 0; j < few; ++j) {
        MultiplyColumn(product, last[j], top, product.b.width + j);
      }
    }
  }

  template <int Columns = kColumnGroup>
  [[gnu::always_inline]] static void Dots(const float* x,
                                          const float* const* columns,
                                          int64_t count, float* sums) {
    Vector totals[Columns] = {};
    int64_t k = 0;
    for (; k + Lanes <= count; k += Lanes) {
      const Vector factors = At(x + k);
#pragma GCC unroll 8
      for (int j = 0; j < Columns; ++j) {
        totals[j] += factors * At(columns[j] + k);
      }
    }
#pragma GCC unroll 8
    for (int j = 0; j < Columns; ++j) {
      float sum = SumOfLanes(totals[j]);
      for (int64_t i = k; i < count; ++i) sum += x[i] * columns[j][i];
      sums[j] += sum;
    }
  }

 private:
  static constexpr int kPanel = Lanes * PanelVectors;
  static constexpr int kBlockRows = 6;
  static constexpr int kFewColumns = Lanes / 4;
  static constexpr int kLineBytes = 64;
  static constexpr int kLineFloats = kLineBytes / sizeof(float);

  // NOLINTBEGIN(modernize-use-using): GCC drops an alias's attributes.
  typedef float Vector
      __attribute__((vector_size(4 * Lanes), aligned(4), may_alias));
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
  typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
  // NOLINTEND(modernize-use-using)

  // Spreads the fetches evenly over a product's blocks.
  class Fetcher {
   public:
    Fetcher(const Upcoming& upcoming, int64_t blocks)
        : left_(upcoming),
          share_(upcoming.runs * (upcoming.run_bytes / kLineBytes + 1) /
                     blocks +
                 1) {}

    [[gnu::always_inline]] void FetchShare() {
      for (int64_t i = 0; i < share_ && left_.runs > 0; ++i) {
        __builtin_prefetch(left_.data + std::min(next_, left_.run_bytes - 1), 0,
                           2);
        next_ += kLineBytes;
        if (next_ <= left_.run_bytes) continue;
        next_ = 0;
        if (--left_.runs > 0) left_.data += left_.pitch_bytes;
      }
    }

   private:
    Upcoming left_;
    int64_t share_;
    int64_t next_ = 0;
  };

  [[gnu::always_inline]] static Vector& At(float* values) {
    return *reinterpret_cast<Vector*>(values);
  }
  [[gnu::always_inline]] static const Vector& At(const float* values) {
    return *reinterpret_cast<const Vector*>(values);
  }

  [[gnu::always_inline]] static float SumOfLanes(const Vector& values) {
    Four parts[Lanes / 4];
    std::memcpy(parts, &values, sizeof(parts));
#pragma GCC unroll 4
    for (int i = 1; i < Lanes / 4; ++i) parts[0] += parts[i];
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
  }

  // Images of 7 x 7 or 14 x 14 end in a nearly empty vector, whose columns are
  // quicker as dot products. Moves those to `columns`, and counts them.
  [[gnu::always_inline]] static int64_t TakeLastColumns(
      PanelProduct& product, float (*columns)[kMaxPanelDepth]) {
    Panels& b = product.b;
    const int64_t few = b.width % Lanes;
    if (few > kFewColumns || b.width < Lanes || product.depth_stride != 1 ||
        b.depth % Lanes != 0) {
      return 0;
    }
    b.width -= few;
    for (int64_t j = 0; j < few; ++j) {
      const float* from = b.data + OffsetOf(b, b.width + j);
      for (int64_t k = 0; k < b.depth; ++k) columns[j][k] = from[k * kPanel];
    }
    return few;
  }

  [[gnu::always_inline]] static void MultiplyColumn(const PanelProduct& product,
                                                    const float* column,
                                                    int64_t top, int64_t left) {
    const int64_t height = std::min<int64_t>(kBlockRows, product.rows - top);
    const float* rows[kBlockRows];
    for (int64_t i = 0; i < kBlockRows; ++i) {
      rows[i] =
          product.a + (top + std::min(i, height - 1)) * product.row_stride;
    }
    float sums[kBlockRows] = {};
    Dots<kBlockRows>(column, rows, product.b.depth, sums);
    float* to = product.c + top * product.c_pitch + left;
    for (int64_t i = 0; i < height; ++i) {
      float& result = to[i * product.c_pitch];
      result = product.accumulate ? result + sums[i] : sums[i];
    }
  }

  // Of a column's first element.
  static int64_t OffsetOf(const Panels& panels, int64_t column) {
    return column / kPanel * kPanel * panels.depth + column % kPanel;
  }

  // Fewer than a vector, without a call.
  [[gnu::always_inline]] static void CopyFew(const float* from, int64_t count,
                                             float* to) {
#pragma GCC unroll 4
    for (int part = Lanes / 2; part > 0; part /= 2) {
      if ((count & part) == 0) continue;
      std::memcpy(to, from, part * sizeof(float));
      from += part;
      to += part;
    }
  }

  // Elements [k, k + 4) of eight columns become four rows. Each half of a
  // vector is transposed alone, since shuffles across halves are slow.
  [[gnu::always_inline]] static void TransposeFour(const float* const* columns,
                                                   int64_t k, float* to) {
    Eight pairs[4];
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) {
      pairs[j] = __builtin_shufflevector(
          *reinterpret_cast<const Four*>(columns[j] + k),
          *reinterpret_cast<const Four*>(columns[j + 4] + k), 0, 1, 2, 3, 4, 5,
          6, 7);
    }
    Eight mixed[4];
#pragma GCC unroll 2
    for (int j = 0; j < 4; j += 2) {
      mixed[j] = __builtin_shufflevector(pairs[j], pairs[j + 1], 0, 8, 1, 9, 4,
                                         12, 5, 13);
      mixed[j + 1] = __builtin_shufflevector(pairs[j], pairs[j + 1], 2, 10, 3,
                                             11, 6, 14, 7, 15);
    }
#pragma GCC unroll 2
    for (int j = 0; j < 2; ++j, to += int64_t{2} * kPanel) {
      *reinterpret_cast<Eight*>(to) = __builtin_shufflevector(
          mixed[j], mixed[j + 2], 0, 1, 8, 9, 4, 5, 12, 13);
      *reinterpret_cast<Eight*>(to + kPanel) = __builtin_shufflevector(
          mixed[j], mixed[j + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
  }

  template <int Rows, int Vectors>
  [[gnu::always_inline]] static void ChooseBlock(const PanelProduct& product,
                                                 int64_t top, int64_t left) {
    if constexpr (Rows > 1 && Vectors == PanelVectors) {
      if (product.rows - top < Rows) {
        return ChooseBlock<Rows - 1, Vectors>(product, top, left);
      }
    }
    if constexpr (Vectors > 1) {
      if (product.b.width - left <= int64_t{Vectors - 1} * Lanes) {
        return ChooseBlock<Rows, Vectors - 1>(product, top, left);
      }
    }
    MultiplyBlock<Rows, Vectors>(product, top, left);
  }

  template <int Rows, int Vectors>
  [[gnu::always_inline]] static void MultiplyBlock(const PanelProduct& product,
                                                   int64_t top, int64_t left) {
    const int64_t stride = product.row_stride;
    const int64_t step = product.depth_stride;
    const float* a = product.a + top * stride;
    const float* b = product.b.data + left * product.b.depth;
    float* c = product.c + top * product.c_pitch + left;
    // A convolution's weights come from main memory, a block ahead.
    const int64_t ahead =
        std::min<int64_t>(Rows, product.rows - top - Rows) * stride;
    Vector sums[Rows][Vectors] = {};
    for (int64_t done = 0; done < product.b.depth; done += kLineFloats) {
      if (left == 0) {
#pragma GCC unroll 6
        for (int i = 0; i < Rows; ++i) {
          __builtin_prefetch(a + done * step + ahead + i * stride, 0, 2);
        }
      }
      const int64_t end = std::min(done + kLineFloats, product.b.depth);
#pragma GCC unroll 2
      for (int64_t k = done; k < end; ++k) {
#pragma GCC unroll 6
        for (int i = 0; i < Rows; ++i) {
          const float factor = a[i * stride + k * step];
#pragma GCC unroll 4
          for (int64_t j = 0; j < Vectors; ++j) {
            sums[i][j] += factor * At(b + k * kPanel + j * Lanes);
          }
        }
      }
    }
    const int64_t width = product.b.width - left;
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int64_t j = 0; j < Vectors; ++j) {
        float* to = c + i * product.c_pitch + j * Lanes;
        if (j + 1 < Vectors || width >= int64_t{Vectors} * Lanes) {
          At(to) = product.accumulate ? At(to) + sums[i][j] : sums[i][j];
          continue;
        }
        alignas(64) float part[Lanes];
        At(part) = sums[i][j];
        for (int64_t lane = 0; lane < width - j * Lanes; ++lane) {
          to[lane] = (product.accumulate ? to[lane] : -0.0F) + part[lane];
        }
      }
    }
  }
};

}  // namespace memplan::cpu

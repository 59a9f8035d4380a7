#include "runtime/cpu/tile.h"

#include <oneapi/dnnl/dnnl.h>

#include <cstdlib>
#include <type_traits>

#include "runtime/cpu/vectorised.h"
#include "runtime/math/function.h"

namespace memplan::cpu {
namespace {

// Only f32 goes to oneDNN, which also reads transposes.
template <typename T>
constexpr bool kUsesLibrary = std::is_same_v<T, float>;

template <typename T>
bool IsReadable(const Matrix& m) {
  return m.dtype == math::kDTypeOf<T> &&
         (m.IsRowMajor() || (kUsesLibrary<T> && m.Transposed().IsRowMajor()));
}

template <typename T>
Matrix Pack(const Matrix& m, T* panel) {
  for (int64_t row = 0; row < m.rows; ++row) {
    Load(m.RowAt(row), m.columns, panel + row * m.columns);
  }
  return Matrix::Dense(panel, m.rows, m.columns);
}

template <typename T>
Matrix Readable(const Matrix& m, T* panel) {
  if (IsReadable<T>(m)) return m;
  const bool by_columns = kUsesLibrary<T> && m.rows > 1 &&
                          std::abs(m.row_stride) < std::abs(m.column_stride);
  return by_columns ? Pack(m.Transposed(), panel).Transposed() : Pack(m, panel);
}

template <typename T>
MEMPLAN_VECTORISED void PlainGemm(const Matrix& a, const Matrix& b, T* c) {
  const int64_t columns = b.columns;
  for (int64_t i = 0; i < a.rows; ++i, c += columns) {
    const T* a_row = reinterpret_cast<const T*>(a.data) + i * a.pitch();
    for (int64_t k = 0; k < a.columns; ++k) {
      const T* b_row = reinterpret_cast<const T*>(b.data) + k * b.pitch();
      const T factor = a_row[k];
#pragma omp simd
      for (int64_t j = 0; j < columns; ++j) {
        c[j] = math::Add(c[j], math::Mul(factor, b_row[j]));
      }
    }
  }
}

dnnl_status_t LibraryGemm(const Matrix& a, const Matrix& b, bool accumulate,
                          float* c) {
  const auto order = [](const Matrix& m) { return m.IsRowMajor() ? 'N' : 'T'; };
  const auto pitch = [](const Matrix& m) {
    return m.IsRowMajor() ? m.pitch() : m.Transposed().pitch();
  };
  return dnnl_sgemm(order(a), order(b), a.rows, b.columns, a.columns, 1,
                    reinterpret_cast<const float*>(a.data), pitch(a),
                    reinterpret_cast<const float*>(b.data), pitch(b),
                    accumulate ? 1 : 0, c, b.columns);
}

}  // namespace

Matrix Matrix::Of(const TensorRef& tensor, int64_t offset) {
  const size_t axis = tensor.rank() - 2;
  return {RowOf(tensor, offset, 1).data,
          tensor.dtype,
          tensor.shape[axis],
          tensor.shape[axis + 1],
          StrideOf(tensor, axis),
          StrideOf(tensor, axis + 1)};
}

template <typename T>
void TileWorker<T>::Multiply(const Matrix& a, const Matrix& b, bool accumulate,
                             T* c) {
  if (!accumulate && (!kUsesLibrary<T> || a.columns == 0)) {
    std::fill_n(c, a.rows * b.columns, 0);
  }
  // oneDNN does better with the whole depth, where no panel limits it.
  const bool whole = kUsesLibrary<T> && IsReadable<T>(a) && IsReadable<T>(b);
  const Tiling depth(a.columns, whole ? a.columns : kTileDepth);
  for (int64_t k = 0; k < depth.count(); ++k) {
    const Matrix left =
        Readable(a.Block(0, a.rows, depth.begin(k), depth.size(k)), left_);
    const Matrix right =
        Readable(b.Block(depth.begin(k), depth.size(k), 0, b.columns), right_);
    if constexpr (kUsesLibrary<T>) {
      failed_ |= dnnl_success != context_.InLibrary([&] {
        return LibraryGemm(left, right, accumulate || k > 0, c);
      });
    } else {
      PlainGemm(left, right, c);
    }
  }
}

template class TileWorker<float>;
template class TileWorker<double>;
template class TileWorker<int64_t>;

}  // namespace memplan::cpu

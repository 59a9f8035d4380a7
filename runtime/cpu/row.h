// Strided rows of any type, seen as arrays of the type that a kernel computes
// in. Converting here, a block at a time, spares every kernel a copy of its
// code for each type and stride.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/core/backend.h"
#include "runtime/math/element.h"

namespace memplan::cpu {

// Elements of a block on the stack. A few blocks fit the first-level cache.
inline constexpr int64_t kBlock = 1024;

struct Row {
  std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int64_t stride = 1;

  // Null unless the row already is an array of T.
  template <typename T>
  T* AsArray() const {
    return dtype == math::kDTypeOf<T> && stride == 1
               ? reinterpret_cast<T*>(data)
               : nullptr;
  }
};

inline Row RowOf(const TensorRef& tensor, int64_t offset, int64_t stride) {
  return {tensor.data + offset * ElementBytes(tensor.dtype), tensor.dtype,
          stride};
}

// T is float, double or int64_t throughout.

template <typename T>
void Load(Row row, int64_t count, T* values);

// Does nothing if `values` is the row itself.
template <typename T>
void Store(const T* values, int64_t count, Row row);

// The row itself if possible, else `block`, loaded.
template <typename T>
const T* Read(Row row, int64_t count, T* block) {
  if (const T* array = row.AsArray<T>()) return array;
  Load(row, count, block);
  return block;
}

// Where to compute values that will then be stored in `row`.
template <typename T>
T* Staging(Row row, T* block) {
  T* array = row.AsArray<T>();
  return array != nullptr ? array : block;
}

// Copies bits between rows of one type, which may be any.
void CopyRow(Row from, int64_t count, Row to);

}  // namespace memplan::cpu

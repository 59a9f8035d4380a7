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

// Rows that lie `pitch` elements apart.
struct Sheet {
  Row first;
  int64_t pitch = 0;

  Row operator[](int64_t row) const {
    return {first.data + row * pitch * ElementBytes(first.dtype), first.dtype,
            first.stride};
  }
};

struct Size {
  int64_t rows = 1;
  int64_t columns = 0;

  int64_t count() const { return rows * columns; }
};

inline bool IsOneRow(const Sheet& sheet, Size size) {
  return size.rows == 1 || sheet.pitch == sheet.first.stride * size.columns;
}

// A sheet of T that a vectorised loop can read.
template <typename T>
struct Source {
  const T* data;
  int64_t pitch;
  // 1, or 0 if each row repeats its first element.
  int64_t stride;
};

// And one that it can write.
template <typename T>
struct Sink {
  T* data;
  int64_t pitch;

  Source<T> AsSource() const { return {data, pitch, 1}; }
};

// T is float, double or int64_t throughout.

template <typename T>
void Load(const Row& row, int64_t count, T* values);

// Does nothing if `values` is the row itself.
template <typename T>
void Store(const T* values, int64_t count, const Row& row);

// The row itself if possible, else `block`, loaded.
template <typename T>
const T* Read(const Row& row, int64_t count, T* block) {
  if (const T* array = row.AsArray<T>()) return array;
  Load(row, count, block);
  return block;
}

// Where to compute values that will then be stored in `row`.
template <typename T>
T* Staging(const Row& row, T* block) {
  T* array = row.AsArray<T>();
  return array != nullptr ? array : block;
}

// Copies bits between rows of one type, which may be any.
void CopyRow(const Row& from, int64_t count, const Row& to);

// The same for sheets. `values` and `block` hold rows without gaps.

template <typename T>
void Load(const Sheet& sheet, Size size, Sink<T> to);

template <typename T>
void Store(const T* values, Size size, const Sheet& sheet);

template <typename T>
Source<T> Read(const Sheet& sheet, Size size, T* block) {
  const auto [data, dtype, stride] = sheet.first;
  if (dtype == math::kDTypeOf<T> && (stride == 0 || stride == 1)) {
    return {reinterpret_cast<const T*>(data), sheet.pitch, stride};
  }
  // What repeats is converted once.
  if (sheet.pitch == 0) size.rows = 1;
  if (stride == 0) size.columns = 1;
  Load(sheet, size, Sink<T>{block, size.columns});
  return {block, sheet.pitch == 0 ? 0 : size.columns, stride == 0 ? 0 : 1};
}

template <typename T>
Sink<T> Staging(const Sheet& sheet, Size size, T* block) {
  T* array = sheet.first.AsArray<T>();
  return array != nullptr ? Sink<T>{array, sheet.pitch}
                          : Sink<T>{block, size.columns};
}

void CopySheet(const Sheet& from, Size size, const Sheet& to);

}  // namespace memplan::cpu

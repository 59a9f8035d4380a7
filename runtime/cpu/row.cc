#include "runtime/cpu/row.h"

#include <cstring>
#include <type_traits>

#include "runtime/cpu/simd/moves.h"

namespace memplan::cpu {
namespace {

template <typename From, typename To>
void CastRow(const From* from, int64_t from_stride, int64_t count, To* to,
             int64_t to_stride) {
  for (int64_t i = 0; i < count; ++i) {
    to[i * to_stride] = math::Cast<To>(from[i * from_stride]);
  }
}

template <typename T>
Row RowOver(const T* values) {
  return {reinterpret_cast<std::byte*>(const_cast<T*>(values)),
          math::kDTypeOf<T>, 1};
}

template <int64_t Bytes>
void CopyStrided(const Row& from, int64_t count, const Row& to) {
  for (int64_t i = 0; i < count; ++i) {
    std::memmove(to.data + i * to.stride * Bytes,
                 from.data + i * from.stride * Bytes, Bytes);
  }
}

}  // namespace

template <typename T>
void Load(const Row& row, int64_t count, T* values) {
  if (row.stride == 0 && count > 0) {
    const T value = math::Load<T>(row.dtype, row.data, 0);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) values[i] = value;
    return;
  }
  if constexpr (std::is_same_v<T, float>) {
    if (row.stride == 1)
      return Moves().to_floats(Sheet{row}, {1, count}, {values, 0});
    if (row.stride == 2 && row.dtype == DType::kF32) {
      return Moves().every_other(reinterpret_cast<const float*>(row.data),
                                 count, values);
    }
  } else if (const float* floats = row.AsArray<float>()) {
    return Moves().from_floats(floats, {1, count}, {RowOver(values)});
  }
  math::VisitDType(row.dtype, [&](auto zero) {
    CastRow(reinterpret_cast<const decltype(zero)*>(row.data), row.stride,
            count, values, 1);
  });
}

template <typename T>
void Store(const T* values, int64_t count, const Row& row) {
  if (row.AsArray<T>() == values) return;
  if constexpr (std::is_same_v<T, float>) {
    if (row.stride == 1) return Moves().from_floats(values, {1, count}, {row});
  }
  math::VisitDType(row.dtype, [&](auto zero) {
    CastRow(values, 1, count, reinterpret_cast<decltype(zero)*>(row.data),
            row.stride);
  });
}

template <typename T>
void Load(const Sheet& sheet, Size size, Sink<T> to) {
  if (IsOneRow(sheet, size) && to.pitch == size.columns) {
    return Load(sheet.first, size.count(), to.data);
  }
  if (sheet.first.dtype == math::kDTypeOf<T>) {
    return CopySheet(sheet, size, {RowOver(to.data), to.pitch});
  }
  if constexpr (std::is_same_v<T, float>) {
    if (sheet.first.stride == 1) return Moves().to_floats(sheet, size, to);
  }
  for (int64_t row = 0; row < size.rows; ++row) {
    Load(sheet[row], size.columns, to.data + row * to.pitch);
  }
}

template <typename T>
void Store(const T* values, Size size, const Sheet& sheet) {
  if (sheet.first.AsArray<T>() == values) return;
  if (sheet.first.dtype == math::kDTypeOf<T>)
    return CopySheet({RowOver(values), size.columns}, size, sheet);
  if (IsOneRow(sheet, size)) return Store(values, size.count(), sheet.first);
  if constexpr (std::is_same_v<T, float>) {
    if (sheet.first.stride == 1)
      return Moves().from_floats(values, size, sheet);
  }
  for (int64_t row = 0; row < size.rows; ++row) {
    Store(values + row * size.columns, size.columns, sheet[row]);
  }
}

template void Load(const Sheet&, Size, Sink<float>);
template void Load(const Sheet&, Size, Sink<double>);
template void Load(const Sheet&, Size, Sink<int64_t>);
template void Store(const float*, Size, const Sheet&);
template void Store(const double*, Size, const Sheet&);
template void Store(const int64_t*, Size, const Sheet&);
template void Load(const Row&, int64_t, float*);
template void Load(const Row&, int64_t, double*);
template void Load(const Row&, int64_t, int64_t*);
template void Store(const float*, int64_t, const Row&);
template void Store(const double*, int64_t, const Row&);
template void Store(const int64_t*, int64_t, const Row&);

void CopyRow(const Row& from, int64_t count, const Row& to) {
  const int64_t bytes = ElementBytes(from.dtype);
  if (from.stride == 1 && to.stride == 1) {
    std::memmove(to.data, from.data, count * bytes);
    return;
  }
  if (from.stride == 0 && to.stride == 1 && bytes == 1 && count > 0) {
    std::memset(to.data, std::to_integer<int>(*from.data), count);
    return;
  }
  switch (bytes) {
    case 1:
      return CopyStrided<1>(from, count, to);
    case 2:
      return CopyStrided<2>(from, count, to);
    case 4:
      return CopyStrided<4>(from, count, to);
    case 8:
      return CopyStrided<8>(from, count, to);
    default:
      assert(bytes == 16);
      return CopyStrided<16>(from, count, to);
  }
}

void CopySheet(const Sheet& from, Size size, const Sheet& to) {
  const bool words = ElementBytes(from.first.dtype) == sizeof(float);
  const auto* x = reinterpret_cast<const float*>(from.first.data);
  const Sink<float> y{reinterpret_cast<float*>(to.first.data), to.pitch};
  const int64_t stride = from.first.stride;
  // As in a channel shuffle.
  if (words && stride == 1 && to.first.stride == 2)
    return Moves().spread({x, from.pitch, 1}, size, y);
  if (words && size.rows > 1 && to.first.stride == 1) {
    if (stride == 0 || stride == 1) {
      return Moves().copy({x, from.pitch, stride}, size, y);
    }
    if (from.pitch == 1) return Moves().transpose(x, stride, size, y);
  }
  if (ElementBytes(from.first.dtype) == 1 && size.rows > 1 &&
      to.first.stride == 1 && from.pitch == 1 && stride > 1) {
    return Moves().transpose_bytes(
        reinterpret_cast<const uint8_t*>(x), stride, size,
        {reinterpret_cast<uint8_t*>(to.first.data), to.pitch});
  }
  for (int64_t row = 0; row < size.rows; ++row) {
    CopyRow(from[row], size.columns, to[row]);
  }
}

}  // namespace memplan::cpu

#include "runtime/cpu/row.h"

#include <cstring>
#include <type_traits>

#include "runtime/cpu/vectorised.h"

namespace memplan::cpu {
namespace {

template <typename From, typename To>
MEMPLAN_VECTORISED void CastArray(const From* from, int64_t count, To* to) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] = math::Cast<To>(from[i]);
}

MEMPLAN_VECTORISED void EveryOther(const float* from, int64_t count,
                                   float* to) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] = from[2 * i];
}

template <typename T>
MEMPLAN_VECTORISED void Repeat(T value, int64_t count, T* to) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] = value;
}

template <typename From, typename To>
void CastRow(const From* from, int64_t from_stride, int64_t count, To* to,
             int64_t to_stride) {
  // Only the casts that models spend time on are worth the clones.
  if constexpr (std::is_same_v<From, float> || std::is_same_v<To, float>) {
    if (from_stride == 1 && to_stride == 1) return CastArray(from, count, to);
  }
  if constexpr (std::is_same_v<From, float> && std::is_same_v<To, float>) {
    if (from_stride == 2 && to_stride == 1) return EveryOther(from, count, to);
  }
  for (int64_t i = 0; i < count; ++i) {
    to[i * to_stride] = math::Cast<To>(from[i * from_stride]);
  }
}

template <int64_t Bytes>
void CopyStrided(Row from, int64_t count, Row to) {
  for (int64_t i = 0; i < count; ++i) {
    std::memmove(to.data + i * to.stride * Bytes,
                 from.data + i * from.stride * Bytes, Bytes);
  }
}

}  // namespace

template <typename T>
void Load(Row row, int64_t count, T* values) {
  if (row.stride == 0 && count > 0) {
    return Repeat(math::Load<T>(row.dtype, row.data, 0), count, values);
  }
  math::VisitDType(row.dtype, [&](auto zero) {
    CastRow(reinterpret_cast<const decltype(zero)*>(row.data), row.stride,
            count, values, 1);
  });
}

template <typename T>
void Store(const T* values, int64_t count, Row row) {
  if (row.AsArray<T>() == values) return;
  math::VisitDType(row.dtype, [&](auto zero) {
    CastRow(values, 1, count, reinterpret_cast<decltype(zero)*>(row.data),
            row.stride);
  });
}

template void Load(Row, int64_t, float*);
template void Load(Row, int64_t, double*);
template void Load(Row, int64_t, int64_t*);
template void Store(const float*, int64_t, Row);
template void Store(const double*, int64_t, Row);
template void Store(const int64_t*, int64_t, Row);

void CopyRow(Row from, int64_t count, Row to) {
  const int64_t bytes = ElementBytes(from.dtype);
  if (from.stride == 1 && to.stride == 1) {
    std::memmove(to.data, from.data, count * bytes);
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

}  // namespace memplan::cpu

// Reading and writing the elements of a pack. The stored type is a run-time
// value, which spares each kernel a copy for every type, and 16-byte accesses
// are chosen pack by pack, so they change nothing but the speed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "runtime/cuda/kernels/packs.cuh"
#include "runtime/math/element.h"

namespace memplan::cuda {

inline constexpr int kWideBytes = 16;
// One wide access of 16-bit floats.
inline constexpr int kPackWidth = 8;

// f32, f16 and bf16: the types with wide accesses.
constexpr bool IsNarrowFloat(DType dtype) {
  return IsFloat(dtype) && dtype != DType::kF64;
}

namespace detail {

template <typename Stored>
__device__ __forceinline__ bool IsWide(const Stored* first, Strip strip,
                                       int width) {
  return strip.step == 1 && strip.count == width &&
         reinterpret_cast<uintptr_t>(first) % kWideBytes == 0;
}

// Four floats, or eight of 16 bits.
template <typename Stored>
__device__ __forceinline__ void Unpack(uint4 wide, float* values) {
  const uint32_t words[] = {wide.x, wide.y, wide.z, wide.w};
  MEMPLAN_UNROLLED
  for (int j = 0; j < static_cast<int>(kWideBytes / sizeof(Stored)); ++j) {
    if constexpr (std::is_same_v<Stored, float>) {
      values[j] = math::BitCast<float>(words[j]);
    } else {
      values[j] = math::ToFloat(
          Stored{static_cast<uint16_t>(words[j / 2] >> (j % 2 * 16))});
    }
  }
}

template <typename Stored, typename T, int Width>
__device__ __forceinline__ void LoadEach(const Stored* first, Strip strip,
                                         T (&values)[Width]) {
  if (strip.step == 0) {
    const auto value = math::Cast<T>(*first);
    MEMPLAN_UNROLLED
    for (int i = 0; i < Width; ++i) values[i] = value;
    return;
  }
  // Converting afterwards lets all the loads be in flight together.
  Stored stored[Width] = {};
  MEMPLAN_UNROLLED
  for (int i = 0; i < Width; ++i) {
    if (i < strip.count) stored[i] = first[i * strip.step];
  }
  MEMPLAN_UNROLLED
  for (int i = 0; i < Width; ++i) values[i] = math::Cast<T>(stored[i]);
}

template <typename Stored>
__device__ __forceinline__ void LoadFloats(const void* data, Strip strip,
                                           float (&values)[kPackWidth]) {
  const Stored* first = static_cast<const Stored*>(data) + strip.offset;
  if (IsWide(first, strip, kPackWidth)) {
    constexpr int kPerAccess = kWideBytes / sizeof(Stored);
    MEMPLAN_UNROLLED
    for (int i = 0; i < kPackWidth; i += kPerAccess) {
      Unpack<Stored>(*reinterpret_cast<const uint4*>(first + i), values + i);
    }
  } else {
    LoadEach(first, strip, values);
  }
}

template <typename Stored>
__device__ __forceinline__ void StoreFloats(void* data, Strip strip,
                                            const float (&values)[kPackWidth]) {
  Stored* first = static_cast<Stored*>(data) + strip.offset;
  Stored stored[kPackWidth];
  MEMPLAN_UNROLLED
  for (int i = 0; i < kPackWidth; ++i) {
    stored[i] = math::Cast<Stored>(values[i]);
  }
  if (IsWide(first, strip, kPackWidth)) {
    constexpr int kPerAccess = kWideBytes / sizeof(Stored);
    MEMPLAN_UNROLLED
    for (int i = 0; i < kPackWidth; i += kPerAccess) {
      const auto word = [&](int j) -> uint32_t {
        if constexpr (std::is_same_v<Stored, float>) {
          return math::BitCast<uint32_t>(stored[i + j]);
        } else {
          return stored[2 * j].bits | uint32_t{stored[2 * j + 1].bits} << 16;
        }
      };
      *reinterpret_cast<uint4*>(first + i) =
          uint4{word(0), word(1), word(2), word(3)};
    }
  } else {
    MEMPLAN_UNROLLED
    for (int i = 0; i < kPackWidth; ++i) {
      if (i < strip.count) first[i * strip.step] = stored[i];
    }
  }
}

// Lets a rolled loop pass through an array that lives in registers.
template <typename T, int Width>
__device__ __forceinline__ void ShiftIn(T (&values)[Width], T last) {
  MEMPLAN_UNROLLED
  for (int i = 1; i < Width; ++i) values[i - 1] = values[i];
  values[Width - 1] = last;
}

template <typename Word>
__device__ __forceinline__ void MoveWords(const void* source, Strip from,
                                          void* destination, Strip to) {
  constexpr int kWidth = kWideBytes / sizeof(Word);
  const Word* x = static_cast<const Word*>(source) + from.offset;
  Word* y = static_cast<Word*>(destination) + to.offset;
  if (IsWide(x, from, kWidth) && IsWide(y, to, kWidth)) {
    *reinterpret_cast<uint4*>(y) = *reinterpret_cast<const uint4*>(x);
    return;
  }
  Word words[kWidth] = {};
  MEMPLAN_UNROLLED
  for (int i = 0; i < kWidth; ++i) {
    if (i < from.count) words[i] = x[i * from.step];
  }
  MEMPLAN_UNROLLED
  for (int i = 0; i < kWidth; ++i) {
    if (i < from.count) y[i * to.step] = words[i];
  }
}

}  // namespace detail

// An operand as a kernel sees it. T is float, double or int64_t throughout.
class Elements {
 public:
  Elements() = default;

  explicit Elements(const TensorRef& tensor)
      : data_(tensor.data),
        dtype_(tensor.dtype),
        bytes_(static_cast<uint8_t>(ElementBytes(tensor.dtype))),
        present_(tensor.present()) {}

  __host__ __device__ bool present() const { return present_; }
  __host__ __device__ DType dtype() const { return dtype_; }

  template <typename Stored>
  __device__ __forceinline__ Stored* As() const {
    return static_cast<Stored*>(data_);
  }

  template <typename T>
  __device__ __forceinline__ T Get(int64_t offset) const {
    return math::Load<T>(dtype_, data_, offset);
  }

  // Does nothing if the operand is absent.
  template <typename T>
  __device__ __forceinline__ void Set(int64_t offset, T value) const {
    if (present_) math::Store(dtype_, data_, offset, value);
  }

  // Values beyond the strip's count are set, but mean nothing.
  template <typename T, int Width>
  __device__ __forceinline__ void Load(Strip strip, T (&values)[Width]) const {
    if constexpr (std::is_same_v<T, float> && Width == kPackWidth) {
      if (VisitNarrowFloat([&](auto zero) {
            detail::LoadFloats<decltype(zero)>(data_, strip, values);
          })) {
        return;
      }
    }
    T loaded[Width] = {};
    MEMPLAN_ROLLED
    for (int i = 0; i < Width; ++i) {
      detail::ShiftIn(loaded, i < strip.count
                                  ? Get<T>(strip.offset + i * strip.step)
                                  : T{0});
    }
    MEMPLAN_UNROLLED
    for (int i = 0; i < Width; ++i) values[i] = loaded[i];
  }

  // The same, with `fallback` for each element of an absent operand.
  template <typename T, int Width>
  __device__ __forceinline__ void LoadOr(T fallback, Strip strip,
                                         T (&values)[Width]) const {
    if (present_) return Load(strip, values);
    MEMPLAN_UNROLLED
    for (int i = 0; i < Width; ++i) values[i] = fallback;
  }

  template <typename T, int Width>
  __device__ __forceinline__ void Store(Strip strip,
                                        const T (&values)[Width]) const {
    if constexpr (std::is_same_v<T, float> && Width == kPackWidth) {
      if (VisitNarrowFloat([&](auto zero) {
            detail::StoreFloats<decltype(zero)>(data_, strip, values);
          })) {
        return;
      }
    }
    T left[Width];
    MEMPLAN_UNROLLED
    for (int i = 0; i < Width; ++i) left[i] = values[i];
    MEMPLAN_ROLLED
    for (int i = 0; i < strip.count; ++i) {
      math::Store(dtype_, data_, strip.offset + i * strip.step, left[0]);
      detail::ShiftIn(left, T{0});
    }
  }

  // The most elements that CopyBits takes at once.
  int copy_width() const { return kWideBytes / bytes_; }

  // From an operand of the same type, which may be any.
  __device__ __forceinline__ void CopyBits(Strip to, const Elements& source,
                                           Strip from) const {
    struct Pair {
      uint64_t low;
      uint64_t high;
    };
    switch (bytes_) {
      case 1:
        return detail::MoveWords<uint8_t>(source.data_, from, data_, to);
      case 2:
        return detail::MoveWords<uint16_t>(source.data_, from, data_, to);
      case 4:
        return detail::MoveWords<uint32_t>(source.data_, from, data_, to);
      case 8:
        return detail::MoveWords<uint64_t>(source.data_, from, data_, to);
      default:
        return detail::MoveWords<Pair>(source.data_, from, data_, to);
    }
  }

 private:
  // False, without a visit, for the other types.
  template <typename Visitor>
  __device__ __forceinline__ bool VisitNarrowFloat(Visitor visit) const {
    if (dtype_ == DType::kBF16) {
      visit(math::BFloat16{});
    } else if (dtype_ == DType::kF32) {
      visit(float{});
    } else if (dtype_ == DType::kF16) {
      visit(math::Half{});
    } else {
      return false;
    }
    return true;
  }

  void* data_ = nullptr;
  DType dtype_ = DType::kF32;
  uint8_t bytes_ = 0;
  bool present_ = false;
};

}  // namespace memplan::cuda

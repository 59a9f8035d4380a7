// The types of elements.
#pragma once

#include <cstdint>
#include <string_view>

#include "schema/plan_generated.h"
#include "schema/table.h"

namespace memplan {

using fb::DType;

enum class DTypeKind : uint8_t {
  // Kernels compute with these two. Bool counts as an integer.
  kInteger,
  kFloat,
  // These are only sized and copied.
  kComplex,
  kStoredOnly,
};

struct DTypeTraits {
  DType dtype;
  const char* name;
  uint8_t bytes;
  DTypeKind kind;
};

inline constexpr DTypeTraits kDTypeTraits[] = {
    {DType::kBool, "bool", 1, DTypeKind::kInteger},
    {DType::kU8, "uint8", 1, DTypeKind::kInteger},
    {DType::kI8, "int8", 1, DTypeKind::kInteger},
    {DType::kI16, "int16", 2, DTypeKind::kInteger},
    {DType::kI32, "int32", 4, DTypeKind::kInteger},
    {DType::kI64, "int64", 8, DTypeKind::kInteger},
    {DType::kF16, "float16", 2, DTypeKind::kFloat},
    {DType::kBF16, "bfloat16", 2, DTypeKind::kFloat},
    {DType::kF32, "float32", 4, DTypeKind::kFloat},
    {DType::kF64, "float64", 8, DTypeKind::kFloat},
    {DType::kU16, "uint16", 2, DTypeKind::kStoredOnly},
    {DType::kU32, "uint32", 4, DTypeKind::kStoredOnly},
    {DType::kU64, "uint64", 8, DTypeKind::kStoredOnly},
    {DType::kComplex32, "complex32", 4, DTypeKind::kComplex},
    {DType::kComplex64, "complex64", 8, DTypeKind::kComplex},
    {DType::kComplex128, "complex128", 16, DTypeKind::kComplex},
    {DType::kF8E4M3FN, "float8_e4m3fn", 1, DTypeKind::kStoredOnly},
    {DType::kF8E5M2, "float8_e5m2", 1, DTypeKind::kStoredOnly},
    {DType::kF8E4M3FNUZ, "float8_e4m3fnuz", 1, DTypeKind::kStoredOnly},
    {DType::kF8E5M2FNUZ, "float8_e5m2fnuz", 1, DTypeKind::kStoredOnly},
    {DType::kF8E8M0, "float8_e8m0fnu", 1, DTypeKind::kStoredOnly},
    {DType::kF4E2M1x2, "float4_e2m1fn_x2", 1, DTypeKind::kStoredOnly},
    {DType::kI4x2, "int4_x2", 1, DTypeKind::kStoredOnly},
};
static_assert(CoversInOrder(kDTypeTraits, &DTypeTraits::dtype));

constexpr int64_t ElementBytes(DType dtype) {
  return LookUp<kDTypeTraits, &DTypeTraits::bytes>(dtype);
}

// As PyTorch spells it: "float32".
constexpr std::string_view DTypeName(DType dtype) {
  return LookUp<kDTypeTraits, &DTypeTraits::name>(dtype);
}

// False of an unknown type. It tests a bit, since device code calls it and
// cannot read the host's tables.
template <DTypeKind... Kinds>
constexpr bool IsOfKind(DType dtype) {
  constexpr uint32_t kMembers = [] {
    uint32_t bits = 0;
    for (const DTypeTraits& row : kDTypeTraits) {
      if (((row.kind == Kinds) || ...))
        bits |= 1U << static_cast<int>(row.dtype);
    }
    return bits;
  }();
  return IsKnown(dtype) && (kMembers >> static_cast<int>(dtype) & 1) != 0;
}

constexpr bool IsFloat(DType dtype) {
  return IsOfKind<DTypeKind::kFloat>(dtype);
}

constexpr bool IsComputeType(DType dtype) {
  return IsOfKind<DTypeKind::kInteger, DTypeKind::kFloat>(dtype);
}

// Whether it is a type in which quantised activations are stored.
constexpr bool IsNarrowInteger(DType dtype) {
  return dtype == DType::kI8 || dtype == DType::kU8 || dtype == DType::kI16;
}

// The type for sums and for a formula's intermediate results, in which 16-bit
// floats would overflow or lose most of their digits.
constexpr DType AccumulatorType(DType dtype) {
  return dtype == DType::kF64 ? dtype : DType::kF32;
}

}  // namespace memplan

#include "planner/import/onnx/type.h"

#include <algorithm>
#include <utility>

#include "planner/ir/refusal.h"

namespace memplan::onnx {
namespace {

constexpr int kStringCode = 8;

using enum DType;
using TypeCode = std::pair<int, DType>;
constexpr TypeCode kTypeCodes[] = {
    {1, kF32},         {2, kU8},          {3, kI8},          {4, kU16},
    {5, kI16},         {6, kI32},         {7, kI64},         {9, kBool},
    {10, kF16},        {11, kF64},        {12, kU32},        {13, kU64},
    {14, kComplex64},  {15, kComplex128}, {16, kBF16},       {17, kF8E4M3FN},
    {18, kF8E4M3FNUZ}, {19, kF8E5M2},     {20, kF8E5M2FNUZ}, {24, kF8E8M0}};

constexpr struct PackedType {
  int code;
  int bits;
  const char* name;
} kPackedTypes[] = {{21, 4, "uint4"},       {22, 4, "int4"},
                    {23, 4, "float4_e2m1"}, {25, 2, "uint2"},
                    {26, 2, "int2"},        {27, 6, "float6_e2m3"},
                    {28, 6, "float6_e3m2"}};

}  // namespace

Type::Type(DType dtype)
    : bits_(static_cast<int>(8 * ElementBytes(dtype))), dtype_(dtype) {
  const auto* row = std::ranges::find(kTypeCodes, dtype, &TypeCode::second);
  if (row == std::end(kTypeCodes)) Refuse("ONNX has no type {0}", name());
  code_ = row->first;
}

Type Type::FromCode(int64_t code) {
  for (const auto& [known, dtype] : kTypeCodes) {
    if (known == code) return dtype;
  }
  for (const PackedType& row : kPackedTypes) {
    if (row.code != code) continue;
    Type type = DType::kU8;
    type.code_ = row.code;
    type.bits_ = row.bits;
    return type;
  }
  if (code == kStringCode) {
    Refuse(
        "strings have no fixed size; cut the model so that it takes and gives "
        "numbers");
  }
  Refuse("element type {0} is unknown", code);
}

std::string Type::name() const {
  if (!packed()) return std::string(DTypeName(dtype_));
  return std::ranges::find(kPackedTypes, code_, &PackedType::code)->name;
}

}  // namespace memplan::onnx

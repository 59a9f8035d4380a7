#include "planner/import/onnx/type.h"

#include <algorithm>
#include <utility>

#include "planner/ir/refusal.h"

namespace memplan::onnx {
namespace {

constexpr int kStringCode = 8;

using TypeCode = std::pair<int, DType>;
constexpr TypeCode kTypeCodes[] = {
    {1, DType::kF32},         {2, DType::kU8},          {3, DType::kI8},
    {4, DType::kU16},         {5, DType::kI16},         {6, DType::kI32},
    {7, DType::kI64},         {9, DType::kBool},        {10, DType::kF16},
    {11, DType::kF64},        {12, DType::kU32},        {13, DType::kU64},
    {14, DType::kComplex64},  {15, DType::kComplex128}, {16, DType::kBF16},
    {17, DType::kF8E4M3FN},   {18, DType::kF8E4M3FNUZ}, {19, DType::kF8E5M2},
    {20, DType::kF8E5M2FNUZ}, {24, DType::kF8E8M0}};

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

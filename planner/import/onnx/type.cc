#include "planner/import/onnx/type.h"

#include "planner/ir/refusal.h"

namespace memplan::onnx {
namespace {

struct TypeFacts {
  int code;
  DType dtype;
  // These two only for a packed type.
  int bits = 0;
  std::string_view name;
};

constexpr int kStringCode = 8;

constexpr TypeFacts kTypes[] = {{1, DType::kF32},
                                {2, DType::kU8},
                                {3, DType::kI8},
                                {4, DType::kU16},
                                {5, DType::kI16},
                                {6, DType::kI32},
                                {7, DType::kI64},
                                {9, DType::kBool},
                                {10, DType::kF16},
                                {11, DType::kF64},
                                {12, DType::kU32},
                                {13, DType::kU64},
                                {14, DType::kComplex64},
                                {15, DType::kComplex128},
                                {16, DType::kBF16},
                                {17, DType::kF8E4M3FN},
                                {18, DType::kF8E4M3FNUZ},
                                {19, DType::kF8E5M2},
                                {20, DType::kF8E5M2FNUZ},
                                {21, DType::kU8, 4, "uint4"},
                                {22, DType::kU8, 4, "int4"},
                                {23, DType::kU8, 4, "float4_e2m1"},
                                {24, DType::kF8E8M0},
                                {25, DType::kU8, 2, "uint2"},
                                {26, DType::kU8, 2, "int2"},
                                {27, DType::kU8, 6, "float6_e2m3"},
                                {28, DType::kU8, 6, "float6_e3m2"}};

const TypeFacts& FactsOf(int64_t code) {
  for (const TypeFacts& facts : kTypes) {
    if (facts.code == code) return facts;
  }
  if (code == kStringCode) {
    Refuse(
        "strings have no fixed size; cut the model so that it takes and gives "
        "numbers");
  }
  Refuse("element type {0} is unknown", code);
}

}  // namespace

Type::Type(DType dtype) {
  for (const TypeFacts& facts : kTypes) {
    if (facts.dtype != dtype || facts.bits != 0) continue;
    code_ = facts.code;
    return;
  }
  Refuse("ONNX has no type {0}", std::string(DTypeName(dtype)));
}

Type Type::FromCode(int64_t code) {
  Type type;
  type.code_ = FactsOf(code).code;
  return type;
}

int Type::bits() const {
  const TypeFacts& facts = FactsOf(code_);
  return facts.bits != 0 ? facts.bits
                         : static_cast<int>(8 * ElementBytes(facts.dtype));
}

DType Type::dtype() const { return FactsOf(code_).dtype; }

std::string_view Type::name() const {
  return packed() ? FactsOf(code_).name : DTypeName(dtype());
}

}  // namespace memplan::onnx

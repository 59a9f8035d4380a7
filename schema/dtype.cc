#include "schema/dtype.h"

#include <iterator>

namespace memplan {
namespace {

struct Facts {
  std::string_view name;
  int64_t bytes;
};

// In the order of the enum.
constexpr Facts kFacts[] = {
    {"bool", 1},
    {"uint8", 1},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"complex32", 4},
    {"complex64", 8},
    {"complex128", 16},
    {"float8_e4m3fn", 1},
    {"float8_e5m2", 1},
    {"float8_e4m3fnuz", 1},
    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1},
    {"float4_e2m1fn_x2", 1},
};
static_assert(std::size(kFacts) == static_cast<size_t>(DType::MAX) + 1);

}  // namespace

int64_t ElementBytes(DType dtype) {
  return kFacts[static_cast<size_t>(dtype)].bytes;
}

std::string_view DTypeName(DType dtype) {
  return kFacts[static_cast<size_t>(dtype)].name;
}

}  // namespace memplan

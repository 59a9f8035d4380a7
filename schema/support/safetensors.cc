#include "schema/support/safetensors.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "llvm/Support/Endian.h"
#include "llvm/Support/JSON.h"
#include "schema/limits.h"
#include "schema/support/error.h"
#include "schema/weights_stamp.h"

namespace memplan {

std::string_view SafetensorsName(DType dtype) {
  constexpr std::pair<DType, std::string_view> kNames[] = {
      {DType::kBool, "BOOL"},
      {DType::kU8, "U8"},
      {DType::kI8, "I8"},
      {DType::kI16, "I16"},
      {DType::kI32, "I32"},
      {DType::kI64, "I64"},
      {DType::kF16, "F16"},
      {DType::kBF16, "BF16"},
      {DType::kF32, "F32"},
      {DType::kF64, "F64"},
      {DType::kU16, "U16"},
      {DType::kU32, "U32"},
      {DType::kU64, "U64"},
      {DType::kComplex64, "C64"},
      {DType::kF8E4M3FN, "F8_E4M3"},
      {DType::kF8E5M2, "F8_E5M2"}};
  for (const auto& [known, name] : kNames) {
    if (known == dtype) return name;
  }
  return {};
}

void SafetensorsHeader::Add(const std::string& name, DType dtype,
                            std::span<const int64_t> shape,
                            int64_t size_bytes) {
  const std::string_view type = SafetensorsName(dtype);
  if (type.empty()) shape = {&size_bytes, 1};
  entries_ +=
      Format(R"(,{0}:{{"dtype":"{1}","shape":{2},"data_offsets":[{3},{4}]})",
             llvm::json::Value(
                 llvm::json::isUTF8(name) ? name : llvm::json::fixUTF8(name)),
             std::string(type.empty() ? "U8" : type), FormatShape(shape),
             data_bytes_, data_bytes_ + size_bytes);
  data_bytes_ = std::min(data_bytes_ + size_bytes, 2 * kMaxBytes);
}

std::string SafetensorsHeader::Serialize(std::string_view stamp,
                                         int64_t alignment) const {
  std::string text(kWeightsLengthBytes, '\0');
  text.append(stamp).append(entries_).append("}");
  text.resize(RoundUp(std::ssize(text), alignment), ' ');
  llvm::support::endian::write64le(text.data(),
                                   text.size() - kWeightsLengthBytes);
  return text;
}

}  // namespace memplan

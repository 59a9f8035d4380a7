#include "planner/transform/fuse/numbers.h"

#include <cstring>
#include <string>

#include "llvm/ADT/APFloat.h"

namespace memplan::fuse {
namespace {

const llvm::fltSemantics& FormatOf(DType dtype) {
  if (dtype == DType::kF16) return llvm::APFloat::IEEEhalf();
  if (dtype == DType::kBF16) return llvm::APFloat::BFloat();
  return dtype == DType::kF32 ? llvm::APFloat::IEEEsingle()
                              : llvm::APFloat::IEEEdouble();
}

llvm::APFloat Converted(llvm::APFloat number, DType dtype) {
  bool inexact = false;
  number.convert(FormatOf(dtype), llvm::APFloat::rmNearestTiesToEven, &inexact);
  return number;
}

std::optional<double> IfSmall(int64_t integer, DType dtype) {
  const int64_t most = dtype == DType::kBool ? 1 : INT8_MAX;
  if (integer < 0 || integer > most) return std::nullopt;
  return static_cast<double>(integer);
}

}  // namespace

double RoundedTo(DType dtype, double number) {
  if (!IsFloat(dtype) || dtype == DType::kF64) return number;
  // Kernels reach the 16-bit types through f32.
  const llvm::APFloat single = Converted(llvm::APFloat(number), DType::kF32);
  return Converted(Converted(single, dtype), DType::kF64).convertToDouble();
}

std::optional<double> FilledNumber(const Node& fill) {
  const std::vector<fb::Literal>& literals = fill.attributes.literals;
  if (literals.size() != 1) return std::nullopt;
  const DType dtype = fill.tensor(FillOp::kY).dtype;
  return IsFloat(dtype) ? literals[0].real()
                        : IfSmall(literals[0].integer(), dtype);
}

std::optional<double> StoredNumber(const Storage& storage, const Tensor& x) {
  if (storage.space != Space::kWeight || !storage.contents ||
      storage.size_bytes() > 8 || !x.terms.empty() || !IsComputeType(x.dtype)) {
    return std::nullopt;
  }
  std::string bytes;
  const bool missing = llvm::errorToBool(
      storage.contents([&](std::string_view piece) { bytes += piece; }));
  if (missing || std::ssize(bytes) != storage.size_bytes()) return std::nullopt;
  const int64_t width = ElementBytes(x.dtype);
  uint64_t bits = 0;
  std::memcpy(&bits, bytes.data() + x.offset * width, width);
  if (!IsFloat(x.dtype)) return IfSmall(static_cast<int64_t>(bits), x.dtype);
  const llvm::APFloat number(FormatOf(x.dtype), llvm::APInt(8 * width, bits));
  return Converted(number, DType::kF64).convertToDouble();
}

}  // namespace memplan::fuse

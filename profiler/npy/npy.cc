#include "profiler/npy/npy.h"

#include <algorithm>
#include <bit>
#include <cassert>
#include <cmath>
#include <cstring>
#include <optional>
#include <string>

#include "profiler/npy/npy_header.h"
#include "schema/byte_runs.h"
#include "schema/error.h"
#include "schema/limits.h"

namespace memplan {
namespace {

static_assert(std::endian::native == std::endian::little);

// Of a non-empty array, whose size bounds them.
std::vector<int64_t> StridesInFile(const NpyHeader& header) {
  const size_t rank = header.shape.size();
  std::vector<int64_t> strides(rank);
  int64_t stride = 1;
  for (size_t i = 0; i < rank; ++i) {
    const size_t axis = header.fortran_order ? i : rank - 1 - i;
    strides[axis] = stride;
    stride *= header.shape[axis];
  }
  return strides;
}

void SwapByteOrder(Array& array) {
  const bool complex =
      array.dtype == DType::kComplex64 || array.dtype == DType::kComplex128;
  const int64_t width = ElementBytes(array.dtype) / (complex ? 2 : 1);
  for (auto at = array.bytes.begin(); at != array.bytes.end(); at += width) {
    std::reverse(at, at + width);
  }
}

template <typename From, typename Convert>
Array ConvertElements(const Array& array, DType dtype, Convert convert) {
  using To = decltype(convert(From{}));
  const size_t count = array.bytes.size() / sizeof(From);
  Array result{dtype, array.shape, std::vector<std::byte>(count * sizeof(To))};
  for (size_t i = 0; i < count; ++i) {
    From from;
    std::memcpy(&from, &array.bytes[i * sizeof(From)], sizeof(From));
    const To to = convert(from);
    std::memcpy(&result.bytes[i * sizeof(To)], &to, sizeof(To));
  }
  return result;
}

Array WidenBF16(const Array& array) {
  return ConvertElements<uint16_t>(
      array, DType::kF32, [](uint16_t bits) { return uint32_t{bits} << 16; });
}

}  // namespace

llvm::Expected<Array> ReadNpy(std::string_view file) {
  MEMPLAN_ASSIGN_OR_RETURN(const NpyHeader header, ReadNpyHeader(file));
  const std::string what =
      Format("{0} {1}", DTypeName(header.dtype), FormatShape(header.shape));
  const int64_t width = ElementBytes(header.dtype);
  const std::optional<int64_t> count = CheckedElementCount(header.shape);
  if (!count || *count > kMaxBytes / width) {
    return BadInput("the size of {0} overflows; the header is damaged", what);
  }
  const size_t size_bytes = *count * width;
  if (header.data.size() != size_bytes) {
    return BadInput("{0} takes {1} bytes but the file holds {2}: {3}", what,
                    size_bytes, header.data.size(),
                    header.data.size() < size_bytes
                        ? "it is cut off; save the array again"
                        : "save one array to a file");
  }
  if (size_bytes == 0) return Array{header.dtype, header.shape, {}};

  const std::vector<int64_t> strides = StridesInFile(header);
  Array array =
      PackArray({header.dtype, header.shape, strides},
                reinterpret_cast<const std::byte*>(header.data.data()));
  if (header.big_endian) SwapByteOrder(array);
  if (array.dtype == DType::kBool) {
    // NumPy takes any other byte for true; kernels expect 1.
    for (std::byte& byte : array.bytes) byte = std::min(byte, std::byte{1});
  }
  return array;
}

llvm::Error WriteNpy(const Array& array, llvm::raw_ostream& out) {
  if (array.dtype == DType::kBF16) return WriteNpy(WidenBF16(array), out);
  MEMPLAN_ASSIGN_OR_RETURN(const std::string header,
                           FormatNpyHeader(array.dtype, array.shape));
  out << header;
  out.write(reinterpret_cast<const char*>(array.bytes.data()),
            array.bytes.size());
  return llvm::Error::success();
}

Array PackArray(const Layout& layout, const std::byte* data) {
  Array array{layout.dtype, {layout.shape.begin(), layout.shape.end()}, {}};
  array.bytes.reserve(ElementCount(layout.shape) * ElementBytes(layout.dtype));
  ForEachByteRun(layout, [&](int64_t offset, int64_t size_bytes) {
    array.bytes.insert(array.bytes.end(), data + offset,
                       data + offset + size_bytes);
  });
  return array;
}

void UnpackArray(const Array& array, const Layout& layout, std::byte* data) {
  assert(array.dtype == layout.dtype &&
         std::ranges::equal(array.shape, layout.shape));
  const std::byte* next = array.bytes.data();
  ForEachByteRun(layout, [&](int64_t offset, int64_t size_bytes) {
    std::memcpy(data + offset, next, size_bytes);
    next += size_bytes;
  });
}

Array RoundToBF16(const Array& array) {
  assert(array.dtype == DType::kF32);
  return ConvertElements<float>(array, DType::kBF16, [](float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    // Rounding could carry a NaN into an infinity or a zero.
    if (std::isnan(value)) return static_cast<uint16_t>(bits >> 16 | 0x40);
    return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  });
}

}  // namespace memplan

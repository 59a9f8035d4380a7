#include "profiler/npy/npy.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <string>

#include "profiler/npy/npy_header.h"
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
  out << header << array.text();
  return llvm::Error::success();
}

}  // namespace memplan

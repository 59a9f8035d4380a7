// The part of a .npy file before its data.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "llvm/Support/Error.h"
#include "schema/dtype.h"

namespace memplan {

struct NpyHeader {
  DType dtype = DType::kF32;
  bool big_endian = false;
  bool fortran_order = false;
  // As written: the extents are not negative, but their product is unchecked.
  std::vector<int64_t> shape;
  // The rest of the file.
  std::string_view data;
};

llvm::Expected<NpyHeader> ReadNpyHeader(std::string_view file);

// Format 1.0, little-endian and in C order, byte for byte as NumPy writes it.
llvm::Expected<std::string> FormatNpyHeader(DType dtype,
                                            std::span<const int64_t> shape);

}  // namespace memplan

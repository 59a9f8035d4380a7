// NumPy's .npy files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"
#include "schema/layout.h"

namespace memplan {

// A tensor in host memory: little-endian, in C order.
struct Array {
  DType dtype = DType::kF32;
  std::vector<int64_t> shape;
  std::vector<std::byte> bytes;

  bool operator==(const Array&) const = default;
};

// Takes C or Fortran order and either byte order; `<V2` is bf16. It never
// unpickles. Errors do not name the file.
llvm::Expected<Array> ReadNpy(std::string_view file);

// Writes bf16 as f32. Fails, before writing, on another type that NumPy lacks.
llvm::Error WriteNpy(const Array& array, llvm::raw_ostream& out);

// Copy between an array and a strided view of its type and shape. `data` is the
// address of element [0, .., 0]; the layout's offset is ignored.
Array PackArray(const Layout& layout, const std::byte* data);
void UnpackArray(const Array& array, const Layout& layout, std::byte* data);

// An f32 array as bf16, rounded to nearest even.
Array RoundToBF16(const Array& array);

}  // namespace memplan

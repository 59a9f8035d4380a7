// NumPy's .npy files.
#pragma once

#include <string_view>

#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"
#include "runtime/session/array.h"

namespace memplan {

// Takes C or Fortran order and either byte order; `<V2` is bf16. It never
// unpickles. Errors do not name the file.
llvm::Expected<Array> ReadNpy(std::string_view file);

// Writes bf16 as f32. Fails, before writing, on another type that NumPy lacks.
llvm::Error WriteNpy(const Array& array, llvm::raw_ostream& out);

}  // namespace memplan

// The zip of associated files, such as labels, that may end a .tflite file.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "llvm/Support/Error.h"

namespace memplan::tflite {

// The last bytes of a file, which begin at `from`, as they must be to begin at
// `to`. Only a zip whose positions count from the file's start changes.
llvm::Expected<std::string> MoveWithZip(std::string_view bytes, size_t from,
                                        size_t to);

}  // namespace memplan::tflite

// Names for the files that memplan does not plan.
#pragma once

#include <optional>
#include <string>

#include "llvm/ADT/StringRef.h"

namespace memplan {

struct ForeignFile {
  // Such as "a GGUF model".
  const char* what = nullptr;
  // Null if there is none but to choose another file.
  const char* remedy = nullptr;
  // Whether its name alone marks it as a model or weights.
  bool is_model = true;
};

// By its first bytes alone.
std::optional<ForeignFile> ForeignByContents(llvm::StringRef bytes);

// `extension` is in lower case, with its dot.
std::optional<ForeignFile> ForeignByExtension(llvm::StringRef extension);

}  // namespace memplan

// How a reader gives up. Nearly every line of one reads something that a file
// may have wrong, so inside it errors are thrown; its entry point and
// `contents` return them as llvm::Error, and none escapes.
#pragma once

#include <stdexcept>
#include <utility>

#include "schema/support/error.h"

namespace memplan {

// The file or a flag is at fault.
class Refusal : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Values>
[[noreturn]] void Refuse(const char* format, Values&&... values) {
  throw Refusal(Format(format, std::forward<Values>(values)...));
}

// The operator is undefined for these shapes or constants, in any runtime. A
// branch is left out on this evidence, so a limit of memplan's own is a plain
// Refusal.
class Misfit : public Refusal {
 public:
  using Refusal::Refusal;
};

// The primitives cannot express this call of an operator, so it stays opaque.
class Unsupported : public std::exception {};

inline void Require(bool condition) {
  if (!condition) throw Unsupported();
}

}  // namespace memplan

// The error of a model whose dynamic dimensions have no value.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "llvm/Support/Error.h"

namespace memplan {

// The values least, least + step, ... up to most.
struct Progression {
  int64_t least = 1;
  int64_t step = 1;
  int64_t most = INT64_MAX;
};

struct OpenAxis {
  std::string name;    // "input_ids.1"
  std::string symbol;  // May be empty.
  // What the file's own ranges allow of each. Its operators may allow fewer.
  Progression extents;
  Progression symbol_values;
};

// Bad input, for all but a caller that chooses the values itself.
class UnboundDimensions
    : public llvm::ErrorInfo<UnboundDimensions, llvm::StringError> {
 public:
  // NOLINTNEXTLINE(readability-identifier-naming): LLVM looks for this name.
  static inline char ID = 0;

  UnboundDimensions(const std::string& message, std::vector<OpenAxis> axes)
      : ErrorInfo(message, std::make_error_code(std::errc::invalid_argument)),
        axes_(std::move(axes)) {}

  // Every input axis without a value. Several may have one symbol.
  const std::vector<OpenAxis>& axes() const { return axes_; }

 private:
  std::vector<OpenAxis> axes_;
};

}  // namespace memplan

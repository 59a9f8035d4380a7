// Makes a model's tensor arena as small as the options ask: by offsets, and
// then by rewriting the model. The format's host must have `replan`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "planner/driver/formats.h"
#include "planner/driver/options.h"

namespace memplan {

// A file that may have been written anew.
inline std::span<const std::byte> NewOrOld(
    const std::optional<std::string>& written,
    std::span<const std::byte> file) {
  return written ? std::as_bytes(std::span(*written)) : file;
}

struct FittedFile {
  // None if the old one is as good.
  std::optional<std::string> file;
  // Its own `file` is empty.
  RewrittenModel rewritten;
};

// Only a budget without `as_given` permits rewriting. If the limits cannot be
// met, the result is the smallest. No target's need grows, unless `at_any_size`
// or for a repair.
llvm::Expected<FittedFile> FitTensorArena(const InputFormat& format,
                                          std::span<const std::byte> file,
                                          const PlanOptions& options,
                                          int64_t alignment, bool at_any_size);

}  // namespace memplan

// What the fuzz targets share. FuzzX is one target's LLVMFuzzerTestOneInput and
// MutateX its LLVMFuzzerCustomMutator.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "llvm/Support/Error.h"
#include "runtime/core/plan.h"

namespace memplan::fuzz {

// A refusal is a right answer.
template <typename T>
bool Accepted(llvm::Expected<T>& result) {
  if (!result) llvm::consumeError(result.takeError());
  return static_cast<bool>(result);
}

inline std::string_view TextOf(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

inline std::span<const std::byte> BytesOf(const uint8_t* data, size_t size) {
  return std::as_bytes(std::span(data, size));
}

// Makes what `inspect` prints, and throws it away.
void ReportOn(const Plan& plan);

}  // namespace memplan::fuzz

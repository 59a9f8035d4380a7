// Which existing files an output may take the place of. Text and memplan's own
// files may go; a model, weights or other data may not.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "llvm/Support/Error.h"

namespace memplan {

// Some outputs may also replace an earlier one of their kind, and no other may.
enum class Product : uint8_t {
  kOther,
  kArray,
  kTrained,
  kApplied,
  // The caller knows that nothing is lost.
  kSameModel,
};

// Also refuses a new file that transformers would load in place of a checkpoint
// beside it.
llvm::Error RefuseLoss(const std::string& path, Product product);

// A host's model has no field for its writer, so `apply` notes the digest of
// what it wrote in an extended attribute.
void MarkAsApplied(const std::string& path, std::string_view contents);

}  // namespace memplan

// Pieces of the text from which a decoder's fingerprint is made.
#pragma once

#include <string>

#include "schema/support/error.h"

namespace memplan::models {

// Empty for the usual value, so that a new option leaves the fingerprints of
// the models without it as they are.
inline std::string Fact(const char* name, double value, double usual = 0) {
  return value == usual ? "" : Format(" {0}={1:e9}", name, value);
}

}  // namespace memplan::models

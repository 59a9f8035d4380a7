#pragma once

#include <cstdint>

namespace memplan {

// Of a count that is not negative, and a positive `part`.
constexpr int64_t DivideUp(int64_t whole, int64_t part) {
  return whole / part + (whole % part != 0 ? 1 : 0);
}

}  // namespace memplan

#pragma once

#include <algorithm>
#include <chrono>

namespace memplan::comm {

inline double NowSeconds() {
  return std::chrono::duration<double>(
             std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

// Cut to a year, since the library's own arithmetic overflows on long waits.
inline std::chrono::duration<double> WaitOf(double seconds) {
  return std::chrono::duration<double>(std::min(seconds, 3e7));
}

}  // namespace memplan::comm

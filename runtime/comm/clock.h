#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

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

// Polls without sleeping, for at most so long.
template <typename Done>
void SpinUntil(const Done& done, double seconds) {
  const double deadline = NowSeconds() + seconds;
  while (!done() && NowSeconds() < deadline) std::this_thread::yield();
}

}  // namespace memplan::comm

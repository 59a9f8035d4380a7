#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <future>
#include <thread>
#include <vector>

namespace memplan {

// Calls `task` with each of 0 to count - 1, on the caller's thread and others.
// 0 threads is one for each core.
template <typename Task>
void InParallel(size_t count, unsigned threads, Task task) {
  if (threads == 0) threads = std::thread::hardware_concurrency();
  std::atomic<size_t> next = 0;
  const auto drain = [&] {
    for (size_t i = next++; i < count; i = next++) task(i);
  };
  std::vector<std::future<void>> others;
  while (others.size() + 1 < std::min<size_t>(threads, count)) {
    others.push_back(std::async(drain));
  }
  drain();
  for (std::future<void>& other : others) other.get();
}

}  // namespace memplan

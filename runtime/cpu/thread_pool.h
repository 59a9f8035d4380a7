// Threads that help their owner with one job at a time.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace memplan::cpu {

class ThreadPool {
 public:
  // `threads` counts the owner. There are fewer if the system has no more.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return static_cast<int>(helpers_.size()) + 1; }

  using Work = void (*)(void* job, int thread);

  // Calls `work` here, as thread 0, and on each helper that wakes before that
  // call returns. So a helper that has no core delays nobody. Allocates
  // nothing.
  void Run(Work work, void* job);

 private:
  void Help(int thread);
  void Announce();

  Work work_ = nullptr;
  void* job_ = nullptr;
  std::atomic<uint32_t> round_ = 0;
  // A helper reads the job only after it has counted itself and found it open.
  std::atomic<bool> open_ = false;
  std::atomic<int> inside_ = 0;
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> helpers_;
};

}  // namespace memplan::cpu

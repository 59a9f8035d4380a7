// What kernels run with: threads and the workspace.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <thread>
#include <vector>

namespace memplan::cpu {

// Threads that help their owner with one job at a time.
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

class Context {
 public:
  // Starts the threads.
  explicit Context(uint32_t threads);

  int all_threads() const { return pool_.threads(); }
  // Those that take part in the current step: the first so many.
  int threads() const { return threads_; }
  void set_threads(int threads) { threads_ = threads; }

  std::span<std::byte> workspace() const { return workspace_; }
  void set_workspace(std::span<std::byte> workspace) { workspace_ = workspace; }

  // Calls body(begin, end, thread) on ranges that partition [0, count). `cost`
  // is roughly the elements that one item touches; small jobs stay on the
  // calling thread. The ranges depend on these two numbers alone.
  template <typename Body>
  void ParallelFor(int64_t count, double cost, const Body& body) {
    Distribute(count, cost, &body,
               [](const void* erased, int64_t begin, int64_t end, int thread) {
                 (*static_cast<const Body*>(erased))(begin, end, thread);
               });
  }

 private:
  using Invoker = void (*)(const void* body, int64_t begin, int64_t end,
                           int thread);

  void Distribute(int64_t count, double cost, const void* body, Invoker invoke);

  // Each thread begins with a share of its own, and so finds in its cache what
  // it wrote in the last step. Then it helps with the others'.
  struct alignas(64) Share {
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
  };

  ThreadPool pool_;
  int threads_ = pool_.threads();
  std::vector<Share> shares_;
  std::span<std::byte> workspace_;
};

}  // namespace memplan::cpu

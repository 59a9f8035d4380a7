// What kernels run with: threads and the workspace.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/cpu/thread_pool.h"

namespace memplan::cpu {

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

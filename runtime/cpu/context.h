// What kernels run with: threads and the workspace.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

namespace memplan::cpu {

class Context {
 public:
  // Starts the threads.
  explicit Context(uint32_t threads);

  int threads() const { return threads_; }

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

  // Returns call(), during which allocations are a library's and not ours.
  template <typename Callable>
  auto InLibrary(const Callable& call) {
    ++library_calls_;
    const auto result = call();
    --library_calls_;
    return result;
  }

  bool in_library() const { return library_calls_ > 0; }

 private:
  using Invoker = void (*)(const void* body, int64_t begin, int64_t end,
                           int thread);

  void Distribute(int64_t count, double cost, const void* body, Invoker invoke);

  int threads_;
  std::span<std::byte> workspace_;
  std::atomic<int> library_calls_ = 0;
};

}  // namespace memplan::cpu

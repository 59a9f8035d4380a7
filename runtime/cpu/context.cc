#include "runtime/cpu/context.h"

#include <algorithm>

#include "runtime/cpu/cores.h"

namespace memplan::cpu {
namespace {

// Elements' worth of work that repays handing it to another thread.
constexpr double kGrain = 16384;

// Pragmas alone serve this file: Clang's tools lack <omp.h> unless a second
// OpenMP runtime is installed.
int StartTeam(uint32_t threads) {
  UseCores(threads > 0 ? static_cast<int>(threads) : CoreShare());
  std::atomic<int> members = 0;
#pragma omp parallel
  ++members;
  return members;
}

}  // namespace

Context::Context(uint32_t threads) : threads_(StartTeam(threads)) {}

void Context::Distribute(int64_t count, double cost, const void* body,
                         Invoker invoke) {
  const auto grain =
      static_cast<int64_t>(std::max(1.0, kGrain / std::max(cost, 1.0)));
  std::atomic<int64_t> next = 0;
  const auto work = [&](int thread) {
    for (int64_t begin = 0; (begin = next.fetch_add(grain)) < count;) {
      invoke(body, begin, std::min(begin + grain, count), thread);
    }
  };
  // libgomp allocates a team whenever its size differs from the last one's, and
  // for every team of one. So the size is fixed and `if` is no clause.
  if (count <= grain || threads_ == 1) {
    work(0);
    return;
  }
  // oneDNN may still have left a team of another size behind.
  ++library_calls_;
  std::atomic<int> joined = 0;
#pragma omp parallel num_threads(threads_)
  {
#pragma omp master
    --library_calls_;
    work(joined++);
  }
}

}  // namespace memplan::cpu

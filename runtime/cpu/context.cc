#include "runtime/cpu/context.h"

#include <algorithm>
#include <atomic>

#include "runtime/cpu/cores.h"

namespace memplan::cpu {
namespace {

// Elements' worth of work that repays handing it to another thread.
constexpr double kGrain = 16384;

}  // namespace

Context::Context(uint32_t threads) : pool_(ThreadCount(threads)) {}

void Context::Distribute(int64_t count, double cost, const void* body,
                         Invoker invoke) {
  const auto grain =
      static_cast<int64_t>(std::max(1.0, kGrain / std::max(cost, 1.0)));
  std::atomic<int64_t> next = 0;
  auto work = [&](int thread) {
    for (int64_t begin = 0; (begin = next.fetch_add(grain)) < count;) {
      invoke(body, begin, std::min(begin + grain, count), thread);
    }
  };
  if (count <= grain || threads() == 1) return work(0);
  pool_.Run([](void* job,
               int thread) { (*static_cast<decltype(work)*>(job))(thread); },
            &work);
}

}  // namespace memplan::cpu

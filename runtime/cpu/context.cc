#include "runtime/cpu/context.h"

#include <algorithm>

#include "runtime/cpu/cores.h"

namespace memplan::cpu {
namespace {

// Elements' worth of work that repays handing it to another thread.
constexpr double kGrain = 16384;

}  // namespace

Context::Context(uint32_t threads)
    : pool_(ThreadCount(threads)), shares_(pool_.threads()) {}

void Context::Distribute(int64_t count, double cost, const void* body,
                         Invoker invoke) {
  const auto grain =
      static_cast<int64_t>(std::max(1.0, kGrain / std::max(cost, 1.0)));
  const int64_t ranges = (count + grain - 1) / grain;
  const auto invoke_range = [&](int64_t range, int thread) {
    invoke(body, range * grain, std::min((range + 1) * grain, count), thread);
  };
  if (ranges <= 1 || threads() == 1) {
    for (int64_t range = 0; range < ranges; ++range) invoke_range(range, 0);
    return;
  }
  int64_t begin = 0;
  for (int i = 0; i < threads(); ++i) {
    shares_[i].next.store(begin, std::memory_order_relaxed);
    shares_[i].end = begin += ranges / threads() + (i < ranges % threads());
  }
  auto work = [&](int thread) {
    if (thread >= threads()) return;
    for (int i = 0; i < threads(); ++i) {
      Share& share = shares_[(thread + i) % threads()];
      while (share.next < share.end) {
        const int64_t range = share.next++;
        if (range < share.end) invoke_range(range, thread);
      }
    }
  };
  pool_.Run([](void* job,
               int thread) { (*static_cast<decltype(work)*>(job))(thread); },
            &work);
}

}  // namespace memplan::cpu

#include "runtime/cpu/context.h"

#include <hwy/cache_control.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <system_error>
#include <thread>

#include "runtime/cpu/cpu_backend.h"

namespace memplan::cpu {
namespace {

// Elements' worth of work that repays handing it to another thread.
constexpr double kGrain = 16384;

constexpr uint32_t kMaxThreads = 1024;

std::atomic<uint32_t> sharing_ranks = 1;
std::atomic<uint32_t> sharing_processes = 1;

uint32_t CoresOfProcess() {
  if (const char* setting = std::getenv("OMP_NUM_THREADS")) {
    const int64_t count = std::strtoll(setting, nullptr, 10);
    if (count > 0) return std::min<int64_t>(count, kMaxThreads);
  }
  const uint32_t share =
      std::thread::hardware_concurrency() / sharing_processes;
  // Fewer than the host's if a launcher has bound this process.
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return share;
  return std::min<uint32_t>(CPU_COUNT(&allowed), share);
}

// `wanted`, up to 1,024. For 0, a rank's share of the cores.
int ThreadCount(uint32_t wanted) {
  if (wanted == 0) wanted = CoresOfProcess() / sharing_ranks;
  return static_cast<int>(std::clamp(wanted, 1U, kMaxThreads));
}

// Steps follow each other far sooner than a sleeping thread wakes.
template <typename T>
void AwaitChange(const std::atomic<T>& value, T old) {
  constexpr int kYields = 20;
  // On a busy machine, a yield gives the core away for milliseconds.
  constexpr int kPausesBetween = 2048;
  for (int i = 0; i < kYields; ++i) {
    for (int j = 0; j < kPausesBetween; ++j) {
      if (value != old) return;
      hwy::Pause();
    }
    std::this_thread::yield();
  }
  value.wait(old);
}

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

ThreadPool::ThreadPool(int threads) {
  for (int thread = 1; thread < threads; ++thread) {
    try {
      helpers_.emplace_back(&ThreadPool::Help, this, thread);
    } catch (const std::system_error&) {
      break;
    }
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  Announce();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::Announce() {
  ++round_;
  round_.notify_all();
}

void ThreadPool::Run(Work work, void* job) {
  work_ = work;
  job_ = job;
  open_ = true;
  Announce();
  work(job, 0);
  open_ = false;
  while (const int inside = inside_) AwaitChange(inside_, inside);
}

void ThreadPool::Help(int thread) {
  for (uint32_t seen = 0;;) {
    AwaitChange(round_, seen);
    seen = round_;
    if (stopping_) return;
    ++inside_;
    if (open_) work_(job_, thread);
    --inside_;
    inside_.notify_one();
  }
}

}  // namespace memplan::cpu

void memplan::ShareCores(uint32_t ranks_in_process,
                         uint32_t processes_on_host) {
  cpu::sharing_ranks = std::max(1U, ranks_in_process);
  cpu::sharing_processes = std::max(1U, processes_on_host);
}

#include "runtime/cpu/thread_pool.h"

#include <system_error>

namespace memplan::cpu {
namespace {

// Steps follow each other far sooner than a sleeping thread wakes.
template <typename T>
void AwaitChange(const std::atomic<T>& value, T old) {
  constexpr int kPolls = 1000;
  for (int poll = 0; poll < kPolls && value == old; ++poll) {
    std::this_thread::yield();
  }
  value.wait(old);
}

}  // namespace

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

#include "runtime/cpu/cores.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <thread>

namespace memplan {
namespace {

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

}  // namespace

void ShareCores(uint32_t ranks_in_process, uint32_t processes_on_host) {
  sharing_ranks = std::max(1U, ranks_in_process);
  sharing_processes = std::max(1U, processes_on_host);
}

int cpu::ThreadCount(uint32_t wanted) {
  if (wanted == 0) wanted = CoresOfProcess() / sharing_ranks;
  return static_cast<int>(std::clamp(wanted, 1U, kMaxThreads));
}

}  // namespace memplan

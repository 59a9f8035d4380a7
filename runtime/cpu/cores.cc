#include "runtime/cpu/cores.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <thread>

// Clang's tools lack <omp.h> unless a second OpenMP runtime is installed.
// NOLINTBEGIN(readability-identifier-naming,readability-redundant-declaration)
extern "C" int omp_get_max_threads() noexcept;
extern "C" void omp_set_num_threads(int) noexcept;
// NOLINTEND(readability-identifier-naming,readability-redundant-declaration)

namespace memplan {
namespace {

std::atomic<int> core_share = 0;

}  // namespace

void ShareCores(uint32_t ranks_in_process, uint32_t processes_on_host) {
  // Already fewer than the host's if a launcher has bound this process.
  static const auto allowed = static_cast<uint32_t>(omp_get_max_threads());
  if (ranks_in_process <= 1 && processes_on_host <= 1 && core_share == 0)
    return;
  uint32_t cores = allowed;
  if (processes_on_host > 1 && std::getenv("OMP_NUM_THREADS") == nullptr) {
    cores = std::min(cores,
                     std::thread::hardware_concurrency() / processes_on_host);
  }
  core_share =
      static_cast<int>(std::max(1U, cores / std::max(1U, ranks_in_process)));
}

namespace cpu {

int CoreShare() { return core_share; }

void UseCores(int count) {
  if (count > 0 && count != omp_get_max_threads()) omp_set_num_threads(count);
}

}  // namespace cpu
}  // namespace memplan

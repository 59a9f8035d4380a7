// How many threads a CPU backend takes when several ranks share a host.
#pragma once

#include <cstdint>

namespace memplan {

// Backends made from now on take one share of the cores. $OMP_NUM_THREADS, if
// it is set, is the number for a whole process.
void ShareCores(uint32_t ranks_in_process, uint32_t processes_on_host);

namespace cpu {

// Nothing to share gives 0.
int CoreShare();

// Sets the size of the calling thread's OpenMP teams, which are also oneDNN's.
// 0 leaves it alone.
void UseCores(int count);

}  // namespace cpu
}  // namespace memplan

// How many threads a CPU backend takes when several ranks share a host.
#pragma once

#include <cstdint>

namespace memplan {

// Backends made from now on take one share of the cores. $OMP_NUM_THREADS, if
// it is set, is the number for a whole process.
void ShareCores(uint32_t ranks_in_process, uint32_t processes_on_host);

namespace cpu {

// `wanted`, up to 1,024. For 0, a rank's share of the cores.
int ThreadCount(uint32_t wanted);

}  // namespace cpu
}  // namespace memplan

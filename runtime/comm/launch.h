// What a launcher, such as mpirun or srun, says about this process.
#pragma once

#include <cstdint>
#include <cstdlib>

namespace memplan {

struct LaunchInfo {
  uint32_t processes = 1;
  uint32_t rank = 0;
  // Among the processes on this host.
  uint32_t local_rank = 0;
  uint32_t local_processes = 1;
};

// Reads only the environment, so it can come before MPI and CUDA start.
inline LaunchInfo FindLaunch() {
  // Open MPI; Hydra, of MPICH; Slurm. The first two may run inside the last.
  constexpr const char* kVariables[][4] = {
      {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK",
       "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
      {"PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
      {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID",
       "SLURM_STEP_TASKS_PER_NODE"}};
  const auto number = [](const char* name) {
    return static_cast<uint32_t>(std::strtoul(std::getenv(name), nullptr, 10));
  };
  for (const auto& names : kVariables) {
    bool all_set = true;
    for (const char* name : names) all_set &= std::getenv(name) != nullptr;
    if (all_set) {
      return {number(names[0]), number(names[1]), number(names[2]),
              number(names[3])};
    }
  }
  return {};
}

}  // namespace memplan

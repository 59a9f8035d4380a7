#pragma once

// Marks the functions in this folder, which CPU and CUDA kernels share.
#ifdef __CUDACC__
#define MEMPLAN_HOST_DEVICE __host__ __device__
#else
#define MEMPLAN_HOST_DEVICE
#endif

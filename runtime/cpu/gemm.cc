#include "runtime/cpu/gemm.h"

#include "runtime/cpu/gemm_loops.h"

// An attribute cannot be a template's argument.
#define MEMPLAN_GEMM_KERNELS(lanes, vectors, attributes)                      \
  GemmKernels {                                                               \
    lanes,                                                                    \
        [](const float* values, int64_t row, const Panels& panels)            \
            __attribute__(attributes) {                                       \
              GemmLoops<lanes, vectors>::PackRow(values, row, panels);        \
            },                                                                \
        [](const float* const* columns, int64_t first, const Panels& panels)  \
            __attribute__(attributes) {                                       \
              GemmLoops<lanes, vectors>::PackColumns(columns, first, panels); \
            },                                                                \
        [](const PanelProduct& product) __attribute__(attributes) {           \
          GemmLoops<lanes, vectors>::Multiply(product);                       \
        },                                                                    \
        [](const float* x, const float* const* columns, int64_t count,        \
           float* sums) __attribute__(attributes) {                           \
          GemmLoops<lanes, vectors>::Dots(x, columns, count, sums);           \
        }                                                                     \
  }

namespace memplan::cpu {
namespace {

GemmKernels WidestKernels() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) {
    return MEMPLAN_GEMM_KERNELS(16, 4, (target("avx512f,fma")));
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return MEMPLAN_GEMM_KERNELS(8, 2, (target("avx2,fma")));
  }
#endif
  return MEMPLAN_GEMM_KERNELS(4, 2, ());
}

}  // namespace

const GemmKernels& Gemm() {
  static const GemmKernels kernels = WidestKernels();
  return kernels;
}

}  // namespace memplan::cpu

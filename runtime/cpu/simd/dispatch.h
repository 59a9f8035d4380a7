// Chooses among the versions of a function that Highway has compiled. Its own
// dispatch needs its shared library, which spends 5 ms on calibrating a timer
// whenever a process loads it.
#pragma once

#include <cstdint>

namespace memplan::cpu {

// Each includes the one before it.
enum class InstructionSet : uint8_t { kBaseline, kSse4, kAvx2, kAvx512 };

// The best that this processor has.
inline InstructionSet BestInstructionSet() {
#ifdef __x86_64__
#define MEMPLAN_HAS(feature) (__builtin_cpu_supports(feature) != 0)
  __builtin_cpu_init();
  // Highway lets the compiler use AES and PCLMUL too, which no loop here needs.
  if (!MEMPLAN_HAS("sse4.2")) return InstructionSet::kBaseline;
  if (!(MEMPLAN_HAS("avx2") && MEMPLAN_HAS("fma") && MEMPLAN_HAS("bmi2")))
    return InstructionSet::kSse4;
  return MEMPLAN_HAS("avx512vl") && MEMPLAN_HAS("avx512dq") &&
                 MEMPLAN_HAS("avx512bw")
             ? InstructionSet::kAvx512
             : InstructionSet::kAvx2;
#undef MEMPLAN_HAS
#else
  return InstructionSet::kBaseline;
#endif
}

// That, unless a test has lowered it while no step was running.
inline InstructionSet& InstructionSetInUse() {
  static InstructionSet set = BestInstructionSet();
  return set;
}

// Whether kernels use the instructions for bytes that only some processors of a
// set have. A test may clear it likewise.
inline bool& ExtensionsInUse() {
  static bool in_use = true;
  return in_use;
}

// A version is null if it was not compiled.
template <typename Function>
Function* Choose(Function* baseline, decltype(baseline) sse4,
                 decltype(baseline) avx2, decltype(baseline) avx512) {
  Function* const versions[] = {baseline, sse4, avx2, avx512};
  auto set = static_cast<int>(InstructionSetInUse());
  while (set > 0 && versions[set] == nullptr) --set;
  return versions[set];
}

}  // namespace memplan::cpu

#define MEMPLAN_DISPATCH(name)                                              \
  (*memplan::cpu::Choose(&HWY_STATIC_DISPATCH(name), HWY_CHOOSE_SSE4(name), \
                         HWY_CHOOSE_AVX2(name), HWY_CHOOSE_AVX3(name)))

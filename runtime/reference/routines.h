// The reference kernels as firmware links them: one by one, as its plan needs.
#pragma once

#include <cstdint>
#include <optional>

#include "runtime/core/backend.h"

// A row for each kernel: its function, its name in C, and what it takes on a
// Cortex-M4, in bytes, with all that it calls. The flash of a general one is
// beyond kGeneralFlashBytes. tests/edge gives the true figures of a row that
// says too little.
//
//   function, name, general, flash, stack, statics
#define MEMPLAN_ROUTINES(ROW)                                 \
  ROW(Move, move, false, 900, 272, 0)                         \
  ROW(FillInteger, fill_integer, false, 900, 272, 0)          \
  ROW(Lookup, lookup, false, 900, 352, 0)                     \
  ROW(ByteConv, byte_conv, false, 6800, 1680, 0)              \
  ROW(Depthwise, depthwise, false, 4700, 944, 0)              \
  ROW(IntegerConv, integer_conv, false, 4500, 944, 0)         \
  ROW(ByteSum, byte_sum, false, 1700, 496, 0)                 \
  ROW(Rescale, rescale, false, 4300, 368, 0)                  \
  ROW(IntegerPool, integer_pool, false, 3600, 672, 0)         \
  ROW(IntegerSoftmax, integer_softmax, false, 1400, 288, 0)   \
  ROW(Convert, convert, true, 100, 384, 0)                    \
  ROW(Fill, fill, true, 400, 352, 0)                          \
  ROW(Arithmetic, arithmetic, true, 5300, 704, 0)             \
  ROW(FloatFormula, float_formula, true, 17800, 992, 1088)    \
  ROW(DoubleFormula, double_formula, true, 31400, 1456, 1088) \
  ROW(IntegerFormula, integer_formula, true, 4600, 816, 0)    \
  ROW(Gather, gather, true, 500, 464, 0)                      \
  ROW(Scatter, scatter, true, 700, 480, 0)                    \
  ROW(CacheWrite, cache_write, true, 500, 512, 0)             \
  ROW(Reduce, reduce, true, 3700, 544, 1088)                  \
  ROW(Scan, scan, true, 1200, 512, 0)                         \
  ROW(TopK, top_k, true, 3200, 1056, 0)                       \
  ROW(Softmax, softmax, true, 5500, 672, 1088)                \
  ROW(Norm, norm, true, 3100, 528, 1088)                      \
  ROW(BatchNorm, batch_norm, true, 3100, 576, 1088)           \
  ROW(Matmul, matmul, true, 2700, 784, 0)                     \
  ROW(Attention, attention, true, 9500, 1200, 1088)           \
  ROW(Conv, conv, true, 3100, 1056, 0)                        \
  ROW(Pool, pool, true, 2300, 1056, 0)

namespace memplan::reference {

using Launcher = Status (*)(const Call& call);

struct Routine {
  Launcher launch;
  const char* name;
  // It takes elements of any type, and so links their conversions.
  bool general;
  int32_t flash_bytes;
  int32_t stack_bytes;
  // The C library's, for errno, which all kernels share.
  int32_t static_bytes;
};

// What runs a step. Both are null if it has nothing to do.
struct Choice {
  const Routine* kernel = nullptr;
  // Of a product's activation.
  const Routine* activation = nullptr;
};

// Nothing for a primitive that has no kernel. It reads no address, so the
// planner makes the same choice as a run.
std::optional<Choice> Choose(const Call& call);

// Either may be null.
Status Launch(const Call& call, Launcher kernel, Launcher activation);

}  // namespace memplan::reference

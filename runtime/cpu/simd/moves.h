// Vectorised casts and copies.
#pragma once

#include <cstdint>

#include "runtime/cpu/row.h"

namespace memplan::cpu {

struct MoveLoops {
  // The sheet's stride is 1, and the floats that are read have no gaps.
  void (*to_floats)(const Sheet& from, Size size, Sink<float> to);
  void (*from_floats)(const float* from, Size size, const Sheet& to);

  // The rest keep every bit, and so serve any type of four bytes.
  void (*every_other)(const float* from, int64_t count, float* to);
  void (*copy)(Source<float> from, Size size, Sink<float> to);
  // To every other element of each row, and none between.
  void (*spread)(Source<float> from, Size size, Sink<float> to);
  // Element (i, j) of `to` is from[i + j * stride]. The two do not overlap.
  void (*transpose)(const float* from, int64_t stride, Size size,
                    Sink<float> to);
  // The same for any type of one byte.
  void (*transpose_bytes)(const uint8_t* from, int64_t stride, Size size,
                          Sink<uint8_t> to);
};

// For this processor.
const MoveLoops& Moves();

}  // namespace memplan::cpu

// What each of XNNPACK's operators allocates, on each kind of processor.
#pragma once

#include <cstdint>

#include "planner/hosts/executorch/xnnpack_graph.h"

namespace memplan::pte::xnnpack {

// A kernel's share of a matrix product. Operands are padded to whole tiles.
struct Tile {
  int64_t rows = 1;
  int64_t width = 1;
  int64_t depth = 1;
};

// For each type, the largest tile among a family's kernels.
struct Processor {
  Tile f32;
  // For fewer channels than `f32` is wide.
  Tile narrow_f32;
  Tile f16;
  Tile int8;
  // For inputs that are quantised at run time.
  Tile dynamic8;
  Tile dynamic4;
  int64_t depthwise_channels = 16;
  bool widens_halves = true;
};

inline constexpr Processor kProcessors[] = {
    // x86-64 with AVX2.
    {{10, 16, 4}, {10, 8, 4}, {4, 16, 1}, {5, 8, 8}, {8, 8, 8}, {8, 8, 16}},
    // AVX-512.
    {{7, 32, 2},
     {7, 16, 1},
     {8, 32, 1},
     {7, 16, 8},
     {10, 64, 8},
     {14, 16, 16},
     32},
    // AMX.
    {{7, 32, 2},
     {7, 16, 1},
     {8, 32, 1},
     {16, 64, 4},
     {16, 64, 4},
     {16, 64, 16},
     32},
    // Arm64 without SME.
    {{8, 16, 4},
     {4, 2, 1},
     {6, 16, 1},
     {4, 16, 8},
     {16, 16, 32},
     {16, 16, 32},
     16,
     false},
};

// All but `scratch_bytes` are as malloc counts them.
struct OperatorMemory {
  int64_t packed_bytes = 0;
  // Its structures, and rows of zeros.
  int64_t own_bytes = 0;
  // Pointers to its input's pixels, from its first run on.
  int64_t pointer_bytes = 0;
  // In the workspace, while it runs.
  int64_t scratch_bytes = 0;
  // Freed once its weights are packed.
  int64_t loading_bytes = 0;
};

OperatorMemory MemoryOf(const Graph& graph, const Node& node,
                        const Processor& processor);

}  // namespace memplan::pte::xnnpack

// A peak's bytes, added up by kind, module, source line and likeness.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "profiler/report/peak.h"

namespace memplan {

// "layers.7.mlp" as "layers.*.mlp".
std::string FoldLayers(std::string_view module);

// Of the weights, the state and the bytes that are live at the peak.
struct KindShares {
  std::array<int64_t, kMemoryKinds> bytes = {};
  // Within the activations.
  int64_t input_bytes = 0;
  int64_t output_bytes = 0;

  int64_t& operator[](MemoryKind kind) {
    return bytes[static_cast<size_t>(kind)];
  }
  int64_t operator[](MemoryKind kind) const {
    return bytes[static_cast<size_t>(kind)];
  }
};

KindShares RollUpKinds(const Plan& plan, uint32_t rank, const Peak& peak);

// The same state in each layer: one kind and shape, and one name when folded.
struct StateGroup {
  std::string name;
  MemoryKind kind = MemoryKind::kState;
  std::string shape;
  int64_t count = 0;
  int64_t bytes = 0;
};

// The most bytes first.
std::vector<StateGroup> GroupState(const Plan& plan, uint32_t rank);

// A module with all that it contains. A buffer counts where it was made, and a
// weight or state where it is first used. A weight of which sibling modules use
// different parts counts in their parent.
struct ModuleShare {
  // Folded. Empty for what belongs to no module.
  std::string path;
  // The end of the path, after its parent's.
  std::string label;
  int depth = 0;
  // How many modules were folded into it.
  int64_t instances = 0;
  int64_t live_bytes = 0;
  int64_t weight_bytes = 0;
  int64_t state_bytes = 0;
};

// A tree, parents first and the most live bytes first among siblings. Empty if
// the model names no modules, or only one.
std::vector<ModuleShare> RollUpModules(const Plan& plan, uint32_t rank,
                                       const Peak& peak);

// Buffers of a peak that have something in common.
struct BufferGroup {
  // Indexes Peak::buffers: the largest.
  size_t first = 0;
  int64_t count = 0;
  int64_t bytes = 0;
};

// Each gives the most bytes first. The first two leave out buffers whose line
// or producer is unknown.
std::vector<BufferGroup> GroupByLine(const Peak& peak);
std::vector<BufferGroup> GroupByOperator(const Peak& peak);
// The same buffer in each layer: one shape, made and last used alike.
std::vector<BufferGroup> GroupAlike(const Peak& peak);

// One of the highest peaks of a rank, with its repeats folded into it.
struct LocalPeak {
  // The highest of its repeats.
  Level level;
  std::optional<StepInfo> step;
  // How often it occurs, as it does once in each layer.
  int64_t count = 1;
};

// A few, the highest first, which is the peak itself.
std::vector<LocalPeak> FindLocalPeaks(const Plan& plan, uint32_t rank,
                                      const Peak& peak);

}  // namespace memplan

// The planner's front door: options in, verified plan out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/driver/input_file.h"
#include "planner/emit/plan_writer.h"
#include "runtime/core/plan.h"

namespace memplan {

using fb::Algorithm;

struct PlanOptions {
  bool as_given = false;
  Algorithm algorithm = Algorithm::kAuto;
  // A power of two; by default 64 for a model and 1 for a buffer list.
  std::optional<int64_t> alignment;
  std::vector<DimBinding> dims;
  std::optional<int64_t> arena_budget;
  std::optional<int64_t> capacity;
  int64_t reserve = 0;
  bool weights_in_rom = false;
  // The caller will write the weights, so the plan names their contents.
  bool with_weights = false;
};

struct Planned {
  // `plan` points into these.
  std::unique_ptr<const std::vector<std::byte>> bytes;
  Plan plan;
  // The verifier's. Unless this is empty, the plan must not be used: a buffer
  // list's pinned offsets collide, or memplan has a bug.
  std::vector<std::string> findings;
  WeightsFile weights;
  // One for each program.
  std::vector<ArenaLayout> layouts;
};

// A graph as a reader left it, ready to be planned.
Graph Normalize(Graph graph);

// The job's graphs must be normalised.
llvm::Expected<Planned> PlanJob(const Job& job, const PlanOptions& options);

llvm::Expected<Planned> PlanBufferList(std::vector<Buffer> buffers,
                                       const PlanOptions& options);

// One buffer list, or one model for each rank. Errors name the file.
llvm::Expected<Planned> PlanFiles(std::span<const InputFile> files,
                                  const PlanOptions& options);

// Of what a list asks for, whatever its order and offsets.
uint64_t Fingerprint(std::span<const Buffer> buffers);

}  // namespace memplan

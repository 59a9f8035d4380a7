// The planner's front door: options in, verified plan out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/driver/input_file.h"
#include "planner/driver/options.h"
#include "planner/driver/parked_nodes.h"
#include "planner/emit/plan_writer.h"
#include "planner/import/list/buffer_list.h"
#include "planner/ir/port_scales.h"
#include "runtime/core/plan.h"

namespace memplan {

// The default for a graph on memplan's own runtime.
inline constexpr int64_t kModelAlignment = 64;

struct Planned {
  // `plan` points into these, or else into the file that held it.
  std::unique_ptr<const std::vector<std::byte>> bytes;
  Plan plan;
  // The verifier's. Unless this is empty, the plan must not be used: a buffer
  // list's pinned offsets collide, or memplan has a bug. Nor may it be if a
  // layout overflows its pools, which the summary's verdicts say.
  std::vector<std::string> findings;
  WeightsFile weights;
  // One for each program.
  std::vector<ArenaLayout> layouts;
  // The pools that a buffer list asked for.
  ListPools listed_pools;
  // What else the user should know.
  std::vector<std::string> notes;
  // Of the first entry point, where the model declares them.
  PortScales port_scales;

  llvm::StringRef file() const {
    return {reinterpret_cast<const char*>(bytes->data()), bytes->size()};
  }
};

// What verifying the offsets in a file has found.
struct Audit {
  // False if the file's host plans the model when it loads it.
  bool has_plan = true;
  // None if the faults are too gross to write the offsets down as a plan.
  std::optional<Planned> planned;
  std::vector<std::string> findings;
  std::vector<std::string> notes;
};

// A graph as a reader left it, ready to be planned.
Graph Normalize(Graph graph);

// Makes the same job with more of its values computed again. Any of its
// programs can take the place of the original.
using JobVariant = std::function<llvm::Expected<Job>()>;

// The jobs' graphs must be normalised. A variant is made only if a budget needs
// it; list the cheapest first. Fails as std::errc::not_supported if rewrites
// keep a repeated stretch (planner/ir/repeats.h) from repeating.
// `parked` is empty, or has what was taken from each program. So is `balanced`,
// or it bounds each one's arenas under balanced routing.
llvm::Expected<Planned> PlanJob(Job job, const PlanOptions& options,
                                std::span<const JobVariant> variants = {},
                                std::vector<ParkedNodes> parked = {},
                                std::span<const int64_t> balanced = {});

// The arenas that PlanJob would give each program, without making a plan.
llvm::Expected<std::vector<int64_t>> SizeArenas(
    Job job, const PlanOptions& options, std::span<const JobVariant> variants,
    std::vector<ParkedNodes> parked);

// One buffer list, one model for each rank, or models that share their host's
// arena. Errors name the file.
llvm::Expected<Planned> PlanFiles(std::span<const InputFile> files,
                                  const PlanOptions& options);

// Verifies the plan in a file whose format holds offsets. They must be
// multiples of `alignment`. The result borrows the file, and errors name it.
llvm::Expected<Audit> AuditFile(const InputFile& file,
                                std::optional<int64_t> alignment);

}  // namespace memplan

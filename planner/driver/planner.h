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
#include "planner/emit/plan_writer.h"
#include "planner/import/list/buffer_list.h"
#include "runtime/core/plan.h"

namespace memplan {

struct Planned {
  // `plan` points into these.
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

  llvm::StringRef file() const {
    return {reinterpret_cast<const char*>(bytes->data()), bytes->size()};
  }
};

// A graph as a reader left it, ready to be planned.
Graph Normalize(Graph graph);

// Makes the same job with more of its values computed again. Any of its
// programs can take the place of the original.
using JobVariant = std::function<llvm::Expected<Job>()>;

// The jobs' graphs must be normalised. A variant is made only if a budget needs
// it; list the cheapest first. Fails as std::errc::not_supported if rewrites
// keep a repeated stretch (planner/ir/repeats.h) from repeating.
llvm::Expected<Planned> PlanJob(const Job& job, const PlanOptions& options,
                                std::span<const JobVariant> variants = {});

// Without tiers in the options, those that the list names are used.
llvm::Expected<Planned> PlanBufferList(PooledList list, PlanOptions options);

// One buffer list, or one model for each rank. Errors name the file.
llvm::Expected<Planned> PlanFiles(std::span<const InputFile> files,
                                  const PlanOptions& options);

// Of what a list asks for, whatever its order and offsets.
uint64_t Fingerprint(std::span<const Buffer> buffers);

}  // namespace memplan

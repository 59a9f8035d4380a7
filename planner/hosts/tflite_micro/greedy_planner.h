// TFLite Micro's own planner: the clock by which it measures lifetimes, and
// the offsets that it chooses when it loads a model.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/hosts/tflite_micro/kernels.h"
#include "planner/hosts/tflite_micro/offline_plan.h"
#include "planner/import/tflite/model.h"
#include "planner/placement/problem.h"

namespace memplan::tflite {

// Tick 0 alone, before the model starts: the lifetime that the host gives to
// whatever its walk does not reach.
inline constexpr Lifetime kBeforeStart = {0, 1};

struct Tick {
  uint32_t subgraph = 0;
  // Nothing where the subgraph is entered.
  std::optional<uint32_t> op;
};

struct Timeline {
  // Tick 0 holds only a place. Tick 1 enters the first subgraph.
  std::vector<Tick> ticks;
  // By tensor.
  std::vector<Lifetime> tensors;
  // By subgraph and operator, from its first visit to the end of its last.
  // Empty for a subgraph that is never entered.
  std::vector<std::vector<Lifetime>> operators;
};

// Walks the first subgraph, and the others at each call.
llvm::Expected<Timeline> WalkModel(const Model& model);

struct Request {
  // Rounded up. 0 for a tensor that is not in the head.
  int64_t bytes = 0;
  Lifetime life = kBeforeStart;
  int64_t offset = kOnline;
};

// One for each tensor, given the plan's entries.
std::vector<Request> TensorRequests(const Model& model,
                                    const Timeline& timeline,
                                    std::span<const int32_t> offsets);

// Of the target's kernels. The host lists them after the tensors.
std::vector<Request> ScratchRequests(const Model& model,
                                     const Timeline& timeline, fb::Target);

// An error if there are too many for PlaceLikeHost.
llvm::Error CheckRequestCount(std::span<const Request> tensors,
                              std::span<const Request> scratch);

struct Head {
  // The requests, with an offset for each that has bytes.
  std::vector<Request> placed;
  int64_t bytes = 0;
};

// Offline requests stay. The others take the lowest gap that fits, largest
// first and of equal ones the last first. Quadratic.
Head PlaceLikeHost(std::vector<Request> tensors,
                   std::span<const Request> scratch = {});

}  // namespace memplan::tflite

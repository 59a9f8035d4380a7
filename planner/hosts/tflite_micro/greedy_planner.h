// The offsets that TFLite Micro chooses when it loads a model.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "planner/hosts/tflite_micro/offline_plan.h"
#include "planner/hosts/tflite_micro/timeline.h"
#include "planner/import/tflite/model.h"

namespace memplan::tflite {

inline constexpr int64_t kHostAlignment = 16;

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

// Of the reference kernels. The host lists them after the tensors.
std::vector<Request> ScratchRequests(const Model& model,
                                     const Timeline& timeline);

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

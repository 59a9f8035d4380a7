// Which results may share bytes with the inputs that they are computed from.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "planner/hosts/tflite_micro/greedy_planner.h"
#include "planner/import/tflite/model.h"

namespace memplan::tflite {

// An operator's result, and an input that nothing needs after that operator.
struct Handover {
  TensorIndex input = 0;
  TensorIndex result = 0;
  // None: the result may have the input's address and no other within it, on
  // every target. Otherwise it may overlap the input if it begins at least so
  // many bytes lower, on targets with reference kernels. The input then dies at
  // the tick of the result's birth.
  std::optional<int64_t> lead_bytes;
};

// In the order of the operators and their inputs.
std::vector<Handover> FindHandovers(const Model& model,
                                    const Timeline& timeline);

// Those with a lead that a plan uses and keeps to.
std::vector<Handover> OverlapsIn(const Model& model,
                                 std::span<const Handover> handovers,
                                 std::span<const int32_t> offsets);

// Whether the target's windows go through their results in order. CMSIS-NN's
// take several pixels or channels at a time, and borders first.
inline bool AllowsOverlaps(fb::Target target) {
  return target == fb::Target::kAmd64 || target == fb::Target::kMcu32;
}

}  // namespace memplan::tflite

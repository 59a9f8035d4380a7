// What is known of each fb::Target, in its order.
#pragma once

#include <cstddef>
#include <iterator>

#include "schema/plan_generated.h"

namespace memplan {

struct TargetTraits {
  // As --target takes it.
  const char* name;
  // Follows "memplan's runtime" in a verdict.
  const char* phrase;
  bool knows_workspace;
};

inline constexpr TargetTraits kTargets[] = {
    {"", "", false},
    {"cpu", " on the CPU", true},
    {"cortex-m4", " on a Cortex-M4, with its reference kernels", true},
    {"custom", " or any that applies these offsets, on any target", false}};
static_assert(std::size(kTargets) == static_cast<size_t>(fb::Target::MAX) + 1);

}  // namespace memplan

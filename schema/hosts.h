// What options, reports and headers know of the other runtimes. planner/hosts
// has the rest.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <span>

#include "schema/plan_generated.h"

namespace memplan {

struct HostTarget {
  // kNone for the only target of a host that has no others.
  fb::Target target = fb::Target::kNone;
  // Continues "This holds for" and the host's title.
  const char* holds_for = "";
};

inline constexpr HostTarget kTfliteMicroTargets[] = {
    {fb::Target::kAmd64, "on x86-64, with its reference kernels"},
    {fb::Target::kMcu32, "on a 32-bit processor, with its reference kernels"},
    {fb::Target::kCortexM4, "on a Cortex-M4, with CMSIS-NN"},
    {fb::Target::kCortexM55, "on a Cortex-M55, with CMSIS-NN for Helium"},
};

inline constexpr HostTarget kExecuTorchTargets[] = {
    {fb::Target::kNone, "on x86-64 with AVX2 or later, or Arm64 without SME"},
};

// They trade bytes with each other when the plan changes.
inline constexpr const char* kTfliteMicroHead[] = {"head", "scratch", "set_up"};

struct HostTraits {
  // In JSON.
  const char* name = "";
  // In sentences.
  const char* title = "";
  // What its whole need is called.
  const char* memory = "";
  std::span<const HostTarget> targets;
  // If not 0, its whole need is one array of the caller's, aligned so.
  // --arena-budget then bounds that array, and several models can share it.
  int64_t tensor_arena_alignment = 0;
  // If it names parts of the need, the gate also judges the rest, as the tail.
  std::span<const char* const> head_parts;
  // Continues "Measure", for memory whose size a file does not tell.
  const char* measure = "";
  const char* not_counted = "";

  bool has_tensor_arena() const { return tensor_arena_alignment > 0; }
};

// In the order of fb::Host. The first row is no host's.
inline constexpr HostTraits kHosts[] = {
    {.title = "another runtime", .memory = "memory"},
    {.name = "tflite-micro",
     .title = "TFLite Micro",
     .memory = "tensor arena",
     .targets = kTfliteMicroTargets,
     .tensor_arena_alignment = 16,
     .head_parts = kTfliteMicroHead,
     .measure = "the interpreter's arena_used_bytes() on the device",
     .not_counted = "code, stacks, and the interpreter and resolver objects"},
    {.name = "executorch",
     .title = "ExecuTorch",
     .memory = "heap",
     .targets = kExecuTorchTargets,
     .measure = "the process's peak heap while it loads and runs the model",
     .not_counted = "code and stacks"},
};
static_assert(std::size(kHosts) == static_cast<size_t>(fb::Host::MAX) + 1);

// One that a later release has added gets the first row.
constexpr const HostTraits& TraitsOf(fb::Host host) {
  const auto index = static_cast<size_t>(host);
  return kHosts[index < std::size(kHosts) ? index : 0];
}

}  // namespace memplan

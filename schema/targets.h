// What a plan can be made for: the targets, each a device with its kernels.
// All but their names are of memplan's runtime; hosts.h has the other runtimes.
#pragma once

#include <cstddef>
#include <iterator>

#include "schema/plan_generated.h"

namespace memplan {

// What cutting work into more steps costs, in the flops that its kernels would
// do in that time.
struct StepCosts {
  double step = 0;
  // For each step that reads it.
  double weight_byte = 0;
  double copied_byte = 0;
  // Its convolutions make so many channels in a vector.
  int64_t lanes = 1;
  // They gain from Winograd's method, if they are thick enough.
  bool winograd = false;
};

inline constexpr StepCosts kFirmwareCosts = {1000, 0.25, 0.5};
inline constexpr StepCosts kCpuCosts = {600'000, 8, 8, 16, true};
inline constexpr StepCosts kGpuCosts = {5e7, 10, 20};

// The rewrites for speed that a target's kernels gain from.
struct Speedups {
  // Dequantize, operator, quantize becomes an integer operator.
  bool integers = false;
  // Of pads, constants and batch norms.
  bool folding = false;
  // Of attention, norms and chains, and of a sum into a product's bias.
  bool fusion = false;
  // A product's addend and activation.
  bool epilogues = false;
  bool channels_last = false;
  bool stripes = false;
  bool packing = false;
  // Of integer convolutions alone, into the order that the firmware reads.
  bool integer_packing = false;
  bool winograd = false;
  StepCosts costs = kCpuCosts;
  // For a model that is made for microcontrollers, which a CPU stands in for.
  StepCosts edge_costs = kFirmwareCosts;
};

struct TargetTraits {
  // As --target takes it.
  const char* name = "";
  // Continues "This holds for memplan's runtime". Null if only hosts have it.
  const char* holds_for = nullptr;
  // What a report adds to its list of memory that is not counted.
  const char* not_counted = nullptr;
  bool knows_workspace = false;
  // It is the CPU backend, whose workspace depends on --target-threads.
  bool is_cpu = false;
  // It has no kernels that train or communicate.
  bool is_firmware = false;
  bool lacks_integer_conv = false;
  Speedups speedups = {};
};

// In the order of fb::Target.
inline constexpr TargetTraits kTargets[] = {
    {.holds_for = ""},
    {.name = "cpu",
     .holds_for = " on the CPU",
     .not_counted = "on a GPU, its context and its own workspace",
     .knows_workspace = true,
     .is_cpu = true,
     .speedups = {.integers = true,
                  .folding = true,
                  .fusion = true,
                  .epilogues = true,
                  .channels_last = true,
                  .stripes = true,
                  .packing = true,
                  .winograd = true}},
    {.name = "cortex-m4",
     .holds_for = " on a Cortex-M4, as `--firmware` writes it and "
                  "arm-none-eabi-gcc 12 builds it at -Os",
     .knows_workspace = true,
     .is_firmware = true,
     .speedups = {.integers = true,
                  .folding = true,
                  .fusion = true,
                  .epilogues = true,
                  .channels_last = true,
                  .integer_packing = true,
                  .costs = kFirmwareCosts}},
    {.name = "custom",
     .holds_for = " or any that applies these offsets, on any target"},
    {.name = "cuda",
     .holds_for = " on an NVIDIA GPU",
     .not_counted = "the GPU's context",
     .lacks_integer_conv = true,
     .speedups = {.folding = true,
                  .fusion = true,
                  .costs = kGpuCosts,
                  .edge_costs = kGpuCosts}},
    {.name = "x86-64"},
    {.name = "mcu32"},
    {.name = "cortex-m55"},
};
static_assert(std::size(kTargets) == static_cast<size_t>(fb::Target::MAX) + 1);

// One that a later release has added counts as fb::Target::kNone.
constexpr const TargetTraits& TraitsOf(fb::Target target) {
  const auto index = static_cast<size_t>(target);
  return kTargets[index < std::size(kTargets) ? index : 0];
}

}  // namespace memplan

#include "planner/driver/target.h"

#include <algorithm>

#include "llvm/ADT/SmallVector.h"
#include "runtime/cpu/cpu_backend.h"
#include "schema/support/error.h"
#include "schema/targets.h"

namespace memplan {
namespace {

const TargetTraits& TargetOf(const PlanOptions& options) {
  return TraitsOf(options.target.value_or(fb::Target::kCpu));
}

}  // namespace

llvm::Error CheckTarget(const Graph& graph, const PlanOptions& options) {
  const TargetTraits& target = TargetOf(options);
  if (!target.is_firmware) return llvm::Error::success();
  for (const EntryPoint& entry : graph.entry_points) {
    for (const Node& node : entry.nodes) {
      if (!IsBackward(node.op) && !Communicates(node.op)) continue;
      return BadInput(
          "--target {0} has no kernel for {1}: the firmware neither "
          "trains nor communicates",
          target.name, graph.origins[Index(node.origin)].op);
    }
  }
  return llvm::Error::success();
}

llvm::Error RefuseTarget(const PlanOptions& options, const char* reason) {
  if (options.target.value_or(fb::Target::kCustom) == fb::Target::kCustom &&
      !options.target_threads)
    return llvm::Error::success();
  return BadInput(
      "--target and --target-threads are for memplan's runtime; {0}", reason);
}

Speedups SpeedupsFor(const Graph& graph, std::span<const fb::SettingT> settings,
                     const PlanOptions& options) {
  Speedups speedups = TargetOf(options).speedups;
  // What is built from a configuration has nothing to fold, and its training
  // step is written in fused primitives.
  const bool exported = settings.empty();
  if (graph.training)
    return {.fusion = speedups.fusion && exported,
            .costs = speedups.costs,
            .edge_costs = speedups.costs};
  speedups.folding &= exported;
  // Decoding takes dot products with each weight as it lies.
  speedups.packing &=
      std::ranges::none_of(settings, [](const fb::SettingT& setting) {
        return setting.name == "mode" && setting.value == "decode";
      });
  return speedups;
}

int64_t WorkspaceBytes(const Graph& graph, const PlanOptions& options) {
  if (!TargetOf(options).is_cpu) return 0;
  const uint32_t threads =
      options.target_threads.value_or(kDefaultTargetThreads);
  int64_t bytes = 0;
  flatbuffers::FlatBufferBuilder builder;
  for (const EntryPoint& entry : graph.entry_points) {
    for (const Node& node : entry.nodes) {
      if (!TakesCpuWorkspace(node.op)) continue;
      llvm::SmallVector<TensorRef, 12> operands;
      for (const Operand& operand : node.operands) {
        operands.push_back(
            {operand.present()
                 ? OperandLayout{operand.tensor.layout(), operand.access}
                 : OperandLayout{}});
      }
      builder.Clear();
      builder.Finish(fb::Attributes::Pack(builder, &node.attributes));
      const Call call{.op = node.op,
                      .attributes = flatbuffers::GetRoot<fb::Attributes>(
                          builder.GetBufferPointer()),
                      .operands = operands};
      bytes = std::max(bytes, CpuWorkspaceBytes(call, threads));
    }
  }
  return bytes;
}

void RecordTarget(const PlanOptions& options, fb::OptionsT& recorded) {
  recorded.target = options.target.value_or(fb::Target::kCpu);
  if (TargetOf(options).is_cpu) {
    recorded.target_threads =
        options.target_threads.value_or(kDefaultTargetThreads);
  }
}

}  // namespace memplan

#include "planner/driver/target.h"

#include <algorithm>

#include "llvm/ADT/SmallVector.h"
#include "runtime/core/plan.h"
#include "runtime/cpu/cpu_backend.h"
#include "runtime/session/footprint.h"
#include "schema/support/error.h"
#include "schema/targets.h"

namespace memplan {
namespace {

const TargetTraits& TargetOf(const PlanOptions& options) {
  return TraitsOf(options.target.value_or(fb::Target::kCpu));
}

// The calls have no addresses.
void ForEachCall(const Graph& graph, bool (*wanted)(Op),
                 llvm::function_ref<void(const Call&)> visit) {
  flatbuffers::FlatBufferBuilder builder;
  for (const EntryPoint& entry : graph.entry_points) {
    for (const Node& node : entry.nodes) {
      if (!wanted(node.op)) continue;
      llvm::SmallVector<TensorRef, 12> operands;
      for (const Operand& operand : node.operands) {
        operands.push_back(
            {operand.present()
                 ? OperandLayout{operand.tensor.layout(), operand.access}
                 : OperandLayout{}});
      }
      builder.Clear();
      builder.Finish(fb::Attributes::Pack(builder, &node.attributes));
      visit({.op = node.op,
             .attributes = flatbuffers::GetRoot<fb::Attributes>(
                 builder.GetBufferPointer()),
             .operands = operands});
    }
  }
}

int64_t RuntimeBytes(const Graph& graph, const PlanOptions& options) {
  Footprint footprint(
      {.arenas = std::max<int64_t>(std::ssize(options.pools), 1),
       .externals =
           std::ranges::count(graph.storages, Space::kCaller, &Storage::space),
       .variables = std::ssize(graph.variables),
       .alignment =
           std::max(options.alignment.value_or(0), kWidestElementBytes)});
  ForEachCall(
      graph, [](Op op) { return op != Op::kLoop; },
      [&](const Call& call) { footprint.Add(call); });
  return footprint.RamBytes();
}

}  // namespace

llvm::Error CheckTarget(const Graph& graph, const PlanOptions& options) {
  const TargetTraits& target = TargetOf(options);
  for (const EntryPoint& entry : graph.entry_points) {
    for (const Node& node : entry.nodes) {
      if (node.op == Op::kIntegerConv && target.lacks_integer_conv) {
        return BadInput(
            "--target {0} has no kernel for {1} on quantised values "
            "(integer_conv); plan it for --target cpu, or use the float model",
            target.name, graph.origins[Index(node.origin)].op);
      }
      if (!target.is_firmware) continue;
      if (IsBackward(node.op) || Communicates(node.op)) {
        return BadInput(
            "--target {0} has no kernel for {1}: the firmware neither "
            "trains nor communicates",
            target.name, graph.origins[Index(node.origin)].op);
      }
      if (node.op == Op::kRoutedMatmul || node.op == Op::kLinearAttention) {
        return BadInput(
            "--target {0} has no kernel for {1}, which '{2}' needs; plan it "
            "for --target cpu",
            target.name, std::string(OpName(node.op)),
            graph.origins[Index(node.origin)].name);
      }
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
  if (TargetOf(options).is_firmware) return RuntimeBytes(graph, options);
  if (!TargetOf(options).is_cpu) return 0;
  const uint32_t threads =
      options.target_threads.value_or(kDefaultTargetThreads);
  int64_t bytes = 0;
  ForEachCall(graph, TakesCpuWorkspace, [&](const Call& call) {
    bytes = std::max(bytes, CpuWorkspaceBytes(call, threads));
  });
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

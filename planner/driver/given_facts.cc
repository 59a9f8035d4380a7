#include "planner/driver/given_facts.h"

#include <algorithm>
#include <set>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringSet.h"
#include "schema/limits.h"

namespace memplan {
namespace {

void RecordSavedWeights(const std::vector<SavedWeight>& saved,
                        Scheduled& scheduled) {
  llvm::StringSet<> kept;
  for (const Storage& storage : scheduled.graph.storages) {
    if (storage.space == Space::kWeight || storage.space == Space::kState) {
      kept.insert(storage.name);
    }
  }
  int64_t total_bytes = 0;
  for (const SavedWeight& weight : saved) {
    const int64_t bytes =
        std::clamp<int64_t>(weight.size_bytes, 0, kMaxBytes - total_bytes);
    total_bytes += bytes;
    if (bytes > 0 && !kept.contains(weight.name)) {
      scheduled.layout.unread_weights.push_back({weight.name, bytes});
    }
  }
  scheduled.layout.stored_weight_bytes = total_bytes;
}

bool HasBufferRole(const Graph& graph, const Operand& operand,
                   BufferRole role) {
  return operand.present() &&
         graph.storage(operand.tensor.storage).role == role;
}

// Only the finished gradients meet the optimizer's buffers in a node. A whole
// layer's, or one micro-batch's, never do.
int64_t FinishedGradientBytes(const Graph& graph) {
  std::set<StorageId> counted;
  int64_t bytes = 0;
  for (const EntryPoint& entry : graph.entry_points) {
    for (const Node& node : entry.nodes) {
      if (llvm::none_of(node.operands, [&](const Operand& operand) {
            return HasBufferRole(graph, operand, BufferRole::kOptimizer);
          })) {
        continue;
      }
      for (const Operand& operand : node.operands) {
        if (HasBufferRole(graph, operand, BufferRole::kGradient) &&
            counted.insert(operand.tensor.storage).second) {
          bytes += graph.storage(operand.tensor.storage).size_bytes();
        }
      }
    }
  }
  return bytes;
}

// Whether it changes a parameter or a moment. A count of steps is neither.
bool AppliesUpdate(const Graph& graph, const Node& node) {
  return llvm::any_of(node.operands, [&](const Operand& operand) {
    if (!Writes(operand.access)) return false;
    const Storage& storage = graph.storage(operand.tensor.storage);
    return storage.space == Space::kState &&
           (storage.role == BufferRole::kParameter ||
            (storage.role == BufferRole::kOptimizer && IsFloat(storage.dtype)));
  });
}

// Whether it is more than a cast or an optimizer's arithmetic.
bool CanFindGradient(Op op) {
  return !IsControl(op) && op != Op::kCopy && op != Op::kFill &&
         op != Op::kElementwise && op != Op::kChain;
}

// The updates that the work on some gradient now follows.
std::vector<uint32_t> EarlyUpdates(const Graph& given, const Graph& planned) {
  // What the model itself puts off, as the sum of a tied embedding's gradients.
  std::set<OriginId> late;
  for (const EntryPoint& entry : given.entry_points) {
    bool updated = false;
    for (const Node& node : entry.nodes) {
      updated |= AppliesUpdate(given, node);
      if (updated) late.insert(node.origin);
    }
  }
  llvm::SetVector<uint32_t> sites;
  for (const EntryPoint& entry : planned.entry_points) {
    std::vector<uint32_t> updates;
    for (const Node& node : entry.nodes) {
      if (AppliesUpdate(planned, node)) updates.push_back(Index(node.origin));
      if (CanFindGradient(node.op) && !late.contains(node.origin)) {
        sites.insert(updates.begin(), updates.end());
        updates.clear();
      }
    }
  }
  return {sites.begin(), sites.end()};
}

}  // namespace

void RecordGivenFacts(const Graph& given, Scheduled& scheduled) {
  if (given.saved_weights) RecordSavedWeights(*given.saved_weights, scheduled);
  if (!given.training) return;
  scheduled.layout.gradient_bytes = FinishedGradientBytes(given);
  std::vector<uint32_t> sites = EarlyUpdates(given, scheduled.graph);
  if (sites.empty()) return;
  scheduled.layout.rewrites.push_back(
      {.kind = fb::RewriteKind::kEarlyUpdate, .sites = std::move(sites)});
}

}  // namespace memplan

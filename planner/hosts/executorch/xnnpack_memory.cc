#include "planner/hosts/executorch/xnnpack_memory.h"

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "llvm/ADT/STLExtras.h"
#include "planner/hosts/executorch/heap.h"
#include "planner/placement/problem.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan::pte::xnnpack {
namespace {

constexpr int64_t kWorkspaceAlignment = 64;

// A value, or an operator's scratch.
struct Request {
  int64_t bytes = 0;
  Lifetime live;
  int64_t offset = 0;
};

int64_t RoomFor(const Value& value) {
  const auto aligned = [](int64_t bytes) {
    return RoundUp(bytes, kWorkspaceAlignment);
  };
  const int64_t bytes = aligned(
      BytesOf(value.type, std::max(value.elements(), value.stored_elements)));
  if (value.type != Type::kDynamic8) return bytes;
  // Each token has a scale, a zero point and a sum.
  constexpr int64_t kSpareTokens = 15;
  const llvm::ArrayRef<int64_t> shape = value.shape;
  const int64_t tokens =
      kSpareTokens + CappedProduct(shape.drop_back(
                         std::min<size_t>(value.token_axes, shape.size())));
  return bytes + aligned(8 * tokens) + aligned(4 * tokens);
}

bool MayRunInPlace(Kind kind) {
  return kind == Kind::kUnary || kind == Kind::kClamp ||
         kind == Kind::kBinary || kind == Kind::kBound || kind == Kind::kCopy ||
         kind == Kind::kSoftmax || kind == Kind::kReshape;
}

// By value. A result lies on an operand of its size if each has one reader.
std::vector<Request> ValueRequests(const Graph& graph) {
  std::vector<Request> requests(graph.values.size());
  std::vector<int64_t> readers(graph.values.size());
  for (int64_t n = 0; n < std::ssize(graph.nodes); ++n) {
    for (const uint32_t input : graph.nodes[n].inputs) {
      if (std::exchange(requests[input].live.end, n + 1) <= n) ++readers[input];
    }
    for (const uint32_t output : graph.nodes[n].outputs) {
      const Value& value = graph.values[output];
      requests[output] = {value.in_workspace() ? RoomFor(value) : 0,
                          {n, n + 1}};
    }
  }
  const auto is_private = [&](uint32_t v) {
    return graph.values[v].in_workspace() && readers[v] == 1;
  };
  const auto bytes = [&](uint32_t v) {
    return BytesOf(graph.values[v].type, graph.values[v].elements());
  };
  // Backwards, so that a chain's first value comes to span all of it.
  for (const Node& node : llvm::reverse(graph.nodes)) {
    const uint32_t result = node.outputs[0];
    if (!MayRunInPlace(node.kind) || !is_private(result)) continue;
    const auto* const operand = llvm::find_if(node.inputs, [&](uint32_t v) {
      return is_private(v) && bytes(v) == bytes(result);
    });
    if (operand == node.inputs.end()) continue;
    requests[*operand].live.end = requests[result].live.end;
    requests[result].bytes = 0;
  }
  return requests;
}

// The largest first, each in the smallest gap that holds it. Quadratic.
llvm::Expected<int64_t> PlaceBestFit(std::vector<Request> requests,
                                     Budget& budget) {
  std::erase_if(requests, [](const Request& one) { return one.bytes == 0; });
  std::ranges::stable_sort(requests, std::greater(), &Request::bytes);
  // By offset.
  std::vector<Request> placed;
  int64_t height = 0;
  for (Request& request : requests) {
    MEMPLAN_RETURN_IF_ERROR(budget.Check(placed.size()));
    int64_t top = 0;
    int64_t best_gap = kMaxBytes;
    for (const Request& other : placed) {
      if (!other.live.Overlaps(request.live)) continue;
      const int64_t gap = other.offset - top;
      if (gap >= request.bytes && gap < best_gap) {
        best_gap = gap;
        request.offset = top;
      }
      top = std::max(top, other.offset + other.bytes);
    }
    if (best_gap == kMaxBytes) request.offset = top;
    height = std::max(height, request.offset + request.bytes);
    if (height >= kTooManyBytes) return BadInput("its sizes overflow");
    placed.insert(
        std::ranges::upper_bound(placed, request.offset, {}, &Request::offset),
        request);
  }
  return height;
}

llvm::Error CheckSizes(const DelegateMemory& memory) {
  if (std::max({memory.packed_bytes, memory.operator_bytes,
                memory.pointer_bytes, memory.loading_bytes}) < kTooManyBytes) {
    return llvm::Error::success();
  }
  return BadInput("its sizes overflow");
}

// What does not depend on the operators. `nodes` counts removed ones too.
llvm::Expected<DelegateMemory> TablesOf(const Graph& graph, int64_t nodes) {
  constexpr int64_t kDelegateBytes = 1024;
  constexpr int64_t kValueBytes = 176;
  // With the times that a build with profiling keeps.
  constexpr int64_t kNodeBytes = 352;
  // Of the graph that loading builds, whose arrays grow in steps.
  constexpr int64_t kDraftBytes = 256;
  constexpr int64_t kIdMapBytes = 112;
  // Headers, and the runtime in which a table is computed.
  constexpr int64_t kSpareBytes = 8 << 10;
  constexpr int64_t kPlanningBytes = 80;
  const auto grown = [](int64_t count) {
    return kDraftBytes * (count + std::clamp<int64_t>(count, 64, 512));
  };
  const int64_t values = std::ssize(graph.values);

  DelegateMemory memory{
      .operator_bytes = kDelegateBytes + HeapBlock(kValueBytes * values) +
                        HeapBlock(kNodeBytes * nodes),
      .loading_bytes =
          grown(values) + grown(nodes) + kIdMapBytes * values + kSpareBytes,
      .planning_bytes = HeapBlock(kPlanningBytes * (values + nodes))};
  for (const Value& value : graph.values) {
    if (value.float_scales > 0) {
      memory.loading_bytes += HeapBlock(2 * value.float_scales);
    }
    if (value.copied) {
      memory.packed_bytes +=
          AlignedHeapBlock(BytesOf(value.type, value.elements()));
    }
    MEMPLAN_RETURN_IF_ERROR(CheckSizes(memory));
  }
  return memory;
}

}  // namespace

llvm::Expected<DelegateMemory> MemoryOfDelegate(
    std::span<const std::byte> blob, std::span<const Shape> arguments,
    const Processor& processor, Budget& budget) {
  MEMPLAN_ASSIGN_OR_RETURN(Graph graph, ReadGraph(blob, budget));
  MEMPLAN_RETURN_IF_ERROR(budget.Check(
      200 * (graph.values.size() + graph.nodes.size() + graph.named.size())));

  MEMPLAN_RETURN_IF_ERROR(InferShapes(graph, arguments));
  const int64_t given_nodes = std::ssize(graph.nodes);
  MEMPLAN_RETURN_IF_ERROR(Fuse(graph, budget));
  const int64_t removed_nodes = given_nodes - std::ssize(graph.nodes);
  if (processor.widens_halves) WidenHalves(graph);
  MEMPLAN_ASSIGN_OR_RETURN(
      DelegateMemory memory,
      TablesOf(graph, removed_nodes + std::ssize(graph.nodes)));
  memory.named = std::move(graph.named);
  std::vector<Request> requests = ValueRequests(graph);
  const int64_t draft_bytes = memory.loading_bytes;
  for (int64_t n = 0; n < std::ssize(graph.nodes); ++n) {
    const OperatorMemory one = MemoryOf(graph, graph.nodes[n], processor);
    memory.packed_bytes += one.packed_bytes;
    memory.operator_bytes += one.own_bytes;
    memory.pointer_bytes += one.pointer_bytes;
    memory.loading_bytes =
        std::max(memory.loading_bytes, draft_bytes + one.loading_bytes);
    MEMPLAN_RETURN_IF_ERROR(CheckSizes(memory));
    requests.push_back(
        {RoundUp(one.scratch_bytes, kWorkspaceAlignment), {n, n + 1}});
  }
  MEMPLAN_ASSIGN_OR_RETURN(const int64_t height,
                           PlaceBestFit(std::move(requests), budget));
  if (height > 0) {
    memory.workspace_bytes = AlignedHeapBlock(height + kWorkspaceAlignment);
  }
  return memory;
}

}  // namespace memplan::pte::xnnpack

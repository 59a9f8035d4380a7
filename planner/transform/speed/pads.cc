// Folds padding into the convolution that reads it, if it has the value that
// the convolution pads with.
#include <algorithm>

#include "planner/transform/speed/handoffs.h"
#include "planner/transform/speed/speed.h"

namespace memplan::speed {
namespace {

bool FillsWith(const Node& node, int32_t value) {
  return node.op == Op::kFill && node.attributes.literals.size() == 1 &&
         node.attributes.literals[0].real() == value;
}

// The one copy among the writes of a storage, if the others put padding around
// it and none is in a region or on another stream than the reader.
std::optional<uint32_t> PaddedCopy(const std::vector<Node>& nodes,
                                   std::span<const Use> writes,
                                   uint32_t reader) {
  std::optional<uint32_t> copy;
  for (const Use& use : writes) {
    const Node& node = nodes[use.node];
    if (use.access != Access::kWrite || node.stream != nodes[reader].stream) {
      return std::nullopt;
    }
    if (node.op == Op::kCopy && !copy) {
      copy = use.node;
    } else if (!FillsWith(node, nodes[reader].attributes.padding) ||
               (copy && MayOverlap(node.tensor(FillOp::kY),
                                   nodes[*copy].tensor(CopyOp::kY)))) {
      return std::nullopt;
    }
  }
  if (!copy ||
      std::any_of(&nodes[writes.front().node], &nodes[reader],
                  [](const Node& node) { return IsControl(node.op); })) {
    return std::nullopt;
  }
  return copy;
}

// The convolution, reading what `copy` puts within its dense input.
std::optional<Node> WithOwnPads(Node conv, const Node& copy) {
  const Tensor padded = conv.tensor(ConvOp::kX);
  const Tensor& source = copy.tensor(CopyOp::kX);
  const Tensor& inner = copy.tensor(CopyOp::kY);
  if (source.dtype != padded.dtype || inner.dtype != padded.dtype ||
      inner.rank() != padded.rank() || !inner.terms.empty() ||
      !HaveEqualStrides(inner, padded) || inner.shape == padded.shape) {
    return std::nullopt;
  }
  const Dims& strides = padded.strides;
  for (size_t axis = 0; axis < padded.rank(); ++axis) {
    if (padded.shape[axis] > 1 && strides[axis] <= 0) return std::nullopt;
    const int64_t before =
        padded.shape[axis] == 1
            ? 0
            : inner.offset / strides[axis] % padded.shape[axis];
    const int64_t after = padded.shape[axis] - inner.shape[axis] - before;
    if (after < 0 || (axis < 2 && before + after > 0)) return std::nullopt;
    if (axis < 2) continue;
    conv.attributes.pads_before[axis - 2] += before;
    conv.attributes.pads_after[axis - 2] += after;
  }
  conv.operands[ConvOp::kX].tensor = source;
  if (HasEmptyOperand(conv) || !CanRun(conv)) return std::nullopt;
  return conv;
}

}  // namespace
}  // namespace memplan::speed

namespace memplan {

Rewritten FoldPads(Graph graph) {
  std::vector<OriginId> sites;
  for (EntryPoint& entry : graph.entry_points) {
    const UseLists uses(graph, entry);
    std::vector<bool> erased(entry.nodes.size());
    for (uint32_t i = 0; i < entry.nodes.size(); ++i) {
      Node& node = entry.nodes[i];
      if ((node.op != Op::kConv && node.op != Op::kIntegerConv) ||
          node.attributes.transposed)
        continue;
      const Tensor& x = node.tensor(ConvOp::kX);
      const std::span<const Use> all = uses.of(x.storage);
      if (!uses.IsPrivate(x.storage) || all.back().node != i ||
          !CoversStorage(graph, x) || HasEmptyOperand(node)) {
        continue;
      }
      const std::span<const Use> writes = all.first(all.size() - 1);
      const auto copy = speed::PaddedCopy(entry.nodes, writes, i);
      if (!copy ||
          uses.IsWrittenIn(entry.nodes[*copy].tensor(CopyOp::kX).storage, *copy,
                           i)) {
        continue;
      }
      std::optional<Node> conv = speed::WithOwnPads(node, entry.nodes[*copy]);
      if (!conv) continue;
      node = *std::move(conv);
      for (const Use& use : writes) erased[use.node] = true;
      sites.push_back(node.origin);
    }
    speed::EraseNodes(entry.nodes, erased);
  }
  return {std::move(graph), std::move(sites)};
}

}  // namespace memplan

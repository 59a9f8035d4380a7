#include "planner/parallel/streams.h"

#include <utility>
#include <vector>

#include "llvm/ADT/STLExtras.h"

namespace memplan {
namespace {

struct InFlight {
  uint32_t event = 0;
  // Its place in the new list.
  size_t position = 0;
};

bool MustFollow(const Node& node, const Node& transfer) {
  const uint32_t name = transfer.attributes.event;
  if (node.op == Op::kWait) return name != 0 && node.attributes.event == name;
  if (node.stream == transfer.stream && name == 0) return true;
  return llvm::any_of(node.operands, [&](const Operand& a) {
    return a.present() &&
           llvm::any_of(transfer.operands, [&](const Operand& b) {
             return a.tensor.storage == b.tensor.storage &&
                    (Writes(a.access) || Writes(b.access));
           });
  });
}

Node EventNode(Op op, uint32_t event, uint8_t stream, OriginId origin) {
  return {op, {.event = event}, {}, origin, stream};
}

void JoinEntry(EntryPoint& entry, uint32_t& events) {
  std::vector<Node> nodes;
  nodes.reserve(entry.nodes.size());
  std::vector<InFlight> flying;
  const auto join = [&](const InFlight& flight) {
    Node& transfer = nodes[flight.position];
    transfer.attributes.event = 0;
    Node wait = EventNode(Op::kWait, flight.event, 0, transfer.origin);
    for (const Operand& operand : transfer.operands)
      wait.operands.push_back(Read(operand.tensor));
    nodes.push_back(std::move(wait));
  };
  for (Node& node : entry.nodes) {
    for (const InFlight& flight : std::exchange(flying, {})) {
      if (MustFollow(node, nodes[flight.position])) {
        join(flight);
      } else {
        flying.push_back(flight);
      }
    }
    if (node.op == Op::kWait) continue;
    if (node.op == Op::kRecord) node.attributes.event = events++;
    const uint8_t stream = node.stream;
    const OriginId origin = node.origin;
    if (stream != 0) {
      nodes.push_back(EventNode(Op::kRecord, events, 0, origin));
      nodes.push_back(EventNode(Op::kWait, events++, stream, origin));
      flying.push_back({events, nodes.size()});
    }
    nodes.push_back(std::move(node));
    if (stream != 0)
      nodes.push_back(EventNode(Op::kRecord, events++, stream, origin));
  }
  llvm::for_each(flying, join);
  entry.nodes = std::move(nodes);
}

}  // namespace

Graph JoinStreams(Graph graph) {
  uint32_t events = 0;
  for (EntryPoint& entry : graph.entry_points) JoinEntry(entry, events);
  return graph;
}

}  // namespace memplan

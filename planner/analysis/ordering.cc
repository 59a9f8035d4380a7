#include "planner/analysis/ordering.h"

#include <algorithm>
#include <map>

namespace memplan {

std::vector<Nesting> FindNesting(const std::vector<Node>& nodes) {
  const int64_t count = std::ssize(nodes);
  // For a kLoop, kIf or kElse, the kElse or kEnd that ends its body.
  std::vector<int64_t> closers(count);
  std::vector<int64_t> begun;
  for (int64_t i = 0; i < count; ++i) {
    const Op op = nodes[i].op;
    if (op == Op::kElse || op == Op::kEnd) {
      closers[begun.back()] = i;
      begun.pop_back();
    }
    if (OpensRegion(op) || op == Op::kElse) begun.push_back(i);
  }

  std::vector<Nesting> nesting(count);
  std::vector<Nesting> open = {{.body = {0, count}}};
  for (int64_t i = 0; i < count; ++i) {
    const Op op = nodes[i].op;
    nesting[i] = open.back();
    nesting[i].horizon = std::max(nesting[i].horizon, i + 1);
    if (OpensRegion(op)) {
      const int64_t horizon = op == Op::kLoop ? closers[i] + 1 : 0;
      open.push_back({static_cast<uint32_t>(i),
                      {i + 1, closers[i]},
                      std::max(open.back().horizon, horizon),
                      open.size()});
    }
    if (op == Op::kElse) open.back().body = {i + 1, closers[i]};
    if (op == Op::kEnd) open.pop_back();
  }
  return nesting;
}

HappensBefore::HappensBefore(std::span<const Node> nodes)
    : node_count_(std::ssize(nodes)) {
  size_t streams = 1;
  for (const Node& node : nodes) {
    streams = std::max<size_t>(streams, node.stream + 1);
  }
  waits_.resize(streams);

  std::vector<Clock> clocks(streams, Clock(streams));
  std::map<uint32_t, Clock> events;
  for (int64_t position = 0; position < node_count_; ++position) {
    const Node& node = nodes[position];
    Clock& clock = clocks[node.stream];
    clock[node.stream] = position + 1;
    if (node.op == Op::kRecord) events[node.attributes.event] = clock;
    if (node.op != Op::kWait) continue;
    const Clock& recorded = events[node.attributes.event];
    for (size_t i = 0; i < recorded.size(); ++i) {
      clock[i] = std::max(clock[i], recorded[i]);
    }
    waits_[node.stream].push_back({position, clock});
  }
}

int64_t HappensBefore::FirstAfter(std::span<const int64_t> ends,
                                  size_t stream) const {
  int64_t first = 0;
  for (size_t source = 0; source < ends.size(); ++source) {
    if (source == stream || ends[source] == 0) continue;
    const auto found = std::ranges::partition_point(
        waits_[stream],
        [&](const Wait& wait) { return wait.clock[source] < ends[source]; });
    if (found == waits_[stream].end()) return node_count_;
    first = std::max(first, found->position);
  }
  return first;
}

}  // namespace memplan

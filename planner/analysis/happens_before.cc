#include "planner/analysis/happens_before.h"

#include <algorithm>
#include <map>

namespace memplan {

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

int64_t HappensBefore::FirstAfter(size_t source, int64_t position,
                                  size_t stream) const {
  if (source == stream) return position + 1;
  const auto found = std::ranges::partition_point(
      waits_[stream],
      [&](const Wait& wait) { return wait.clock[source] <= position; });
  return found == waits_[stream].end() ? node_count_ : found->position;
}

}  // namespace memplan

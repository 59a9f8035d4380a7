// Chooses the stretches to stream: for a limit on the live bytes, the quickest
// way through the nodes by dynamic programming, and the limit by bisection.
#include "planner/transform/stream/stream.h"

#include <numeric>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/footprint.h"
#include "planner/ir/visit.h"
#include "planner/transform/stream/stretches.h"
#include "planner/transform/stream/writer.h"

namespace memplan::stream {
namespace {

// Short stretches are tried first, in case the work runs out.
constexpr uint32_t kStretchLengths[] = {4, 16, 96};
// The search ends this close to the lowest limit, as a share of it.
constexpr int64_t kLimitPrecision = 128;
// Bounds the ways that are kept to each node.
constexpr size_t kMostWays = 6;

// Where a stretch's result ends up.
enum class Home : uint8_t {
  kOwn,
  // It takes its input's place, and stays or is then copied to its own.
  kTaken,
  kBorrowed,
};

struct Choice {
  RowStretch* stretch = nullptr;
  int64_t thickness = 1;
  Home home = Home::kOwn;
};

// A way to run the nodes before some node.
struct Way {
  double delay = 0;
  // A result that lies in a larger storage, and by how much.
  StorageId tenant{};
  int64_t spare_bytes = 0;
  // What it did last: a stretch, or else one node as it is.
  Choice last;
  size_t previous = 0;
};

class Chooser {
 public:
  Chooser(const Graph& graph, const EntryPoint& entry, int64_t alignment,
          const StepCosts& costs, double most_delay)
      : stretches_(graph, entry, alignment, costs),
        live_(LiveBytes(graph, entry, alignment)),
        live_apart_(LiveBytes(graph, entry, alignment, /*in_place=*/false)),
        most_delay_(most_delay * stretches_.total_time()) {
    for (uint32_t i = 0; i < stretches_.size(); ++i)
      can_stream_.push_back(stretches_.CanStream(i));
  }

  // The lowest that can be met, from `bytes` up.
  int64_t LowestLimit(int64_t bytes) {
    int64_t met = std::ranges::max(live_);
    for (const uint32_t length : kStretchLengths) {
      longest_ = length;
      if (met <= bytes) break;
      if (bytes > 0 && Meets(bytes)) met = bytes;
      int64_t missed = std::max({bytes, stretches_.waiting_bytes(0),
                                 stretches_.waiting_bytes(stretches_.size())});
      while (met - missed > std::max<int64_t>(met / kLimitPrecision, 1)) {
        // Low limits are the quickest to try.
        const int64_t middle = std::min(std::midpoint(missed, met),
                                        std::max(2 * missed, met / 16 + 1));
        (Meets(middle) ? met : missed) = middle;
      }
    }
    return std::max(met, bytes);
  }

  // In order, for a limit no lower than LowestLimit's.
  const std::vector<Choice>& QuickestWithin(int64_t limit) {
    longest_ = std::ranges::max(kStretchLengths);
    Meets(limit);
    return choices_;
  }

 private:
  // If it can be met within the delay, the choices are then those for it.
  bool Meets(int64_t limit) {
    limit_ = limit;
    const uint32_t size = stretches_.size();
    ways_.assign(size + 1, {});
    ways_[0].emplace_back();
    for (uint32_t node = 0; node < size; ++node) {
      for (size_t i = 0; i < ways_[node].size(); ++i) GoOn(node, i);
    }
    if (ways_[size].empty()) return false;
    choices_.clear();
    const Way* way = &*std::ranges::min_element(ways_[size], {}, &Way::delay);
    for (uint32_t node = size; node > 0;) {
      const RowStretch* const stretch = way->last.stretch;
      if (stretch != nullptr) choices_.push_back(way->last);
      node = stretch != nullptr ? stretch->begin : node - 1;
      way = &ways_[node][way->previous];
    }
    std::ranges::reverse(choices_);
    return true;
  }

  // A tenant does not fill its storage, so no step runs in place on it.
  int64_t LiveAt(uint32_t node, const Way& way) const {
    return way.spare_bytes > 0 && stretches_.EndOf(way.tenant) > node
               ? live_apart_[node] + way.spare_bytes
               : live_[node];
  }

  Way Arrived(uint32_t node, Way way) const {
    if (way.spare_bytes > 0 && stretches_.EndOf(way.tenant) <= node)
      way.spare_bytes = 0;
    return way;
  }

  bool IsWorthKeeping(uint32_t node, const Way& way) const {
    return way.delay <= most_delay_ &&
           llvm::none_of(ways_[node], [&](const Way& other) {
             return other.delay <= way.delay &&
                    other.spare_bytes <= way.spare_bytes;
           });
  }

  void Keep(uint32_t node, const Way& way) {
    std::vector<Way>& ways = ways_[node];
    std::erase_if(ways, [&](const Way& other) {
      return other.delay >= way.delay && other.spare_bytes >= way.spare_bytes;
    });
    if (ways.size() < kMostWays || way.spare_bytes == 0) ways.push_back(way);
  }

  // Tries a stretch only if each of its ends lies at a node over the limit, or
  // holds less than every place between it and such a node.
  void GoOn(uint32_t begin, size_t index) {
    const Way from = ways_[begin][index];
    if (LiveAt(begin, from) <= limit_) {
      const Way way = Arrived(
          begin + 1, {from.delay, from.tenant, from.spare_bytes, {}, index});
      if (IsWorthKeeping(begin + 1, way)) Keep(begin + 1, way);
    }
    const int64_t at_begin = stretches_.waiting_bytes(begin);
    // The least at any end since the latest node over the limit.
    std::optional<int64_t> least;
    for (uint32_t end = begin + 1;
         end <= std::min(stretches_.size(), begin + longest_) &&
         can_stream_[end - 1];
         ++end) {
      const int64_t at_end = stretches_.waiting_bytes(end);
      if (LiveAt(end - 1, from) > limit_) least = kMaxBytes;
      if (!least) {
        if (at_end <= at_begin && from.spare_bytes == 0) return;
        continue;
      }
      if (at_end >= *least || at_end > limit_) continue;
      least = at_end;
      RowStretch& stretch = stretches_.Describe(begin, end);
      if (at_begin +
              stretches_.LeastCostOf(stretch, stretch.thinnest).buffer_bytes >
          limit_) {
        return;
      }
      for (const Home home : {Home::kOwn, Home::kTaken, Home::kBorrowed})
        Try(stretch, home, from, index);
      // A longer one would need these buffers too.
      const auto thinnest = stretch.costs.find({stretch.thinnest, false});
      if (thinnest != stretch.costs.end() &&
          at_begin + thinnest->second.buffer_bytes > limit_)
        return;
    }
  }

  void Try(RowStretch& stretch, Home home, const Way& from, size_t index) {
    Way way = Arrived(stretch.end, from);
    way.previous = index;
    int64_t whole_bytes = stretch.whole_bytes + from.spare_bytes;
    const bool takes_over = home != Home::kOwn;
    if (takes_over) {
      if (!stretch.takeover) return;
      const auto [result, input] = *stretch.takeover;
      const int64_t place_bytes = stretches_.BytesOf(input) +
                                  (from.tenant == input ? from.spare_bytes : 0);
      const int64_t spare_bytes = place_bytes - stretches_.BytesOf(result);
      whole_bytes -= stretches_.BytesOf(result);
      if (home == Home::kBorrowed) {
        if (stretches_.waiting_bytes(stretch.end) + way.spare_bytes +
                place_bytes >
            limit_) {
          return;
        }
      } else if (spare_bytes > 0) {
        if (way.spare_bytes > 0) return;
        way.tenant = result;
        way.spare_bytes = spare_bytes;
      }
    }
    for (int64_t thickness = stretch.thickest;
         thickness >= stretch.thinnest && whole_bytes < limit_;
         thickness /= 2) {
      const int64_t room = limit_ - whole_bytes;
      PipelineCost cost = stretches_.LeastCostOf(stretch, thickness);
      way.delay = from.delay + cost.delay;
      if (!IsWorthKeeping(stretch.end, way)) return;
      if (cost.buffer_bytes > room) continue;
      cost = stretches_.CostOf(stretch, thickness, takes_over);
      if (cost.buffer_bytes > room) continue;
      way.delay = from.delay + cost.delay;
      way.last = {&stretch, thickness, home};
      if (IsWorthKeeping(stretch.end, way)) Keep(stretch.end, way);
      return;
    }
  }

  RowStretches stretches_;
  std::vector<int64_t> live_;
  std::vector<int64_t> live_apart_;
  std::vector<bool> can_stream_;
  double most_delay_;
  uint32_t longest_ = 0;
  int64_t limit_ = 0;
  std::vector<Choice> choices_;
  // By node, and then for the end.
  std::vector<std::vector<Way>> ways_;
};

class Streamer {
 public:
  explicit Streamer(const Graph& graph)
      : result_{graph}, origin_users_(CountOriginUsers(graph)) {}

  void Rewrite(size_t entry, const std::vector<Choice>& choices) {
    Graph& graph = result_.graph;
    std::vector<Node> old = std::exchange(graph.entry_points[entry].nodes, {});
    std::vector<Node>& nodes = graph.entry_points[entry].nodes;
    const Rows rows(graph, old);
    uint32_t done = 0;
    for (const auto [stretch, thickness, home] : choices) {
      std::move(&old[done], &old[stretch->begin], std::back_inserter(nodes));
      done = stretch->end;
      const auto members = llvm::MutableArrayRef<Node>(old).slice(
          stretch->begin, done - stretch->begin);
      SeparateOrigins(members, origin_users_, graph);
      for (const Node& node : members) result_.sites.push_back(node.origin);
      const auto [result, input] = stretch->takeover.value_or(Takeover{});
      const Pipeline pipeline(rows,
                              stretch->Spec(thickness, home != Home::kOwn));
      WritePipeline(rows, pipeline, graph, loops_, nodes);
      if (home == Home::kTaken) homes_[result] = Renamed(homes_, input);
      if (home == Home::kBorrowed)
        nodes.push_back(CopyOut(result, input, members.back()));
    }
    std::move(old.begin() + done, old.end(), std::back_inserter(nodes));
  }

  Rewritten Finish() && {
    ForEachTensor(result_.graph,
                  [&](Tensor& x) { x.storage = Renamed(homes_, x.storage); });
    return std::move(result_);
  }

 private:
  Node CopyOut(StorageId result, StorageId place, const Node& like) {
    const Storage& storage = result_.graph.storage(result);
    const Tensor y{result, storage.dtype, {ElementCount(storage.shape)}, {1}};
    Tensor x = y;
    x.storage = place;
    return {
        Op::kCopy, {}, {Read(x), Write(y)}, AddMoveOrigin(like, result_.graph)};
  }

  Rewritten result_;
  std::vector<int64_t> origin_users_;
  LoopRoller loops_{result_.graph};
  Renaming homes_;
};

}  // namespace
}  // namespace memplan::stream

namespace memplan {

Rewritten Stream(const Graph& graph, const Goal& goal, const StepCosts& costs,
                 double most_delay) {
  std::map<size_t, stream::Chooser> choosers;
  int64_t limit = goal.bytes;
  for (size_t i = 0; i < graph.entry_points.size(); ++i) {
    const EntryPoint& entry = graph.entry_points[i];
    if (!stream::HasWindows(entry.nodes)) continue;
    limit =
        choosers.try_emplace(i, graph, entry, goal.alignment, costs, most_delay)
            .first->second.LowestLimit(limit);
  }
  stream::Streamer streamer(graph);
  for (auto& [entry, chooser] : choosers) {
    streamer.Rewrite(entry, chooser.QuickestWithin(limit));
  }
  return std::move(streamer).Finish();
}

}  // namespace memplan

#include "planner/parallel/pipeline.h"

#include <algorithm>
#include <set>
#include <string>
#include <utility>

#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/STLExtras.h"
#include "planner/ir/repeats.h"

namespace memplan {
namespace {

struct Action {
  bool backward = false;
  int64_t microbatch = 0;
};

// The micro-batches whose passes a stage's graph has. Where a stretch repeats,
// it is from the forward pass of `first` up to that of `first` + `period`, and
// what follows it works on micro-batches `skipped()` further on.
struct StageSchedule {
  StageSchedule(const PipelineOptions& options, int64_t later_stages,
                bool repeats)
      : count(options.microbatches),
        ahead(options.schedule == PipelineSchedule::kGPipe
                  ? count
                  : std::min(later_stages, count)),
        first(ahead + 2),
        period(ahead + 1) {
    // The first two backward passes begin the sums, and the last one ends them.
    if (options.abridged) count = std::min(count, first + 1);
    if (repeats) rounds = std::max<int64_t>((count - 1 - first) / period, 1);
    count -= skipped();
  }

  int64_t skipped() const { return (rounds - 1) * period; }

  int64_t count;
  // How many forward passes come first. Each later one is followed by a
  // backward pass.
  int64_t ahead;
  int64_t first;
  int64_t period;
  int64_t rounds = 1;
};

// Where a placeholder lies in its unit, or in the unit's gradient.
struct MemberPlace {
  size_t unit = 0;
  int64_t begin = 0;
  bool gradient = false;
};

using MemberPlaces = llvm::DenseMap<uint32_t, MemberPlace>;

MemberPlaces PlacesOf(const Microbatch& microbatch) {
  MemberPlaces places;
  for (size_t unit = 0; unit < microbatch.units.size(); ++unit) {
    for (const FsdpUnit::Member& member : microbatch.units[unit].members) {
      const StorageId id = member.placeholder.storage;
      places[Index(id)] = {unit, member.begin, false};
      if (microbatch.units[unit].frozen) continue;
      places[Index(microbatch.gradients.at(id))] = {unit, member.begin, true};
    }
  }
  return places;
}

// When a pass reads each unit, and finishes its gradient.
struct UnitUses {
  UnitUses(const std::vector<Node>& nodes, const std::vector<FsdpUnit>& units,
           const MemberPlaces& places) {
    for (size_t at = 0; at < nodes.size(); ++at) {
      for (const Operand& operand : nodes[at].operands) {
        const auto found = places.find(Index(operand.tensor.storage));
        if (!operand.present() || found == places.end()) continue;
        const MemberPlace& place = found->second;
        if (place.gradient) {
          last_write[place.unit] = at;
          continue;
        }
        const std::string& module = units[place.unit].module;
        auto visit = std::ranges::find(visits, module, &Visit::module);
        if (visit == visits.end()) visit = visits.insert(visit, {module, at});
        if (!llvm::is_contained(visit->units, place.unit))
          visit->units.push_back(place.unit);
      }
    }
    // Only the last transfer of a stream overlaps the work that follows.
    for (Visit& visit : visits) {
      std::ranges::stable_sort(visit.units, {}, [&](size_t unit) {
        const Tensor& shard = units[unit].master;
        return shard.shape[0] * ElementBytes(shard.dtype);
      });
    }
  }

  struct Visit {
    std::string module;
    size_t first_read = 0;
    std::vector<size_t> units;
  };

  // The modules whose parameters it reads, in order.
  std::vector<Visit> visits;
  // Of each unit's gradient.
  std::map<size_t, size_t> last_write;
};

// Copies a micro-batch's passes in the schedule's order.
class PipelineWriter {
 public:
  PipelineWriter(RankBuilder& build, const Microbatch& microbatch,
                 ShardedUnits& units, const PipelineOptions& options,
                 const StageSchedule& schedule)
      : build_(build),
        options_(options),
        microbatch_(microbatch),
        places_(PlacesOf(microbatch)),
        forward_(microbatch.forward, microbatch.units, places_),
        backward_(microbatch.backward, microbatch.units, places_),
        units_(units),
        schedule_(schedule),
        copies_(schedule_.count) {
    if (schedule_.rounds == 1) return;
    round_ = build.graph().AddVariable(
        {"round", VariableKind::kCallScalar, schedule_.rounds});
    for (const Node& node : microbatch.backward) {
      for (const Operand& operand : node.operands) {
        if (operand.present()) of_backward_.insert(operand.tensor.storage);
      }
    }
  }

  void WritePasses() {
    std::optional<Action> last;
    const auto take = [&](Action next) {
      SendAndReceive(last, next);
      Replay(last.emplace(next));
    };
    for (int64_t i = 0; i < schedule_.count + schedule_.ahead; ++i) {
      if (i < schedule_.count) take({false, i});
      if (i >= schedule_.ahead) take({true, i - schedule_.ahead});
    }
    SendAndReceive(last, std::nullopt);
  }

 private:
  enum class Part : uint8_t { kBefore, kRepeated, kAfter };

  // Whether the micro-batch's storage would be live where the repeated stretch
  // ends. It then takes over that of the micro-batch a period earlier, which is
  // where the next round looks for it.
  bool OutlivesRound(int64_t index, StorageId id) const {
    if (part_ != Part::kRepeated) return false;
    const int64_t next = schedule_.first + schedule_.period;
    // The next one has only received its input.
    return index == next ||
           (index >= next - schedule_.ahead && of_backward_.contains(id));
  }

  // A micro-batch's number in the whole step.
  int64_t NumberOf(int64_t index) const {
    return index + (part_ == Part::kAfter ? schedule_.skipped() : 0);
  }

  // The tensor as a micro-batch has it.
  Tensor For(int64_t index, Tensor x) {
    const auto move_into = [&](const Tensor& whole, int64_t begin) {
      x.storage = whole.storage;
      x.offset += whole.offset + begin;
      return x;
    };
    const int64_t number = NumberOf(index);
    if (x.storage < microbatch_.first_storage) return x;
    if (const auto rows = microbatch_.rows.find(x.storage);
        rows != microbatch_.rows.end()) {
      const int64_t size =
          ElementCount(rows->second.shape) / options_.microbatches;
      if (part_ == Part::kRepeated)
        x.terms.push_back({round_, schedule_.period * size});
      return move_into(rows->second, number * size);
    }
    if (const auto found = places_.find(Index(x.storage));
        found != places_.end()) {
      const auto [unit, begin, gradient] = found->second;
      if (!gradient) return move_into(units_.Gather(unit), begin);
      if (!gradients_.contains(unit))
        gradients_[unit] = units_.NewGradient(unit);
      return move_into(gradients_[unit], begin);
    }
    Graph& graph = build_.graph();
    if (graph.storage(x.storage).space != Space::kArena) return x;
    const auto [copy, is_new] = copies_[index].try_emplace(
        Index(x.storage), static_cast<StorageId>(graph.storages.size()));
    if (is_new && OutlivesRound(index, x.storage)) {
      copy->second = copies_[index - schedule_.period].lookup(Index(x.storage));
    } else if (is_new) {
      graph.storages.push_back(Storage(graph.storage(x.storage)));
      if (options_.microbatches > 1)
        graph.storages.back().name += "@" + std::to_string(number);
    }
    x.storage = copy->second;
    return x;
  }

  // Sending and receiving in one step keeps neighbours from waiting for each
  // other. The event keeps reordering from mixing the passes, which would no
  // longer be the schedule that was asked for.
  void SendAndReceive(std::optional<Action> last, std::optional<Action> next) {
    std::vector<NodeWriter::Message> sent;
    std::vector<NodeWriter::Message> received;
    const Microbatch& m = microbatch_;
    if (last) {
      if (const auto& x = last->backward ? m.input_gradient : m.output) {
        sent.push_back({For(last->microbatch, *x), last->backward ? -1 : 1});
      }
    }
    std::string name = "end";
    Part next_part = part_;
    if (next) {
      if (schedule_.rounds > 1 && !next->backward) {
        if (next->microbatch == schedule_.first) next_part = Part::kRepeated;
        if (next->microbatch == schedule_.first + schedule_.period)
          next_part = Part::kAfter;
      }
      // Every round has the same origins.
      name = next->backward ? "B" : "F";
      if (part_ != Part::kRepeated && next_part != Part::kRepeated)
        name += std::to_string(NumberOf(next->microbatch));
      if (const auto& x = next->backward ? m.output_gradient : m.input) {
        received.push_back(
            {For(next->microbatch, *x), next->backward ? 1 : -1});
      }
    }
    build_.Enter("pipeline", "hand_over", name);
    build_.Exchange(build_.mesh.pp.communicator, sent, received);
    if (next_part == part_) return build_.Emit(Op::kRecord, {}, {});
    build_.Emit(Op::kRecord, RepeatMark(round_, schedule_.period), {});
    part_ = next_part;
    // A round keeps no unit for the next that it has gathered itself.
    last_visited_.reset();
  }

  void Replay(const Action& action) {
    const std::vector<Node>& nodes =
        action.backward ? microbatch_.backward : microbatch_.forward;
    const UnitUses& uses = action.backward ? backward_ : forward_;
    const std::vector<UnitUses::Visit>& visited = uses.visits;
    const bool is_last = action.microbatch + 1 == schedule_.count;
    const bool syncs = action.backward && (is_last || !options_.sync_last);
    const size_t ahead = units_.prefetch();
    // A unit that ends one pass and starts the next is not gathered twice.
    for (size_t unit = 0; unit < microbatch_.units.size() && stale_; ++unit) {
      const std::string& module = microbatch_.units[unit].module;
      if (module != last_visited_ || visited.empty() ||
          module != visited.front().module ||
          !llvm::is_contained(visited.front().units, unit)) {
        units_.Reshard(unit);
      }
    }
    std::map<size_t, size_t> finished_at;
    for (const auto& [unit, at] : uses.last_write) finished_at[at] = unit;
    size_t visits = 0;
    for (size_t at = 0; at < nodes.size(); ++at) {
      if (visits < visited.size() && visited[visits].first_read == at) {
        for (size_t i = visits; i <= visits + ahead && i < visited.size();
             ++i) {
          for (const size_t unit : visited[i].units) units_.Gather(unit);
        }
        ++visits;
      }
      Node node = nodes[at];
      for (Operand& operand : node.operands) {
        if (operand.present())
          operand.tensor = For(action.microbatch, std::move(operand.tensor));
      }
      build_.Append(std::move(node));
      if (const auto unit = finished_at.find(at); unit != finished_at.end()) {
        const FsdpUnit& done = microbatch_.units[unit->second];
        const bool has_replicas =
            done.shard(build_.mesh).size * done.dp(build_.mesh).size > 1;
        units_.AddGradient(unit->second,
                           gradients_.extract(unit->second).mapped(),
                           syncs && (has_replicas || is_last));
      }
    }
    units_.WaitForReduction();
    stale_ = options_.reshard || syncs;
    last_visited_.reset();
    if (!visited.empty()) last_visited_ = visited.back().module;
  }

  RankBuilder& build_;
  const PipelineOptions& options_;
  const Microbatch& microbatch_;
  MemberPlaces places_;
  UnitUses forward_;
  UnitUses backward_;
  ShardedUnits& units_;
  StageSchedule schedule_;
  Part part_ = Part::kBefore;
  VariableId round_{};
  // What a backward pass names. Only known if a stretch repeats.
  std::set<StorageId> of_backward_;
  // For each micro-batch, its own storages.
  std::vector<llvm::DenseMap<uint32_t, StorageId>> copies_;
  // Of the units that the current pass has begun and not finished.
  std::map<size_t, Tensor> gradients_;
  // Whether the next pass gathers the units again.
  bool stale_ = false;
  std::optional<std::string> last_visited_;
};

}  // namespace

void WritePipeline(RankBuilder& build, const Microbatch& microbatch,
                   ShardedUnits& units, const PipelineOptions& options,
                   int64_t stage, bool repeats) {
  const StageSchedule schedule(options, build.mesh.pp.size - stage - 1,
                               repeats);
  PipelineWriter(build, microbatch, units, options, schedule).WritePasses();
}

}  // namespace memplan

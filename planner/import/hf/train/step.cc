#include "planner/import/hf/train/step.h"

#include <algorithm>
#include <set>
#include <utility>

#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/STLExtras.h"
#include "planner/import/hf/sequence.h"
#include "planner/import/hf/train/adamw.h"
#include "planner/import/hf/train/loss.h"
#include "planner/import/hf/train/microbatch.h"
#include "planner/import/hf/train/sharding.h"
#include "planner/ir/repeats.h"

namespace memplan::hf {
namespace {

struct Action {
  bool backward = false;
  int64_t microbatch = 0;
};

// The micro-batches whose passes a stage's graph has. Where a stretch repeats,
// it is from the forward pass of `first` up to that of `first` + `period`, and
// what follows it works on micro-batches `skipped()` further on.
struct Timetable {
  Timetable(const Recipe& recipe, int64_t stage, bool repeats)
      : count(recipe.microbatches),
        ahead(recipe.schedule == PipelineSchedule::kGPipe
                  ? count
                  : std::min(recipe.pp - stage - 1, count)),
        first(ahead + 2),
        period(ahead + 1) {
    // The first two backward passes begin the sums, and the last one ends them.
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

std::vector<Action> ActionsOf(const Timetable& table) {
  const int64_t count = table.count;
  const int64_t ahead = table.ahead;
  std::vector<Action> actions;
  for (int64_t i = 0; i < count + ahead; ++i) {
    if (i < count) actions.push_back({false, i});
    if (i >= ahead) actions.push_back({true, i - ahead});
  }
  return actions;
}

// Where a stand-in lies in its unit, or in the unit's gradient.
struct MemberPlace {
  size_t unit = 0;
  int64_t begin = 0;
  bool gradient = false;
};

using MemberPlaces = llvm::DenseMap<uint32_t, MemberPlace>;

MemberPlaces PlacesOf(const Microbatch& microbatch) {
  MemberPlaces places;
  for (size_t unit = 0; unit < microbatch.units.size(); ++unit) {
    for (const Unit::Member& member : microbatch.units[unit].members) {
      const StorageId id = member.stand_in.storage;
      places[Index(id)] = {unit, member.begin, false};
      places[Index(microbatch.gradients.at(id))] = {unit, member.begin, true};
    }
  }
  return places;
}

// How a pass goes through the units.
struct Itinerary {
  Itinerary(const std::vector<Node>& nodes, const MemberPlaces& places) {
    for (size_t at = 0; at < nodes.size(); ++at) {
      for (const Operand& operand : nodes[at].operands) {
        const auto found = places.find(Index(operand.tensor.storage));
        if (!operand.present() || found == places.end()) continue;
        const MemberPlace& place = found->second;
        if (place.gradient) {
          last_write[place.unit] = at;
        } else if (!llvm::is_contained(units, place.unit)) {
          units.push_back(place.unit);
          first_read.push_back(at);
        }
      }
    }
  }

  // Those whose parameters it reads, in order, and where it starts to.
  std::vector<size_t> units;
  std::vector<size_t> first_read;
  // Of each unit's gradient.
  std::map<size_t, size_t> last_write;
};

// Copies a micro-batch's passes in the schedule's order.
class StepWriter {
 public:
  StepWriter(Pass& pass, const Microbatch& microbatch,
             std::optional<Tensor> ids, std::optional<Tensor> targets,
             bool repeats)
      : pass_(pass),
        recipe_(pass.recipe),
        microbatch_(microbatch),
        ids_(std::move(ids)),
        targets_(std::move(targets)),
        places_(PlacesOf(microbatch)),
        forward_(microbatch.forward, places_),
        backward_(microbatch.backward, places_),
        units_(pass, microbatch.units),
        table_(recipe_, pass.stage.index(), repeats),
        copies_(table_.count) {
    if (table_.rounds == 1) return;
    round_ = pass.graph().AddVariable(
        {"round", VariableKind::kCallScalar, table_.rounds});
    for (const Node& node : microbatch.backward) {
      for (const Operand& operand : node.operands) {
        if (operand.present()) of_backward_.insert(operand.tensor.storage);
      }
    }
  }

  ShardedUnits& units() { return units_; }

  void WritePasses() {
    const std::vector<Action> actions = ActionsOf(table_);
    for (size_t i = 0; i <= actions.size(); ++i) {
      const Action* const next = i < actions.size() ? &actions[i] : nullptr;
      HandOver(i > 0 ? &actions[i - 1] : nullptr, next);
      if (next != nullptr) Replay(*next);
    }
  }

 private:
  enum class Part : uint8_t { kBefore, kRepeated, kAfter };

  // Whether the micro-batch's storage would be live where the repeated stretch
  // ends. It then takes over that of the micro-batch a period earlier, which is
  // where the next round looks for it.
  bool OutlivesRound(int64_t index, StorageId id) const {
    if (part_ != Part::kRepeated) return false;
    const int64_t next = table_.first + table_.period;
    // The next one has only received its input.
    return index == next ||
           (index >= next - table_.ahead && of_backward_.contains(id));
  }

  // The tensor as a micro-batch has it.
  Tensor For(int64_t index, Tensor x) {
    const auto move_into = [&](const Tensor& whole, int64_t begin) {
      x.storage = whole.storage;
      x.offset += whole.offset + begin;
      return x;
    };
    const int64_t number =
        index + (part_ == Part::kAfter ? table_.skipped() : 0);
    const auto rows_of = [&](const Tensor& whole) {
      const int64_t size = recipe_.batch * pass_.tokens.local;
      if (part_ == Part::kRepeated) {
        x.terms.push_back({round_, table_.period * size});
      }
      return move_into(whole, number * size);
    };
    if (x.storage < microbatch_.first_storage) return x;
    if (ids_ && x.storage == microbatch_.ids->storage) return rows_of(*ids_);
    if (targets_ && x.storage == microbatch_.targets->storage)
      return rows_of(*targets_);
    if (const auto found = places_.find(Index(x.storage));
        found != places_.end()) {
      const auto [unit, begin, gradient] = found->second;
      if (!gradient) return move_into(units_.Gather(unit), begin);
      if (!gradients_.contains(unit))
        gradients_[unit] = units_.NewGradient(unit);
      return move_into(gradients_[unit], begin);
    }
    Graph& graph = pass_.graph();
    const auto [copy, is_new] = copies_[index].try_emplace(
        Index(x.storage), static_cast<StorageId>(graph.storages.size()));
    if (is_new && OutlivesRound(index, x.storage)) {
      copy->second = copies_[index - table_.period].lookup(Index(x.storage));
    } else if (is_new) {
      graph.storages.push_back(Storage(graph.storage(x.storage)));
      if (recipe_.microbatches > 1)
        graph.storages.back().name += "@" + std::to_string(number);
    }
    x.storage = copy->second;
    return x;
  }

  // Sending and receiving in one step keeps neighbours from waiting for each
  // other. The event keeps reordering from mixing the passes, which would no
  // longer be the schedule that was asked for.
  void HandOver(const Action* last, const Action* next) {
    std::vector<NodeWriter::Message> sent;
    std::vector<NodeWriter::Message> received;
    const Microbatch& m = microbatch_;
    if (last != nullptr) {
      if (const auto& x = last->backward ? m.input_gradient : m.output) {
        sent.push_back({For(last->microbatch, *x), last->backward ? -1 : 1});
      }
    }
    std::string name = "end";
    Part next_part = part_;
    if (next != nullptr) {
      if (table_.rounds > 1 && !next->backward) {
        if (next->microbatch == table_.first) next_part = Part::kRepeated;
        if (next->microbatch == table_.first + table_.period)
          next_part = Part::kAfter;
      }
      // Every round has the same origins.
      name = next->backward ? "B" : "F";
      if (part_ != Part::kRepeated && next_part != Part::kRepeated) {
        name += std::to_string(next->microbatch +
                               (part_ == Part::kAfter ? table_.skipped() : 0));
      }
      if (const auto& x = next->backward ? m.output_gradient : m.input) {
        received.push_back(
            {For(next->microbatch, *x), next->backward ? 1 : -1});
      }
    }
    pass_.Enter("pipeline", "hand_over", name);
    pass_.Exchange(pass_.mesh.pp.communicator, sent, received);
    if (next_part == part_) return pass_.Emit(Op::kRecord, {}, {});
    pass_.Emit(Op::kRecord, RepeatMark(round_, table_.period), {});
    part_ = next_part;
    // A round keeps no unit for the next that it has gathered itself.
    last_visited_.reset();
  }

  void Replay(const Action& action) {
    const std::vector<Node>& nodes =
        action.backward ? microbatch_.backward : microbatch_.forward;
    const Itinerary& itinerary = action.backward ? backward_ : forward_;
    const std::vector<size_t>& visited = itinerary.units;
    const bool is_last = action.microbatch + 1 == table_.count;
    const bool syncs = action.backward && (is_last || !recipe_.sync_last);
    const bool has_replicas = pass_.mesh.shard.size * pass_.mesh.dp.size > 1;
    const size_t ahead = pass_.mesh.shard.size > 1 ? recipe_.prefetch : 0;
    // A unit that ends one pass and starts the next is not gathered twice.
    for (size_t unit = 0; unit < microbatch_.units.size() && stale_; ++unit) {
      if (unit != last_visited_ || unit != visited.front()) units_.Forget(unit);
    }
    std::map<size_t, size_t> finished_at;
    for (const auto& [unit, at] : itinerary.last_write) finished_at[at] = unit;
    size_t visits = 0;
    for (size_t at = 0; at < nodes.size(); ++at) {
      if (visits < visited.size() && itinerary.first_read[visits] == at) {
        for (size_t i = visits; i <= visits + ahead && i < visited.size(); ++i)
          units_.Gather(visited[i]);
        ++visits;
      }
      Node node = nodes[at];
      for (Operand& operand : node.operands) {
        if (operand.present())
          operand.tensor = For(action.microbatch, std::move(operand.tensor));
      }
      pass_.Append(std::move(node));
      if (const auto unit = finished_at.find(at); unit != finished_at.end()) {
        units_.AddGradient(unit->second,
                           gradients_.extract(unit->second).mapped(),
                           syncs && (has_replicas || is_last));
      }
    }
    units_.Settle();
    stale_ = recipe_.reshard || syncs;
    last_visited_ = visited.back();
  }

  Pass& pass_;
  const Recipe& recipe_;
  const Microbatch& microbatch_;
  std::optional<Tensor> ids_;
  std::optional<Tensor> targets_;
  MemberPlaces places_;
  Itinerary forward_;
  Itinerary backward_;
  ShardedUnits units_;
  Timetable table_;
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
  std::optional<size_t> last_visited_;
};

}  // namespace

void WriteTraining(const std::shared_ptr<const Model>& model, int64_t index,
                   bool repeats, Graph& graph) {
  const Recipe& recipe = model->recipe;
  TrainedParameters parameters(model);
  Stage stage(*model, index, graph, parameters);
  EntryPoint entry{.name = "train"};
  Pass pass(stage, entry, SequenceTokens(recipe));
  std::optional<Tensor> ids;
  std::optional<Tensor> targets;
  if (stage.is_first()) ids = pass.AddInput("input_ids", SequenceSplit(recipe));
  const Tensor settings =
      pass.New("adamw", DType::kF64, {kAdamWSettings}, BufferRole::kOptimizer);
  entry.inputs.push_back({"adamw", Write(settings)});
  // Last, so that the job's inputs have one order with and without a pipeline.
  if (stage.is_last())
    targets = pass.AddInput("targets", SequenceSplit(recipe));

  const Tensor positions = SequencePositions(pass);
  StepValues shared{RotationAt(pass, positions)};
  if (targets) {
    pass.Enter("loss", "cross_entropy");
    targets = RealTargets(pass, *targets, positions);
    shared.target_weight = WeightOfTarget(pass, *targets);
    shared.loss = pass.ToTensor(0, MasterType(recipe));
  }
  const Microbatch microbatch = WriteMicrobatch(stage, parameters, shared);
  StepWriter step(pass, microbatch, ids, targets, repeats);
  step.WritePasses();

  if (targets) {
    pass.Enter("loss", "cross_entropy");
    entry.outputs.push_back({"loss", Read(SumOverTokens(pass, shared.loss))});
  }
  AdamW optimizer(pass, settings);
  for (size_t unit = 0; unit < microbatch.units.size(); ++unit) {
    optimizer.Update(microbatch.units[unit], step.units().FinalGradient(unit));
  }
  graph.training = true;
  graph.entry_points.push_back(std::move(entry));
  graph.entry_points.push_back(ParametersEntry(model->mesh, microbatch.units));
}

}  // namespace memplan::hf

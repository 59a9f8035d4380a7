#include "planner/hosts/executorch/reader.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/hosts/executorch/blocks.h"
#include "planner/hosts/executorch/dataflow.h"
#include "planner/hosts/executorch/executorch.h"
#include "planner/hosts/executorch/program.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan::pte {
namespace {

constexpr int64_t kDefaultAlignment = 16;
constexpr int64_t kLargestAlignment = 4096;

struct Analysis {
  Dataflow flow;
  Blocks groups;
};

// The state that more than one method may reach, and that so cannot move.
class SharedState {
 public:
  explicit SharedState(const std::vector<Analysis>& methods) {
    for (const Analysis& method : methods) {
      for (const Block& block : method.groups.blocks) {
        if (!block.is_state) continue;
        ++holders_[block.place];
        if (methods.size() > 1 && block.place.memory > 1) {
          arenas_.insert(block.place.memory);
        }
      }
    }
  }

  // The caller may give every method one buffer, of which each knows a part.
  bool FillsArena(uint32_t memory) const { return arenas_.contains(memory); }

  bool Holds(const Block& block) const {
    return FillsArena(block.place.memory) ||
           (block.is_state && holders_.at(block.place) > 1);
  }

 private:
  std::map<Place, int> holders_;
  std::set<uint32_t> arenas_;
};

// The file does not record it. A larger one than the default shows as padding
// that every offset and every arena's size keep to.
int64_t EvidentAlignment(const Program& program) {
  int64_t of_offsets = kLargestAlignment;
  int64_t of_sizes = kLargestAlignment;
  for (const Method& method : program.methods) {
    for (const Data& data : method.data) {
      if (!IsPlanned(data)) continue;
      const int64_t bytes = method.arena_bytes[data.place->memory];
      // Shared state is laid out apart, and without the slack.
      const int64_t of_arena =
          std::max(std::gcd(kLargestAlignment, bytes),
                   std::gcd(kLargestAlignment, bytes - method.slack_bytes));
      of_offsets = std::gcd(of_offsets, std::gcd(of_arena, data.place->begin));
      of_sizes =
          std::gcd(of_sizes, RoundUp(data.size_bytes, kDefaultAlignment));
    }
  }
  return of_offsets > of_sizes ? of_offsets : kDefaultAlignment;
}

class Builder {
 public:
  Builder(const Program& program, const SharedState& shared, PlannedFile& file)
      : program_(program),
        shared_(shared),
        file_(file),
        model_(file.model),
        weights_(program.weights.size()) {}

  void AddMethod(const Method& method, const Analysis& analysis) {
    first_arena_ = model_.arenas.size();
    for (uint32_t id = 1; id < method.arena_bytes.size(); ++id) {
      model_.arenas.push_back({Format("{0}.{1}", method.name, id),
                               method.arena_bytes[id], method.slack_bytes});
      file_.arenas.push_back(
          {id, method.arena_bytes_at + id * sizeof(int64_t)});
    }
    blocks_.clear();
    for (const Block& block : analysis.groups.blocks) {
      blocks_.push_back(AddBlock(method, block));
    }
    AddAllocations(method, analysis.groups);
    for (size_t i = first_arena_; i < model_.arenas.size(); ++i) AddSlack(i);
    AddUnplannedState(method);
    EntryPoint entry{.name = method.name};
    AddNodes(method, analysis, entry);
    AddPorts(method, analysis, entry);
    model_.graph.entry_points.push_back(std::move(entry));
  }

 private:
  uint32_t ArenaOf(const Place& place) const {
    return first_arena_ + place.memory - 1;
  }

  StorageId AddBlock(const Method& method, const Block& block) {
    const Data& leader = method.data[block.leader];
    const bool fixed = shared_.Holds(block);
    Storage storage{method.NameOf(block.leader),
                    block.is_state || fixed ? Space::kState : Space::kArena,
                    leader.dtype, leader.shape};
    if (block.place != *leader.place) {
      storage.dtype = DType::kU8;
      storage.shape = {block.place.size()};
    }
    return model_.AddStorage(
        std::move(storage),
        HostSlot{ArenaOf(block.place), block.place.begin, fixed});
  }

  // Only those that a step reads count.
  StorageId WeightStorage(uint32_t weight) {
    if (!weights_[weight]) {
      weights_[weight] = model_.AddStorage(program_.weights[weight]);
    }
    return *weights_[weight];
  }

  // The caller finds these buffers by name and supplies their memory.
  void AddUnplannedState(const Method& method) {
    for (const Data& data : method.data) {
      if (data.place || data.weight || data.name.empty()) continue;
      if (!unplanned_state_.insert(data.name).second) continue;
      model_.AddStorage({data.name, Space::kState, data.dtype, data.shape});
    }
  }

  void AddAllocations(const Method& method, const Blocks& groups) {
    for (uint32_t i = 0; i < method.data.size(); ++i) {
      const Data& data = method.data[i];
      if (!data.place) continue;
      const uint32_t arena = ArenaOf(*data.place);
      Allocation allocation{data.reference_at, data.place->begin,
                            data.size_bytes};
      if (groups.block_of[i]) {
        allocation.storage = blocks_[*groups.block_of[i]];
      } else if (data.place->end > model_.arenas[arena].host_bytes) {
        model_.findings.push_back(Format(
            "'{0}' ends at byte {1}, outside arena '{2}'", method.NameOf(i),
            data.place->end, model_.arenas[arena].name));
      }
      file_.arenas[arena].allocations.push_back(allocation);
    }
  }

  void AddSlack(size_t index) {
    HostArena& arena = model_.arenas[index];
    int64_t top = 0;
    int64_t largest_used = 0;
    int64_t largest = 0;
    for (const Allocation& allocation : file_.arenas[index].allocations) {
      largest = std::max(largest, allocation.size_bytes);
      if (!allocation.storage) continue;
      top = std::max(top, allocation.offset + allocation.size_bytes);
      largest_used = std::max(largest_used, allocation.size_bytes);
    }
    if (shared_.FillsArena(file_.arenas[index].memory_id)) {
      arena.slack_bytes = std::max<int64_t>(arena.host_bytes - top, 0);
    } else {
      // The host checks at load that even a tensor that nothing touches fits.
      arena.slack_bytes += RoundUp(largest - largest_used, model_.alignment);
    }
  }

  Operand Whole(StorageId id, Access access) const {
    return {model_.Whole(id), access};
  }

  bool InArena(StorageId id) const {
    return model_.graph.storage(id).space == Space::kArena;
  }

  void AddNodes(const Method& method, const Analysis& analysis,
                EntryPoint& entry) {
    const auto& [flow, groups] = analysis;
    const int64_t count = std::ssize(method.instructions);
    std::vector<std::map<StorageId, Access>> accesses(count);
    for (int64_t i = 0; i < count; ++i) {
      for (const Touch& touch : flow.touches[i]) {
        Access& access = accesses[i][blocks_[*groups.block_of[touch.data]]];
        if (access != Access::kUpdate) {
          access = touch.writes ? Access::kUpdate : Access::kRead;
        }
      }
    }
    // The steps are one flat list, so a loop's first and last stand in for it.
    for (size_t i = 0; i < blocks_.size(); ++i) {
      const Block& block = groups.blocks[i];
      if (!InArena(blocks_[i])) continue;
      if (block.last >= 1 && block.last <= count) {
        accesses[block.last - 1].try_emplace(blocks_[i], Access::kRead);
      }
      if (block.first >= 1 && block.first <= count) {
        accesses[block.first - 1][blocks_[i]] = Access::kWrite;
      }
    }
    for (int64_t i = 0; i < count; ++i) {
      const Instruction& instruction = method.instructions[i];
      for (const Mention& mention : instruction.mentions) {
        if (const auto weight = method.data[mention.data].weight) {
          accesses[i][WeightStorage(*weight)] = Access::kRead;
        }
      }
      for (const uint32_t blob : instruction.blobs) {
        accesses[i][WeightStorage(blob)] = Access::kRead;
      }
      Node& node = entry.nodes.emplace_back();
      node.attributes.kernel =
          instruction.origin.op.empty() ? "unnamed" : instruction.origin.op;
      node.origin = model_.graph.AddOrigin(instruction.origin);
      for (const auto& [id, access] : accesses[i]) {
        node.operands.push_back(Whole(id, access));
      }
    }
  }

  void AddPorts(const Method& method, const Analysis& analysis,
                EntryPoint& entry) {
    const auto& [flow, groups] = analysis;
    const auto port = [&](StorageId id, Access access) {
      return Port{model_.graph.storage(id).name, Whole(id, access)};
    };
    std::set<StorageId> taken;
    for (const uint32_t input : method.inputs) {
      if (!IsPlanned(method.data[input])) continue;
      const StorageId id = blocks_[*groups.block_of[input]];
      if (InArena(id) && taken.insert(id).second) {
        entry.inputs.push_back(port(id, Access::kWrite));
      }
    }
    std::set<StorageId> unlisted;
    for (const Touch& result : flow.results) {
      unlisted.insert(blocks_[*groups.block_of[result.data]]);
    }
    for (size_t i = 0; i < method.outputs.size(); ++i) {
      const Operand output = Output(method, analysis, i);
      if (output.present()) unlisted.erase(output.tensor.storage);
      entry.outputs.push_back({method.NameOf(method.outputs[i]), output});
    }
    // Changed inputs, and the arms' results of a cond, also last to the end.
    if (entry.nodes.empty()) return;
    std::vector<Operand>& last = entry.nodes.back().operands;
    for (const Operand& operand : last) unlisted.erase(operand.tensor.storage);
    for (const StorageId id : unlisted)
      last.push_back(Whole(id, Access::kRead));
  }

  // Absent if it has no one place: the caller supplies it, or a cond picks it.
  Operand Output(const Method& method, const Analysis& analysis,
                 size_t number) {
    const auto& [flow, groups] = analysis;
    const uint32_t output = method.outputs[number];
    const Data& data = method.data[output];
    if (data.weight) return Whole(WeightStorage(*data.weight), Access::kRead);
    const std::optional<uint32_t> holder = flow.output_holders[number];
    if (!holder) return {};
    const uint32_t block = *groups.block_of[*holder];
    const Place& whole = groups.blocks[block].place;
    const Data& placed =
        groups.block_of[output] == block ? data : method.data[*holder];
    const int64_t offset = placed.place->begin - whole.begin;
    const int64_t width = ElementBytes(data.dtype);
    if (offset % width != 0 || offset + data.size_bytes > whole.size())
      return {};
    return Read({blocks_[block], data.dtype, data.shape,
                 ContiguousStrides(data.shape), offset / width});
  }

  const Program& program_;
  const SharedState& shared_;
  PlannedFile& file_;
  HostModel& model_;
  // By weight.
  std::vector<std::optional<StorageId>> weights_;
  std::set<std::string> unplanned_state_;
  // Of the method being added; the storages are by block.
  uint32_t first_arena_ = 0;
  std::vector<StorageId> blocks_;
};

void AddNotes(HostModel& model) {
  if (model.alignment != kDefaultAlignment) {
    model.notes.push_back(
        Format("Its offsets are all multiples of {0}; a new plan keeps "
               "to that unless --alignment says otherwise.",
               model.alignment));
  }
}

llvm::Expected<Analysis> Analyse(const Method& method, Sharing sharing,
                                 Budget& budget) {
  Analysis analysis;
  MEMPLAN_ASSIGN_OR_RETURN(analysis.flow, FollowValues(method, budget));
  MEMPLAN_ASSIGN_OR_RETURN(analysis.groups,
                           FindBlocks(method, analysis.flow, sharing, budget));
  return analysis;
}

llvm::Error CheckTotals(const HostModel& model) {
  __int128 arenas = 0;
  __int128 storages = 0;
  for (const HostArena& arena : model.arenas) {
    arenas += std::max(arena.host_bytes, arena.slack_bytes);
  }
  for (const Storage& storage : model.graph.storages) {
    storages += storage.size_bytes();
  }
  if (std::max(arenas, storages) <= kMaxBytes) return llvm::Error::success();
  return BadInput("its sizes overflow: together they pass 2^60");
}

}  // namespace

llvm::Expected<PlannedFile> ReadFile(std::span<const std::byte> bytes,
                                     Sharing sharing) {
  if (sharing == Sharing::kInPlace) {
    return BadInput(
        "--in-place is not for .pte files, whose kernels do not say which "
        "operands they may overwrite; export with `run_reinplace_pass=True`");
  }
  MEMPLAN_ASSIGN_OR_RETURN(const Program program, ParseProgram(bytes));
  PlannedFile file{.layout = program.layout};
  HostModel& model = file.model;
  model.has_plan = true;
  model.untouchable = program.untouchable;
  model.alignment = EvidentAlignment(program);
  model.graph.fingerprint = program.fingerprint;
  Budget budget;
  std::vector<Analysis> analyses;
  for (const Method& method : program.methods) {
    MEMPLAN_ASSIGN_OR_RETURN(Analysis analysis,
                             WithContext(Format("method '{0}'", method.name),
                                         Analyse(method, sharing, budget)));
    if (!model.untouchable) model.untouchable = analysis.flow.untouchable;
    llvm::append_range(model.findings, analysis.flow.findings);
    llvm::append_range(model.findings, analysis.groups.findings);
    analyses.push_back(std::move(analysis));
  }
  const SharedState shared(analyses);
  Builder builder(program, shared, file);
  for (size_t i = 0; i < analyses.size(); ++i) {
    builder.AddMethod(program.methods[i], analyses[i]);
  }
  MEMPLAN_RETURN_IF_ERROR(CheckTotals(model));
  AddNotes(model);
  return file;
}

llvm::Expected<HostModel> ReadHostModel(std::span<const std::byte> file,
                                        Sharing sharing) {
  MEMPLAN_ASSIGN_OR_RETURN(PlannedFile read, ReadFile(file, sharing));
  return std::move(read.model);
}

}  // namespace memplan::pte

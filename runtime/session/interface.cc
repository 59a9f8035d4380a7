#include "runtime/session/interface.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/MathExtras.h"
#include "runtime/session/port_part.h"
#include "runtime/session/session.h"
#include "schema/decoder_ports.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

bool HasSeparateRanks(const Plan& plan) {
  const auto* axes = plan.root().axes();
  if (plan.rank_count() == 1 || (axes != nullptr && axes->size() > 0)) {
    return false;
  }
  for (const fb::Program* program : *plan.root().programs()) {
    for (const fb::EntryPoint* entry : *program->entry_points()) {
      if (entry->input_shardings() != nullptr ||
          entry->output_shardings() != nullptr) {
        return false;
      }
    }
  }
  return true;
}

// Matches the inputs, or the outputs, of one rank after another.
class PortMatcher {
 public:
  PortMatcher(const Plan& plan, PortSide side, bool separate_ranks,
              std::vector<WholePort>& wholes)
      : plan_(plan), side_(side), separate_(separate_ranks), wholes_(wholes) {}

  // Returns the index of each port's whole.
  llvm::Expected<std::vector<uint32_t>> Add(uint32_t rank,
                                            uint32_t entry_point) {
    const fb::EntryPoint& entry =
        *plan_.ProgramOfRank(rank).table->entry_points()->Get(entry_point);
    const auto ports =
        AsSpan(side_ == PortSide::kInput ? entry.inputs() : entry.outputs());
    std::map<std::string_view, uint32_t> repeats;
    std::vector<uint32_t> matched;
    for (uint32_t i = 0; i < ports.size(); ++i) {
      const std::string_view name = plan_.string(ports[i].name());
      const bool absent = ports[i].operand().access() == Access::kAbsent;
      const PortPart part(plan_, rank, entry_point, side_, i);
      const auto shape = part.whole_shape();
      const auto [known, is_new] = indices_.try_emplace(
          {separate_ ? rank : 0, name, repeats[name]++}, wholes_.size());
      if (is_new) {
        wholes_.push_back({Printable(name),
                           absent,
                           part.dtype(),
                           {shape.begin(), shape.end()}});
      }
      WholePort& whole = wholes_[known->second];
      if (whole.absent != absent || whole.dtype != part.dtype() ||
          !std::ranges::equal(whole.shape, shape)) {
        return BadInput(
            "the plan is damaged: ranks {0} and {1} disagree on the type or "
            "shape of '{2}'",
            whole.holders[0].rank, rank, whole.name);
      }
      if (held_.emplace(known->second, part.Identity()).second) {
        whole.holders.push_back({rank, i});
      }
      matched.push_back(known->second);
    }
    return matched;
  }

 private:
  const Plan& plan_;
  PortSide side_;
  bool separate_;
  std::vector<WholePort>& wholes_;
  // By owner, name, and how many of a rank's earlier ports have that name.
  std::map<std::tuple<uint32_t, std::string_view, uint32_t>, uint32_t> indices_;
  std::set<std::pair<uint32_t, std::vector<int64_t>>> held_;
};

}  // namespace

std::vector<std::string> EntryPointNames(const Plan& plan, uint32_t rank) {
  std::vector<std::string> names;
  for (const fb::EntryPoint* entry :
       *plan.ProgramOfRank(rank).table->entry_points()) {
    names.push_back(Printable(entry->name()->string_view()));
  }
  return names;
}

llvm::Expected<Interface> DescribeEntryPoint(const Plan& plan,
                                             const std::string& name) {
  Interface interface{name, HasSeparateRanks(plan)};
  PortMatcher inputs(plan, PortSide::kInput, interface.separate_ranks,
                     interface.inputs);
  PortMatcher outputs(plan, PortSide::kOutput, interface.separate_ranks,
                      interface.outputs);
  for (uint32_t rank = 0; rank < plan.rank_count(); ++rank) {
    const std::vector<std::string> names = EntryPointNames(plan, rank);
    const auto entry_point =
        static_cast<uint32_t>(std::ranges::find(names, name) - names.begin());
    if (entry_point == names.size()) {
      return BadInput("{0} has no entry point '{1}', only: {2}",
                      rank == 0 ? "the plan" : Format("rank {0}", rank), name,
                      llvm::join(names, ", "));
    }
    interface.entry_points.push_back(entry_point);
    MEMPLAN_ASSIGN_OR_RETURN(interface.inputs_of_rank.emplace_back(),
                             inputs.Add(rank, entry_point));
    MEMPLAN_RETURN_IF_ERROR(outputs.Add(rank, entry_point).takeError());
  }
  return interface;
}

std::optional<uint32_t> FindWholePort(std::span<const WholePort> ports,
                                      std::string_view name) {
  const auto found = std::ranges::find(ports, name, &WholePort::name);
  if (found == ports.end()) return std::nullopt;
  return static_cast<uint32_t>(found - ports.begin());
}

int64_t CountLanes(const Plan& plan) {
  int64_t lanes = 1;
  for (uint32_t i = 0; i < plan.program_count(); ++i) {
    const Program program = plan.program(i);
    if (const auto variable = plan.FindScalar(program, decoder_ports::kLane)) {
      lanes = std::max(lanes, program.variables[*variable].count());
    }
  }
  return lanes;
}

llvm::Expected<std::vector<Array>> CutInputs(const Plan& plan,
                                             const Interface& interface,
                                             uint32_t rank,
                                             std::span<const Array> inputs) {
  if (inputs.size() != interface.inputs.size()) {
    return BadInput("'{0}' takes {1} inputs, not {2}", interface.name,
                    interface.inputs.size(), inputs.size());
  }
  std::vector<Array> parts;
  for (const uint32_t index : interface.inputs_of_rank[rank]) {
    const WholePort& port = interface.inputs[index];
    MEMPLAN_RETURN_IF_ERROR(
        CheckInput(port.name, port.dtype, port.shape, inputs[index]));
    const PortPart part(plan, rank, interface.entry_points[rank],
                        PortSide::kInput, static_cast<uint32_t>(parts.size()));
    parts.push_back(part.Cut(inputs[index]));
  }
  return parts;
}

uint64_t SizeBytes(const WholePort& port) {
  if (port.absent) return 0;
  return llvm::SaturatingMultiply<uint64_t>(ElementCount(port.shape),
                                            ElementBytes(port.dtype));
}

Array ZerosFor(const WholePort& port) {
  return {port.dtype, port.shape,
          std::vector<std::byte>(ElementCount(port.shape) *
                                 ElementBytes(port.dtype))};
}

}  // namespace memplan

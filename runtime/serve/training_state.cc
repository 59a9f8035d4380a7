#include "profiler/ranks/training_state.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include "llvm/ADT/StringMap.h"
#include "profiler/measure/port_part.h"
#include "schema/error.h"

namespace memplan {
namespace {

constexpr const char* kStepCounter = "optimizer.steps";

// Finds a rank's state by its buffers' names. Borrows its arguments.
class StateFinder {
 public:
  StateFinder(const Interface& parameters, const Runner& runner)
      : plan_(runner.plan()),
        session_(runner.session()),
        rank_(session_.options().rank),
        entry_point_(parameters.entry_points[rank_]),
        ports_(AsSpan(session_.program()
                          .table->entry_points()
                          ->Get(entry_point_)
                          ->outputs())) {
    for (const fb::Buffer& buffer : session_.program().buffers) {
      if (buffer.space() != Space::kState) continue;
      memory_[plan_.string(buffer.name())] =
          session_.state().subspan(buffer.offset(), buffer.size());
    }
  }

  std::span<const fb::Port> ports() const { return ports_; }

  PortPart Part(uint32_t port) const {
    return {plan_, rank_, entry_point_, PortSide::kOutput, port};
  }

  llvm::Expected<std::span<std::byte>> Named(const std::string& name,
                                             int64_t bytes) const {
    const auto found = memory_.find(name);
    if (found == memory_.end() || std::ssize(found->second) < bytes) {
      return BadInput("the plan is damaged: it has no state '{0}' of {1} bytes",
                      Printable(name), bytes);
    }
    return found->second.first(bytes);
  }

  // The shard of the unit that the port's parameter is in.
  llvm::Expected<std::span<std::byte>> Shard(uint32_t port,
                                             const char* suffix) const {
    const Program& program = session_.program();
    llvm::StringRef unit = plan_.string(
        program.buffers[program.BufferOf(ports_[port].operand())].name());
    unit.consume_back(kTrainedSuffixes[0]);
    return Named(unit.str() + suffix, Part(port).size_bytes());
  }

 private:
  const Plan& plan_;
  const Session& session_;
  uint32_t rank_;
  uint32_t entry_point_;
  std::span<const fb::Port> ports_;
  llvm::StringMap<std::span<std::byte>> memory_;
};

}  // namespace

llvm::Expected<TrainingState> GatherTrainingState(const Interface& parameters,
                                                  Runner& runner,
                                                  Peers& peers) {
  const StateFinder finder(parameters, runner);
  TrainingState state;
  MEMPLAN_ASSIGN_OR_RETURN(const auto counter,
                           finder.Named(kStepCounter, sizeof(state.steps)));
  MEMPLAN_ASSIGN_OR_RETURN(const auto steps,
                           runner.session().Download(counter));
  std::memcpy(&state.steps, steps.data(), steps.size());
  // A port spans its whole shard, so one parameter is gathered at a time.
  Interface one = {.entry_points = parameters.entry_points};
  for (size_t kind = 0; kind < kTrainedSuffixes.size(); ++kind) {
    for (const WholePort& output : parameters.outputs) {
      Outputs own(finder.ports().size());
      for (const auto& [rank, port] : output.holders) {
        if (rank != peers.rank()) continue;
        MEMPLAN_ASSIGN_OR_RETURN(const auto shard,
                                 finder.Shard(port, kTrainedSuffixes[kind]));
        MEMPLAN_ASSIGN_OR_RETURN(own[port].emplace().bytes,
                                 runner.session().Download(shard));
      }
      one.outputs = {output};
      MEMPLAN_ASSIGN_OR_RETURN(Outputs whole,
                               GatherOutputs(runner.plan(), one, peers, own));
      if (!whole.empty()) state.tensors[kind].push_back(std::move(*whole[0]));
    }
  }
  return state;
}

llvm::Error RestoreTrainingState(const Interface& parameters,
                                 const TrainingState& state, Runner& runner) {
  const StateFinder finder(parameters, runner);
  Device& device = runner.session().device();
  for (size_t kind = 0; kind < kTrainedSuffixes.size(); ++kind) {
    // A part is its whole shard, with zeros where other parameters lie.
    std::map<std::byte*, std::vector<std::byte>> shards;
    for (uint32_t port = 0; port < finder.ports().size(); ++port) {
      MEMPLAN_ASSIGN_OR_RETURN(const auto memory,
                               finder.Shard(port, kTrainedSuffixes[kind]));
      const uint32_t whole =
          FindWholePort(
              parameters.outputs,
              Printable(runner.plan().string(finder.ports()[port].name())))
              .value();
      const Array part = finder.Part(port).Cut(state.tensors[kind][whole]);
      std::vector<std::byte>& shard = shards[memory.data()];
      shard.resize(memory.size());
      std::ranges::transform(shard, part.bytes, shard.begin(), std::bit_or());
    }
    for (const auto& [memory, shard] : shards) {
      MEMPLAN_RETURN_IF_ERROR(ToError(device.Copy(shard, memory)));
    }
  }
  MEMPLAN_ASSIGN_OR_RETURN(const auto counter,
                           finder.Named(kStepCounter, sizeof(state.steps)));
  return ToError(
      device.Copy(std::as_bytes(std::span(&state.steps, 1)), counter.data()));
}

}  // namespace memplan

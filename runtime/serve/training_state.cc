#include "runtime/serve/training_state.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include "llvm/ADT/StringMap.h"
#include "runtime/math/element.h"
#include "runtime/session/port_part.h"
#include "schema/support/digest.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// Finds a rank's state by its buffers' names. Borrows its arguments.
class StateFinder {
 public:
  StateFinder(const TrainPlan& training, const Session& session)
      : training_(training),
        plan_(session.plan()),
        session_(session),
        rank_(session_.options().rank),
        entry_point_(training.parameters.entry_points[rank_]),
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

  // The shard of the unit that the port's parameter is in. A buffer is its own
  // shard, and its moments have no bytes.
  llvm::Expected<std::span<std::byte>> Shard(uint32_t port, size_t kind) const {
    const Program& program = session_.program();
    llvm::StringRef unit = plan_.string(
        program.buffers[program.BufferOf(ports_[port].operand())].name());
    const int64_t bytes = Part(port).size_bytes();
    if (unit.consume_back(kTrainedSuffixes[0]))
      return Named(unit.str() + kTrainedSuffixes[kind],
                   IsNarrow(kind) ? bytes / 2 : bytes);
    if (kind == 0) return Named(unit.str(), bytes);
    return std::span<std::byte>();
  }

  // Whether shards of this kind hold bf16, which is saved as f32.
  bool IsNarrow(size_t kind) const {
    return kind > 0 && training_.has_bf16_moments;
  }

 private:
  const TrainPlan& training_;
  const Plan& plan_;
  const Session& session_;
  uint32_t rank_;
  uint32_t entry_point_;
  std::span<const fb::Port> ports_;
  llvm::StringMap<std::span<std::byte>> memory_;
};

template <typename To, typename From>
std::vector<std::byte> ConvertMoments(const std::vector<std::byte>& bytes) {
  std::vector<std::byte> converted(bytes.size() / sizeof(From) * sizeof(To));
  for (size_t i = 0; i < bytes.size() / sizeof(From); ++i) {
    From value;
    std::memcpy(&value, &bytes[i * sizeof(From)], sizeof(From));
    const To cast = math::Cast<To>(value);
    std::memcpy(&converted[i * sizeof(To)], &cast, sizeof(To));
  }
  return converted;
}

llvm::Expected<TrainingState> GatherOnRank(const TrainPlan& plan,
                                           Runner& runner) {
  const Session& session = runner.session();
  const StateFinder finder(plan, session);
  TrainingState state;
  MEMPLAN_ASSIGN_OR_RETURN(
      const auto counter,
      finder.Named(decoder_ports::kStepCounter, sizeof(state.steps)));
  MEMPLAN_ASSIGN_OR_RETURN(const auto steps, session.Download(counter));
  std::memcpy(&state.steps, steps.data(), steps.size());
  for (size_t kind = 0; kind < kTrainedSuffixes.size(); ++kind) {
    const auto read_shard = [&](uint32_t port) -> llvm::Expected<Array> {
      MEMPLAN_ASSIGN_OR_RETURN(const auto shard, finder.Shard(port, kind));
      if (shard.empty()) {
        return Array{
            .bytes = std::vector<std::byte>(finder.Part(port).size_bytes())};
      }
      MEMPLAN_ASSIGN_OR_RETURN(auto bytes, session.Download(shard));
      if (finder.IsNarrow(kind))
        bytes = ConvertMoments<float, math::BFloat16>(bytes);
      return Array{.bytes = std::move(bytes)};
    };
    MEMPLAN_ASSIGN_OR_RETURN(Outputs wholes,
                             GatherOutputs(session.plan(), plan.parameters,
                                           runner.peers(), read_shard));
    for (std::optional<Array>& whole : wholes)
      state.tensors[kind].push_back(std::move(*whole));
  }
  return state;
}

llvm::Error RestoreOnRank(const TrainPlan& plan, const TrainingState& state,
                          const Session& session) {
  const StateFinder finder(plan, session);
  Device& device = session.device();
  for (size_t kind = 0; kind < kTrainedSuffixes.size(); ++kind) {
    // A part is its whole shard, with zeros where other parameters lie.
    std::map<std::byte*, std::vector<std::byte>> shards;
    for (uint32_t port = 0; port < finder.ports().size(); ++port) {
      MEMPLAN_ASSIGN_OR_RETURN(const auto memory, finder.Shard(port, kind));
      if (memory.empty()) continue;
      const uint32_t whole =
          FindWholePort(
              plan.parameters.outputs,
              Printable(session.plan().string(finder.ports()[port].name())))
              .value();
      Array part = finder.Part(port).Cut(state.tensors[kind][whole]);
      if (finder.IsNarrow(kind))
        part.bytes = ConvertMoments<math::BFloat16, float>(part.bytes);
      std::vector<std::byte>& shard = shards[memory.data()];
      shard.resize(memory.size());
      std::ranges::transform(shard, part.bytes, shard.begin(), std::bit_or());
    }
    for (const auto& [memory, shard] : shards) {
      MEMPLAN_RETURN_IF_ERROR(ToError(device.Copy(shard, memory)));
    }
  }
  MEMPLAN_ASSIGN_OR_RETURN(
      const auto counter,
      finder.Named(decoder_ports::kStepCounter, sizeof(state.steps)));
  return ToError(
      device.Copy(std::as_bytes(std::span(&state.steps, 1)), counter.data()));
}

}  // namespace

std::optional<std::string> TrainingState::FindNonFinite(
    const TrainPlan& plan) const {
  const auto is_finite = [](double x) { return std::isfinite(x); };
  for (size_t i = 0; i < tensors[0].size(); ++i) {
    if (!std::ranges::all_of(RealsOf(tensors[0][i]), is_finite))
      return plan.parameters.outputs[i].name;
  }
  return std::nullopt;
}

llvm::Expected<TrainingState> GatherTrainingState(const TrainPlan& plan,
                                                  Engine& engine) {
  return engine.Compute<TrainingState>(
      [&](Runner& runner) { return GatherOnRank(plan, runner); });
}

llvm::Error RestoreTrainingState(const TrainPlan& plan,
                                 const TrainingState& state, Engine& engine) {
  Digest digest;
  digest.AddNumber(state.steps);
  for (const std::vector<Array>& arrays : state.tensors) {
    for (const Array& array : arrays) digest.AddBytes(array.text());
  }
  MEMPLAN_RETURN_IF_ERROR(
      engine.ranks().CheckAgreement(digest.value(), "files to resume from"));
  return engine.OnEachRank([&](Runner& runner) {
    return RestoreOnRank(plan, state, runner.session());
  });
}

}  // namespace memplan

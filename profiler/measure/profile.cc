#include "profiler/measure/profile.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "profiler/measure/margin_device.h"
#include "profiler/measure/reaper.h"
#include "profiler/measure/step_timer.h"
#include "profiler/measure/stray_writes.h"
#include "profiler/measure/tracer.h"
#include "profiler/verify/lives.h"
#include "schema/limits.h"

namespace memplan {
namespace {

// NaN in every float type, -1 as an index, and true.
constexpr std::byte kPoison{0xFF};

Status Poison(const Session& session, std::span<std::byte> bytes) {
  MEMPLAN_TRY(session.backend().Finish());
  return session.device().Fill(bytes, kPoison);
}

llvm::Error Begin(Session& session, std::span<const Array> inputs,
                  std::byte pattern) {
  for (const std::span<std::byte> pool : session.pools()) {
    MEMPLAN_RETURN_IF_ERROR(ToError(session.device().Fill(pool, pattern)));
  }
  MEMPLAN_RETURN_IF_ERROR(session.ResetState());
  return session.SetInputs(inputs);
}

// One past the last byte that no longer holds the pattern, over all pools.
llvm::Expected<int64_t> TouchedBytes(const Session& session,
                                     int64_t alignment) {
  constexpr int64_t kChunkBytes = 1 << 20;
  int64_t total = 0;
  for (const std::span<std::byte> pool : session.pools()) {
    int64_t end = std::ssize(pool);
    for (bool found = false; end > 0 && !found;) {
      MEMPLAN_ASSIGN_OR_RETURN(
          const auto chunk,
          session.Download(pool.first(end).last(std::min(end, kChunkBytes))));
      const auto last =
          std::find_if(chunk.rbegin(), chunk.rend(),
                       [](std::byte b) { return b != kUntouched; });
      found = last != chunk.rend();
      end -= last - chunk.rbegin();
    }
    total += std::min(RoundUp(end, alignment), std::ssize(pool));
  }
  return total;
}

std::vector<Level> ObservedLevels(std::span<const ObservedValue> values,
                                  int64_t alignment) {
  std::vector<Life> lives;
  for (const ObservedValue& value : values) {
    lives.push_back({value.buffer,
                     {0, RoundUp(value.bytes.size(), alignment)},
                     value.first,
                     value.last + 1});
  }
  return LiveLevels(lives);
}

int64_t BytesLiveAt(std::span<const Level> levels, int64_t time) {
  const auto next = std::ranges::upper_bound(levels, time, {}, &Level::time);
  return next == levels.begin() ? 0 : std::prev(next)->bytes;
}

// The same plan with every arena buffer in bytes of its own.
flatbuffers::DetachedBuffer Unshare(const Plan& plan) {
  fb::PlanT copy;
  plan.root().UnPackTo(&copy);
  for (const auto& program : copy.programs) {
    for (const auto& pool : program->pools) pool->size = 0;
    for (fb::Buffer& buffer : program->buffers) {
      if (buffer.space() != Space::kArena) continue;
      int64_t& top = program->pools[buffer.pool()]->size;
      // A library picks its kernel, and so its rounding, by alignment.
      top += buffer.offset() % kWorkspaceAlignment;
      buffer = {top, buffer.size(), buffer.name(), buffer.pool(),
                buffer.space()};
      top = RoundUp(top + buffer.size(), kWorkspaceAlignment);
    }
  }
  flatbuffers::FlatBufferBuilder builder;
  fb::FinishPlanBuffer(builder, fb::Plan::Pack(builder, &copy));
  return builder.Release();
}

// Compares everything that a caller can see after a run, bit for bit.
llvm::Error Compare(const Session& planned, const Session& unshared,
                    Findings& findings) {
  constexpr const char* kDiffers =
      "with dead buffers poisoned, {0} differs from a run that shares nothing";
  for (const auto* ports :
       {planned.entry().outputs(), planned.entry().inputs()}) {
    for (const fb::Port& port : AsSpan(ports)) {
      if (!Reads(port.operand().access())) continue;
      MEMPLAN_ASSIGN_OR_RETURN(const Array got, planned.ReadPort(port));
      MEMPLAN_ASSIGN_OR_RETURN(const Array wanted, unshared.ReadPort(port));
      if (got != wanted)
        findings.Add(kDiffers, "'" + planned.names().Text(port.name()) + "'");
    }
  }
  MEMPLAN_ASSIGN_OR_RETURN(const auto got, planned.Download(planned.state()));
  MEMPLAN_ASSIGN_OR_RETURN(const auto wanted,
                           unshared.Download(unshared.state()));
  if (got != wanted) findings.Add(kDiffers, "the state");
  return llvm::Error::success();
}

class Measurement {
 public:
  Measurement(const Plan& plan, Session& session, const MarginDevice& device,
              std::span<const Array> inputs)
      : plan_(plan),
        session_(session),
        device_(device),
        inputs_(inputs),
        lives_(std::move(
            DeriveTimelines(plan,
                            session.program())[session.options().entry_point]
                .lives)) {}

  llvm::Expected<Profile> Take(const std::optional<MemoryUse>& before_load) {
    profile_.workspace_bytes = session_.backend().workspace_bytes();
    MEMPLAN_ASSIGN_OR_RETURN(const Status traced, Trace());
    Findings strays;
    // A device that has failed can run nothing more.
    if (traced.code != Code::kBackendFailed) {
      MEMPLAN_RETURN_IF_ERROR(FindStrayWrites(
          session_, device_,
          [&] { return Begin(session_, inputs_, kUntouched); }, values_, lives_,
          strays));
    }
    // Under other offsets, a stray write could reach beyond the margins.
    if (!strays.messages().empty())
      return Profile{.findings = strays.messages()};
    if (!traced.ok()) {
      // After corruption, a bad index is the plan's fault and not the input's.
      if (findings_.messages().empty())
        return ToError(traced, &session_.names());
      return Profile{.findings = findings_.messages()};
    }
    MEMPLAN_RETURN_IF_ERROR(Time());
    if (before_load) MEMPLAN_RETURN_IF_ERROR(MeasureDevice(*before_load));
    MEMPLAN_RETURN_IF_ERROR(PoisonAndCompare());
    FindUntimelyWrites(session_, lives_, profile_.step_times, findings_);
    profile_.completed = true;
    profile_.findings = findings_.messages();
    return std::move(profile_);
  }

 private:
  // Returns how the run ended.
  llvm::Expected<Status> Trace() {
    MEMPLAN_RETURN_IF_ERROR(Begin(session_, inputs_, kUntouched));
    std::vector<std::pair<fb::Port, Array>> kept;
    for (const fb::Port& port : UnchangedInputs(session_.entry())) {
      MEMPLAN_ASSIGN_OR_RETURN(Array before, session_.ReadPort(port));
      kept.emplace_back(port, std::move(before));
    }
    Tracer tracer(session_, findings_);
    const Status status = session_.Run(&tracer);
    if (!status.ok()) return status;
    values_ = tracer.Finish();
    for (const auto& [port, before] : kept) {
      MEMPLAN_ASSIGN_OR_RETURN(const Array after, session_.ReadPort(port));
      if (after == before) continue;
      findings_.Add("the run changed input '{0}', which the caller keeps",
                    session_.names().Text(port.name()));
    }
    profile_.steps_run = tracer.steps_run();
    profile_.fallback_launches = session_.backend().fallback_launches();
    MEMPLAN_ASSIGN_OR_RETURN(profile_.measured_bytes,
                             TouchedBytes(session_, plan_.root().alignment()));
    observed_ = ObservedLevels(values_, plan_.root().alignment());
    profile_.measured_live_bytes = PeakOf(observed_).bytes;
    MEMPLAN_ASSIGN_OR_RETURN(profile_.outputs, session_.ReadOutputs());
    return status;
  }

  llvm::Error Time() {
    MEMPLAN_RETURN_IF_ERROR(Begin(session_, inputs_, kUntouched));
    Status status;
    const Stopwatch watch;
    const auto heap =
        CountAllocations(session_.backend(), [&] { status = session_.Run(); });
    profile_.run_seconds = watch.seconds();
    MEMPLAN_RETURN_IF_ERROR(ToError(status, &session_.names()));
    if (session_.device().is_host()) profile_.heap = heap;

    MEMPLAN_RETURN_IF_ERROR(Begin(session_, inputs_, kUntouched));
    MEMPLAN_ASSIGN_OR_RETURN(profile_.executed, TimeSteps(session_));
    profile_.step_times = SumByStep(profile_.executed, session_.names());
    const std::vector<Level> planned = LiveLevels(lives_);
    int64_t time = 0;
    for (ExecutedStep& executed : profile_.executed) {
      executed.measured_live_bytes = BytesLiveAt(observed_, time++);
      executed.planned_live_bytes = BytesLiveAt(planned, executed.step);
    }
    return llvm::Error::success();
  }

  llvm::Error MeasureDevice(const MemoryUse& before) {
    std::optional<MemoryUse> after;
    MEMPLAN_RETURN_IF_ERROR(ToError(session_.device().QueryMemory(after)));
    // Or they would pass for the libraries' memory.
    const int64_t margin_bytes =
        2 * MarginDevice::kMarginBytes * std::ssize(device_.allocations());
    profile_.device = {session_.device().name(), before.used_bytes,
                       after->used_bytes,
                       session_.allocated_bytes() + margin_bytes};
    const uint32_t entry = session_.options().entry_point;
    const Status captured = session_.executor().Capture(entry);
    // As for a branch on data, which is no fault.
    if (captured.code == Code::kBadArgument) return llvm::Error::success();
    MEMPLAN_RETURN_IF_ERROR(ToError(captured, &session_.names()));
    // The first replay also uploads the graph.
    for (int replay = 0; replay < 2; ++replay) {
      MEMPLAN_RETURN_IF_ERROR(Begin(session_, inputs_, kUntouched));
      const Stopwatch watch;
      MEMPLAN_RETURN_IF_ERROR(
          ToError(session_.executor().Replay(entry), &session_.names()));
      profile_.graph_seconds = watch.seconds();
    }
    MEMPLAN_ASSIGN_OR_RETURN(const Outputs replayed, session_.ReadOutputs());
    if (replayed != profile_.outputs) {
      findings_.Add(
          "replayed as a graph, the outputs differ from those of a plain run");
    }
    return llvm::Error::success();
  }

  llvm::Error PoisonAndCompare() {
    const flatbuffers::DetachedBuffer bytes = Unshare(plan_);
    Plan apart;
    MEMPLAN_RETURN_IF_ERROR(ToError(Plan::Load(
        std::as_bytes(std::span(bytes.data(), bytes.size())), apart)));
    // Its arena can be many times the machine's memory, so dead pages go back.
    SessionOptions options = session_.options();
    options.sparse_arena = true;
    auto loaded = Session::Load(apart, options);
    if (!loaded) {
      profile_.not_compared = llvm::toString(loaded.takeError());
      return llvm::Error::success();
    }
    const std::unique_ptr<Session> unshared = std::move(*loaded);
    MEMPLAN_RETURN_IF_ERROR(unshared->SetInputs(inputs_));
    Reaper releaser(*unshared, session_.program(), values_,
                    [&](std::span<std::byte> dead) {
                      unshared->device().Discard(dead);
                      return Status{};
                    });
    MEMPLAN_RETURN_IF_ERROR(
        ToError(unshared->Run(&releaser), &session_.names()));

    MEMPLAN_RETURN_IF_ERROR(Begin(session_, inputs_, kPoison));
    Reaper poisoner(
        session_, session_.program(), values_,
        [&](std::span<std::byte> dead) { return Poison(session_, dead); });
    Findings differences;
    if (llvm::Error error =
            ToError(session_.Run(&poisoner), &session_.names())) {
      differences.Add("with dead buffers poisoned, the run failed at {0}",
                      llvm::toString(std::move(error)));
    } else {
      MEMPLAN_RETURN_IF_ERROR(Compare(session_, *unshared, differences));
    }
    profile_.outputs_match = differences.messages().empty();
    for (const std::string& message : differences.messages()) {
      findings_.Add("{0}", message);
    }
    return llvm::Error::success();
  }

  const Plan& plan_;
  Session& session_;
  const MarginDevice& device_;
  std::span<const Array> inputs_;
  // As the plan's steps imply them.
  std::vector<Life> lives_;
  Findings findings_;
  std::vector<ObservedValue> values_;
  // Over executed steps.
  std::vector<Level> observed_;
  Profile profile_;
};

}  // namespace

llvm::Expected<Profile> MeasurePlan(const Plan& plan,
                                    const SessionOptions& options,
                                    std::span<const Array> inputs) {
  std::optional<MemoryUse> before_load;
  MEMPLAN_RETURN_IF_ERROR(ToError(options.device->QueryMemory(before_load)));
  MarginDevice device(*options.device);
  SessionOptions with_margins = options;
  with_margins.device = &device;
  MEMPLAN_ASSIGN_OR_RETURN(const auto session,
                           Session::Load(plan, with_margins));
  return Measurement(plan, *session, device, inputs).Take(before_load);
}

}  // namespace memplan

#include "profiler/measure/profile.h"

#include <iterator>
#include <map>
#include <utility>

#include "profiler/measure/stray_writes.h"
#include "profiler/measure/tracer.h"
#include "profiler/verify/lives.h"
#include "runtime/comm/clock.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

class StepTimer final : public Observer {
 public:
  StepTimer(const Session& session, std::vector<ExecutedStep>& executed)
      : session_(session), executed_(executed) {}

  Status Before(const Call& call) noexcept override {
    MEMPLAN_TRY(session_.backend().BeginSpan(
        call.stream, session_.names().Step(call.step).c_str()));
    start_ = comm::NowSeconds();
    return {};
  }

  Status After(const Call& call) noexcept override {
    const double on_host = comm::NowSeconds() - start_;
    std::optional<double> on_device;
    MEMPLAN_TRY(session_.backend().EndSpan(call.stream, on_device));
    executed_.push_back({call.step, on_device.value_or(on_host)});
    return {};
  }

 private:
  const Session& session_;
  double start_ = 0;
  std::vector<ExecutedStep>& executed_;
};

constexpr const char* kPoisonedRunFailed =
    "with dead buffers poisoned, the run failed at {0}";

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
  const auto differs = [&](const fb::Port& port) {
    findings.Add(kDiffers, "'" + planned.names().Text(port.name()) + "'");
  };
  const auto outputs = AsSpan(planned.entry().outputs());
  for (uint32_t i = 0; i < outputs.size(); ++i) {
    MEMPLAN_ASSIGN_OR_RETURN(const auto got, planned.ReadOutput(i));
    MEMPLAN_ASSIGN_OR_RETURN(const auto wanted, unshared.ReadOutput(i));
    if (got != wanted) differs(outputs[i]);
  }
  for (const fb::Port& port : AsSpan(planned.entry().inputs())) {
    if (!Reads(port.operand().access())) continue;
    MEMPLAN_ASSIGN_OR_RETURN(const Array got, planned.ReadPort(port));
    MEMPLAN_ASSIGN_OR_RETURN(const Array wanted, unshared.ReadPort(port));
    if (got != wanted) differs(port);
  }
  MEMPLAN_ASSIGN_OR_RETURN(const auto got, planned.Download(planned.state()));
  MEMPLAN_ASSIGN_OR_RETURN(const auto wanted,
                           unshared.Download(unshared.state()));
  if (got != wanted) findings.Add(kDiffers, "the state");
  return llvm::Error::success();
}

llvm::Error HandOver(Session& connected, Session& next) {
  connected.Disconnect();
  MEMPLAN_RETURN_IF_ERROR(Barrier(next.options().peers));
  return next.Connect();
}

class Measurement {
 public:
  Measurement(const Plan& plan, Session& session, const MarginDevice& device,
              std::span<const Array> inputs)
      : plan_(plan),
        session_(session),
        device_(device),
        inputs_(inputs),
        peers_(session.options().peers),
        lives_(std::move(
            DeriveTimelines(plan,
                            session.program())[session.options().entry_point]
                .lives)) {}

  llvm::Expected<Profile> Take(const std::optional<MemoryUse>& before_load) {
    profile_.workspace_bytes = session_.backend().workspace_bytes();
    session_.ExplainFailuresBy(
        [this](const Status& status) { return Explain(status); });
    MEMPLAN_RETURN_IF_ERROR(session_.Connect());
    MEMPLAN_ASSIGN_OR_RETURN(const Status traced, Trace());
    // The failure has ended the other ranks.
    if (!traced.ok() && peers_ != nullptr) return Explain(traced);
    Findings strays;
    // A device that has failed can run nothing more.
    if (traced.code != Code::kBackendFailed) {
      MEMPLAN_RETURN_IF_ERROR(FindStrayWrites(
          session_, device_,
          [&] { return Begin(session_, inputs_, kUntouched); }, values_, lives_,
          strays));
    }
    // Under other offsets, a stray write could reach beyond the margins.
    MEMPLAN_ASSIGN_OR_RETURN(const bool strayed,
                             OnAnyRank(peers_, !strays.messages().empty()));
    if (strayed) return Profile{.findings = strays.messages()};
    if (!traced.ok()) {
      // After corruption, a bad index is the plan's fault and not the input's.
      if (findings_.messages().empty())
        return ToError(traced, &session_.names());
      return Profile{.findings = findings_.messages()};
    }
    MEMPLAN_RETURN_IF_ERROR(Time());
    if (before_load) {
      MEMPLAN_RETURN_IF_ERROR(TimeReplay());
      MEMPLAN_RETURN_IF_ERROR(MeasureDevice(*before_load));
    }
    MEMPLAN_RETURN_IF_ERROR(PoisonAndCompare());
    FindUntimelyWrites(session_, lives_, profile_.step_times, findings_);
    profile_.completed = true;
    profile_.findings = findings_.messages();
    return std::move(profile_);
  }

 private:
  // A failed run of one of several ranks, with what the plan did to cause it.
  llvm::Error Explain(const Status& status) const {
    llvm::Error error = ToError(status, &session_.names());
    if (status.code == Code::kRankLost || status.code == Code::kBackendFailed ||
        (!poisoning_ && findings_.messages().empty())) {
      return error;
    }
    const std::string failure = llvm::toString(std::move(error));
    return llvm::make_error<llvm::StringError>(
        poisoning_ ? Format(kPoisonedRunFailed, failure)
                   : Format("{0}; the run then failed at {1}",
                            findings_.messages()[0], failure),
        std::make_error_code(kPlanAtFault));
  }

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
    profile_.fallback_launches = session_.backend().report().fallback_launches;
    MEMPLAN_ASSIGN_OR_RETURN(profile_.measured_bytes,
                             TouchedBytes(session_, plan_.root().alignment()));
    observed_ = ObservedLevels(values_, plan_.root().alignment());
    profile_.measured_live_bytes = PeakOf(observed_).bytes;
    MEMPLAN_ASSIGN_OR_RETURN(profile_.outputs, session_.ReadOutputs());
    return status;
  }

  llvm::Error Time() {
    MEMPLAN_RETURN_IF_ERROR(Begin(session_, inputs_, kUntouched));
    MEMPLAN_RETURN_IF_ERROR(Barrier(peers_));
    Status status;
    const double start = comm::NowSeconds();
    // Other threads are other ranks', or MPI's.
    const auto heap = CountAllocations(
        peers_ != nullptr ? CountedThreads::kCalling : CountedThreads::kAll,
        [&] { return session_.in_library(); },
        [&] { status = session_.Run(); });
    profile_.run_seconds = comm::NowSeconds() - start;
    MEMPLAN_RETURN_IF_ERROR(ToError(status, &session_.names()));
    if (session_.device().is_host()) profile_.heap = heap;
    // Only in this run do transfers overlap other steps.
    if (peers_ != nullptr) {
      MEMPLAN_RETURN_IF_ERROR(ExpectTracedOutputs("with transfers overlapped",
                                                  "a run step by step"));
    }

    MEMPLAN_RETURN_IF_ERROR(Begin(session_, inputs_, kUntouched));
    StepTimer timer(session_, profile_.executed);
    MEMPLAN_RETURN_IF_ERROR(ToError(session_.Run(&timer), &session_.names()));
    const std::vector<Level> planned = LiveLevels(lives_);
    std::map<uint32_t, double> sums;
    int64_t time = 0;
    for (ExecutedStep& executed : profile_.executed) {
      executed.measured_live_bytes = BytesLiveAt(observed_, time++);
      executed.planned_live_bytes = BytesLiveAt(planned, executed.step);
      sums[executed.step] += executed.seconds;
    }
    for (const auto& [step, seconds] : sums) {
      profile_.step_times.push_back(
          {step, session_.names().Operator(step), seconds});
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
    if (peers_ != nullptr) {
      MEMPLAN_ASSIGN_OR_RETURN(const int64_t of_all,
                               peers_->Sum(profile_.device->allocated_bytes));
      // Ranks that are threads share their device.
      if (peers_->world().local_ranks().size() > 1)
        profile_.device->allocated_bytes = of_all;
    }
    return llvm::Error::success();
  }

  // After one plain run, the next records the graphs and the last replays them.
  llvm::Error TimeReplay() {
    for (int run = 0; run < 2; ++run) {
      MEMPLAN_RETURN_IF_ERROR(Begin(session_, inputs_, kUntouched));
      MEMPLAN_RETURN_IF_ERROR(Barrier(peers_));
      const BackendReport before = session_.backend().report();
      const double start = comm::NowSeconds();
      MEMPLAN_RETURN_IF_ERROR(ToError(session_.Run(), &session_.names()));
      const BackendReport after = session_.backend().report();
      if (after.replays == before.replays) continue;
      profile_.graph_seconds = comm::NowSeconds() - start;
      profile_.graphs = after.replays - before.replays;
      profile_.graph_launches =
          after.replayed_launches - before.replayed_launches;
    }
    return ExpectTracedOutputs("replayed as a graph", "a plain run");
  }

  llvm::Error ExpectTracedOutputs(const char* how, const char* traced) {
    MEMPLAN_ASSIGN_OR_RETURN(const Outputs outputs, session_.ReadOutputs());
    if (outputs != profile_.outputs) {
      findings_.Add("{0}, the outputs differ from those of {1}", how, traced);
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
    if (!loaded) profile_.not_compared = llvm::toString(loaded.takeError());
    MEMPLAN_ASSIGN_OR_RETURN(const bool refused, OnAnyRank(peers_, !loaded));
    if (refused) {
      if (loaded) profile_.not_compared = "another rank's did not";
      return llvm::Error::success();
    }
    const std::unique_ptr<Session> unshared = std::move(*loaded);
    MEMPLAN_RETURN_IF_ERROR(HandOver(session_, *unshared));
    MEMPLAN_RETURN_IF_ERROR(unshared->SetInputs(inputs_));
    Reaper releaser(*unshared, session_.program(), values_,
                    [&](std::span<std::byte> dead) {
                      unshared->device().Discard(dead);
                      return Status{};
                    });
    MEMPLAN_RETURN_IF_ERROR(
        ToError(unshared->Run(&releaser), &session_.names()));

    MEMPLAN_RETURN_IF_ERROR(HandOver(*unshared, session_));
    MEMPLAN_RETURN_IF_ERROR(Begin(session_, inputs_, kPoison));
    Reaper poisoner = Poisoner(session_, values_);
    Findings differences;
    poisoning_ = true;
    const Status poisoned = session_.Run(&poisoner);
    if (!poisoned.ok() && peers_ != nullptr) return Explain(poisoned);
    if (llvm::Error error = ToError(poisoned, &session_.names())) {
      differences.Add(kPoisonedRunFailed, llvm::toString(std::move(error)));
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
  Peers* peers_;
  bool poisoning_ = false;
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
  // While no rank that shares the device holds anything on it.
  MEMPLAN_RETURN_IF_ERROR(Barrier(options.peers));
  MEMPLAN_RETURN_IF_ERROR(ToError(options.device->QueryMemory(before_load)));
  MEMPLAN_RETURN_IF_ERROR(Barrier(options.peers));
  MarginDevice device(*options.device);
  SessionOptions with_margins = options;
  with_margins.device = &device;
  MEMPLAN_ASSIGN_OR_RETURN(const auto session,
                           Session::Load(plan, with_margins));
  return Measurement(plan, *session, device, inputs).Take(before_load);
}

}  // namespace memplan

#include "profiler/measure/profile.h"

#include <algorithm>
#include <chrono>
#include <functional>
#include <utility>

#include "profiler/measure/tracer.h"
#include "profiler/verify/lives.h"
#include "schema/limits.h"

namespace memplan {
namespace {

constexpr std::byte kUntouched{0xA5};
// NaN in every float type, -1 as an index, and true.
constexpr std::byte kPoison{0xFF};

// Acts on each value's bytes right after the step that last used them.
class Reaper final : public Observer {
 public:
  using Action = void (*)(std::span<std::byte>);

  // `values` were observed under `traced`, which may have other offsets.
  Reaper(const Session& session, const Program& traced,
         std::span<const ObservedValue> values, Action action)
      : action_(action) {
    for (const ObservedValue& value : values) {
      const fb::Buffer& buffer = session.program().buffers[value.buffer];
      const int64_t moved =
          buffer.offset() - traced.buffers[value.buffer].offset();
      deaths_.emplace_back(value.last,
                           session.pools()[buffer.pool()].subspan(
                               value.bytes.begin + moved, value.bytes.size()));
    }
    std::ranges::sort(deaths_, std::greater<>(), &Death::first);
  }

  Status Before(const Call& /*call*/) noexcept override { return {}; }

  Status After(const Call& /*call*/) noexcept override {
    for (; !deaths_.empty() && deaths_.back().first == time_;
         deaths_.pop_back()) {
      action_(deaths_.back().second);
    }
    ++time_;
    return {};
  }

 private:
  using Death = std::pair<int64_t, std::span<std::byte>>;

  Action action_;
  // The latest first.
  std::vector<Death> deaths_;
  int64_t time_ = 0;
};

void Poison(std::span<std::byte> bytes) { std::ranges::fill(bytes, kPoison); }

llvm::Error Begin(Session& session, std::span<const Array> inputs,
                  std::byte pattern) {
  for (const std::span<std::byte> pool : session.pools()) {
    std::ranges::fill(pool, pattern);
  }
  session.ResetState();
  return session.SetInputs(inputs);
}

// One past the last byte that no longer holds the pattern, over all pools.
int64_t TouchedBytes(const Session& session, int64_t alignment) {
  int64_t total = 0;
  for (const std::span<std::byte> pool : session.pools()) {
    const auto last = std::find_if(pool.rbegin(), pool.rend(),
                                   [](std::byte b) { return b != kUntouched; });
    total += std::min(RoundUp(pool.rend() - last, alignment), std::ssize(pool));
  }
  return total;
}

int64_t LivePeak(std::span<const ObservedValue> values, int64_t alignment) {
  std::vector<Life> lives;
  for (const ObservedValue& value : values) {
    lives.push_back({value.buffer,
                     {0, RoundUp(value.bytes.size(), alignment)},
                     value.first,
                     value.last + 1});
  }
  return PeakOf(LiveLevels(lives)).bytes;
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
      buffer = {top, buffer.size(), buffer.name(), buffer.pool(),
                buffer.space()};
      top += RoundUp(buffer.size(), plan.base_alignment());
    }
  }
  flatbuffers::FlatBufferBuilder builder;
  fb::FinishPlanBuffer(builder, fb::Plan::Pack(builder, &copy));
  return builder.Release();
}

// Compares everything that a caller can see after a run, bit for bit.
void Compare(const Session& planned, const Session& unshared,
             Findings& findings) {
  constexpr const char* kDiffers =
      "with dead buffers poisoned, {0} differs from a run that shares nothing";
  for (const auto* ports :
       {planned.entry().outputs(), planned.entry().inputs()}) {
    for (const fb::Port& port : AsSpan(ports)) {
      if (Reads(port.operand().access()) &&
          planned.ReadPort(port) != unshared.ReadPort(port)) {
        findings.Add(kDiffers, "'" + planned.names().Text(port.name()) + "'");
      }
    }
  }
  if (!std::ranges::equal(planned.state(), unshared.state())) {
    findings.Add(kDiffers, "the state");
  }
}

class Measurement {
 public:
  Measurement(const Plan& plan, Session& session, std::span<const Array> inputs)
      : plan_(plan), session_(session), inputs_(inputs) {}

  llvm::Expected<Profile> Take(SessionOptions options) {
    profile_.workspace_bytes = session_.backend().workspace_bytes();
    MEMPLAN_ASSIGN_OR_RETURN(profile_.completed, Trace());
    if (profile_.completed) {
      MEMPLAN_RETURN_IF_ERROR(Time());
      MEMPLAN_RETURN_IF_ERROR(PoisonAndCompare(options));
    }
    profile_.findings = findings_.messages();
    return std::move(profile_);
  }

 private:
  llvm::Expected<bool> Trace() {
    MEMPLAN_RETURN_IF_ERROR(Begin(session_, inputs_, kUntouched));
    Tracer tracer(session_, findings_);
    const Status status = session_.Run(&tracer);
    if (!status.ok()) {
      // After corruption, a bad index is the plan's fault and not the input's.
      if (!findings_.messages().empty()) return false;
      return ToError(status, &session_.names());
    }
    values_ = tracer.Finish();
    profile_.steps_run = tracer.steps_run();
    profile_.measured_bytes = TouchedBytes(session_, plan_.root().alignment());
    profile_.measured_live_bytes = LivePeak(values_, plan_.root().alignment());
    profile_.outputs = session_.ReadOutputs();
    return true;
  }

  llvm::Error Time() {
    MEMPLAN_RETURN_IF_ERROR(Begin(session_, inputs_, kUntouched));
    Status status;
    const auto start = std::chrono::steady_clock::now();
    profile_.heap =
        CountAllocations(session_.backend(), [&] { status = session_.Run(); });
    profile_.run_seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start)
            .count();
    return ToError(status, &session_.names());
  }

  llvm::Error PoisonAndCompare(SessionOptions options) {
    const flatbuffers::DetachedBuffer bytes = Unshare(plan_);
    Plan apart;
    MEMPLAN_RETURN_IF_ERROR(ToError(Plan::Load(
        std::as_bytes(std::span(bytes.data(), bytes.size())), apart)));
    // Its arena can be many times the machine's memory, so dead pages go back.
    options.sparse_arena = true;
    MEMPLAN_ASSIGN_OR_RETURN(const auto unshared,
                             Session::Load(apart, options));
    MEMPLAN_RETURN_IF_ERROR(unshared->SetInputs(inputs_));
    Reaper releaser(*unshared, session_.program(), values_, Pages::Release);
    MEMPLAN_RETURN_IF_ERROR(
        ToError(unshared->Run(&releaser), &session_.names()));

    MEMPLAN_RETURN_IF_ERROR(Begin(session_, inputs_, kPoison));
    Reaper poisoner(session_, session_.program(), values_, Poison);
    Findings differences;
    if (llvm::Error error =
            ToError(session_.Run(&poisoner), &session_.names())) {
      differences.Add("with dead buffers poisoned, the run failed at {0}",
                      llvm::toString(std::move(error)));
    } else {
      Compare(session_, *unshared, differences);
    }
    profile_.outputs_match = differences.messages().empty();
    for (const std::string& message : differences.messages()) {
      findings_.Add("{0}", message);
    }
    return llvm::Error::success();
  }

  const Plan& plan_;
  Session& session_;
  std::span<const Array> inputs_;
  Findings findings_;
  std::vector<ObservedValue> values_;
  Profile profile_;
};

}  // namespace

llvm::Expected<Profile> MeasurePlan(const Plan& plan,
                                    const SessionOptions& options,
                                    std::span<const Array> inputs) {
  MEMPLAN_ASSIGN_OR_RETURN(const auto session, Session::Load(plan, options));
  return Measurement(plan, *session, inputs).Take(options);
}

}  // namespace memplan

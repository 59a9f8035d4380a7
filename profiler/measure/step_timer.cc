#include "profiler/measure/step_timer.h"

#include <map>
#include <utility>

#include "runtime/comm/clock.h"
#include "schema/error.h"

namespace memplan {
namespace {

class StepTimer final : public Observer {
 public:
  explicit StepTimer(const Session& session) : session_(session) {}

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

  std::vector<ExecutedStep> Take() { return std::move(executed_); }

 private:
  const Session& session_;
  double start_ = 0;
  std::vector<ExecutedStep> executed_;
};

}  // namespace

llvm::Expected<std::vector<ExecutedStep>> TimeSteps(Session& session) {
  StepTimer timer(session);
  MEMPLAN_RETURN_IF_ERROR(ToError(session.Run(&timer), &session.names()));
  return timer.Take();
}

std::vector<StepTime> SumByStep(std::span<const ExecutedStep> executed,
                                const Names& names) {
  std::map<uint32_t, double> sums;
  for (const ExecutedStep& run : executed) sums[run.step] += run.seconds;
  std::vector<StepTime> times;
  times.reserve(sums.size());
  for (const auto& [step, seconds] : sums) {
    times.push_back({step, names.Operator(step), seconds});
  }
  return times;
}

}  // namespace memplan

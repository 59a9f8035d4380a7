#include "profiler/measure/step_timer.h"

#include <map>

#include "schema/error.h"

namespace memplan {
namespace {

class StepTimer final : public Observer {
 public:
  explicit StepTimer(const Session& session) : session_(session) {}

  Status Before(const Call& call) noexcept override {
    MEMPLAN_TRY(session_.backend().BeginSpan(
        call.stream, session_.names().Step(call.step).c_str()));
    watch_ = {};
    return {};
  }

  Status After(const Call& call) noexcept override {
    const double on_host = watch_.seconds();
    std::optional<double> on_device;
    MEMPLAN_TRY(session_.backend().EndSpan(call.stream, on_device));
    seconds_[call.step] += on_device.value_or(on_host);
    return {};
  }

  const std::map<uint32_t, double>& seconds() const { return seconds_; }

 private:
  const Session& session_;
  Stopwatch watch_;
  std::map<uint32_t, double> seconds_;
};

}  // namespace

llvm::Expected<std::vector<StepTime>> TimeSteps(Session& session) {
  StepTimer timer(session);
  MEMPLAN_RETURN_IF_ERROR(ToError(session.Run(&timer), &session.names()));
  std::vector<StepTime> times;
  for (const auto& [step, seconds] : timer.seconds()) {
    times.push_back({step, session.names().Operator(step), seconds});
  }
  return times;
}

}  // namespace memplan

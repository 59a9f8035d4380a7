#include "profiler/measure/reaper.h"

#include <algorithm>
#include <optional>

namespace memplan {

Reaper::Reaper(const Session& session, const Program& traced,
               std::span<const ObservedValue> values, Action action)
    : action_(std::move(action)) {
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

Status Reaper::After(const Call& /*call*/) noexcept {
  for (; !deaths_.empty() && deaths_.back().first == time_;
       deaths_.pop_back()) {
    MEMPLAN_TRY(action_(deaths_.back().second));
  }
  ++time_;
  return {};
}

Reaper Poisoner(const Session& session, std::span<const ObservedValue> values) {
  return {session, session.program(), values,
          [&session](std::span<std::byte> dead) -> Status {
            MEMPLAN_TRY(session.backend().Finish());
            return session.device().Fill(dead, kPoison);
          }};
}

Runner::Instrument PoisoningInstrument() {
  return [values = std::optional<std::vector<ObservedValue>>()](
             Session& session,
             std::span<const Array> inputs) mutable -> llvm::Error {
    for (const std::span<std::byte> pool : session.pools()) {
      MEMPLAN_RETURN_IF_ERROR(ToError(session.device().Fill(pool, kPoison)));
    }
    MEMPLAN_RETURN_IF_ERROR(session.SetInputs(inputs));
    if (values) {
      Reaper poisoner = Poisoner(session, *values);
      return ToError(session.Run(&poisoner), &session.names());
    }
    Findings findings;
    Tracer tracer(session, findings);
    MEMPLAN_RETURN_IF_ERROR(ToError(session.Run(&tracer), &session.names()));
    values = tracer.Finish();
    if (findings.messages().empty()) return llvm::Error::success();
    return BadInput("the plan is at fault: {0}", findings.messages()[0]);
  };
}

}  // namespace memplan

#include "profiler/measure/reaper.h"

#include <algorithm>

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

}  // namespace memplan

#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "profiler/measure/tracer.h"
#include "runtime/session/runner.h"

namespace memplan {

// Acts on each value's bytes right after the step that last used them.
class Reaper final : public Observer {
 public:
  using Action = std::function<Status(std::span<std::byte>)>;

  // `values` were observed under `traced`, which may have other offsets.
  Reaper(const Session& session, const Program& traced,
         std::span<const ObservedValue> values, Action action);

  Status Before(const Call& /*call*/) noexcept override { return {}; }
  Status After(const Call& call) noexcept override;

 private:
  using Death = std::pair<int64_t, std::span<std::byte>>;

  Action action_;
  // The latest first.
  std::vector<Death> deaths_;
  int64_t time_ = 0;
};

// NaN in every float type, -1 as an index, and true.
inline constexpr std::byte kPoison{0xFF};

// Fills dead bytes with that, for one run. Borrows the session.
Reaper Poisoner(const Session& session, std::span<const ObservedValue> values);

// Its first call observes when each buffer dies. Later calls, which must take
// the same steps, poison the arena's bytes wherever they are dead.
Runner::Instrument PoisoningInstrument();

}  // namespace memplan

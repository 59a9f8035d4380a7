// Follows a run through the addresses that its steps write and read, and acts
// on the deaths of its values in later runs.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "profiler/verify/address_map.h"
#include "profiler/verify/findings.h"
#include "runtime/session/runner.h"
#include "runtime/session/session.h"

namespace memplan {

// Bytes of an arena, from their first write to their last access. A buffer
// inside a loop gives one for each iteration. Time counts executed steps.
struct ObservedValue {
  uint32_t buffer = 0;
  // From the start of the buffer's pool.
  ByteRange bytes;
  int64_t first = 0;
  int64_t last = 0;
};

// Begin after the inputs are set, observe one run, then call Finish.
class Tracer final : public Observer {
 public:
  // Reports to `findings` each read of bytes that another buffer has written.
  Tracer(const Session& session, Findings& findings);

  Status Before(const Call& call) noexcept override;
  Status After(const Call& call) noexcept override;

  // The caller's reading of the results comes at a time after every step.
  std::vector<ObservedValue> Finish();

  int64_t steps_run() const { return time_; }

 private:
  // A write, as the owner of the bytes that it covered.
  struct Mark {
    size_t value = 0;
    int64_t time = 0;
    // None for the caller's.
    std::optional<uint32_t> step;
  };

  // Nothing for an operand that is absent, empty or outside the arenas.
  std::optional<ByteRange> AddressesOf(const fb::Operand& operand) const;
  AddressMap<Mark>& MarksOf(uint32_t buffer);
  void OnRead(const fb::Operand& operand, std::optional<uint32_t> step);
  void OnWrite(const fb::Operand& operand, std::optional<uint32_t> step);

  const Session& session_;
  Findings& findings_;
  int64_t time_ = 0;
  std::vector<ObservedValue> values_;
  // By buffer, its latest value.
  std::map<uint32_t, size_t> latest_;
  // By pool.
  std::vector<AddressMap<Mark>> marks_;
};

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

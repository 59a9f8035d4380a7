// Follows a run through the addresses that its steps write and read.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "profiler/verify/address_map.h"
#include "profiler/verify/findings.h"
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

}  // namespace memplan

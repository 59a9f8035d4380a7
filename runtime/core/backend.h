// What the executor asks of a device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "runtime/core/status.h"
#include "schema/primitives.h"

namespace memplan {

// An operand in device memory. `data` is the address of its element [0, .., 0],
// so `offset` is already applied; it is aligned to the element, and to no more.
struct TensorRef : OperandLayout {
  std::byte* data = nullptr;
};

// One step, resolved. A primitive's call has passed SignatureFault.
struct Call {
  uint32_t step = 0;
  uint32_t stream = 0;
  Op op = Op::kOpaque;
  const fb::Attributes* attributes = nullptr;
  std::span<const TensorRef> operands;
};

struct ProgramCounts {
  uint32_t steps = 0;
  uint32_t streams = 1;
  uint32_t events = 0;
};

inline constexpr int64_t kWorkspaceAlignment = 256;

inline constexpr Status kCannotCapture = {Code::kBadArgument,
                                          "this backend cannot capture steps"};

// Serves one executor. Loading is Reserve, Prepare for each primitive step, and
// BindWorkspace; only those may allocate. The defaults suit a backend that does
// each step at once, in the order given.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual Status Reserve(const ProgramCounts& counts) = 0;

  // The operands have no `data` yet. Their layouts, offsets apart, and the
  // attributes stay the same, and stay valid, for the backend's life.
  virtual Status Prepare(const Call& call) = 0;

  // The scratch memory that the prepared steps need, as one region.
  virtual int64_t workspace_bytes() const = 0;
  virtual Status BindWorkspace(std::span<std::byte> workspace) = 0;

  // Does, or enqueues, a prepared step.
  virtual Status Launch(const Call& call) noexcept = 0;

  virtual Status Record(uint32_t /*stream*/, uint32_t /*event*/) noexcept {
    return {};
  }
  virtual Status Wait(uint32_t /*stream*/, uint32_t /*event*/) noexcept {
    return {};
  }

  // Returns when the stream's earlier steps are done.
  virtual Status Drain(uint32_t /*stream*/) noexcept { return {}; }

  // The device's own handle, for a library that enqueues work there.
  virtual void* native_stream(uint32_t /*stream*/) noexcept { return nullptr; }

  // Reads one bool after the stream's earlier steps.
  virtual Status ReadFlag(uint32_t /*stream*/, const std::byte* flag,
                          bool& value) noexcept {
    value = *flag != std::byte{0};
    return {};
  }

  // Between these two, steps are recorded instead of run. Replay then runs them
  // all at once, on the same addresses. A new capture of a slot replaces it.
  virtual Status BeginCapture() { return kCannotCapture; }
  virtual Status EndCapture(uint32_t /*slot*/) { return kCannotCapture; }
  virtual Status Replay(uint32_t /*slot*/) noexcept { return kCannotCapture; }

  // Around a Launch, for the profiler. `label` names the step to the device's
  // own tools. EndSpan waits for the step, and gives its time on the device if
  // that differs from the host's.
  virtual Status BeginSpan(uint32_t /*stream*/,
                           const char* /*label*/) noexcept {
    return {};
  }
  virtual Status EndSpan(uint32_t /*stream*/,
                         std::optional<double>& /*seconds*/) noexcept {
    return {};
  }

  // Returns when every stream is idle, with any failure that it held back.
  virtual Status Finish() noexcept { return {}; }

  // Whether steps run on the host, in order, as an embedder's kernel expects.
  virtual bool runs_on_host() const noexcept { return true; }

  // How many launches so far took a slow kernel because a library refused them.
  virtual int64_t fallback_launches() const noexcept { return 0; }

  // Whether a call into a third-party library is under way, on any thread. The
  // profiler asks this from inside malloc, to tell whose allocation it is.
  virtual bool in_library() const noexcept { return false; }
};

}  // namespace memplan

// What the executor asks of a device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "runtime/core/status.h"
#include "schema/ops/primitives.h"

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
  // Of the call scalars, the arenas and the external inputs together.
  uint32_t bindings = 0;
  // What the plan counts for the CPU's workspace; 0 sets no limit.
  int64_t workspace_bytes = 0;
};

inline constexpr int64_t kWorkspaceAlignment = 256;

// On the backend's device. The executor borrows all of it, and `pools` itself.
struct Memory {
  std::span<const std::span<std::byte>> pools;
  // As Plan::WeightsOf gives it.
  std::span<const std::byte> weights;
  std::span<std::byte> state;
  std::span<std::byte> workspace;
  // The external inputs, each at the index that is its buffer's `pool`. Bind
  // again to move one.
  std::span<const std::span<std::byte>> external;
};

// Steps that need nothing of the host on their way, with all that their
// addresses depend on. Equal segments enqueue the same work.
struct Segment {
  uint32_t first_step = 0;
  const Memory& memory;
  // Only the call scalars matter.
  std::span<const fb::Variable> variables;
  std::span<const int64_t> values;
};

// Launches a segment's steps one by one.
class SegmentIssuer {
 public:
  virtual Status Issue() noexcept = 0;

 protected:
  ~SegmentIssuer() = default;
};

// What a backend has done so far.
struct BackendReport {
  // Launches that took a slow kernel because no library took them.
  int64_t fallback_launches = 0;
  // Segments that were enqueued in one piece, and the launches in them.
  int64_t replays = 0;
  int64_t replayed_launches = 0;
  // The first failure that it has worked round at a cost in speed, or else that
  // the plan suits another device, or else null. Lasts as long as the backend.
  const char* warning = nullptr;
};

// Serves one executor. Loading is Reserve, Prepare for each primitive step,
// BindWorkspace and Preload; only those may allocate. The defaults suit a
// backend that does each step at once, in the order given.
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

  // Called once for each prepared step, when it first has addresses. Does what
  // its first launch would otherwise do besides the work, such as loading code.
  virtual Status Preload(const Call& /*call*/) { return {}; }

  // Comes before the steps of each run.
  virtual Status Start() noexcept { return {}; }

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

  // Has the segment issued, or enqueues in one piece what that would enqueue.
  // To learn it, a backend may first have the steps issued without effect.
  virtual Status Enqueue(const Segment& /*segment*/, SegmentIssuer& issuer,
                         bool& replayed) noexcept {
    replayed = false;
    return issuer.Issue();
  }
  // Drops what Enqueue has learnt, which may hold on to a transport's objects.
  virtual void ForgetSegments() noexcept {}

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

  virtual BackendReport report() const noexcept { return {}; }

  // Whether a call into a third-party library is under way, on any thread. The
  // profiler asks this from inside malloc, to tell whose allocation it is.
  virtual bool in_library() const noexcept { return false; }
};

}  // namespace memplan

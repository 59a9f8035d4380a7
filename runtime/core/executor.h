// Runs one rank of a plan inside the caller's memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

#include "runtime/core/backend.h"
#include "runtime/core/device.h"
#include "runtime/core/plan.h"
#include "runtime/core/transport.h"
#include "schema/limits.h"

namespace memplan {

// The embedder's implementation of an opaque operator.
struct Kernel {
  std::string_view name;
  Status (*run)(const Call& call, void* context) noexcept = nullptr;
  void* context = nullptr;
};

// Sees each step that reads or writes, and each wait that holds operands, every
// time that it runs. A transfer that it sees is complete before After.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual Status Before(const Call& call) noexcept = 0;
  virtual Status After(const Call& call) noexcept = 0;
};

// Where an executor keeps its variables and the current step's operands.
struct Registers {
  // One for each variable, and zero at first.
  std::span<int64_t> values;
  // At least MostOperands.
  std::span<TensorRef> operands;
};

// Of the steps whose operands a run resolves.
size_t MostOperands(const Program& program);

// Call Prepare, then Bind, then Run any number of times. Only the backend's
// part of the first two may allocate. Borrows the plan, the backend and
// the registers.
class Executor {
 public:
  // `rank` must be one of the plan's. A program that communicates needs a
  // `transport`, which is borrowed.
  Executor(const Plan& plan, uint32_t rank, Backend& backend,
           Registers registers, Transport* transport = nullptr);

  // Borrows `kernels`. Afterwards the backend knows its workspace's size.
  Status Prepare(std::span<const Kernel> kernels = {});

  Status Bind(const Memory& memory);

  // Until the next call of this, each buffer whose address is not null lies
  // there. Borrows `addresses`, which is empty or has one for each buffer. Only
  // for a backend that runs on the host.
  void Relocate(std::span<std::byte* const> addresses) noexcept {
    relocated_ = addresses;
  }

  // Gives a kCallScalar variable its value for the following runs; 0 at first.
  Status SetScalar(uint32_t variable, int64_t value) noexcept;

  // Where a port's operand lies. Requires Bind. Write the inputs before every
  // run: it reuses their bytes, and writing them destroys the last outputs.
  TensorRef Resolve(const fb::Operand& operand) const noexcept;

  // Returns when the outputs are complete. Without an observer, the backend is
  // offered whole segments.
  Status Run(uint32_t entry_point, Observer* observer = nullptr) noexcept;

  const Program& program() const { return program_; }
  const Memory& memory() const { return memory_; }
  int64_t value(uint32_t variable) const { return values_[variable]; }

 private:
  // Borrows `operands_` until the next call.
  Call MakeCall(uint32_t index) noexcept;
  const Kernel* FindKernel(const fb::Step& step) const noexcept;
  Status Compute(uint32_t index, Observer* observer) noexcept;
  Status Wait(uint32_t index, Observer* observer) noexcept;
  Status Test(uint32_t index, Observer* observer, bool& holds) noexcept;
  // Does the step at `index` and moves `index` to the next that is to run.
  Status Advance(uint32_t& index, Observer* observer) noexcept;

  Status Issue(uint32_t begin, uint32_t end, Observer* observer) noexcept;
  // The first outermost region of [begin, end) with a branch on data in it, as
  // steps [first, second); both are `end` if there is none.
  std::pair<uint32_t, uint32_t> NextBranch(uint32_t begin,
                                           uint32_t end) const noexcept;
  Status EnqueueSegment(uint32_t begin, uint32_t end) noexcept;
  Status IssueEntry(const fb::EntryPoint& entry, Observer* observer) noexcept;
  // Calls `visit` on each step that has a kernel.
  Status ForEachPrimitive(Status (Backend::*visit)(const Call&));

  const Plan* plan_;
  uint32_t rank_;
  Program program_;
  Backend* backend_;
  Transport* transport_;
  std::span<const Kernel> kernels_;
  Memory memory_;
  std::span<std::byte* const> relocated_;
  bool prepared_ = false;
  bool bound_ = false;
  bool preloaded_ = false;
  bool communicates_ = false;
  std::span<int64_t> values_;
  std::span<TensorRef> operands_;
};

// Enough for any plan.
struct AllRegisters {
  std::array<int64_t, kMaxVariables> all_values = {};
  std::array<TensorRef, kMaxOperands> all_operands;
};

// An executor with registers of its own.
class StandaloneExecutor : private AllRegisters, public Executor {
 public:
  StandaloneExecutor(const Plan& plan, uint32_t rank, Backend& backend,
                     Transport* transport = nullptr)
      : Executor(plan, rank, backend, {all_values, all_operands}, transport) {}
  StandaloneExecutor(const StandaloneExecutor&) = delete;
  StandaloneExecutor& operator=(const StandaloneExecutor&) = delete;
  ~StandaloneExecutor() = default;
};

// The bytes that a tensor's elements span, counted from its `data`.
inline ByteRange ExtentFromData(const TensorRef& tensor) {
  return Extent({tensor.dtype, tensor.shape, tensor.strides});
}

// Here and below, a null device stands for the host's own memory.
Status CopyBytes(Device* device, std::span<const std::byte> from,
                 std::byte* to);

// Sets the bound state to what the model was saved with.
Status InitializeState(const Executor& executor, Device* device);

}  // namespace memplan

// An executor together with the memory that it runs in.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "llvm/Support/Error.h"
#include "profiler/npy/npy.h"
#include "profiler/verify/names.h"
#include "runtime/core/executor.h"
#include "runtime/cpu/cpu_device.h"

namespace memplan {

// Borrows what it points to.
struct SessionOptions {
  // As Plan::FindWeights gives them, or another session's.
  std::span<const std::byte> weights;
  bool weights_on_device = false;
  std::span<const Kernel> kernels;
  uint32_t rank = 0;
  uint32_t entry_point = 0;
  Device* device = &CpuDevice();
  BackendOptions backend;
  // See Device::Allocate.
  bool sparse_arena = false;
};

// One for each output; nothing for None.
using Outputs = std::vector<std::optional<Array>>;

class Session {
 public:
  // Borrows the plan. Takes all the memory that the session will ever need.
  static llvm::Expected<std::unique_ptr<Session>> Load(
      const Plan& plan, const SessionOptions& options);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  // To what the model was saved with.
  llvm::Error ResetState();

  // Needed before every run, one array for each input. A bf16 input also takes
  // f32, which is what NumPy has.
  llvm::Error SetInputs(std::span<const Array> inputs);

  // Allocates nothing unless the observer does.
  Status Run(Observer* observer = nullptr) {
    return executor_.Run(options_.entry_point, observer);
  }

  llvm::Expected<std::vector<std::byte>> Download(
      std::span<const std::byte> memory) const;
  llvm::Expected<Array> ReadPort(const fb::Port& port) const;
  llvm::Expected<Outputs> ReadOutputs() const;

  // With the weights as the device sees them.
  const SessionOptions& options() const { return options_; }
  Device& device() const { return *options_.device; }
  Executor& executor() { return executor_; }
  const Executor& executor() const { return executor_; }
  Backend& backend() const { return *backend_; }
  const Program& program() const { return executor_.program(); }
  const fb::EntryPoint& entry() const {
    return *program().table->entry_points()->Get(options_.entry_point);
  }
  const Names& names() const { return names_; }
  std::span<const std::span<std::byte>> pools() const { return pools_; }
  std::span<std::byte> state() const { return state_; }
  // As Memory::external.
  std::span<const std::span<std::byte>> external() const { return external_; }
  int64_t allocated_bytes() const;

 private:
  Session(const Plan& plan, const SessionOptions& options,
          std::unique_ptr<Backend> backend);
  llvm::Error CheckRoom(int64_t weight_bytes) const;
  llvm::Error TakeMemory();
  llvm::Expected<std::span<std::byte>> Allocate(int64_t bytes,
                                                const char* purpose,
                                                bool sparse = false);

  const Plan* plan_;
  SessionOptions options_;
  std::vector<std::span<std::byte>> owned_;
  std::unique_ptr<Backend> backend_;
  Executor executor_;
  Names names_;
  std::vector<std::span<std::byte>> pools_;
  std::span<std::byte> state_;
  std::vector<std::span<std::byte>> external_;
};

// Why the array cannot be this input, if it cannot.
llvm::Error CheckInput(const Plan& plan, const Program& program,
                       const fb::Port& port, const Array& array);

}  // namespace memplan

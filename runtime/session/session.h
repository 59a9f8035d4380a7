// One rank's executor, together with the memory that it runs in.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "llvm/Support/Error.h"
#include "runtime/core/executor.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/session/array.h"
#include "runtime/session/names.h"
#include "runtime/session/rank_link.h"

namespace memplan {

// Borrows what it points to.
struct SessionOptions {
  // As Plan::WeightsOf gives them, or another session's.
  std::span<const std::byte> weights;
  bool weights_on_device = false;
  std::span<const Kernel> kernels;
  uint32_t rank = 0;
  // Null for a rank that is alone.
  Peers* peers = nullptr;
  uint32_t entry_point = 0;
  // The value of the call scalar "lane", if the program has one.
  int64_t lane = 0;
  Device* device = &CpuDevice();
  BackendOptions backend;
  // See Device::Allocate.
  bool sparse_arena = false;
  // Gets BackendReport::warning when the session ends, on the rank's thread.
  std::function<void(const char*)> warn;
  // Fails if the weights have changed. A Runner asks after each call.
  std::function<llvm::Error()> check_weights;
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

  // A rank that has peers connects before it runs, when they do. Only one of
  // its sessions may be connected at a time.
  llvm::Error Connect();
  void Disconnect() { link_.Disconnect(); }
  // By default the peers hear of a failed run as ToError words it.
  void ExplainFailuresBy(RankLink::Explainer explain) {
    link_.set_explainer(std::move(explain));
  }

  // For the following inputs, runs and outputs. The state stays.
  llvm::Error Select(uint32_t entry_point, int64_t lane);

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
  // With zeros as their padding.
  llvm::Expected<std::optional<Array>> ReadOutput(uint32_t index) const;
  llvm::Expected<Outputs> ReadOutputs() const;

  const Plan& plan() const { return *plan_; }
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
  // Of the backend or of the transport.
  bool in_library() const {
    return backend_->in_library() || link_.in_library();
  }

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
  RankLink link_;
  Executor executor_;
  Names names_;
  std::vector<std::span<std::byte>> pools_;
  std::span<std::byte> state_;
  std::vector<std::span<std::byte>> external_;
};

// Why the array cannot be this input, if it cannot.
llvm::Error CheckInput(const std::string& name, DType dtype,
                       std::span<const int64_t> shape, const Array& array);

// Fails unless the plan has entry points, and a kernel for every step.
llvm::Error CheckRunnable(const Plan& plan);

// As Plan::FindWeights, which trusts the file's header. This reads all the data
// too, and compares its digest.
llvm::Error FindIntactWeights(const Plan& plan, std::string_view file,
                              std::span<const std::byte>& data);

}  // namespace memplan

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
#include "runtime/cpu/cpu_backend.h"
#include "runtime/session/array.h"
#include "runtime/session/names.h"
#include "runtime/session/peers.h"

namespace memplan {

// A session's way to the other ranks. An executor keeps its transport for life,
// while a rank can have only one at a time, so this stands between them.
class RankLink final : public Transport {
 public:
  // Words a failed run for the other ranks.
  using Explainer = std::function<llvm::Error(const Status&)>;

  void set_explainer(Explainer explain) { explain_ = std::move(explain); }

  llvm::Error Connect(Peers& peers, Backend& backend) {
    peers_ = &peers;
    uses_library_ = std::string_view(peers.world().name()) != "threads";
    return ToError(peers.world().Connect(peers.rank(), backend, transport_));
  }
  void Disconnect() { transport_.reset(); }

  // As Backend::in_library, for the rank's own thread.
  bool in_library() const { return in_library_; }

  Status Start(const Call& call) noexcept override {
    return Pass([&] { return transport_->Start(call); });
  }
  Status Complete(uint32_t stream) noexcept override {
    return Pass([&] { return transport_->Complete(stream); });
  }
  Status Record(uint32_t stream, uint32_t event) noexcept override {
    return Pass([&] { return transport_->Record(stream, event); });
  }
  Status Wait(uint32_t stream, uint32_t event) noexcept override {
    return Pass([&] { return transport_->Wait(stream, event); });
  }
  bool enqueues() const noexcept override {
    return transport_ && transport_->enqueues();
  }
  Status AwaitReplay() noexcept override {
    return Pass([&] { return transport_->AwaitReplay(); });
  }
  Status Finish(Status status) noexcept override {
    // Before the transport tells them, which knows no step's name.
    if (!status.ok() && status.code != Code::kRankLost && peers_ != nullptr) {
      JobFailure::Of(explain_(status), peers_->rank())
          .Announce(peers_->world());
    }
    return Pass([&] { return transport_->Finish(status); });
  }

 private:
  template <typename Callable>
  Status Pass(const Callable& call) noexcept {
    if (!transport_) return {Code::kBadArgument, "the rank is not connected"};
    in_library_ = uses_library_;
    const Status status = call();
    in_library_ = false;
    return status;
  }

  Explainer explain_;
  Peers* peers_ = nullptr;
  std::unique_ptr<Transport> transport_;
  bool uses_library_ = false;
  bool in_library_ = false;
};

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

// A decoder's call scalars beside its lane; see schema/decoder_ports.h.
struct RowScalars {
  int64_t row = 0;
  bool cleared = false;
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
  llvm::Error Select(uint32_t entry_point, int64_t lane, RowScalars row = {});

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
  StandaloneExecutor executor_;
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

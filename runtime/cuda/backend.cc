#include "runtime/cuda/backend.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "runtime/cuda/gpu.h"
#include "runtime/cuda/handles.h"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/cuda/libraries/libraries.h"
#include "runtime/math/operands.h"

namespace memplan::cuda {
namespace {

using OwnKernel = Status (*)(const Call&, const Context&) noexcept;

OwnKernel KernelFor(Op op) {
  constexpr std::pair<Op, OwnKernel> kKernels[] = {
      {Op::kCopy, Copy},
      {Op::kFill, Fill},
      {Op::kElementwise, Elementwise},
      {Op::kReduce, Reduce},
      {Op::kScan, Scan},
      {Op::kSoftmax, Softmax},
      {Op::kNorm, Norm},
      {Op::kBatchNorm, BatchNorm},
      {Op::kMatmul, Matmul},
      {Op::kConv, Conv},
      {Op::kPool, Pool},
      {Op::kAttention, Attention},
      {Op::kGather, Gather},
      {Op::kScatter, Scatter},
      {Op::kChain, Chain},
      {Op::kSoftmaxBackward, SoftmaxBackward},
      {Op::kNormBackward, NormBackward},
      {Op::kPoolBackward, PoolBackward},
      {Op::kAttentionBackward, AttentionBackward}};
  for (const auto& [known, kernel] : kKernels) {
    if (known == op) return kernel;
  }
  return nullptr;
}

// Host memory that the device can write.
struct Mailbox {
  uint32_t bad_index_step = 0;
  uint8_t flag = 0;
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const BackendOptions& options)
      : libraries_(MakeLibraries(options)) {}

  Status Reserve(const ProgramCounts& counts) override {
    MEMPLAN_TRY(UseOwnGpu());
    steps_.assign(counts.steps, {});
    graphs_.clear();
    lanes_ = std::vector<Lane>(counts.streams);
    events_ = std::vector<Event>(counts.events);
    void* host = nullptr;
    MEMPLAN_CUDA_TRY(cudaHostAlloc, &host, sizeof(Mailbox),
                     cudaHostAllocMapped);
    mailbox_.reset(new (host) Mailbox);
    void* on_device = nullptr;
    MEMPLAN_CUDA_TRY(cudaHostGetDevicePointer, &on_device, host, 0);
    for (Lane& lane : lanes_) {
      MEMPLAN_TRY(Create(lane.stream));
      MEMPLAN_TRY(Create(lane.marker));
      lane.context.stream = lane.stream.get();
      lane.context.bad_index_step =
          &static_cast<Mailbox*>(on_device)->bad_index_step;
    }
    for (Event& event : events_) MEMPLAN_TRY(Create(event));
    MEMPLAN_TRY(Create(span_start_, cudaEventDefault));
    return Create(span_end_, cudaEventDefault);
  }

  Status Prepare(const Call& call) override {
    const OwnKernel kernel = KernelFor(call.op);
    if (kernel == nullptr) {
      return {Code::kNoKernel, "the CUDA backend lacks this primitive"};
    }
    if (!math::HasWork(call)) return {};
    Step& step = steps_[call.step];
    step.kernel = kernel;
    MEMPLAN_TRY(libraries_->Prepare(call, step.library));
    if (step.library != nullptr) {
      int64_t& bytes = lanes_[call.stream].workspace_bytes;
      bytes = std::max(
          bytes, RoundUp(step.library->workspace_bytes(), kWorkspaceAlignment));
    }
    return {};
  }

  // Streams run at the same time, so each has a part of its own.
  int64_t workspace_bytes() const override {
    int64_t bytes = 0;
    for (const Lane& lane : lanes_) bytes += lane.workspace_bytes;
    return bytes;
  }

  Status BindWorkspace(std::span<std::byte> workspace) override {
    if (std::ssize(workspace) < workspace_bytes()) {
      return {Code::kBadArgument, "the workspace is too small"};
    }
    for (Lane& lane : lanes_) {
      lane.context.workspace = workspace.first(lane.workspace_bytes);
      workspace = workspace.subspan(lane.workspace_bytes);
    }
    return {};
  }

  Status Launch(const Call& call) noexcept override {
    const Step& step = steps_[call.step];
    if (step.kernel == nullptr) return {};
    MEMPLAN_TRY(UseOwnGpu());
    const Context& context = lanes_[call.stream].context;
    if (step.library != nullptr && step.library->Accepts(call)) {
      return step.library->Launch(call, context);
    }
    if (call.op == Op::kMatmul || call.op == Op::kConv) ++fallback_launches_;
    return step.kernel(call, context);
  }

  Status Record(uint32_t stream, uint32_t event) noexcept override {
    MEMPLAN_CUDA_TRY(cudaEventRecord, events_[event].get(), StreamOf(stream));
    return {};
  }

  Status Wait(uint32_t stream, uint32_t event) noexcept override {
    MEMPLAN_CUDA_TRY(cudaStreamWaitEvent, StreamOf(stream),
                     events_[event].get(), 0);
    return {};
  }

  Status Drain(uint32_t stream) noexcept override {
    if (capturing_) return kCannotCaptureTransfer;
    MEMPLAN_CUDA_TRY(cudaStreamSynchronize, StreamOf(stream));
    return {};
  }

  void* native_stream(uint32_t stream) noexcept override {
    return StreamOf(stream);
  }

  Status ReadFlag(uint32_t stream, const std::byte* flag,
                  bool& value) noexcept override {
    if (capturing_) {
      return {Code::kBadArgument, "a branch on data cannot be captured"};
    }
    MEMPLAN_CUDA_TRY(cudaMemcpyAsync, &mailbox_->flag, flag, 1,
                     cudaMemcpyDeviceToHost, StreamOf(stream));
    MEMPLAN_CUDA_TRY(cudaStreamSynchronize, StreamOf(stream));
    value = mailbox_->flag != 0;
    return {};
  }

  // The capture starts on stream 0, forks to the others and joins them again.
  Status BeginCapture() override {
    MEMPLAN_CUDA_TRY(cudaStreamBeginCapture, StreamOf(0),
                     cudaStreamCaptureModeThreadLocal);
    capturing_ = true;
    for (uint32_t stream = 1; stream < lanes_.size(); ++stream) {
      MEMPLAN_TRY(Follow(stream, 0));
    }
    return {};
  }

  Status EndCapture(uint32_t slot) override {
    if (!std::exchange(capturing_, false)) {
      return {Code::kBadArgument, "no capture has begun"};
    }
    Status joined;
    for (uint32_t stream = 1; joined.ok() && stream < lanes_.size(); ++stream) {
      joined = Follow(0, stream);
    }
    // Also after a failure, which would otherwise leave the streams capturing.
    cudaGraph_t captured = nullptr;
    const cudaError_t ended = cudaStreamEndCapture(StreamOf(0), &captured);
    const Unique<cudaGraph_t, cudaGraphDestroy> graph(captured);
    MEMPLAN_TRY(joined);
    MEMPLAN_TRY(Check(ended, "cudaStreamEndCapture"));
    cudaGraphExec_t instance = nullptr;
    MEMPLAN_CUDA_TRY(cudaGraphInstantiate, &instance, graph.get(), 0);
    graphs_[slot].reset(instance);
    return {};
  }

  Status Replay(uint32_t slot) noexcept override {
    const auto found = graphs_.find(slot);
    if (found == graphs_.end())
      return {Code::kBadArgument, "nothing was captured"};
    MEMPLAN_CUDA_TRY(cudaGraphLaunch, found->second.get(), StreamOf(0));
    return {};
  }

  Status BeginSpan(uint32_t stream, const char* label) noexcept override {
    nvtxRangePushA(label);
    MEMPLAN_CUDA_TRY(cudaEventRecord, span_start_.get(), StreamOf(stream));
    return {};
  }

  Status EndSpan(uint32_t stream,
                 std::optional<double>& seconds) noexcept override {
    const cudaError_t recorded =
        cudaEventRecord(span_end_.get(), StreamOf(stream));
    nvtxRangePop();
    MEMPLAN_TRY(Check(recorded, "cudaEventRecord"));
    MEMPLAN_CUDA_TRY(cudaEventSynchronize, span_end_.get());
    float milliseconds = 0;
    MEMPLAN_CUDA_TRY(cudaEventElapsedTime, &milliseconds, span_start_.get(),
                     span_end_.get());
    seconds = milliseconds / 1000.0;
    return {};
  }

  Status Finish() noexcept override {
    cudaError_t first_error = cudaSuccess;
    for (const Lane& lane : lanes_) {
      const cudaError_t error = cudaStreamSynchronize(lane.stream.get());
      if (first_error == cudaSuccess) first_error = error;
    }
    MEMPLAN_TRY(Check(first_error, "cudaStreamSynchronize"));
    if (const uint32_t step = std::exchange(mailbox_->bad_index_step, 0)) {
      return {Code::kIndexOutOfRange, "an index is out of range", step - 1};
    }
    return {};
  }

  bool runs_on_host() const noexcept override { return false; }
  int64_t fallback_launches() const noexcept override {
    return fallback_launches_;
  }

  // Every launch passes through the driver, on threads that we cannot see, so
  // the host's heap says nothing about our own code here.
  bool in_library() const noexcept override { return true; }

 private:
  struct Step {
    // Null if there is nothing to do.
    OwnKernel kernel = nullptr;
    const LibraryStep* library = nullptr;
  };

  struct Lane {
    Stream stream;
    Event marker;
    Context context;
    int64_t workspace_bytes = 0;
  };

  cudaStream_t StreamOf(uint32_t stream) const {
    return lanes_[stream].stream.get();
  }

  Status Follow(uint32_t follower, uint32_t leader) {
    cudaEvent_t marker = lanes_[leader].marker.get();
    MEMPLAN_CUDA_TRY(cudaEventRecord, marker, StreamOf(leader));
    MEMPLAN_CUDA_TRY(cudaStreamWaitEvent, StreamOf(follower), marker, 0);
    return {};
  }

  Unique<Mailbox*, cudaFreeHost> mailbox_;
  std::vector<Lane> lanes_;
  std::vector<Event> events_;
  Event span_start_;
  Event span_end_;
  std::unique_ptr<Libraries> libraries_;
  std::vector<Step> steps_;
  std::map<uint32_t, Unique<cudaGraphExec_t, cudaGraphExecDestroy>> graphs_;
  bool capturing_ = false;
  int64_t fallback_launches_ = 0;
};

}  // namespace

std::unique_ptr<Backend> MakeCudaBackend(const BackendOptions& options) {
  return std::make_unique<CudaBackend>(options);
}

}  // namespace memplan::cuda

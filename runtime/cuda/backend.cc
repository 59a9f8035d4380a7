#include "runtime/core/backend.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/cuda/decomposition.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/graph_cache.h"
#include "runtime/cuda/handles.h"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/cuda/libraries/libraries.h"
#include "runtime/cuda/streams.h"
#include "runtime/math/operands.h"

namespace memplan::cuda {
namespace {

struct OwnKernel {
  Op op;
  Status (*launch)(const Call&, const Context&) noexcept;
  int64_t (*workspace_bytes)(const Call&) noexcept = nullptr;
  // Whether it only stands in for a library, and is many times slower.
  bool is_fallback = false;
};

constexpr OwnKernel kOwnKernels[] = {
    {Op::kCopy, Copy},
    {Op::kFill, Fill},
    {Op::kElementwise, Chain},
    {Op::kReduce, Reduce, ReduceWorkspaceBytes},
    {Op::kScan, Scan},
    {Op::kTopK, TopK},
    {Op::kSoftmax, Softmax},
    {Op::kNorm, Norm},
    {Op::kBatchNorm, BatchNorm},
    {.op = Op::kMatmul, .launch = Matmul, .is_fallback = true},
    {.op = Op::kConv, .launch = Conv, .is_fallback = true},
    {Op::kRoutedMatmul, RoutedMatmul, RoutedWorkspaceBytes},
    {Op::kRoutedMatmulBackward, RoutedMatmulBackward, RoutedWorkspaceBytes},
    {Op::kPool, Pool},
    {Op::kAttention, Attention, AttentionWorkspaceBytes},
    {Op::kLinearAttention, LinearAttention},
    {Op::kGather, Gather},
    {Op::kScatter, Scatter},
    {Op::kCacheWrite, CacheWrite},
    {Op::kChain, Chain},
    {Op::kRescale, Rescale},
    {Op::kLookup, Lookup},
    {Op::kIntegerSoftmax, IntegerSoftmax},
    {Op::kSoftmaxBackward, SoftmaxBackward},
    {Op::kNormBackward, NormBackward},
    {Op::kPoolBackward, PoolBackward},
    {Op::kAttentionBackward, AttentionBackward,
     AttentionBackwardWorkspaceBytes}};

const OwnKernel* OwnKernelOf(Op op) {
  const auto* found = std::ranges::find(kOwnKernels, op, &OwnKernel::op);
  return found != std::end(kOwnKernels) ? found : nullptr;
}

constexpr const char* kTunedForCpu =
    "the plan was tuned for a CPU, so its products take extra steps and "
    "workspace on a GPU; plan with --target cuda for speed";

// A graph unrolls loops, and takes device memory for each launch.
constexpr int64_t kMaxStepsInGraph = 32768;

// Host memory that the device can write.
struct Mailbox {
  uint32_t bad_index_step = 0;
  uint8_t flag = 0;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Gpu& gpu, const BackendOptions& options)
      : gpu_(gpu),
        callers_stream_(static_cast<cudaStream_t>(options.stream)),
        captures_(!options.no_graphs),
        libraries_(options) {}

  ~CudaBackend() override { closing_.emplace(gpu_); }

  Status Reserve(const ProgramCounts& counts) override {
    const Gpu::Scope scope(gpu_);
    steps_ = std::vector<Step>(counts.steps);
    workspaces_.assign(counts.streams, {});
    graphs_.Reserve(counts.bindings);
    MEMPLAN_TRY(
        streams_.Create(counts.streams, counts.events, callers_stream_));
    void* host = nullptr;
    MEMPLAN_CUDA_TRY(cudaHostAlloc, &host, sizeof(Mailbox),
                     cudaHostAllocMapped);
    mailbox_.reset(new (host) Mailbox);
    void* on_device = nullptr;
    MEMPLAN_CUDA_TRY(cudaHostGetDevicePointer, &on_device, host, 0);
    bad_index_step_ = &static_cast<Mailbox*>(on_device)->bad_index_step;
    MEMPLAN_TRY(Create(span_start_, cudaEventDefault));
    return Create(span_end_, cudaEventDefault);
  }

  Status Prepare(const Call& call) override {
    const Gpu::Scope scope(gpu_);
    if (call.op == Op::kIntegerConv) {
      return {
          Code::kNoKernel,
          "the CUDA backend has no integer_conv, the convolution or product "
          "of quantised values; run this plan on the CPU"};
    }
    if (OwnKernelOf(call.op) == nullptr) {
      return {Code::kNoKernel, "the CUDA backend lacks this primitive"};
    }
    if (!math::HasWork(call)) return {};
    Step& step = steps_[call.step];
    MEMPLAN_TRY(Decompose(call, step.decomposition));
    step.parts.resize(step.decomposition ? step.decomposition->size() : 1);
    int64_t& bytes = workspaces_[call.stream].bytes;
    const int64_t staged =
        step.decomposition ? step.decomposition->staged_bytes() : 0;
    return ForEachPart(call, [&](const Call& own, Part& part, const Context&) {
      int64_t wanted = 0;
      const Status status = PreparePart(own, part, wanted);
      bytes = std::max(bytes, staged + RoundUp(wanted, kWorkspaceAlignment));
      return status;
    });
  }

  // Streams run at the same time, so each has a part of its own.
  int64_t workspace_bytes() const override {
    int64_t bytes = 0;
    for (const Workspace& part : workspaces_) bytes += part.bytes;
    return bytes;
  }

  Status BindWorkspace(std::span<std::byte> workspace) override {
    if (std::ssize(workspace) < workspace_bytes()) {
      return {Code::kBadArgument, "the workspace is too small"};
    }
    for (Workspace& part : workspaces_) {
      part.memory = workspace.first(part.bytes);
      workspace = workspace.subspan(part.bytes);
    }
    return {};
  }

  // The driver loads a kernel when it is first launched. That takes memory, and
  // waits for running kernels, such as a collective that waits for another
  // rank.
  Status Preload(const Call& call) override {
    const Gpu::Scope scope(gpu_);
    return ForEachPart(call, std::bind_front(&CudaBackend::PreloadPart, this));
  }

  Status Start() noexcept override {
    const Gpu::Scope scope(gpu_);
    return callers_stream_ != nullptr ? streams_.Fork() : Status{};
  }

  Status Launch(const Call& call) noexcept override {
    if (steps_[call.step].parts.empty()) return {};
    const Gpu::Scope scope(gpu_);
    if (streams_.capturing() && ++captured_steps_ > kMaxStepsInGraph) {
      return {Code::kBackendFailed, "it would have too many steps"};
    }
    return ForEachPart(call, std::bind_front(&CudaBackend::LaunchPart, this));
  }

  Status Record(uint32_t stream, uint32_t event) noexcept override {
    const Gpu::Scope scope(gpu_);
    return streams_.Record(stream, event);
  }

  Status Wait(uint32_t stream, uint32_t event) noexcept override {
    const Gpu::Scope scope(gpu_);
    return streams_.Wait(stream, event);
  }

  Status Drain(uint32_t stream) noexcept override {
    const Gpu::Scope scope(gpu_);
    MEMPLAN_CUDA_TRY(cudaStreamSynchronize, streams_[stream]);
    return {};
  }

  void* native_stream(uint32_t stream) noexcept override {
    return streams_[stream];
  }

  Status ReadFlag(uint32_t stream, const std::byte* flag,
                  bool& value) noexcept override {
    const Gpu::Scope scope(gpu_);
    MEMPLAN_CUDA_TRY(cudaMemcpyAsync, &mailbox_->flag, flag, 1,
                     cudaMemcpyDeviceToHost, streams_[stream]);
    MEMPLAN_TRY(Drain(stream));
    value = mailbox_->flag != 0;
    return {};
  }

  // The first run is plain: a single call would not repay a graph, and NCCL
  // connects ranks when they first communicate. The second is recorded.
  Status Enqueue(const Segment& segment, SegmentIssuer& issuer,
                 bool& replayed) noexcept override {
    const Gpu::Scope scope(gpu_);
    GraphCache::Entry& entry = graphs_.Find(segment);
    if (++entry.runs == 2 && captures_) {
      const Status status =
          Capture([&] { return issuer.Issue(); }, entry.graph, entry.launches);
      if (status.code == Code::kRankLost) return status;
      if (!status.ok()) {
        Warn("no CUDA graph was recorded, so steps are launched one by one",
             status);
      }
    }
    replayed = entry.graph != nullptr;
    if (!replayed) return issuer.Issue();
    ++report_.replays;
    report_.replayed_launches += entry.launches;
    return streams_.Replay(entry.graph);
  }

  void ForgetSegments() noexcept override {
    const Gpu::Scope scope(gpu_);
    graphs_.Clear();
  }

  Status BeginSpan(uint32_t stream, const char* label) noexcept override {
    const Gpu::Scope scope(gpu_);
    nvtxRangePushA(label);
    MEMPLAN_CUDA_TRY(cudaEventRecord, span_start_.get(), streams_[stream]);
    return {};
  }

  Status EndSpan(uint32_t stream,
                 std::optional<double>& seconds) noexcept override {
    const Gpu::Scope scope(gpu_);
    const cudaError_t recorded =
        cudaEventRecord(span_end_.get(), streams_[stream]);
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
    const Gpu::Scope scope(gpu_);
    MEMPLAN_TRY(streams_.Synchronize());
    if (const uint32_t step = std::exchange(mailbox_->bad_index_step, 0)) {
      return {Code::kIndexOutOfRange, "an index is out of range", step - 1};
    }
    return {};
  }

  bool runs_on_host() const noexcept override { return false; }
  BackendReport report() const noexcept override { return report_; }

  // Every launch passes through the driver, on threads that we cannot see, so
  // the host's heap says nothing about our own code here.
  bool in_library() const noexcept override { return true; }

 private:
  // How a library's step has fared. Equal steps share one.
  struct Trial {
    explicit Trial(const LibraryStep* of) : step(of) {}

    const LibraryStep* step;
    bool loaded = false;
    bool refused = false;
  };

  struct Part {
    const OwnKernel* kernel = nullptr;
    Trial* library = nullptr;
  };

  struct Step {
    std::unique_ptr<Decomposition> decomposition;
    // Without a decomposition, one, or none if there is nothing to do.
    std::vector<Part> parts;
  };

  struct Workspace {
    int64_t bytes = 0;
    std::span<std::byte> memory;
  };

  // Leaves `decomposition` null for a step that is best run as it stands.
  Status Decompose(const Call& call,
                   std::unique_ptr<Decomposition>& decomposition) {
    if (IsTunedForCpu(call)) {
      if (report_.warning == nullptr) report_.warning = kTunedForCpu;
      decomposition = std::make_unique<Decomposition>(call);
      return {};
    }
    if (call.op != Op::kConv) return {};
    const LibraryStep* library = nullptr;
    MEMPLAN_TRY(libraries_.Prepare(call, library));
    if (library != nullptr) return {};
    // Perhaps only its layouts keep it from cuDNN.
    auto arranged = std::make_unique<Decomposition>(call);
    Decomposition::Operands operands;
    MEMPLAN_TRY(libraries_.Prepare(
        arranged->PartOf(call, arranged->product(), nullptr, operands),
        library));
    if (library != nullptr) decomposition = std::move(arranged);
    return {};
  }

  // Calls visit(call, part, context) for each part that has work to do.
  template <typename Visitor>
  Status ForEachPart(const Call& call, const Visitor& visit) {
    auto& [decomposition, parts] = steps_[call.step];
    Context context{streams_[call.stream], workspaces_[call.stream].memory,
                    bad_index_step_};
    if (decomposition == nullptr) {
      return parts.empty() ? Status{} : visit(call, parts[0], context);
    }
    std::byte* const staged = context.workspace.data();
    // Before it is bound, the workspace is empty.
    context.workspace = context.workspace.subspan(std::min<size_t>(
        decomposition->staged_bytes(), context.workspace.size()));
    for (size_t i = 0; i < parts.size(); ++i) {
      Decomposition::Operands operands;
      const Call own = decomposition->PartOf(call, i, staged, operands);
      if (math::HasWork(own)) MEMPLAN_TRY(visit(own, parts[i], context));
    }
    return {};
  }

  Status PreparePart(const Call& call, Part& part, int64_t& workspace_bytes) {
    part.kernel = OwnKernelOf(call.op);
    if (part.kernel->workspace_bytes != nullptr) {
      workspace_bytes = part.kernel->workspace_bytes(call);
    }
    const LibraryStep* library = nullptr;
    MEMPLAN_TRY(libraries_.Prepare(call, library));
    if (library == nullptr) return {};
    part.library = &trials_.try_emplace(library, library).first->second;
    workspace_bytes = std::max(workspace_bytes, library->workspace_bytes());
    return {};
  }

  Status PreloadPart(const Call& call, const Part& part, Context context) {
    if (captures_ && GoesToLibrary(call, part) &&
        !std::exchange(part.library->loaded, true)) {
      // A library can only be made to load by a launch, here one that never
      // runs. Whatever fails is dealt with when it fails in a run.
      GraphInstance unused;
      int64_t launches = 0;
      const auto launch = [&] {
        // A capture may take another stream in the caller's place.
        context.stream = streams_[call.stream];
        return part.library->step->Launch(call, context);
      };
      static_cast<void>(Capture(launch, unused, launches));
    }
    context.only_loads = true;
    return part.kernel->launch(call, context);
  }

  Status LaunchPart(const Call& call, const Part& part,
                    const Context& context) noexcept {
    if (GoesToLibrary(call, part)) {
      const Status status = part.library->step->Launch(call, context);
      // It has run outside a capture before, so the capture is what fails.
      if (status.code != Code::kNoKernel || streams_.capturing()) return status;
      part.library->refused = true;
      Warn("a library refused a step, so a slower kernel of ours runs it",
           status);
    }
    if (part.kernel->is_fallback) ++report_.fallback_launches;
    return part.kernel->launch(call, context);
  }

  static bool GoesToLibrary(const Call& call, const Part& part) {
    return part.library != nullptr && !part.library->refused &&
           part.library->step->Accepts(call);
  }

  template <typename Issue>
  Status Capture(const Issue& issue, GraphInstance& instance,
                 int64_t& launches) {
    captured_steps_ = 0;
    Status issued = streams_.BeginCapture();
    if (issued.ok()) issued = issue();
    Graph graph;
    const Status ended = streams_.EndCapture(graph);
    MEMPLAN_TRY(issued);
    MEMPLAN_TRY(ended);
    size_t nodes = 0;
    MEMPLAN_CUDA_TRY(cudaGraphGetNodes, graph.get(), nullptr, &nodes);
    launches = static_cast<int64_t>(nodes);
    cudaGraphExec_t made = nullptr;
    MEMPLAN_CUDA_TRY(cudaGraphInstantiate, &made, graph.get(), 0);
    instance.reset(made);
    return {};
  }

  // The first failure takes the place of kTunedForCpu.
  void Warn(const char* what, const Status& why) {
    if (report_.warning == warning_.data()) return;
    std::snprintf(warning_.data(), warning_.size(), "%s (%s)", what,
                  why.message);
    report_.warning = warning_.data();
  }

  const Gpu& gpu_;
  // Holds the GPU while the members below are destroyed.
  std::optional<Gpu::Scope> closing_;
  cudaStream_t callers_stream_;
  bool captures_;
  Unique<Mailbox*, cudaFreeHost> mailbox_;
  uint32_t* bad_index_step_ = nullptr;
  Streams streams_;
  std::vector<Workspace> workspaces_;
  Event span_start_;
  Event span_end_;
  Libraries libraries_;
  std::map<const LibraryStep*, Trial> trials_;
  std::vector<Step> steps_;
  GraphCache graphs_;
  int64_t captured_steps_ = 0;
  BackendReport report_;
  std::array<char, 384> warning_ = {};
};

}  // namespace

std::unique_ptr<Backend> MakeCudaBackend(const Gpu& gpu,
                                         const BackendOptions& options) {
  return std::make_unique<CudaBackend>(gpu, options);
}

}  // namespace memplan::cuda

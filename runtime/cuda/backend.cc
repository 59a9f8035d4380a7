#include "runtime/core/backend.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/cuda/gpu.h"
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
    {Op::kPool, Pool},
    {Op::kAttention, Attention, AttentionWorkspaceBytes},
    {Op::kGather, Gather},
    {Op::kScatter, Scatter},
    {Op::kCacheWrite, CacheWrite},
    {Op::kChain, Chain},
    {Op::kSoftmaxBackward, SoftmaxBackward},
    {Op::kNormBackward, NormBackward},
    {Op::kPoolBackward, PoolBackward},
    {Op::kAttentionBackward, AttentionBackward,
     AttentionBackwardWorkspaceBytes}};

// A graph unrolls loops, and takes device memory for each launch.
constexpr int64_t kMaxStepsInGraph = 32768;

// Host memory that the device can write.
struct Mailbox {
  uint32_t bad_index_step = 0;
  uint8_t flag = 0;
};

// The CUDA graphs of the segments that have run most recently.
// A graph holds addresses, so each lane and each binding of memory has its own,
// and going from one to another records nothing again.
class GraphCache {
 public:
  struct Entry {
    int64_t runs = 0;
    // Null before it is recorded, and if that has failed.
    GraphInstance graph;
    int64_t launches = 0;
  };

  // See ProgramCounts::bindings.
  void Reserve(uint32_t bindings) {
    constexpr size_t kMaxGraphs = 256;
    // The step, the weights, the state and the workspace.
    constexpr size_t kFixedParts = 4;
    slots_ = std::vector<Slot>(kMaxGraphs);
    wanted_.reserve(kFixedParts + bindings);
    for (Slot& slot : slots_) slot.key.reserve(kFixedParts + bindings);
  }

  // A new entry takes the place of the one that has been idle longest.
  Entry& Find(const Segment& segment) noexcept {
    const auto add = [&](std::span<const std::byte> region) {
      wanted_.push_back(reinterpret_cast<intptr_t>(region.data()));
    };
    const Memory& memory = segment.memory;
    wanted_.assign(1, segment.first_step);
    add(memory.weights);
    add(memory.state);
    add(memory.workspace);
    std::ranges::for_each(memory.pools, add);
    std::ranges::for_each(memory.external, add);
    for (size_t i = 0; i < segment.variables.size(); ++i) {
      if (segment.variables[i].kind() == fb::VariableKind::kCallScalar) {
        wanted_.push_back(segment.values[i]);
      }
    }
    auto slot = std::ranges::find(slots_, wanted_, &Slot::key);
    if (slot == slots_.end()) {
      slot = std::ranges::min_element(slots_, {}, &Slot::used_at);
      slot->key = wanted_;
      slot->entry = {};
    }
    slot->used_at = ++clock_;
    return slot->entry;
  }

  void Clear() noexcept {
    for (Slot& slot : slots_) slot.entry = {};
  }

 private:
  using Key = std::vector<int64_t>;

  struct Slot {
    Key key;
    uint64_t used_at = 0;
    Entry entry;
  };

  std::vector<Slot> slots_;
  Key wanted_;
  uint64_t clock_ = 0;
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
    steps_.assign(counts.steps, {});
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
    const auto* kernel =
        std::ranges::find(kOwnKernels, call.op, &OwnKernel::op);
    if (kernel == std::end(kOwnKernels)) {
      return {Code::kNoKernel, "the CUDA backend lacks this primitive"};
    }
    if (!math::HasWork(call)) return {};
    Step& step = steps_[call.step];
    step.kernel = kernel;
    const LibraryStep* library = nullptr;
    MEMPLAN_TRY(libraries_.Prepare(call, library));
    if (library != nullptr) {
      step.library = &trials_.try_emplace(library, library).first->second;
    }
    int64_t& bytes = workspaces_[call.stream].bytes;
    bytes = RoundUp(
        std::max({bytes, library != nullptr ? library->workspace_bytes() : 0,
                  kernel->workspace_bytes != nullptr
                      ? kernel->workspace_bytes(call)
                      : 0}),
        kWorkspaceAlignment);
    return {};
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
    const Step& step = steps_[call.step];
    if (step.kernel == nullptr) return {};
    const Gpu::Scope scope(gpu_);
    if (captures_ && GoesToLibrary(call) &&
        !std::exchange(step.library->loaded, true)) {
      // A library can only be made to load by a launch, here one that never
      // runs. Whatever fails is dealt with when it fails in a run.
      GraphInstance unused;
      int64_t launches = 0;
      static_cast<void>(Capture(
          [&] { return step.library->step->Launch(call, ContextOf(call)); },
          unused, launches));
    }
    Context context = ContextOf(call);
    context.only_loads = true;
    return step.kernel->launch(call, context);
  }

  Status Start() noexcept override {
    const Gpu::Scope scope(gpu_);
    return callers_stream_ != nullptr ? streams_.Fork() : Status{};
  }

  Status Launch(const Call& call) noexcept override {
    const Step& step = steps_[call.step];
    if (step.kernel == nullptr) return {};
    const Gpu::Scope scope(gpu_);
    if (streams_.capturing() && ++captured_steps_ > kMaxStepsInGraph) {
      return {Code::kBackendFailed, "it would have too many steps"};
    }
    const Context context = ContextOf(call);
    if (GoesToLibrary(call)) {
      const Status status = step.library->step->Launch(call, context);
      // It has run outside a capture before, so the capture is what fails.
      if (status.code != Code::kNoKernel || streams_.capturing()) return status;
      step.library->refused = true;
      Warn("a library refused a step, so a slower kernel of ours runs it",
           status);
    }
    if (step.kernel->is_fallback) ++report_.fallback_launches;
    return step.kernel->launch(call, context);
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

  struct Step {
    // Null if there is nothing to do.
    const OwnKernel* kernel = nullptr;
    Trial* library = nullptr;
  };

  struct Workspace {
    int64_t bytes = 0;
    std::span<std::byte> memory;
  };

  Context ContextOf(const Call& call) const {
    return {streams_[call.stream], workspaces_[call.stream].memory,
            bad_index_step_};
  }

  bool GoesToLibrary(const Call& call) const {
    const Trial* library = steps_[call.step].library;
    return library != nullptr && !library->refused &&
           library->step->Accepts(call);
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

  void Warn(const char* what, const Status& why) {
    if (report_.warning != nullptr) return;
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

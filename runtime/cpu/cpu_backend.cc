#include "runtime/cpu/cpu_backend.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <vector>

#include "runtime/core/executor.h"
#include "runtime/cpu/context.h"
#include "runtime/cpu/kernels.h"

namespace memplan {
namespace cpu {
namespace {

struct Kernel {
  Op op;
  Status (*launch)(const Call&, Context&) = nullptr;
  int64_t (*scratch_bytes)(const Call&) = nullptr;
};

constexpr Kernel kKernels[] = {
    {Op::kCopy, Copy},
    {Op::kFill, Fill},
    {Op::kElementwise, Elementwise},
    {Op::kReduce, Reduce},
    {Op::kScan, Scan},
    {Op::kTopK, TopK},
    {Op::kSoftmax, Softmax},
    {Op::kNorm, Norm},
    {Op::kBatchNorm, BatchNorm},
    {Op::kMatmul, Matmul, MatmulScratchBytes},
    {Op::kRoutedMatmul, RoutedMatmul, RoutedMatmulScratchBytes},
    {Op::kRoutedMatmulBackward, RoutedMatmulBackward,
     RoutedMatmulBackwardScratchBytes},
    {Op::kConv, Conv, ConvScratchBytes},
    {Op::kPool, Pool, PoolScratchBytes},
    {Op::kAttention, Attention, AttentionScratchBytes},
    {Op::kLinearAttention, LinearAttention, LinearAttentionScratchBytes},
    {Op::kGather, Gather},
    {Op::kScatter, Scatter},
    {Op::kCacheWrite, CacheWrite},
    {Op::kChain, Chain},
    {Op::kSoftmaxBackward, SoftmaxBackward},
    {Op::kNormBackward, NormBackward},
    {Op::kPoolBackward, PoolBackward},
    {Op::kAttentionBackward, AttentionBackward, AttentionBackwardScratchBytes},
    {Op::kIntegerConv, IntegerConv, IntegerConvScratchBytes},
    {Op::kRescale, Rescale},
    {Op::kLookup, TableLookup},
    {Op::kIntegerSoftmax, IntegerSoftmax},
};

Kernel KernelFor(Op op) {
  const auto* found = std::ranges::find(kKernels, op, &Kernel::op);
  return found == std::end(kKernels) ? Kernel{op} : *found;
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(uint32_t threads) : context_(threads) {}

  Status Reserve(const ProgramCounts& counts) override {
    launchers_.resize(counts.steps);
    limit_bytes_ = counts.workspace_bytes;
    return {};
  }

  Status Prepare(const Call& call) override {
    const Kernel kernel = KernelFor(call.op);
    if (kernel.launch == nullptr) {
      return {Code::kNoKernel, "the CPU backend lacks this primitive",
              call.step};
    }
    if (!math::HasWork(call)) return {};
    const int64_t scratch_bytes =
        kernel.scratch_bytes != nullptr ? kernel.scratch_bytes(call) : 0;
    int64_t threads = context_.all_threads();
    if (limit_bytes_ > 0 && scratch_bytes > 0) {
      threads = std::clamp<int64_t>(limit_bytes_ / scratch_bytes, 1, threads);
    }
    launchers_[call.step] = {kernel.launch, static_cast<int>(threads)};
    workspace_bytes_ = std::max(workspace_bytes_, scratch_bytes * threads);
    return {};
  }

  int64_t workspace_bytes() const override { return workspace_bytes_; }

  Status BindWorkspace(std::span<std::byte> workspace) override {
    const auto address = reinterpret_cast<uintptr_t>(workspace.data());
    if (std::ssize(workspace) < workspace_bytes_ ||
        (workspace_bytes_ > 0 && address % kWorkspaceAlignment != 0)) {
      return {Code::kBadArgument, "the workspace is too small or misaligned"};
    }
    context_.set_workspace(workspace);
    return {};
  }

  Status Launch(const Call& call) noexcept override {
    const auto [launch, threads] = launchers_[call.step];
    if (launch == nullptr) return {};
    context_.set_threads(threads);
    Status status = launch(call, context_);
    if (!status.ok()) status.step = call.step;
    return status;
  }

 private:
  struct Launcher {
    // Null for a step with nothing to do.
    decltype(Kernel::launch) launch = nullptr;
    int threads = 1;
  };

  Context context_;
  std::vector<Launcher> launchers_;
  int64_t limit_bytes_ = 0;
  int64_t workspace_bytes_ = 0;
};

class Host final : public Device {
 public:
  const char* name() const override { return "cpu"; }
  bool is_host() const override { return true; }
  Status QueryMemory(std::optional<MemoryUse>& /*use*/) override { return {}; }

  Status MakeBackend(const BackendOptions& options,
                     std::unique_ptr<Backend>& backend) override {
    backend = MakeCpuBackend(options.threads);
    return {};
  }

  Status Allocate(int64_t bytes, bool sparse,
                  std::span<std::byte>& memory) override {
    const auto size = static_cast<size_t>(bytes);
    void* start =
        mmap(nullptr, size, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | (sparse ? MAP_NORESERVE : 0), -1, 0);
    if (start == MAP_FAILED)
      return {Code::kBackendFailed, std::strerror(errno)};
    memory = {static_cast<std::byte*>(start), size};
    return {};
  }

  void Free(std::span<std::byte> memory) override {
    munmap(memory.data(), memory.size());
  }

  void Discard(std::span<std::byte> range) override {
    const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    void* start = range.data();
    size_t size = range.size();
    if (std::align(page, page, start, size) != nullptr) {
      madvise(start, size / page * page, MADV_DONTNEED);
    }
  }

  Status Copy(std::span<const std::byte> from, std::byte* to) override {
    return CopyBytes(nullptr, from, to);
  }

  Status Fill(std::span<std::byte> range, std::byte value) override {
    std::fill(range.begin(), range.end(), value);
    return {};
  }
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> MakeCpuBackend(uint32_t threads) {
  return std::make_unique<cpu::CpuBackend>(threads);
}

bool TakesCpuWorkspace(Op op) {
  return cpu::KernelFor(op).scratch_bytes != nullptr;
}

int64_t CpuWorkspaceBytes(const Call& call, uint32_t threads) {
  // With fewer elements than this for each, more threads gain little.
  constexpr double kElementsForThread = 8192;
  if (!TakesCpuWorkspace(call.op) || !math::HasWork(call)) return 0;
  double elements = 0;
  for (const TensorRef& operand : call.operands) {
    elements += static_cast<double>(ElementCount(operand.shape));
  }
  const double busy =
      std::clamp<double>(elements / kElementsForThread, 1, threads);
  return cpu::KernelFor(call.op).scratch_bytes(call) *
         static_cast<int64_t>(busy);
}

Device& CpuDevice() {
  static cpu::Host host;
  return host;
}

}  // namespace memplan

#include "runtime/cpu/cpu_backend.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "runtime/cpu/context.h"
#include "runtime/cpu/kernels.h"

namespace memplan {
namespace cpu {
namespace {

struct Kernel {
  Status (*launch)(const Call&, Context&) = nullptr;
  int64_t (*scratch_bytes)(const Call&) = nullptr;
};

Kernel KernelFor(Op op) {
  switch (op) {
    case Op::kCopy:
      return {Copy};
    case Op::kFill:
      return {Fill};
    case Op::kElementwise:
      return {Elementwise};
    case Op::kReduce:
      return {Reduce};
    case Op::kScan:
      return {Scan};
    case Op::kSoftmax:
      return {Softmax};
    case Op::kNorm:
      return {Norm};
    case Op::kBatchNorm:
      return {BatchNorm};
    case Op::kMatmul:
      return {Matmul, MatmulScratchBytes};
    case Op::kConv:
      return {Conv, ConvScratchBytes};
    case Op::kPool:
      return {Pool};
    case Op::kAttention:
      return {Attention, AttentionScratchBytes};
    case Op::kGather:
      return {Gather};
    case Op::kScatter:
      return {Scatter};
    case Op::kCacheWrite:
      return {CacheWrite};
    case Op::kChain:
      return {Chain};
    case Op::kSoftmaxBackward:
      return {SoftmaxBackward};
    case Op::kNormBackward:
      return {NormBackward};
    case Op::kPoolBackward:
      return {PoolBackward};
    case Op::kAttentionBackward:
      return {AttentionBackward, AttentionBackwardScratchBytes};
    default:
      return {};
  }
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(uint32_t threads) : context_(threads) {}

  Status Reserve(const ProgramCounts& counts) override {
    launchers_.resize(counts.steps);
    return {};
  }

  Status Prepare(const Call& call) override {
    const Kernel kernel = KernelFor(call.op);
    if (kernel.launch == nullptr) {
      return {Code::kNoKernel, "the CPU backend lacks this primitive",
              call.step};
    }
    if (!math::HasWork(call)) return {};
    launchers_[call.step] = kernel.launch;
    if (kernel.scratch_bytes != nullptr) {
      workspace_bytes_ = std::max(
          workspace_bytes_, kernel.scratch_bytes(call) * context_.threads());
    }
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
    const auto launch = launchers_[call.step];
    if (launch == nullptr) return {};
    Status status = launch(call, context_);
    if (!status.ok()) status.step = call.step;
    return status;
  }

 private:
  Context context_;
  // Null for a step with nothing to do.
  std::vector<decltype(Kernel::launch)> launchers_;
  int64_t workspace_bytes_ = 0;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> MakeCpuBackend(uint32_t threads) {
  return std::make_unique<cpu::CpuBackend>(threads);
}

}  // namespace memplan

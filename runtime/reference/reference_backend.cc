#include "runtime/reference/reference_backend.h"

#include <new>

#include "runtime/math/operands.h"
#include "runtime/reference/kernels.h"

namespace memplan {
namespace reference {
namespace {

using Launcher = Status (*)(const Call& call);

Launcher LauncherOf(Op op) {
  switch (op) {
    case Op::kCopy:
      return Copy;
    case Op::kFill:
      return Fill;
    case Op::kElementwise:
    case Op::kChain:
      return Elementwise;
    case Op::kReduce:
      return Reduce;
    case Op::kScan:
      return Scan;
    case Op::kSoftmax:
      return Softmax;
    case Op::kNorm:
      return Norm;
    case Op::kBatchNorm:
      return BatchNorm;
    case Op::kMatmul:
      return Matmul;
    case Op::kConv:
      return Conv;
    case Op::kPool:
      return Pool;
    case Op::kAttention:
      return Attention;
    case Op::kGather:
      return Gather;
    case Op::kScatter:
      return Scatter;
    case Op::kCacheWrite:
      return CacheWrite;
    default:
      return nullptr;
  }
}

class PlainBackend final : public Backend {
 public:
  // A virtual destructor would otherwise link the heap.
  static void operator delete(void* /*memory*/) {}

  Status Reserve(const ProgramCounts& /*counts*/) override { return {}; }

  Status Prepare(const Call& call) override {
    if (LauncherOf(call.op) != nullptr) return {};
    return {Code::kNoKernel, "the reference backend has no backward kernels",
            call.step};
  }

  int64_t workspace_bytes() const override { return 0; }
  Status BindWorkspace(std::span<std::byte> /*workspace*/) override {
    return {};
  }

  Status Launch(const Call& call) noexcept override {
    return math::HasWork(call) ? LauncherOf(call.op)(call) : Status{};
  }
};

}  // namespace
}  // namespace reference

Backend& ReferenceBackend() {
  using reference::PlainBackend;
  // A static object would link atexit, and with it the heap.
  alignas(PlainBackend) static std::byte place[sizeof(PlainBackend)];
  static Backend* const backend = new (place) PlainBackend;
  return *backend;
}

}  // namespace memplan

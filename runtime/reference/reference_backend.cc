#include "runtime/reference/reference_backend.h"

#include <new>
#include <utility>

#include "runtime/math/attributes.h"
#include "runtime/reference/kernels.h"

namespace memplan {
namespace reference {
namespace {

using Launcher = Status (*)(const Call& call);

template <Launcher Product>
Status Activated(const Call& call) {
  const Status status = Product(call);
  if (!status.ok() || !math::HasActivation(call)) return status;
  static_assert(int{MatmulOp::kY} == ConvOp::kY);
  return Elementwise(
      math::ActivationCall(call, call.operands[ConvOp::kY]).call());
}

constexpr std::pair<Op, Launcher> kLaunchers[] = {
    {Op::kCopy, Copy},
    {Op::kFill, Fill},
    {Op::kElementwise, Elementwise},
    {Op::kChain, Elementwise},
    {Op::kReduce, Reduce},
    {Op::kScan, Scan},
    {Op::kTopK, TopK},
    {Op::kSoftmax, Softmax},
    {Op::kNorm, Norm},
    {Op::kBatchNorm, BatchNorm},
    {Op::kMatmul, Activated<Matmul>},
    {Op::kConv, Activated<Conv>},
    {Op::kPool, Pool},
    {Op::kAttention, Attention},
    {Op::kGather, Gather},
    {Op::kScatter, Scatter},
    {Op::kCacheWrite, CacheWrite},
    {Op::kIntegerConv, IntegerConv},
    {Op::kRescale, Rescale},
    {Op::kLookup, Lookup},
    {Op::kIntegerSoftmax, IntegerSoftmax},
};

Launcher LauncherOf(Op op) {
  for (const auto& [own, launcher] : kLaunchers) {
    if (own == op) return launcher;
  }
  return nullptr;
}

class PlainBackend final : public Backend {
 public:
  // A virtual destructor would otherwise link the heap.
  static void operator delete(void* /*memory*/) {}

  Status Reserve(const ProgramCounts& /*counts*/) override { return {}; }

  Status Prepare(const Call& call) override {
    if (LauncherOf(call.op) != nullptr) return {};
    return {Code::kNoKernel, "the reference backend lacks this primitive",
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

#include "runtime/comm/nccl/transport.h"

#include <array>
#include <utility>

#include "runtime/comm/clock.h"
#include "runtime/comm/transfer.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/handles.h"

namespace memplan::comm {
namespace {

using cuda::Check;

// A launch blocks, with no deadline, when the driver's queue is full. So the
// host stays only this far ahead of the oldest transfer.
constexpr uint64_t kMostTransfersAhead = 32;
constexpr uint64_t kMostStepsAhead = 128;

// Of the types that a reduction may have.
ncclDataType_t NcclTypeOf(DType dtype) {
  switch (dtype) {
    case DType::kU8:
      return ncclUint8;
    case DType::kI8:
      return ncclInt8;
    case DType::kI32:
      return ncclInt32;
    case DType::kI64:
      return ncclInt64;
    case DType::kF16:
      return ncclFloat16;
    case DType::kBF16:
      return ncclBfloat16;
    case DType::kF32:
      return ncclFloat32;
    default:
      return ncclFloat64;
  }
}

// In one group, so that they make progress together.
ncclResult_t EnqueueExchange(const Transfer& transfer, ncclComm_t group,
                             cudaStream_t stream) {
  ncclResult_t result = ncclGroupStart();
  if (result != ncclSuccess) return result;
  for (const Payload& payload : transfer.payloads()) {
    const auto peer = static_cast<int>(payload.peer);
    const ncclResult_t added = payload.sent
                                   ? ncclSend(payload.data, payload.bytes,
                                              ncclUint8, peer, group, stream)
                                   : ncclRecv(payload.data, payload.bytes,
                                              ncclUint8, peer, group, stream);
    if (added != ncclSuccess && added != ncclInProgress) result = added;
  }
  const ncclResult_t ended = ncclGroupEnd();
  return result != ncclSuccess ? result : ended;
}

// The plan's in-place forms are NCCL's.
ncclResult_t EnqueueTransfer(const Transfer& transfer, ncclComm_t group,
                             cudaStream_t stream) {
  if (transfer.op == Op::kExchange) {
    return EnqueueExchange(transfer, group, stream);
  }
  const Payload& x = transfer.x();
  const Payload& y = transfer.y();
  if (transfer.op == Op::kAllGather) {
    return ncclAllGather(x.data, y.data, x.bytes, ncclUint8, group, stream);
  }
  const ncclRedOp_t reduction = transfer.reduction == Reduction::kMax ? ncclMax
                                : transfer.reduction == Reduction::kMin
                                    ? ncclMin
                                    : ncclSum;
  const auto reduce =
      transfer.op == Op::kAllReduce ? ncclAllReduce : ncclReduceScatter;
  return reduce(x.data, y.data, y.bytes / ElementBytes(y.dtype),
                NcclTypeOf(y.dtype), reduction, group, stream);
}

Status HasPassed(const cuda::Event& event, bool& passed) {
  const cudaError_t state = cudaEventQuery(event.get());
  passed = state == cudaSuccess;
  return state == cudaErrorNotReady ? Status{} : Check(state, "cudaEventQuery");
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(const Plan& plan, uint32_t rank, Backend& backend,
                NcclCommunicators& communicators, Watch& watch)
      : plan_(&plan),
        rank_(rank),
        backend_(&backend),
        communicators_(&communicators),
        watch_(&watch) {
    communicators.SetUser(&backend);
  }

  ~NcclTransport() override { communicators_->SetUser(nullptr); }

  Status CreateEvents() {
    const cuda::Gpu::Scope scope(communicators_->gpu());
    for (Enqueued& enqueued : ring_) {
      MEMPLAN_TRY(cuda::Create(enqueued.before));
      MEMPLAN_TRY(cuda::Create(enqueued.after));
    }
    return cuda::Create(replayed_);
  }

  Status Start(const Call& call) noexcept override {
    // After a failure the communicators are gone.
    MEMPLAN_TRY(watch_->Pulse());
    const cuda::Gpu::Scope scope(communicators_->gpu());
    cudaStream_t stream = StreamOf(call.stream);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    MEMPLAN_CUDA_TRY(cudaStreamIsCapturing, stream, &capture);
    if (capture != cudaStreamCaptureStatusNone) {
      return Enqueue(Transfer(*plan_, rank_, call), stream);
    }
    if (started_ - retired_ == ring_.size()) MEMPLAN_TRY(RetireOldest());

    Enqueued& enqueued = ring_[started_ % ring_.size()];
    enqueued.transfer = Transfer(*plan_, rank_, call);
    enqueued.steps_before = steps_;
    MEMPLAN_CUDA_TRY(cudaEventRecord, enqueued.before.get(), stream);
    MEMPLAN_TRY(Enqueue(enqueued.transfer, stream));
    MEMPLAN_CUDA_TRY(cudaEventRecord, enqueued.after.get(), stream);
    ++started_;
    return {};
  }

  // The stream itself keeps the order.
  Status Complete(uint32_t /*stream*/) noexcept override {
    ++steps_;
    while (retired_ < started_ &&
           steps_ - Oldest().steps_before > kMostStepsAhead) {
      MEMPLAN_TRY(RetireOldest());
    }
    return watch_->Pulse();
  }

  bool enqueues() const noexcept override { return true; }

  // Which transfer a graph has reached cannot be told, so any partner may be
  // the one that holds it up.
  Status AwaitReplay() noexcept override {
    const cuda::Gpu::Scope scope(communicators_->gpu());
    MEMPLAN_CUDA_TRY(cudaEventRecord, replayed_.get(), StreamOf(0));
    // The watch sleeps between polls, which would add to every decoded token.
    constexpr double kEagerSeconds = 0.05;
    SpinUntil(
        [&] { return cudaEventQuery(replayed_.get()) != cudaErrorNotReady; },
        kEagerSeconds);
    return AwaitEvent(replayed_, communicators_->partners());
  }

  Status Finish(Status status) noexcept override {
    while (status.ok() && retired_ < started_) status = RetireOldest();
    if (status.ok()) return status;
    static_cast<void>(watch_->Fail(Diagnostic::Failed(rank_, status.message)));
    communicators_->Abort();
    retired_ = started_;
    return status;
  }

 private:
  struct Enqueued {
    Transfer transfer;
    uint64_t steps_before = 0;
    cuda::Event before;
    cuda::Event after;
  };

  const Enqueued& Oldest() const { return ring_[retired_ % ring_.size()]; }

  cudaStream_t StreamOf(uint32_t stream) const {
    return static_cast<cudaStream_t>(backend_->native_stream(stream));
  }

  // Nothing may follow it on the stream until NCCL has really enqueued it,
  // which a thread of NCCL's does. A replay needs no such thread.
  Status Enqueue(const Transfer& transfer, cudaStream_t stream) {
    return communicators_->Settle(
        transfer.group, PartnersOf(transfer),
        EnqueueTransfer(transfer, communicators_->Of(transfer.group), stream),
        "enqueueing a transfer");
  }

  // Lasts until the next call.
  std::span<const uint32_t> PartnersOf(const Transfer& transfer) {
    if (transfer.op != Op::kExchange) return transfer.members;
    for (uint32_t i = 0; i < transfer.payload_count; ++i) {
      peers_[i] = transfer.members[transfer.slots[i].peer];
    }
    return std::span(peers_).first(transfer.payload_count);
  }

  Status AwaitEvent(const cuda::Event& event,
                    std::span<const uint32_t> partners) {
    const cuda::Gpu::Scope scope(communicators_->gpu());
    return watch_->Await(partners, [&](bool& done) {
      MEMPLAN_TRY(HasPassed(event, done));
      return done ? Status{} : communicators_->CheckAll(partners);
    });
  }

  // Until its stream reaches the transfer, this rank waits for nobody else.
  Status RetireOldest() {
    const Enqueued& oldest = Oldest();
    MEMPLAN_TRY(AwaitEvent(oldest.before, {}));
    MEMPLAN_TRY(AwaitEvent(oldest.after, PartnersOf(oldest.transfer)));
    ++retired_;
    return {};
  }

  const Plan* plan_;
  uint32_t rank_;
  Backend* backend_;
  NcclCommunicators* communicators_;
  Watch* watch_;
  std::array<Enqueued, kMostTransfersAhead> ring_;
  cuda::Event replayed_;
  uint64_t started_ = 0;
  uint64_t retired_ = 0;
  uint64_t steps_ = 0;
  std::array<uint32_t, kMaxOperands> peers_ = {};
};

}  // namespace

Status MakeNcclTransport(const Plan& plan, uint32_t rank, Backend& backend,
                         NcclCommunicators& communicators, Watch& watch,
                         std::unique_ptr<Transport>& transport) {
  auto made = std::make_unique<NcclTransport>(plan, rank, backend,
                                              communicators, watch);
  MEMPLAN_TRY(made->CreateEvents());
  transport = std::move(made);
  return {};
}

}  // namespace memplan::comm

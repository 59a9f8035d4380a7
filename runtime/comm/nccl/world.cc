// A process with a GPU as a World, its transport, and the module's entry point.

#include "runtime/comm/world.h"

#include <nccl.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "runtime/comm/clock.h"
#include "runtime/comm/process_world.h"
#include "runtime/comm/transfer.h"
#include "runtime/core/plan.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/handles.h"

namespace memplan::comm {
namespace {

using cuda::Check;

// The first with implicit launch order.
constexpr int kOldestNccl = NCCL_VERSION(2, 26, 0);

// This rank's NCCL communicators. None blocks, so each can be aborted.
class NcclCommunicators {
 public:
  // Borrows the world, whose one rank this is, and the GPU.
  NcclCommunicators(ProcessWorld& world, const cuda::Gpu& gpu)
      : world_(&world), gpu_(&gpu), rank_(world.local_ranks()[0]) {}
  NcclCommunicators(const NcclCommunicators&) = delete;
  NcclCommunicators& operator=(const NcclCommunicators&) = delete;
  ~NcclCommunicators() { Abort(); }

  // One for each of the plan's groups that this rank is in.
  // All ranks take the groups in the same order, so none waits in a circle.
  Status Create(const Plan& plan) {
    const cuda::Gpu::Scope scope(*gpu_);
    int version = 0;
    MEMPLAN_TRY(Check(ncclGetVersion(&version), "ncclGetVersion", {}));
    if (version < kOldestNccl) {
      return world_->watch().Fail(
          Diagnostic::Failed(rank_, "memplan needs NCCL 2.26 or later"));
    }
    // Kernels of several communicators could otherwise start in another order
    // on each GPU, and wait for one another.
    setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0);
    // Registering a graph's buffers would have ranks meet while they record it,
    // and fail unless all of them do record.
    setenv("NCCL_GRAPH_REGISTER", "0", /*replace=*/0);
    std::set<uint32_t> partners;
    const auto* groups = plan.root().groups();
    for (uint32_t index = 0; groups != nullptr && index < groups->size();
         ++index) {
      const auto members = AsSpan(groups->Get(index)->members());
      if (std::ranges::binary_search(members, rank_)) {
        MEMPLAN_TRY(Join(index, members));
        partners.insert(members.begin(), members.end());
      }
    }
    partners_.assign(partners.begin(), partners.end());
    return {};
  }

  Status Close() {
    const cuda::Gpu::Scope scope(*gpu_);
    for (auto& [index, group] : groups_) {
      const ncclResult_t result = ncclCommFinalize(group.handle);
      MEMPLAN_TRY(Settle(index, group.members,
                         result == ncclSuccess ? ncclInProgress : result,
                         "ncclCommFinalize"));
      MEMPLAN_TRY(Check(ncclCommDestroy(std::exchange(group.handle, nullptr)),
                        "ncclCommDestroy", {}));
    }
    groups_.clear();
    return {};
  }

  // Ends their kernels, and with them all use of this rank's memory.
  // As a group, since one's abort can wait for the kernels of another.
  void Abort() {
    if (groups_.empty()) return;
    const cuda::Gpu::Scope scope(*gpu_);
    SetUser(nullptr);
    static_cast<void>(ncclGroupStart());
    for (const auto& [index, group] : groups_) {
      if (group.handle != nullptr)
        static_cast<void>(ncclCommAbort(group.handle));
    }
    static_cast<void>(ncclGroupEnd());
    groups_.clear();
  }

  // The backend whose graphs may hold their transfers, or null. NCCL cannot end
  // a communicator while such a graph exists, so the last one's are dropped.
  void SetUser(Backend* backend) {
    if (user_ != nullptr) user_->ForgetSegments();
    user_ = backend;
  }

  const cuda::Gpu& gpu() const { return *gpu_; }
  // Of all the groups, in order.
  std::span<const uint32_t> partners() const { return partners_; }
  ncclComm_t Of(uint32_t group) const { return groups_.at(group).handle; }

  // Waits out ncclInProgress, which `call` may have returned as `result`.
  Status Settle(uint32_t group, std::span<const uint32_t> partners,
                ncclResult_t result, const char* call) {
    if (result != ncclInProgress) return Check(result, call, partners);
    const auto has_ended = [&] {
      const ncclResult_t asked = ncclCommGetAsyncError(Of(group), &result);
      if (asked != ncclSuccess) result = asked;
      return result != ncclInProgress;
    };
    const Status awaited = world_->watch().Await(partners, [&](bool& done) {
      done = has_ended();
      return Status{};
    });
    if (awaited.ok()) return Check(result, call, partners);
    // NCCL's thread may be adding to a graph that our caller is about to
    // destroy. That needs no other rank, so it soon ends.
    constexpr double kGraceSeconds = 1;
    SpinUntil(has_ended, kGraceSeconds);
    return awaited;
  }

  // Fails the job if a communicator has met an error in the background.
  Status CheckAll(std::span<const uint32_t> partners) {
    for (const auto& [index, group] : groups_) {
      ncclResult_t state = ncclSuccess;
      MEMPLAN_TRY(Check(ncclCommGetAsyncError(group.handle, &state),
                        "ncclCommGetAsyncError", partners));
      MEMPLAN_TRY(Check(state, "a transfer", group.members));
    }
    return {};
  }

 private:
  struct Group {
    std::span<const uint32_t> members;
    ncclComm_t handle = nullptr;
  };

  Status Join(uint32_t index, std::span<const uint32_t> members) {
    ncclUniqueId id = {};
    if (rank_ == members[0]) {
      MEMPLAN_TRY(Check(ncclGetUniqueId(&id), "ncclGetUniqueId", {}));
      for (const uint32_t other : members.subspan(1)) {
        MEMPLAN_TRY(world_->Post(rank_, other, kNcclIdTag,
                                 std::as_bytes(std::span(&id, 1))));
      }
    } else {
      std::vector<std::byte> bytes;
      MEMPLAN_TRY(world_->Collect(members[0], rank_, kNcclIdTag, bytes));
      std::memcpy(&id, bytes.data(), std::min(bytes.size(), sizeof(id)));
    }
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    Group& group = groups_[index] = {members};
    const ncclResult_t result = ncclCommInitRankConfig(
        &group.handle, static_cast<int>(members.size()), id,
        static_cast<int>(std::ranges::find(members, rank_) - members.begin()),
        &config);
    // It may report success while it is still connecting.
    return Settle(index, members,
                  result == ncclSuccess ? ncclInProgress : result,
                  "ncclCommInitRankConfig");
  }

  Status Check(ncclResult_t result, const char* call,
               std::span<const uint32_t> partners) {
    if (result == ncclSuccess || result == ncclInProgress) return {};
    Watch& watch = world_->watch();
    // NCCL does not say whose connection broke. The watch finds out.
    if (result == ncclRemoteError || result == ncclSystemError) {
      MEMPLAN_TRY(watch.CallRoll(partners));
    }
    return watch.Fail(Diagnostic::Against(
        rank_, "rank %u failed: %s: %s: %.200s%s", rank_, call,
        ncclGetErrorString(result), ncclGetLastError(nullptr),
        result == ncclInvalidUsage
            ? "; ranks that share a GPU need NCCL 2.30 and "
              "NCCL_MULTI_RANK_GPU_ENABLE=1, or no launcher"
            : ""));
  }

  ProcessWorld* world_;
  const cuda::Gpu* gpu_;
  uint32_t rank_;
  Backend* user_ = nullptr;
  std::vector<uint32_t> partners_;
  std::map<uint32_t, Group> groups_;
};

// A launch blocks, with no deadline, when the driver's queue is full. So the
// host stays only this far ahead of the oldest transfer.
constexpr uint64_t kMaxTransfersAhead = 32;
constexpr uint64_t kMaxStepsAhead = 128;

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

// Those of an exchange or an all-to-all, which NCCL itself has only from 2.28
// on. They are in one group, so that they make progress together.
ncclResult_t EnqueueMessages(const Transfer& transfer, ncclComm_t group,
                             cudaStream_t stream) {
  ncclResult_t result = ncclGroupStart();
  if (result != ncclSuccess) return result;
  const auto add = [&](bool sent, std::byte* data, int64_t bytes,
                       uint32_t member) {
    const auto peer = static_cast<int>(member);
    const ncclResult_t added =
        sent ? ncclSend(data, bytes, ncclUint8, peer, group, stream)
             : ncclRecv(data, bytes, ncclUint8, peer, group, stream);
    if (added != ncclSuccess && added != ncclInProgress) result = added;
  };
  if (transfer.op == Op::kExchange) {
    for (const Payload& payload : transfer.payloads())
      add(payload.sent, payload.data, payload.bytes, payload.peer);
  } else {
    for (uint32_t member = 0; member < transfer.size(); ++member) {
      const ByteRange part = transfer.PartOf(member);
      add(true, transfer.SentTo(member), part.size(), member);
      add(false, transfer.y().data + part.begin, part.size(), member);
    }
  }
  const ncclResult_t ended = ncclGroupEnd();
  return result != ncclSuccess ? result : ended;
}

// The plan's in-place forms are NCCL's.
ncclResult_t EnqueueTransfer(const Transfer& transfer, ncclComm_t group,
                             cudaStream_t stream) {
  if (transfer.op == Op::kExchange || transfer.op == Op::kAllToAll) {
    return EnqueueMessages(transfer, group, stream);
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

// Enqueues transfers on the backend's own streams. Borrows everything.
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
           steps_ - Oldest().steps_before > kMaxStepsAhead) {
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
  std::array<Enqueued, kMaxTransfersAhead> ring_;
  cuda::Event replayed_;
  uint64_t started_ = 0;
  uint64_t retired_ = 0;
  uint64_t steps_ = 0;
  std::array<uint32_t, kMaxOperands> peers_ = {};
};

// NCCL carries the plan's steps, and MPI all that passes between the hosts.
class NcclWorld final : public World {
 public:
  NcclWorld(const Plan& plan, std::unique_ptr<ProcessWorld> hosts)
      : plan_(plan), hosts_(std::move(hosts)), communicators_(*hosts_, gpu_) {}

  Status Open(const Device& device) {
    MEMPLAN_TRY(gpu_.Open(device.ordinal()));
    return communicators_.Create(plan_);
  }

  const char* name() const override { return "nccl"; }
  std::span<const uint32_t> local_ranks() const override {
    return hosts_->local_ranks();
  }

  Status Connect(uint32_t rank, Backend& backend,
                 std::unique_ptr<Transport>& transport) override {
    MEMPLAN_TRY(hosts_->CheckThread());
    MEMPLAN_TRY(hosts_->watch().Pulse());
    auto made = std::make_unique<NcclTransport>(
        plan_, rank, backend, communicators_, hosts_->watch());
    MEMPLAN_TRY(made->CreateEvents());
    transport = std::move(made);
    return {};
  }

  Status Post(uint32_t from, uint32_t to, uint32_t tag,
              std::span<const std::byte> bytes) override {
    return hosts_->Post(from, to, tag, bytes);
  }

  Status Collect(uint32_t from, uint32_t to, uint32_t tag,
                 std::vector<std::byte>& bytes) override {
    return hosts_->Collect(from, to, tag, bytes);
  }

  void Abandon(uint32_t rank, const char* reason) override {
    hosts_->Abandon(rank, reason);
    communicators_.Abort();
  }

  // ncclCommDestroy may wait for other ranks, so all must be known to be here.
  Status Leave(uint32_t rank) override {
    MEMPLAN_TRY(hosts_->Barrier());
    MEMPLAN_TRY(communicators_.Close());
    return hosts_->Leave(rank);
  }

 private:
  Plan plan_;
  std::unique_ptr<ProcessWorld> hosts_;
  cuda::Gpu gpu_;
  NcclCommunicators communicators_;
};

}  // namespace

extern "C" __attribute__((visibility("default"))) void MemplanOpenWorld(
    const char* version, const Plan* plan, const WorldOptions* options,
    std::unique_ptr<World>* world, Status* status) {
  if (std::strcmp(version, MEMPLAN_VERSION) != 0) {
    *status = {Code::kBackendFailed,
               "the NCCL module is of another memplan: " MEMPLAN_VERSION};
    world->reset();
    return;
  }
  auto fresh = std::make_unique<NcclWorld>(
      *plan, std::unique_ptr<ProcessWorld>(
                 static_cast<ProcessWorld*>(world->release())));
  *status = Outliving(fresh->Open(*options->device));
  if (status->ok()) *world = std::move(fresh);
}

static_assert(std::is_same_v<decltype(&MemplanOpenWorld), OpenWorldFunction>);

}  // namespace memplan::comm

// A process with a GPU as a World, and the module's entry point.

#include <cstring>
#include <type_traits>
#include <utility>

#include "runtime/comm/module.h"
#include "runtime/comm/nccl/communicators.h"
#include "runtime/comm/nccl/transport.h"
#include "runtime/cuda/gpu.h"

namespace memplan::comm {
namespace {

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
    return MakeNcclTransport(plan_, rank, backend, communicators_,
                             hosts_->watch(), transport);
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

// The C API's worlds.

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "runtime/api/arguments.h"
#include "runtime/api/handles.h"
#include "runtime/loader/loader.h"

namespace memplan::api {
namespace {

class EmbeddedWorld final : public memplan_world {
 public:
  Status Open(std::span<const std::byte> bytes, const memplan_backend* backend,
              double timeout_seconds) {
    MEMPLAN_TRY(Plan::Load(bytes, plan_));
    MEMPLAN_TRY(Expect(backend != nullptr && backend->open_device != nullptr,
                       "ranks need the CPU or the CUDA backend"));
    MEMPLAN_TRY(backend->open_device(backend->ordinal, device_));
    const std::string_view text(reinterpret_cast<const char*>(bytes.data()),
                                bytes.size());
    MEMPLAN_TRY(OpenWorld(
        plan_, {device_, std::hash<std::string_view>()(text), timeout_seconds},
        world_));
    transports_.resize(ranks().size());
    return {};
  }

  std::span<const uint32_t> ranks() const { return world_->local_ranks(); }

  Status Connect(const memplan_plan* plan, uint32_t rank, Device* device,
                 Backend& backend, Transport*& transport) override {
    MEMPLAN_TRY(Expect(plan == HandleOf(plan_) && device == device_,
                       "the world was opened for another plan or backend"));
    const uint32_t local = rank - ranks().front();
    MEMPLAN_TRY(
        Expect(local < transports_.size(), "another process runs that rank"));
    MEMPLAN_TRY(
        Expect(!transports_[local], "the rank has an instance already"));
    MEMPLAN_TRY(world_->Connect(rank, backend, transports_[local]));
    transport = transports_[local].get();
    return {};
  }

  void Disconnect(uint32_t rank) override {
    transports_[rank - ranks().front()].reset();
  }

  // Threads have no one else to wait for.
  Status Leave() {
    return ranks().size() == 1 ? world_->Leave(ranks().front()) : Status{};
  }

 private:
  Plan plan_;
  Device* device_ = nullptr;
  std::unique_ptr<World> world_;
  std::vector<std::unique_ptr<Transport>> transports_;
};

}  // namespace

extern "C" {

memplan_code memplan_open_world(const void* data, size_t bytes,
                                const memplan_backend* backend,
                                double timeout_seconds, memplan_world** world,
                                memplan_error* error) {
  if (world == nullptr) {
    return Report({Code::kBadArgument, "there is no place for the world"},
                  error);
  }
  *world = nullptr;
  try {
    auto opened = std::make_unique<EmbeddedWorld>();
    const Status status =
        opened->Open(BytesAt(data, bytes), backend, timeout_seconds);
    if (status.ok()) *world = opened.release();
    return Report(status, error);
  } catch (const std::bad_alloc&) {
    return Report({Code::kBackendFailed, "out of memory"}, error);
  }
}

void memplan_get_local_ranks(const memplan_world* world, uint32_t* first,
                             uint32_t* count) {
  const auto ranks = static_cast<const EmbeddedWorld*>(world)->ranks();
  *first = ranks.front();
  *count = ranks.size();
}

memplan_code memplan_close_world(memplan_world* world, memplan_error* error) {
  const std::unique_ptr<EmbeddedWorld> owned(
      static_cast<EmbeddedWorld*>(world));
  return Report(owned ? owned->Leave() : Status{}, error);
}

}  // extern "C"

}  // namespace memplan::api

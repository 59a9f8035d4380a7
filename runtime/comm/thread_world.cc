#include "runtime/comm/thread_world.h"

#include <map>
#include <numeric>
#include <tuple>
#include <utility>

#include "runtime/comm/thread_hub.h"
#include "runtime/comm/thread_transport.h"

namespace memplan {
namespace comm {
namespace {

class ThreadWorld final : public World {
 public:
  ThreadWorld(const Plan& plan, const WorldOptions& options)
      : plan_(plan),
        device_(options.device),
        hub_(plan.rank_count(), options.timeout_seconds),
        ranks_(plan.rank_count()),
        left_(plan.rank_count()) {
    std::iota(ranks_.begin(), ranks_.end(), 0);
    if (plan.root().groups() == nullptr) return;
    for (const fb::Group* group : *plan.root().groups()) {
      rendezvous_of_group_.emplace_back().offers.resize(
          group->members()->size());
    }
  }

  const char* name() const override { return "threads"; }
  std::span<const uint32_t> local_ranks() const override { return ranks_; }

  Status Connect(uint32_t rank, Backend& backend,
                 std::unique_ptr<Transport>& transport) override {
    MEMPLAN_TRY(hub_.Pulse(rank));
    transport = MakeThreadTransport(plan_, rank, backend, *device_, hub_,
                                    rendezvous_of_group_);
    return {};
  }

  Status Post(uint32_t from, uint32_t to, uint32_t tag,
              std::span<const std::byte> bytes) override {
    std::vector<std::byte> copy(bytes.begin(), bytes.end());
    const ThreadHub::Lock lock = hub_.Acquire();
    MEMPLAN_TRY(hub_.Pulse(from));
    mail_.emplace(Address{from, to, tag}, std::move(copy));
    hub_.Wake(to);
    return {};
  }

  Status Collect(uint32_t from, uint32_t to, uint32_t tag,
                 std::vector<std::byte>& bytes) override {
    const Address address{from, to, tag};
    ThreadHub::Lock lock = hub_.Acquire();
    MEMPLAN_TRY(hub_.Pulse(to));
    while (!mail_.contains(address)) MEMPLAN_TRY(hub_.Sleep(lock, to, from));
    bytes = std::move(mail_.extract(mail_.lower_bound(address)).mapped());
    return {};
  }

  void Abandon(uint32_t rank, const char* reason) override {
    const ThreadHub::Lock lock = hub_.Acquire();
    static_cast<void>(hub_.Fail(Diagnostic::Failed(rank, reason)));
  }

  Status Leave(uint32_t rank) override {
    ThreadHub::Lock lock = hub_.Acquire();
    MEMPLAN_TRY(hub_.Pulse(rank));
    left_[rank] = true;
    while (first_staying_ < left_.size() && left_[first_staying_]) {
      ++first_staying_;
    }
    while (first_staying_ < left_.size()) {
      MEMPLAN_TRY(hub_.Sleep(lock, rank, first_staying_));
    }
    if (!std::exchange(dismissed_, true)) {
      for (const uint32_t other : ranks_) hub_.Wake(other);
    }
    return {};
  }

 private:
  using Address = std::tuple<uint32_t, uint32_t, uint32_t>;

  Plan plan_;
  Device* device_;
  ThreadHub hub_;
  std::vector<uint32_t> ranks_;
  std::vector<Rendezvous> rendezvous_of_group_;
  // Equal keys keep the order in which they came.
  std::multimap<Address, std::vector<std::byte>> mail_;
  std::vector<bool> left_;
  uint32_t first_staying_ = 0;
  bool dismissed_ = false;
};

}  // namespace
}  // namespace comm

std::unique_ptr<World> MakeThreadWorld(const Plan& plan,
                                       const WorldOptions& options) {
  return std::make_unique<comm::ThreadWorld>(plan, options);
}

}  // namespace memplan

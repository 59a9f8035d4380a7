// The ranks of one process as a World, and the transfers between them.

#include <algorithm>
#include <bitset>
#include <cstdint>
#include <map>
#include <memory>
#include <numeric>
#include <tuple>
#include <utility>
#include <vector>

#include "runtime/comm/host_transport.h"
#include "runtime/comm/thread_hub.h"
#include "runtime/comm/transfer.h"
#include "runtime/comm/world.h"
#include "runtime/core/device.h"
#include "runtime/core/transport.h"

namespace memplan {
namespace comm {
namespace {

// Where a group's members show their transfers. The hub's lock guards it.
struct Rendezvous {
  struct Offer {
    // Null unless one is under way.
    const Transfer* transfer = nullptr;
    // An exchange's payloads that have found their other ends, and arrived.
    std::bitset<kMaxOperands> matched;
    std::bitset<kMaxOperands> moved;
  };

  std::vector<Offer> offers;
  // Of the current collective. Its work has one part for each member.
  uint32_t arrived = 0;
  uint32_t parts_taken = 0;
  uint32_t parts_done = 0;
};

// The host's runs stay in its cache, and a GPU's repay the cost of a copy.
constexpr int64_t kHostRunElements = 2048;
constexpr int64_t kDeviceRunElements = 1 << 17;
// From this size on, a collective repays waking its members to share the work.
constexpr int64_t kSharedWorkBytes = 1 << 18;

// Whichever end comes last copies straight from one rank's operand to the
// other's. There is one rendezvous for each of the plan's groups.
class ThreadTransport final : public HostTransport {
 public:
  ThreadTransport(const Plan& plan, uint32_t own_rank, Backend& backend,
                  Device& device, ThreadHub& hub,
                  std::span<Rendezvous> rendezvous_of_group)
      : HostTransport(plan, own_rank, backend),
        device_(&device),
        hub_(&hub),
        rendezvous_of_group_(rendezvous_of_group),
        accumulator_(device.is_host() ? kHostRunElements : kDeviceRunElements),
        staging_(accumulator_.MaxBytes(DType::kF64)) {}

 private:
  using Lock = ThreadHub::Lock;
  using Offer = Rendezvous::Offer;

  Status Pulse() noexcept override { return hub_->Pulse(rank()); }

  Status Begin(const Transfer& transfer) noexcept override {
    Lock lock = hub_->Acquire();
    // After a failure, offers may point at transfers that are gone.
    MEMPLAN_TRY(hub_->status());
    Rendezvous& rendezvous = rendezvous_of_group_[transfer.group];
    rendezvous.offers[transfer.member] = {&transfer};
    if (transfer.op == Op::kExchange) return Exchange(lock, transfer);
    if (++rendezvous.arrived < transfer.size()) return {};
    for (uint32_t member = 0; member < transfer.size(); ++member) {
      const Transfer& other = *rendezvous.offers[member].transfer;
      MEMPLAN_TRY(Agree(transfer, transfer.x(), other, other.x()));
    }
    if (transfer.x().bytes >= kSharedWorkBytes) WakeMembers(transfer);
    return {};
  }

  Status Advance(const Transfer& transfer, bool& done) noexcept override {
    Lock lock = hub_->Acquire();
    MEMPLAN_TRY(hub_->status());
    Rendezvous& rendezvous = rendezvous_of_group_[transfer.group];
    Offer& own = rendezvous.offers[transfer.member];
    if (transfer.op == Op::kExchange) {
      if (own.moved.count() == transfer.payload_count) own = {};
    } else {
      while (rendezvous.arrived == transfer.size() &&
             rendezvous.parts_taken < transfer.size()) {
        MEMPLAN_TRY(TakePart(lock, transfer));
      }
    }
    done = own.transfer == nullptr;
    return {};
  }

  Status AwaitChange(const Transfer& oldest) noexcept override {
    Lock lock = hub_->Acquire();
    MEMPLAN_TRY(hub_->status());
    return hub_->Sleep(lock, rank(), oldest.members[Missing(oldest)]);
  }

  void GiveUp(const char* reason) noexcept override {
    Lock lock = hub_->Acquire();
    static_cast<void>(hub_->Fail(Diagnostic::Failed(rank(), reason)));
    hub_->AwaitWorkers(lock);
  }

  // A member that holds the transfer up.
  uint32_t Missing(const Transfer& transfer) const {
    const std::vector<Offer>& offers =
        rendezvous_of_group_[transfer.group].offers;
    if (transfer.op == Op::kExchange) {
      for (uint32_t i = 0; i < transfer.payload_count; ++i) {
        if (!offers[transfer.member].moved[i]) return transfer.slots[i].peer;
      }
    }
    for (uint32_t member = 0; member < transfer.size(); ++member) {
      const Transfer* other = offers[member].transfer;
      if (other == nullptr || other->op == Op::kExchange) return member;
    }
    return (transfer.member + 1) % transfer.size();
  }

  Status Agree(const Transfer& own, const Payload& payload,
               const Transfer& other, const Payload& counterpart) {
    const Envelope expected = own.EnvelopeOf(payload);
    const Envelope found = other.EnvelopeOf(counterpart);
    if (found == expected) return {};
    return hub_->Fail(Diagnostic::Mismatch(other.members[other.member], found,
                                           rank(), expected));
  }

  void WakeMembers(const Transfer& transfer) {
    for (const uint32_t member : transfer.members) hub_->Wake(member);
  }

  static std::optional<uint32_t> FindCounterpart(const Offer& offer,
                                                 uint32_t member, bool sent) {
    if (offer.transfer == nullptr || offer.transfer->op != Op::kExchange) {
      return std::nullopt;
    }
    for (uint32_t i = 0; i < offer.transfer->payload_count; ++i) {
      const Payload& payload = offer.transfer->slots[i];
      if (!offer.matched[i] && payload.peer == member && payload.sent != sent) {
        return i;
      }
    }
    return std::nullopt;
  }

  // Pairs all that it can before it lets go of the lock, so that messages match
  // in order. The other ends pair the rest when they come.
  Status Exchange(Lock& lock, const Transfer& transfer) {
    std::vector<Offer>& offers = rendezvous_of_group_[transfer.group].offers;
    Offer& own = offers[transfer.member];
    std::array<std::optional<uint32_t>, kMaxOperands> counterparts;
    for (uint32_t i = 0; i < transfer.payload_count; ++i) {
      const Payload& payload = transfer.slots[i];
      Offer& other = offers[payload.peer];
      const auto found = FindCounterpart(other, transfer.member, payload.sent);
      if (!found) continue;
      MEMPLAN_TRY(Agree(transfer, payload, *other.transfer,
                        other.transfer->slots[*found]));
      own.matched[i] = other.matched[*found] = true;
      counterparts[i] = found;
    }
    for (uint32_t i = 0; i < transfer.payload_count; ++i) {
      const std::optional<uint32_t> found = counterparts[i];
      if (!found) continue;
      const Payload& payload = transfer.slots[i];
      Offer& other = offers[payload.peer];
      MEMPLAN_TRY(hub_->Unlocked(lock, rank(), [&] {
        std::byte* theirs = other.transfer->slots[*found].data;
        return payload.sent ? Move(payload.data, payload.bytes, theirs)
                            : Move(theirs, payload.bytes, payload.data);
      }));
      own.moved[i] = other.moved[*found] = true;
      hub_->Wake(transfer.members[payload.peer]);
    }
    return {};
  }

  // Parts touch disjoint bytes of every operand, also in place.
  Status TakePart(Lock& lock, const Transfer& transfer) {
    Rendezvous& rendezvous = rendezvous_of_group_[transfer.group];
    const uint32_t owner = rendezvous.parts_taken++;
    MEMPLAN_TRY(hub_->Unlocked(lock, rank(), [&] {
      return transfer.reduces() ? ReducePart(rendezvous.offers, owner)
                                : SpreadPart(rendezvous.offers, owner);
    }));
    if (++rendezvous.parts_done < transfer.size()) return {};
    std::ranges::fill(rendezvous.offers, Offer{});
    rendezvous.arrived = rendezvous.parts_taken = rendezvous.parts_done = 0;
    WakeMembers(transfer);
    return {};
  }

  Status SpreadPart(std::span<const Offer> offers, uint32_t owner) {
    const Transfer& source = *offers[owner].transfer;
    const ByteRange part = source.PartOf(owner);
    for (const Offer& offer : offers) {
      MEMPLAN_TRY(Move(source.SentTo(offer.transfer->member), part.size(),
                       offer.transfer->y().data + part.begin));
    }
    return {};
  }

  Status ReducePart(std::span<const Offer> offers, uint32_t owner) {
    const Transfer& transfer = *offers[owner].transfer;
    const ByteRange part = transfer.PartOf(owner);
    const int64_t run_bytes = accumulator_.MaxBytes(transfer.x().dtype);
    for (int64_t at = part.begin; at < part.end; at += run_bytes) {
      const int64_t bytes = std::min(run_bytes, part.end - at);
      for (uint32_t member = 0; member < offers.size(); ++member) {
        const std::byte* run = offers[member].transfer->x().data + at;
        if (!device_->is_host()) {
          MEMPLAN_TRY(Move(run, bytes, staging_.data()));
          run = staging_.data();
        }
        accumulator_.Add(transfer, member, run, bytes);
      }
      accumulator_.Store(transfer, staging_.data(), bytes);
      if (transfer.op == Op::kReduceScatter) {
        MEMPLAN_TRY(Move(staging_.data(), bytes,
                         transfer.y().data + (at - part.begin)));
        continue;
      }
      for (const Offer& offer : offers) {
        MEMPLAN_TRY(
            Move(staging_.data(), bytes, offer.transfer->y().data + at));
      }
    }
    return {};
  }

  Status Move(const std::byte* from, int64_t bytes, std::byte* to) {
    if (from == to) return {};
    return device_->Copy({from, static_cast<size_t>(bytes)}, to);
  }

  Device* device_;
  ThreadHub* hub_;
  std::span<Rendezvous> rendezvous_of_group_;
  Accumulator accumulator_;
  std::vector<std::byte> staging_;
};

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
    transport = std::make_unique<ThreadTransport>(
        plan_, rank, backend, *device_, hub_, rendezvous_of_group_);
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

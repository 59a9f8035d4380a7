#include "runtime/comm/thread_transport.h"

#include <algorithm>

#include "runtime/comm/accumulator.h"
#include "runtime/comm/host_transport.h"

namespace memplan::comm {
namespace {

// The host's runs stay in its cache, and a GPU's repay the cost of a copy.
constexpr int64_t kHostRunElements = 2048;
constexpr int64_t kDeviceRunElements = 1 << 17;
// From this size on, a collective repays waking its members to share the work.
constexpr int64_t kSharedWorkBytes = 1 << 18;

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
      return transfer.op == Op::kAllGather
                 ? GatherPart(rendezvous.offers, owner)
                 : ReducePart(rendezvous.offers, owner);
    }));
    if (++rendezvous.parts_done < transfer.size()) return {};
    std::ranges::fill(rendezvous.offers, Offer{});
    rendezvous.arrived = rendezvous.parts_taken = rendezvous.parts_done = 0;
    WakeMembers(transfer);
    return {};
  }

  Status GatherPart(std::span<const Offer> offers, uint32_t owner) {
    const Transfer& source = *offers[owner].transfer;
    for (const Offer& offer : offers) {
      MEMPLAN_TRY(Move(source.x().data, source.x().bytes,
                       offer.transfer->y().data + source.PartOf(owner).begin));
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

}  // namespace

std::unique_ptr<Transport> MakeThreadTransport(
    const Plan& plan, uint32_t rank, Backend& backend, Device& device,
    ThreadHub& hub, std::span<Rendezvous> rendezvous_of_group) {
  return std::make_unique<ThreadTransport>(plan, rank, backend, device, hub,
                                           rendezvous_of_group);
}

}  // namespace memplan::comm

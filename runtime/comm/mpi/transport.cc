// Collectives are built from messages between pairs. MPI's own would not say
// which member is missing, may allocate a copy of the operand, lack 16-bit
// floats, and add in an order of their choosing.

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/comm/host_transport.h"
#include "runtime/comm/mpi/watch.h"
#include "runtime/comm/transfer.h"

// MPI's checker cannot follow a request that outlives a function.
// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker)

namespace memplan::comm {
namespace {

// MPI counts in an int, and each piece that arrives is a sign of progress.
constexpr int64_t kPieceBytes = 4 << 20;
// A reduction's round brings about this much, in a slice from each member.
constexpr int64_t kRoundBytes = 1 << 20;
constexpr int64_t kSliceUnitBytes = 4096;
constexpr int64_t kSummedElements = 2048;

// Its envelope goes first, and the receiver takes no byte unless that agrees.
struct Message {
  uint32_t peer = 0;
  bool sent = false;
  std::byte* data = nullptr;
  int64_t bytes_left = 0;
  Envelope expected;
  Envelope found;
  bool envelope_due = false;
  // An earlier one with the same ends, whose pieces must all go first.
  std::optional<size_t> behind;
  MPI_Request request = MPI_REQUEST_NULL;

  bool done() const {
    return !envelope_due && bytes_left == 0 && request == MPI_REQUEST_NULL;
  }
};

// A stream's transfer goes in rounds of messages: a reduction has one for each
// slice of a part, and an all-reduce then gathers the parts in one more.
struct Flight {
  const Transfer* transfer = nullptr;
  // Never grows past its capacity, since MPI holds addresses in it.
  std::vector<Message> messages;
  std::vector<std::byte> slices;
  // Where the round's slice begins in each part, while it is reducing.
  std::optional<int64_t> slice_offset;
};

int64_t SliceBytes(uint32_t members) {
  return RoundUp(kRoundBytes / members, kSliceUnitBytes);
}

ByteRange SliceOf(const Transfer& transfer, uint32_t owner, int64_t offset) {
  const ByteRange part = transfer.PartOf(owner);
  const int64_t begin = std::min(part.begin + offset, part.end);
  return {begin, std::min(begin + SliceBytes(transfer.size()), part.end)};
}

class MpiTransport final : public HostTransport {
 public:
  MpiTransport(const Plan& plan, Backend& backend, MpiWatch& watch)
      : HostTransport(plan, watch.rank(), backend),
        watch_(&watch),
        flights_(streams()),
        accumulator_(kSummedElements) {
    size_t most_messages = kMaxOperands;
    int64_t slice_bytes = 0;
    for (const auto& group : plan.ProgramOfRank(rank()).communicators) {
      most_messages = std::max(most_messages, size_t{2} * group.size());
      slice_bytes =
          std::max(slice_bytes, SliceBytes(group.size()) * group.size());
    }
    for (Flight& flight : flights_) {
      flight.messages.reserve(most_messages);
      flight.slices.resize(slice_bytes);
    }
    partners_.reserve(most_messages);
  }

 private:
  Status Pulse() noexcept override { return watch_->Pulse(); }

  Status Begin(const Transfer& transfer) noexcept override {
    Flight& flight = flights_[transfer.stream];
    flight.transfer = &transfer;
    flight.slice_offset.reset();
    if (transfer.op == Op::kExchange) {
      ListExchange(flight);
    } else if (transfer.reduces()) {
      ListSlices(flight, 0);
    } else {
      const ByteRange part = transfer.PartOf(transfer.member);
      const std::byte* kept = transfer.SentTo(transfer.member);
      std::byte* own = transfer.y().data + part.begin;
      if (own != kept && part.size() > 0) std::memmove(own, kept, part.size());
      ListParts(flight);
    }
    return {};
  }

  Status Advance(const Transfer& transfer, bool& done) noexcept override {
    Flight& flight = flights_[transfer.stream];
    while (true) {
      bool moved = false;
      MEMPLAN_TRY(Pump(flight, moved));
      if (!std::ranges::all_of(flight.messages, &Message::done)) return {};
      flight.messages.clear();
      if (!flight.slice_offset) break;
      const int64_t offset = *std::exchange(flight.slice_offset, std::nullopt);
      ReduceSlices(flight, offset);
      const int64_t next = offset + SliceBytes(transfer.size());
      if (next < transfer.PartOf(0).size()) {
        ListSlices(flight, next);
      } else if (transfer.op == Op::kAllReduce) {
        ListParts(flight);
      }
      MEMPLAN_TRY(Pulse());
    }
    done = true;
    return {};
  }

  Status AwaitChange(const Transfer& oldest) noexcept override {
    partners_.clear();
    for (const Message& message : flights_[oldest.stream].messages) {
      if (!message.done()) partners_.push_back(message.peer);
    }
    return watch_->Await(partners_, [&](bool& moved) {
      for (Flight& flight : flights_) MEMPLAN_TRY(Pump(flight, moved));
      return Status{};
    });
  }

  void GiveUp(const char* reason) noexcept override {
    static_cast<void>(watch_->Fail(Diagnostic::Failed(rank(), reason)));
    // A network card could otherwise still deliver them.
    for (Flight& flight : flights_) {
      for (Message& message : flight.messages) {
        if (!message.sent && message.request != MPI_REQUEST_NULL) {
          MPI_Cancel(&message.request);
        }
      }
      flight.messages.clear();
    }
  }

  // `payload` is the operand that the envelope describes.
  static Message& List(Flight& flight, uint32_t member, bool sent,
                       std::byte* data, int64_t bytes, const Payload& payload,
                       bool with_envelope) {
    const Envelope envelope = flight.transfer->EnvelopeOf(payload);
    flight.messages.push_back({flight.transfer->members[member], sent, data,
                               bytes, envelope, envelope, with_envelope});
    return flight.messages.back();
  }

  static void ListExchange(Flight& flight) {
    for (const Payload& payload : flight.transfer->payloads()) {
      Message& message = List(flight, payload.peer, payload.sent, payload.data,
                              payload.bytes, payload, true);
      for (size_t i = 0; i + 1 < flight.messages.size(); ++i) {
        const Message& earlier = flight.messages[i];
        if (earlier.peer == message.peer && earlier.sent == message.sent) {
          message.behind = i;
        }
      }
    }
  }

  // Fills y with a part from each member. Its own is in place already, and an
  // all-reduce has sent its envelopes.
  static void ListParts(Flight& flight) {
    const Transfer& transfer = *flight.transfer;
    const bool reduces = transfer.reduces();
    const ByteRange own = transfer.PartOf(transfer.member);
    for (uint32_t member = 0; member < transfer.size(); ++member) {
      if (member == transfer.member) continue;
      const ByteRange theirs = transfer.PartOf(member);
      List(flight, member, false, transfer.y().data + theirs.begin,
           theirs.size(), transfer.x(), !reduces);
      List(flight, member, true,
           reduces ? transfer.y().data + own.begin : transfer.SentTo(member),
           own.size(), transfer.x(), !reduces);
    }
  }

  static std::byte* SliceFrom(Flight& flight, uint32_t member) {
    return flight.slices.data() + member * SliceBytes(flight.transfer->size());
  }

  static void ListSlices(Flight& flight, int64_t offset) {
    const Transfer& transfer = *flight.transfer;
    flight.slice_offset = offset;
    const ByteRange own = SliceOf(transfer, transfer.member, offset);
    for (uint32_t member = 0; member < transfer.size(); ++member) {
      if (member == transfer.member) continue;
      const ByteRange theirs = SliceOf(transfer, member, offset);
      List(flight, member, false, SliceFrom(flight, member), own.size(),
           transfer.x(), offset == 0);
      List(flight, member, true, transfer.x().data + theirs.begin,
           theirs.size(), transfer.x(), offset == 0);
    }
  }

  void ReduceSlices(Flight& flight, int64_t offset) {
    const Transfer& transfer = *flight.transfer;
    const ByteRange own = SliceOf(transfer, transfer.member, offset);
    const int64_t result = transfer.op == Op::kAllReduce ? own.begin : offset;
    const int64_t run_bytes = accumulator_.MaxBytes(transfer.x().dtype);
    for (int64_t at = 0; at < own.size(); at += run_bytes) {
      const int64_t bytes = std::min(run_bytes, own.size() - at);
      for (uint32_t member = 0; member < transfer.size(); ++member) {
        const std::byte* slice = member == transfer.member
                                     ? transfer.x().data + own.begin
                                     : SliceFrom(flight, member);
        accumulator_.Add(transfer, member, slice + at, bytes);
      }
      accumulator_.Store(transfer, transfer.y().data + result + at, bytes);
    }
  }

  Status Pump(Flight& flight, bool& moved) {
    MEMPLAN_TRY(watch_->status());
    for (Message& message : flight.messages) {
      if (message.behind && !flight.messages[*message.behind].done()) continue;
      while (!message.done()) {
        if (message.request == MPI_REQUEST_NULL) {
          MEMPLAN_TRY(PostPiece(message, flight.transfer->group));
        }
        int complete = 0;
        MEMPLAN_TRY(watch_->Check(
            MPI_Test(&message.request, &complete, MPI_STATUS_IGNORE),
            message.peer));
        if (complete == 0) break;
        moved = true;
        if (message.found != message.expected) {
          return watch_->Fail(Diagnostic::Mismatch(message.peer, message.found,
                                                   rank(), message.expected));
        }
      }
    }
    return {};
  }

  Status PostPiece(Message& message, uint32_t group) {
    void* data = &message.found;
    int64_t bytes = sizeof(Envelope);
    if (!std::exchange(message.envelope_due, false)) {
      bytes = std::min(message.bytes_left, kPieceBytes);
      data = std::exchange(message.data, message.data + bytes);
      message.bytes_left -= bytes;
    }
    const auto count = static_cast<int>(bytes);
    const auto peer = static_cast<int>(message.peer);
    const auto tag = static_cast<int>(kFirstGroupTag + group);
    return watch_->Check(message.sent
                             ? MPI_Isend(data, count, MPI_BYTE, peer, tag,
                                         watch_->all(), &message.request)
                             : MPI_Irecv(data, count, MPI_BYTE, peer, tag,
                                         watch_->all(), &message.request),
                         message.peer);
  }

  MpiWatch* watch_;
  std::vector<Flight> flights_;
  Accumulator accumulator_;
  std::vector<uint32_t> partners_;
};

}  // namespace

std::unique_ptr<Transport> MakeMpiTransport(const Plan& plan, Backend& backend,
                                            MpiWatch& watch) {
  return std::make_unique<MpiTransport>(plan, backend, watch);
}

}  // namespace memplan::comm

// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

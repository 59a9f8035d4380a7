// A step that communicates, as one member of its group sees it, and the
// arithmetic of a reduction across ranks.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/core/backend.h"
#include "runtime/core/plan.h"
#include "schema/limits.h"

namespace memplan::comm {

struct Payload {
  std::byte* data = nullptr;
  int64_t bytes = 0;
  DType dtype = DType::kU8;
  bool sent = false;
  // In an exchange, the member at the other end.
  uint32_t peer = 0;
};

// What the two ends of a message, or all members of a collective, agree on.
struct Envelope {
  int64_t bytes = 0;
  Op op = Op::kExchange;
  DType dtype = DType::kU8;
  Reduction reduction = Reduction::kSum;

  bool operator==(const Envelope&) const = default;
};

// Unlike a Call, it borrows only the plan.
struct Transfer {
  Transfer() = default;
  Transfer(const Plan& plan, uint32_t rank, const Call& call);

  uint32_t size() const { return static_cast<uint32_t>(members.size()); }
  std::span<const Payload> payloads() const {
    return std::span(slots).first(payload_count);
  }

  // Of a collective.
  const Payload& x() const { return slots[0]; }
  const Payload& y() const { return slots[1]; }
  // The bytes that member `owner` reduces or contributes, of the larger
  // operand. Only an all-reduce's parts can be unequal.
  ByteRange PartOf(uint32_t owner) const;
  bool reduces() const {
    return op == Op::kAllReduce || op == Op::kReduceScatter;
  }
  // Of an all-gather or an all-to-all: the part's worth of x that `to` gets.
  std::byte* SentTo(uint32_t to) const {
    return x().data + (op == Op::kAllToAll ? PartOf(to).begin : 0);
  }

  Envelope EnvelopeOf(const Payload& payload) const {
    return {payload.bytes, op, payload.dtype, reduction};
  }

  uint32_t step = 0;
  uint32_t stream = 0;
  Op op = Op::kExchange;
  Reduction reduction = Reduction::kSum;
  // Indexes the plan's groups.
  uint32_t group = 0;
  std::span<const uint32_t> members;
  uint32_t member = 0;
  uint32_t payload_count = 0;
  std::array<Payload, kMaxOperands> slots;
};

// Combines one run of elements from each member, in host memory. 16-bit floats
// are combined in f32 and rounded once.
class Accumulator {
 public:
  explicit Accumulator(int64_t max_elements)
      : totals_(static_cast<size_t>(max_elements) * sizeof(double)) {}

  // The longest run.
  int64_t MaxBytes(DType dtype) const {
    return static_cast<int64_t>(totals_.size() / sizeof(double)) *
           ElementBytes(dtype);
  }

  // Member 0 starts afresh.
  void Add(const Transfer& transfer, uint32_t member, const std::byte* run,
           int64_t bytes);
  void Store(const Transfer& transfer, std::byte* run, int64_t bytes) const;

 private:
  std::vector<std::byte> totals_;
};

}  // namespace memplan::comm

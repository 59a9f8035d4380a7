#include "runtime/comm/transfer.h"

#include <algorithm>

#include "runtime/math/element.h"
#include "runtime/math/reduction.h"

namespace memplan::comm {
namespace {

template <Reduction R, typename Stored, typename Total>
void CombineRun(const Stored* run, int64_t count, Total* totals) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    totals[i] =
        math::Reducer<R, Total>::Combine(totals[i], math::Cast<Total>(run[i]));
  }
}

template <typename From, typename To>
void ConvertRun(const From* from, int64_t count, To* to) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] = math::Cast<To>(from[i]);
}

}  // namespace

Transfer::Transfer(const Plan& plan, uint32_t rank, const Call& call)
    : step(call.step), stream(call.stream), op(call.op) {
  const fb::Attributes& attributes = *call.attributes;
  if (reduces()) reduction = attributes.reduction();
  group =
      plan.root().ranks()->Get(rank)->groups()->Get(attributes.communicator());
  members = plan.Members(rank, attributes.communicator());
  member = static_cast<uint32_t>(std::ranges::lower_bound(members, rank) -
                                 members.begin());
  for (const TensorRef& operand : call.operands) {
    const int64_t places =
        op == Op::kExchange ? attributes.peers()->Get(payload_count) : 0;
    slots[payload_count++] = {
        operand.data, ElementCount(operand.shape) * ElementBytes(operand.dtype),
        operand.dtype, operand.access == Access::kRead,
        static_cast<uint32_t>((member + places) % size())};
  }
}

ByteRange Transfer::PartOf(uint32_t owner) const {
  const int64_t whole = std::max(x().bytes, y().bytes);
  const int64_t part =
      RoundUp((whole + size() - 1) / size(), ElementBytes(x().dtype));
  return {std::min(whole, part * owner), std::min(whole, part * (owner + 1))};
}

void Accumulator::Add(const Transfer& transfer, uint32_t member,
                      const std::byte* run, int64_t bytes) {
  const int64_t count = bytes / ElementBytes(transfer.x().dtype);
  math::VisitDType(transfer.x().dtype, [&]<typename Stored>(Stored) {
    const auto* values = reinterpret_cast<const Stored*>(run);
    auto* totals = reinterpret_cast<math::Widened<Stored>*>(totals_.data());
    if (member == 0) {
      ConvertRun(values, count, totals);
    } else if (transfer.reduction == Reduction::kSum) {
      CombineRun<Reduction::kSum>(values, count, totals);
    } else if (transfer.reduction == Reduction::kMax) {
      CombineRun<Reduction::kMax>(values, count, totals);
    } else {
      CombineRun<Reduction::kMin>(values, count, totals);
    }
  });
}

void Accumulator::Store(const Transfer& transfer, std::byte* run,
                        int64_t bytes) const {
  const int64_t count = bytes / ElementBytes(transfer.x().dtype);
  math::VisitDType(transfer.x().dtype, [&]<typename Stored>(Stored) {
    ConvertRun(reinterpret_cast<const math::Widened<Stored>*>(totals_.data()),
               count, reinterpret_cast<Stored*>(run));
  });
}

}  // namespace memplan::comm

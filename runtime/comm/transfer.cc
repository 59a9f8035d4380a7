#include "runtime/comm/transfer.h"

#include <algorithm>

namespace memplan::comm {

Transfer::Transfer(const Plan& plan, uint32_t rank, const Call& call)
    : step(call.step), stream(call.stream), op(call.op) {
  const fb::Attributes& attributes = *call.attributes;
  if (op == Op::kAllReduce || op == Op::kReduceScatter) {
    reduction = attributes.reduction();
  }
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

}  // namespace memplan::comm

#include "planner/parallel/fsdp.h"

#include <algorithm>
#include <utility>

namespace memplan {

void FsdpUnit::LayOut(int64_t shards) {
  // In elements. Fast matrix kernels want 16 bytes.
  constexpr int64_t kAlignment = 8;
  const auto range_of = [](const Member& member) {
    if (member.parameter.is_replicated()) return 0;
    return member.parameter.partition == Partition::kKvRows ? 1 : 2;
  };
  std::ranges::stable_sort(members, {}, range_of);
  for (Member& member : members) {
    member.begin = RoundUp(size, kAlignment);
    size = member.end();
    if (range_of(member) == 0) replicated_end = size;
    if (range_of(member) <= 1) kv_end = size;
  }
  size = RoundUp(size, shards);
}

void ShardedUnits::Enter(size_t unit, const char* work, BufferRole role) {
  build_.Enter(units_[unit].name, work, work);
  build_.set_role(role);
}

const Tensor& ShardedUnits::Gather(size_t unit) {
  std::optional<Tensor>& gathered = states_[unit].gathered;
  if (gathered) return *gathered;
  Enter(unit, "low_precision", BufferRole::kParameter);
  const Tensor shard = build_.Cast(units_[unit].master,
                                   units_[unit].members[0].placeholder.dtype);
  Enter(unit, "parameters", BufferRole::kParameter);
  // A stream carries one transfer at a time, so the gathers take turns.
  const int64_t turn = gathers_++ % std::max<int64_t>(prefetch_, 1);
  return gathered.emplace(
      build_.AllGather(shard, units_[unit].shard(build_.mesh).communicator,
                       kFirstGatherStream + turn));
}

Tensor ShardedUnits::NewGradient(size_t unit) {
  Enter(unit, "grad", BufferRole::kGradient);
  Tensor gradient = build_.Temporary(dtype_, {units_[unit].size});
  int64_t written = 0;
  const auto pad_to = [&](int64_t end) {
    if (end > written)
      build_.Fill(Slice(gradient, 0, written, end - written), 0);
  };
  for (const FsdpUnit::Member& member : units_[unit].members) {
    pad_to(member.begin);
    written = member.end();
  }
  pad_to(units_[unit].size);
  return gradient;
}

void ShardedUnits::AddInto(std::optional<Tensor>& sum, const Tensor& x) {
  if (sum) {
    build_.Map(Function::kAdd, {*sum, x}, *sum);
  } else {
    sum = build_.Cast(x, AccumulatorType(dtype_));
  }
}

void ShardedUnits::AddGradient(size_t unit, const Tensor& gradient, bool sync) {
  const Mesh& mesh = build_.mesh;
  if (sync) WaitForReduction();
  Enter(unit, "grad_sum", BufferRole::kGradient);
  AddInto(states_[unit].kept, gradient);
  if (!sync) return;
  const Tensor whole = *std::exchange(states_[unit].kept, std::nullopt);
  const FsdpUnit& layout = units_[unit];
  build_.SumInPlace(Slice(whole, 0, 0, layout.replicated_end),
                    layout.tp(mesh).communicator);
  build_.SumInPlace(Slice(whole, 0, layout.replicated_end,
                          layout.kv_end - layout.replicated_end),
                    mesh.kv.communicator);
  arriving_ = {unit,
               build_.ReduceScatter(whole, layout.shard(mesh).communicator,
                                    kReduceStream)};
  if (layout.shard(mesh).size == 1)
    build_.SumInPlace(whole, layout.dp(mesh).communicator, kReduceStream);
}

void ShardedUnits::WaitForReduction() {
  if (!arriving_) return;
  const auto [unit, part] = *std::exchange(arriving_, std::nullopt);
  Enter(unit, "grad_shard", BufferRole::kGradient);
  if (units_[unit].shard(build_.mesh).size > 1)
    build_.SumInPlace(part, units_[unit].dp(build_.mesh).communicator);
  AddInto(states_[unit].shard_sum, part);
}

void ShardedUnits::AddGradientOfStage(size_t unit, int64_t shift) {
  const Tensor& own = Gradient(unit);
  Enter(unit, "grad_of_other_end", BufferRole::kCommunication);
  const Tensor other = build_.Temporary(own.dtype, own.shape);
  build_.Exchange(build_.mesh.pp.communicator, {{own, shift}},
                  {{other, shift}});
  build_.Map(Function::kAdd, {own, other}, own);
}

}  // namespace memplan

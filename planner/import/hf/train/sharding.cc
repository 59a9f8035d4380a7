#include "planner/import/hf/train/sharding.h"

#include <algorithm>
#include <utility>

namespace memplan::hf {

void ShardedUnits::Enter(size_t unit, const char* work, BufferRole role) {
  pass_.Enter(units_[unit].name, work, work);
  pass_.set_role(role);
}

const Tensor& ShardedUnits::Gather(size_t unit) {
  std::optional<Tensor>& gathered = states_[unit].gathered;
  if (gathered) return *gathered;
  Enter(unit, "low_precision", BufferRole::kParameter);
  const Tensor shard = pass_.Cast(units_[unit].master, pass_.recipe.dtype);
  Enter(unit, "parameters", BufferRole::kParameter);
  // A stream has one transfer under way.
  const int64_t turn = gathers_++ % std::max<int64_t>(pass_.recipe.prefetch, 1);
  return gathered.emplace(pass_.AllGather(shard, pass_.mesh.shard.communicator,
                                          kFirstGatherStream + turn));
}

Tensor ShardedUnits::NewGradient(size_t unit) {
  Enter(unit, "grad", BufferRole::kGradient);
  Tensor gradient = pass_.Temporary(pass_.recipe.dtype, {units_[unit].size});
  int64_t written = 0;
  const auto pad_to = [&](int64_t end) {
    if (end > written)
      pass_.Fill(Slice(gradient, 0, written, end - written), 0);
  };
  for (const Unit::Member& member : units_[unit].members) {
    pad_to(member.begin);
    written = member.end();
  }
  pad_to(units_[unit].size);
  return gradient;
}

void ShardedUnits::AddInto(std::optional<Tensor>& sum, const Tensor& x) {
  if (sum) {
    pass_.Map(Function::kAdd, {*sum, x}, *sum);
  } else {
    sum = pass_.Cast(x, MasterType(pass_.recipe));
  }
}

void ShardedUnits::AddGradient(size_t unit, const Tensor& gradient, bool sync) {
  const Mesh& mesh = pass_.mesh;
  if (sync) Settle();
  Enter(unit, "grad_sum", BufferRole::kGradient);
  AddInto(states_[unit].kept, gradient);
  if (!sync) return;
  const Tensor whole = *std::exchange(states_[unit].kept, std::nullopt);
  const Unit& layout = units_[unit];
  pass_.SumInPlace(Slice(whole, 0, 0, layout.replicated_end),
                   mesh.tp.communicator);
  pass_.SumInPlace(Slice(whole, 0, layout.replicated_end,
                         layout.kv_end - layout.replicated_end),
                   mesh.kv.communicator);
  arriving_ = {
      unit, pass_.ReduceScatter(whole, mesh.shard.communicator, kReduceStream)};
  if (mesh.shard.size == 1)
    pass_.SumInPlace(whole, mesh.dp.communicator, kReduceStream);
}

void ShardedUnits::Settle() {
  if (!arriving_) return;
  const auto [unit, part] = *std::exchange(arriving_, std::nullopt);
  Enter(unit, "grad_shard", BufferRole::kGradient);
  if (pass_.mesh.shard.size > 1)
    pass_.SumInPlace(part, pass_.mesh.dp.communicator);
  AddInto(states_[unit].shard_sum, part);
}

Tensor ShardedUnits::FinalGradient(size_t unit) {
  const Tensor& own = *states_[unit].shard_sum;
  if (!pass_.config.tied_embeddings || pass_.mesh.pp.size == 1 ||
      units_[unit].name != kEmbedding)
    return own;
  // Both ends of the pipeline have a tied embedding, and must update it alike.
  Enter(unit, "grad_of_other_end", BufferRole::kCommunication);
  const Tensor other = pass_.Temporary(own.dtype, own.shape);
  const int64_t shift = pass_.stage.is_first() ? -1 : 1;
  pass_.Exchange(pass_.mesh.pp.communicator, {{own, shift}}, {{other, shift}});
  pass_.Map(Function::kAdd, {own, other}, own);
  return own;
}

}  // namespace memplan::hf

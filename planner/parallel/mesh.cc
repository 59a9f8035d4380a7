#include "planner/parallel/mesh.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "schema/support/error.h"

namespace memplan {

int64_t ProcessGroup::MemberOf(int64_t rank) const {
  int64_t number = 0;
  for (const RankRun& run : runs)
    number = number * run.size + rank / run.stride % run.size;
  return number;
}

int64_t ProcessGroup::FirstOf(int64_t rank) const {
  for (const RankRun& run : runs)
    rank -= rank / run.stride % run.size * run.stride;
  return rank;
}

Mesh::Mesh(const MeshOptions& options)
    : kv_copies(std::max<int64_t>(options.sizes.tp / options.kv_heads, 1)),
      sequence_parallel(options.sequence_parallel),
      fsdp_(options.sizes.fsdp) {
  const MeshSizes& n = options.sizes;
  pp = AddGroup("pp", {{n.pp, n.dp * n.fsdp * n.cp * n.tp}});
  data = AddGroup("data", {{n.dp * n.fsdp, n.cp * n.tp}});
  cp = AddGroup("cp", {{n.cp, n.tp}});
  tp = AddGroup("tp", {{n.tp, 1}});
  kv_part = Bind("kv_part", n.tp / kv_copies);
  if (options.training) {
    shard = AddGroup("fsdp", {{n.fsdp * n.cp, n.tp}});
    dp = AddGroup("dp", {{n.dp, n.fsdp * n.cp * n.tp}});
    kv = AddGroup("kv", {{kv_copies, 1}});
  }
  for (int64_t step = 1; step < cp.size && options.ring_attention; ++step)
    wrapped.push_back(Bind(Format("wrapped_{0}", step), 2));
  DivideExperts(options);
}

void Mesh::DivideExperts(const MeshOptions& options) {
  experts = {.count = options.expert_sets, .tp = tp, .shard = shard, .dp = dp};
  if (experts.count == 1) return;
  const MeshSizes& n = options.sizes;
  experts.in_tp = std::gcd(experts.count, n.tp);
  const int64_t in_fsdp = std::gcd(experts.count / experts.in_tp, n.fsdp);
  const int64_t in_dp = experts.count / experts.in_tp / in_fsdp;
  const int64_t fsdp_stride = n.cp * n.tp;
  const int64_t dp_stride = n.fsdp * fsdp_stride;
  experts.own = Bind("expert_set", experts.count);
  experts.peers = AddGroup("ep", {{in_dp, dp_stride}, {in_fsdp, fsdp_stride}});
  experts.tp = AddGroup("expert_tp", {{n.tp / experts.in_tp, 1}});
  if (!options.training) return;
  experts.shard = AddGroup(
      "expert_fsdp", {{n.fsdp / in_fsdp, in_fsdp * fsdp_stride}, {n.cp, n.tp}});
  experts.dp = AddGroup("expert_dp", {{n.dp / in_dp, in_dp * dp_stride}});
}

VariableId Mesh::Bind(const std::string& name, int64_t count) {
  return blank_.AddVariable({name, VariableKind::kRankBinding, count});
}

ProcessGroup Mesh::AddGroup(const std::string& name,
                            std::vector<RankRun> runs) {
  int64_t size = 1;
  for (const RankRun& run : runs) size *= run.size;
  blank_.communicators.push_back({name, static_cast<uint32_t>(size)});
  groups_.push_back({static_cast<uint32_t>(groups_.size()), Bind(name, size),
                     size, std::move(runs)});
  return groups_.back();
}

Job Mesh::MakeJob() const {
  Job job{.axes = {"pp", "dp", "fsdp", "cp", "tp"}};
  const int64_t count = pp.size * data.size * cp.size * tp.size;
  // By the communicator and the first member's rank.
  std::map<std::pair<uint32_t, int64_t>, uint32_t> known;
  for (uint32_t index = 0; index < count; ++index) {
    Rank& rank = job.ranks.emplace_back();
    rank.program = pp.MemberOf(index);
    if (count > 1) {
      // The first rank of all that would have the same weights.
      const int64_t first = experts.peers.FirstOf(index);
      rank.shard = first % (shard.size * tp.size) + (index - first);
    }
    const int64_t replica = data.MemberOf(index);
    for (const int64_t at :
         {pp.MemberOf(index), replica / fsdp_, replica % fsdp_,
          cp.MemberOf(index), tp.MemberOf(index)}) {
      rank.coordinates.push_back(at);
    }
    rank.bindings.resize(blank_.variables.size());
    rank.bindings[Index(kv_part)] = tp.MemberOf(index) / kv_copies;
    if (experts.count > 1)
      rank.bindings[Index(experts.own)] = ExpertSetOf(index);
    for (int64_t i = 0; i < std::ssize(wrapped); ++i)
      rank.bindings[Index(wrapped[i])] = i >= cp.MemberOf(index) ? 1 : 0;
    for (const ProcessGroup& group : groups_) {
      rank.bindings[Index(group.member)] = group.MemberOf(index);
      const auto [found, is_new] = known.try_emplace(
          {group.communicator, group.FirstOf(index)}, job.groups.size());
      if (is_new) job.groups.emplace_back();
      job.groups[found->second].push_back(index);
      rank.groups.push_back(found->second);
    }
  }
  return job;
}

}  // namespace memplan

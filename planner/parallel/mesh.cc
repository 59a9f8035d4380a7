#include "planner/parallel/mesh.h"

#include <algorithm>
#include <map>
#include <utility>

#include "schema/support/error.h"

namespace memplan {

Mesh::Mesh(const MeshOptions& options)
    : kv_copies(std::max<int64_t>(options.sizes.tp / options.kv_heads, 1)),
      sequence_parallel(options.sequence_parallel),
      fsdp_(options.sizes.fsdp) {
  const MeshSizes& n = options.sizes;
  pp = AddGroup("pp", n.pp, n.dp * n.fsdp * n.cp * n.tp);
  data = AddGroup("data", n.dp * n.fsdp, n.cp * n.tp);
  cp = AddGroup("cp", n.cp, n.tp);
  tp = AddGroup("tp", n.tp, 1);
  kv_part = Bind("kv_part", n.tp / kv_copies);
  if (options.training) {
    shard = AddGroup("fsdp", n.fsdp * n.cp, n.tp);
    dp = AddGroup("dp", n.dp, n.fsdp * n.cp * n.tp);
    kv = AddGroup("kv", kv_copies, 1);
  }
  for (int64_t step = 1; step < cp.size && options.ring_attention; ++step)
    wrapped.push_back(Bind(Format("wrapped_{0}", step), 2));
}

VariableId Mesh::Bind(const std::string& name, int64_t count) {
  return blank_.AddVariable({name, VariableKind::kRankBinding, count});
}

ProcessGroup Mesh::AddGroup(const std::string& name, int64_t size,
                            int64_t stride) {
  blank_.communicators.push_back({name, static_cast<uint32_t>(size)});
  groups_.push_back(
      {static_cast<uint32_t>(groups_.size()), Bind(name, size), size, stride});
  return groups_.back();
}

Job Mesh::MakeJob() const {
  Job job{.axes = {"pp", "dp", "fsdp", "cp", "tp"}};
  const int64_t count = pp.size * pp.stride;
  // By the communicator and the first member's rank.
  std::map<std::pair<uint32_t, int64_t>, uint32_t> known;
  for (uint32_t index = 0; index < count; ++index) {
    Rank& rank = job.ranks.emplace_back();
    rank.program = pp.MemberOf(index);
    if (count > 1) rank.shard = index % (shard.size * tp.size);
    const int64_t replica = data.MemberOf(index);
    for (const int64_t at :
         {pp.MemberOf(index), replica / fsdp_, replica % fsdp_,
          cp.MemberOf(index), tp.MemberOf(index)}) {
      rank.coordinates.push_back(at);
    }
    rank.bindings.resize(blank_.variables.size());
    rank.bindings[Index(kv_part)] = tp.MemberOf(index) / kv_copies;
    for (int64_t i = 0; i < std::ssize(wrapped); ++i)
      rank.bindings[Index(wrapped[i])] = i >= cp.MemberOf(index) ? 1 : 0;
    for (const ProcessGroup& group : groups_) {
      const int64_t member = group.MemberOf(index);
      rank.bindings[Index(group.member)] = member;
      const auto [found, is_new] =
          known.try_emplace({group.communicator, index - member * group.stride},
                            job.groups.size());
      if (is_new) job.groups.emplace_back();
      job.groups[found->second].push_back(index);
      rank.groups.push_back(found->second);
    }
  }
  return job;
}

}  // namespace memplan

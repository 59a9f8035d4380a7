#include "planner/parallel/mesh.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "schema/error.h"

namespace memplan {
namespace {

using Coordinate = int64_t Coordinates::*;

// The outermost first.
constexpr std::array<std::pair<const char*, Coordinate>, 5> kMeshAxes = {
    {{"pp", &Coordinates::pp},
     {"dp", &Coordinates::dp},
     {"fsdp", &Coordinates::fsdp},
     {"cp", &Coordinates::cp},
     {"tp", &Coordinates::tp}}};

int64_t RankIn(const Coordinates& sizes, const Coordinates& at) {
  int64_t rank = 0;
  for (const auto& [name, axis] : kMeshAxes)
    rank = rank * sizes.*axis + at.*axis;
  return rank;
}

Coordinates CoordinatesIn(const Coordinates& sizes, int64_t rank) {
  Coordinates at;
  for (const auto& [name, axis] : llvm::reverse(kMeshAxes)) {
    at.*axis = rank % sizes.*axis;
    rank /= sizes.*axis;
  }
  return at;
}

}  // namespace

Mesh::Mesh(const MeshOptions& options)
    : kv_copies(std::max<int64_t>(options.sizes.tp / options.kv_heads, 1)),
      sequence_parallel(options.sequence_parallel),
      sizes_(options.sizes),
      training_(options.training) {
  pp = AddAxis("pp", {&Coordinates::pp});
  data = AddAxis("data", {&Coordinates::dp, &Coordinates::fsdp});
  cp = AddAxis("cp", {&Coordinates::cp});
  tp = AddAxis("tp", {&Coordinates::tp});
  kv_part = Bind(
      "kv_part", tp.size / kv_copies,
      [copies = kv_copies](const Coordinates& at) { return at.tp / copies; });
  ring = {cp.communicator, cp.member};
  if (training_) {
    shard = AddAxis("fsdp", {&Coordinates::fsdp, &Coordinates::cp});
    dp = AddAxis("dp", {&Coordinates::dp});
    kv = AddGroups(
        "kv", kv_copies,
        [copies = kv_copies](const Coordinates& at) { return at.tp % copies; },
        [copies = kv_copies, sizes = sizes_](const Coordinates& at) {
          return RankIn(sizes, at) / copies;
        });
  }
  if (!options.ring_attention) return;
  for (int64_t step = 1; step < cp.size; ++step) {
    ring.wrapped.push_back(
        Bind(Format("wrapped_{0}", step), 2,
             [step](const Coordinates& at) { return step > at.cp ? 1 : 0; }));
  }
}

VariableId Mesh::Bind(std::string name, int64_t count, PerRank value) {
  bindings_.push_back(std::move(value));
  return blank_.AddVariable(
      {std::move(name), VariableKind::kRankBinding, count});
}

ProcessGroup Mesh::AddGroups(const std::string& name, int64_t size,
                             PerRank member, PerRank group_key) {
  blank_.communicators.push_back({name, static_cast<uint32_t>(size)});
  group_keys_.push_back(std::move(group_key));
  members_.push_back(Bind(name, size, std::move(member)));
  return {static_cast<uint32_t>(group_keys_.size() - 1), members_.back(), size};
}

ProcessGroup Mesh::AddAxis(const std::string& name,
                           const std::vector<Coordinate>& along) {
  int64_t size = 1;
  for (const Coordinate axis : along) size *= sizes_.*axis;
  return AddGroups(
      name, size,
      [along, sizes = sizes_](const Coordinates& at) {
        int64_t member = 0;
        for (const Coordinate axis : along)
          member = member * sizes.*axis + at.*axis;
        return member;
      },
      [along, sizes = sizes_](Coordinates at) {
        for (const Coordinate axis : along) at.*axis = 0;
        return RankIn(sizes, at);
      });
}

Coordinates Mesh::OfShard(uint32_t number) const {
  return CoordinatesIn(sizes_, number);
}

Job Mesh::MakeJob() const {
  Job job;
  int64_t count = 1;
  for (const auto& [name, axis] : kMeshAxes) {
    job.axes.emplace_back(name);
    count *= sizes_.*axis;
  }
  std::map<std::pair<size_t, int64_t>, uint32_t> groups;
  for (uint32_t index = 0; index < count; ++index) {
    const Coordinates at = CoordinatesIn(sizes_, index);
    Rank& rank = job.ranks.emplace_back();
    rank.program = at.pp;
    if (count > 1) {
      rank.shard =
          RankIn(sizes_, training_ ? Coordinates{0, 0, at.fsdp, at.cp, at.tp}
                                   : Coordinates{.tp = at.tp});
    }
    for (const auto& [name, axis] : kMeshAxes)
      rank.coordinates.push_back(at.*axis);
    for (const PerRank& value : bindings_) rank.bindings.push_back(value(at));
    for (size_t i = 0; i < group_keys_.size(); ++i) {
      const auto [group, is_new] =
          groups.try_emplace({i, group_keys_[i](at)}, job.groups.size());
      if (is_new) job.groups.emplace_back();
      job.groups[group->second].push_back(index);
      rank.groups.push_back(group->second);
    }
  }
  return job;
}

}  // namespace memplan

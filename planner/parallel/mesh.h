// The ranks of a job as a mesh of named axes, and the process groups along
// them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "planner/ir/graph.h"

namespace memplan {

// The outermost axis first.
struct MeshSizes {
  int64_t pp = 0;
  int64_t dp = 0;
  int64_t fsdp = 0;
  int64_t cp = 0;
  int64_t tp = 0;
};

// `size` ranks that are `stride` apart: an axis of the mesh, adjacent ones, or
// a factor of one.
struct RankRun {
  int64_t size = 1;
  int64_t stride = 1;
};

// Ranks that take part in the same collectives, as one of them sees it.
struct ProcessGroup {
  uint32_t communicator = 0;
  // This rank's number among them.
  VariableId member{};
  int64_t size = 1;
  // They lie along these, the outermost first.
  std::vector<RankRun> runs;

  // A Rank::shard serves as the rank, for the groups that divide weights.
  int64_t MemberOf(int64_t rank) const;
  // The rank of member 0 in the group that `rank` is in.
  int64_t FirstOf(int64_t rank) const;
};

// How ranks divide the routed experts. `count` sets of them lie first on the
// tensor-parallel ranks, as far as they divide those, and then on the
// data-parallel ones. With tp 4, dp 2 and
//
//   count 2:  | set 0 | set 0 | set 1 | set 1 |  and the same on the other dp
//   count 8:  | set 0 | set 1 | set 2 | set 3 |  and sets 4 to 7 on the other
struct ExpertSets {
  int64_t count = 1;
  // How many of them one tensor-parallel group has.
  int64_t in_tp = 1;
  // The ranks that have one set, and divide each of its experts' width.
  ProcessGroup tp;
  // In training, as the mesh's own, among the ranks with the same part.
  ProcessGroup shard;
  ProcessGroup dp;
  // Only with more than one set: this rank's, and the data-parallel ranks that
  // send each other tokens.
  VariableId own{};
  ProcessGroup peers;
};

// The streams of transfers that overlap compute.
inline constexpr uint8_t kRingStream = 1;
inline constexpr uint8_t kReduceStream = 2;
inline constexpr uint8_t kFirstGatherStream = 3;

struct MeshOptions {
  MeshSizes sizes;
  int64_t kv_heads = 1;
  // Divides tp x fsdp x dp.
  int64_t expert_sets = 1;
  // Whether tensor-parallel ranks also divide the tokens between their blocks.
  bool sequence_parallel = false;
  // Whether context-parallel ranks pass keys and values round a ring.
  bool ring_attention = false;
  bool training = false;
};

// Every stage's graph has the same variables and communicators.
class Mesh {
 public:
  explicit Mesh(const MeshOptions& options);

  // A graph with nothing but those.
  const Graph& blank() const { return blank_; }
  // By communicator.
  const std::vector<ProcessGroup>& groups() const { return groups_; }

  // The ranks, groups and axes, for one program a stage.
  Job MakeJob() const;

  // Which set of experts a rank, or a Rank::shard, has.
  int64_t ExpertSetOf(int64_t rank) const {
    return experts.peers.MemberOf(rank) * experts.in_tp +
           tp.MemberOf(rank) / experts.tp.size;
  }

  ProcessGroup pp;
  // Ranks that have different rows of the batch.
  ProcessGroup data;
  ProcessGroup cp;
  ProcessGroup tp;
  // With more tensor-parallel ranks than key-value heads, this many share one.
  int64_t kv_copies = 1;
  // Which part of those heads this rank has.
  VariableId kv_part{};
  bool sequence_parallel = false;
  // For ring attention. Element i - 1 is 1 if step i's block has come round the
  // end of the ring, that is if i > cp.member, and else 0. With these all
  // members share a program.
  std::vector<VariableId> wrapped;

  // In training only: the ranks that divide a unit, those that have the same
  // shard of it, and those that share a key-value head.
  ProcessGroup shard;
  ProcessGroup dp;
  ProcessGroup kv;

  ExpertSets experts;

 private:
  VariableId Bind(const std::string& name, int64_t count);
  ProcessGroup AddGroup(const std::string& name, std::vector<RankRun> runs);
  void DivideExperts(const MeshOptions& options);

  int64_t fsdp_;
  Graph blank_;
  std::vector<ProcessGroup> groups_;
};

}  // namespace memplan

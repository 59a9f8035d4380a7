// The ranks of a job as a mesh of named axes, and the process groups along
// them.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "planner/ir/graph.h"
#include "planner/parallel/rings.h"

namespace memplan {

// A rank's place along each axis, or the axes' sizes.
struct Coordinates {
  int64_t pp = 0;
  int64_t dp = 0;
  int64_t fsdp = 0;
  int64_t cp = 0;
  int64_t tp = 0;
};

// Ranks that take part in the same collectives, as one of them sees it.
struct ProcessGroup {
  uint32_t communicator = 0;
  // This rank's number among them.
  VariableId member{};
  int64_t size = 1;
};

// The streams of transfers that overlap compute.
inline constexpr uint8_t kRingStream = 1;
inline constexpr uint8_t kReduceStream = 2;
inline constexpr uint8_t kFirstGatherStream = 3;

struct MeshOptions {
  Coordinates sizes;
  int64_t kv_heads = 1;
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
  // For each communicator, the variable that numbers this rank in it.
  const std::vector<VariableId>& members() const { return members_; }

  // The ranks, groups and axes, for one program a stage.
  Job MakeJob() const;
  // Where the ranks with this Rank::shard are; 0 along axes that weights
  // ignore.
  Coordinates OfShard(uint32_t number) const;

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
  Ring ring;

  // In training only: the ranks that divide a unit, those that have the same
  // shard of it, and those that share a key-value head.
  ProcessGroup shard;
  ProcessGroup dp;
  ProcessGroup kv;

 private:
  using PerRank = std::function<int64_t(const Coordinates&)>;

  VariableId Bind(std::string name, int64_t count, PerRank value);
  // Its members have the same `group_key`, and `member` rises with the rank.
  ProcessGroup AddGroups(const std::string& name, int64_t size, PerRank member,
                         PerRank group_key);
  // Its members differ only in those coordinates, the outermost first.
  ProcessGroup AddAxis(const std::string& name,
                       const std::vector<int64_t Coordinates::*>& along);

  Coordinates sizes_;
  bool training_;
  Graph blank_;
  std::vector<VariableId> members_;
  std::vector<PerRank> bindings_;
  std::vector<PerRank> group_keys_;
};

}  // namespace memplan

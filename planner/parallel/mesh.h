// The ranks of a layout, and what one program knows of them.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "planner/models/recipe.h"
#include "planner/ir/graph.h"
#include "planner/parallel/rings.h"

namespace memplan::hf {

// A rank's place along each axis.
struct Coordinates {
  int64_t pp = 0;
  int64_t dp = 0;
  int64_t fsdp = 0;
  int64_t cp = 0;
  int64_t tp = 0;
};

// Ranks that work together.
struct Axis {
  uint32_t communicator = 0;
  // This rank's number among them.
  VariableId member{};
  int64_t size = 1;
};

// Transfers that overlap compute.
inline constexpr uint8_t kRingStream = 1;
inline constexpr uint8_t kReduceStream = 2;
inline constexpr uint8_t kFirstGatherStream = 3;

// Every stage's graph has the same variables and communicators.
class Mesh {
 public:
  Mesh(const Config& config, const Recipe& recipe);

  // A graph with nothing but those.
  const Graph& blank() const { return blank_; }
  // For each communicator.
  const std::vector<VariableId>& members() const { return members_; }

  // The ranks, groups and axes, for one program a stage.
  Job MakeJob() const;
  // Of the ranks that have a Rank::shard; 0 along axes that weights ignore.
  Coordinates OfShard(uint32_t number) const;

  Axis pp;
  // Ranks that have different rows of the batch.
  Axis data;
  Axis cp;
  Axis tp;
  // With more tensor-parallel ranks than key-value heads, this many share one.
  int64_t kv_copies = 1;
  // Which part of those heads this rank has.
  VariableId kv_part{};
  VariableId lane{};
  Ring ring;

  // In training only: the ranks that divide a unit, those that have the same
  // shard of it, and those that share a key-value head.
  Axis shard;
  Axis dp;
  Axis kv;

 private:
  using Number = std::function<int64_t(const Coordinates&)>;

  VariableId Bind(std::string name, int64_t count, Number value);
  // Its members have the same `team`, and `member` rises with the rank.
  Axis AddGroups(const std::string& name, int64_t size, Number member,
                 Number team);
  // Its members differ only in those coordinates, the outermost first.
  Axis AddAxis(const std::string& name,
               const std::vector<int64_t Coordinates::*>& along);

  Coordinates sizes_;
  bool trains_;
  Graph blank_;
  std::vector<VariableId> members_;
  std::vector<Number> bindings_;
  std::vector<Number> teams_;
};

}  // namespace memplan::hf

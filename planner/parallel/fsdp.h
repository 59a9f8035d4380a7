// Fully sharded data parallelism. The parameters of a unit lie one after
// another in a flat tensor, which the ranks of the mesh's `shard` group divide.
//
//   | on every tp rank | on a key-value head's ranks | this rank's own | pad |
//   |     shard 0     |      shard 1      |     shard 2     |    shard 3     |
//
// A layer's routed experts are a unit of their own, and the groups of
// ExpertSets take the place of the mesh's.
//
// Nothing here frees anything. A gathered unit lives until its last reader, in
// whichever micro-batch that is. In a group of one the gather gives back its
// operand, so that reader keeps the low-precision shard itself alive.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "planner/parallel/rank_builder.h"
#include "planner/parallel/sharding.h"

namespace memplan {

struct FsdpUnit {
  struct Member {
    Parameter parameter;
    // What stands for it in a micro-batch's nodes.
    Tensor placeholder;
    int64_t begin = 0;

    int64_t end() const { return begin + ElementCount(placeholder.shape); }
  };

  std::string name;
  // Units of one module, such as a layer's frozen weights and its adapters, are
  // gathered together and count once towards the prefetch.
  std::string module;
  // Whether it has no gradient. Its members all have the type of `master`,
  // which is a weight.
  bool frozen = false;
  std::vector<Member> members;
  // Where the first and the second range of the drawing end.
  int64_t replicated_end = 0;
  int64_t kv_end = 0;
  // With the padding.
  int64_t size = 0;
  // This rank's shard, as state in the AccumulatorType of the type that is
  // computed with. Its gradient and the optimizer's moments have that type too.
  Tensor master;

  bool is_of_experts() const { return members[0].parameter.is_of_experts(); }
  // The ranks that divide it, that have the same shard, and that have the same
  // first range.
  const ProcessGroup& shard(const Mesh& mesh) const {
    return is_of_experts() ? mesh.experts.shard : mesh.shard;
  }
  const ProcessGroup& dp(const Mesh& mesh) const {
    return is_of_experts() ? mesh.experts.dp : mesh.dp;
  }
  const ProcessGroup& tp(const Mesh& mesh) const {
    return is_of_experts() ? mesh.experts.tp : mesh.tp;
  }

  // Orders the members, and sets their offsets and the sizes above.
  void LayOut(int64_t shards);
};

// Gathers a stage's units and reduces their gradients through one step. Borrows
// the builder and the units.
class ShardedUnits {
 public:
  // `prefetch` modules are gathered ahead of the one in use.
  ShardedUnits(RankBuilder& build, const std::vector<FsdpUnit>& units,
               DType computed, int64_t prefetch)
      : build_(build),
        units_(units),
        dtype_(computed),
        prefetch_(prefetch),
        states_(units.size()) {}

  int64_t prefetch() const {
    return build_.mesh.shard.size > 1 ? prefetch_ : 0;
  }

  // The whole unit in its members' type. Starts to gather it unless it has been
  // gathered since the last Reshard.
  const Tensor& Gather(size_t unit);
  void Reshard(size_t unit) { states_[unit].gathered.reset(); }

  // Room for one micro-batch's gradient of the whole unit.
  Tensor NewGradient(size_t unit);

  // Takes that gradient once its members are written. With `sync`, starts to
  // sum it, and those kept so far, over the ranks.
  void AddGradient(size_t unit, const Tensor& gradient, bool sync);

  void WaitForReduction();

  // This rank's shard of the step's gradient. Requires WaitForReduction.
  const Tensor& Gradient(size_t unit) const { return *states_[unit].shard_sum; }

  // Adds to it that of the stage `shift` places on, which has the same unit.
  void AddGradientOfStage(size_t unit, int64_t shift);

 private:
  struct State {
    std::optional<Tensor> gathered;
    // Of the whole unit, not yet summed over ranks.
    std::optional<Tensor> kept;
    std::optional<Tensor> shard_sum;
  };

  void Enter(size_t unit, const char* work, BufferRole role);
  void AddInto(std::optional<Tensor>& sum, const Tensor& x);

  RankBuilder& build_;
  const std::vector<FsdpUnit>& units_;
  DType dtype_;
  int64_t prefetch_;
  std::vector<State> states_;
  int64_t gathers_ = 0;
  std::optional<std::pair<size_t, Tensor>> arriving_;
};

}  // namespace memplan

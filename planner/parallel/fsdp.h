// A stage's units through one step: gathering, reducing and updating them.
//
// Nothing here frees anything. A gathered unit lives until its last reader, in
// whichever micro-batch that is. In a group of one the gather gives back its
// operand, so that reader keeps the low-precision shard itself alive.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "planner/parallel/rank_builder.h"
#include "planner/models/train/trained_parameters.h"

namespace memplan::hf {

// Borrows its arguments.
class ShardedUnits {
 public:
  ShardedUnits(Pass& pass, const std::vector<Unit>& units)
      : pass_(pass), units_(units), states_(units.size()) {}

  // The whole unit in the type that is computed with. Starts to gather it
  // unless the last one has not been forgotten.
  const Tensor& Gather(size_t unit);
  void Forget(size_t unit) { states_[unit].gathered.reset(); }

  // Room for one micro-batch's gradient of the whole unit.
  Tensor NewGradient(size_t unit);

  // Takes that gradient once its members are written. With `sync`, starts to
  // sum it, and those kept so far, over the ranks.
  void AddGradient(size_t unit, const Tensor& gradient, bool sync);

  // Waits for the sum that is under way.
  void Settle();

  // This rank's shard of the step's gradient. Requires Settle.
  Tensor FinalGradient(size_t unit);

 private:
  struct State {
    std::optional<Tensor> gathered;
    // Of the whole unit, not yet summed over ranks.
    std::optional<Tensor> kept;
    std::optional<Tensor> shard_sum;
  };

  void Enter(size_t unit, const char* work, BufferRole role);
  void AddInto(std::optional<Tensor>& sum, const Tensor& x);

  Pass& pass_;
  const std::vector<Unit>& units_;
  std::vector<State> states_;
  int64_t gathers_ = 0;
  std::optional<std::pair<size_t, Tensor>> arriving_;
};

}  // namespace memplan::hf

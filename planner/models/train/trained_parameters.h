// Trained parameters. Those of a layer, or of either end of the model, lie one
// after another in a flat unit, which the ranks of a sharding group divide.
//
//   | on every tp rank | on a key-value head's ranks | this rank's own |
//   padding | |    shard 0    |    shard 1    |    shard 2    |    shard 3 |
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "planner/models/parameters.h"

namespace memplan::hf {

struct Unit {
  struct Member {
    Parameter parameter;
    // What stands for it in a micro-batch's nodes.
    Tensor stand_in;
    int64_t begin = 0;

    int64_t end() const { return begin + ElementCount(stand_in.shape); }
  };

  std::string name;
  std::vector<Member> members;
  // Where the first and the second part end.
  int64_t replicated_end = 0;
  int64_t kv_end = 0;
  // With the padding.
  int64_t size = 0;
  // This rank's shard, as state in full precision.
  Tensor master;
};

// Of masters, their gradients and the optimizer's moments.
inline DType MasterType(const Recipe& recipe) {
  return std::max(recipe.dtype, DType::kF32);
}

// Gives stand-ins of the type that is computed with.
class TrainedParameters : public Parameters {
 public:
  explicit TrainedParameters(std::shared_ptr<const Model> model)
      : model_(std::move(model)) {}

  Tensor Get(NodeWriter& out, const Parameter& parameter) override;

  // After the last Get. In the order of their first use.
  std::vector<Unit> MakeUnits(NodeWriter& out) const;

 private:
  std::shared_ptr<const Model> model_;
  std::vector<Unit> units_;
};

// Has no steps. Its outputs are the parameters, by their names in the
// checkpoint.
EntryPoint ParametersEntry(const Mesh& mesh, const std::vector<Unit>& units);

}  // namespace memplan::hf

// The parameters of a training step: an FSDP unit for each layer, and one for
// either end of the model.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "planner/models/decoder_builder.h"
#include "planner/parallel/fsdp.h"

namespace memplan::models {

// Gives placeholders of the type that is computed with.
class TrainedParameters : public ParameterStore {
 public:
  explicit TrainedParameters(std::shared_ptr<const Model> model)
      : model_(std::move(model)) {}

  Tensor Get(NodeWriter& out, const Parameter& parameter) override;

  // After the last Get. In the order of their first use.
  std::vector<FsdpUnit> MakeUnits(NodeWriter& out) const;

 private:
  std::shared_ptr<const Model> model_;
  std::vector<FsdpUnit> units_;
};

// Has no steps. Its outputs are the parameters, by their names in the
// checkpoint.
EntryPoint ParametersEntry(const Mesh& mesh,
                           const std::vector<FsdpUnit>& units);

}  // namespace memplan::models

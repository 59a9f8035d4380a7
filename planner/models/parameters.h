// Where a decoder's graph gets its parameters from.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "planner/build/node_writer.h"
#include "planner/models/recipe.h"
#include "planner/models/spec.h"
#include "planner/models/weight_source.h"

namespace memplan::models {

// What every part of a decoder is built from.
struct Model {
  DecoderSpec spec;
  Recipe recipe;
  Mesh mesh;
  std::shared_ptr<WeightSource> weights;
};

inline constexpr const char* kEmbedding = "model.embed_tokens";

// Serves one graph, and all of its entry points.
class ParameterStore {
 public:
  virtual ~ParameterStore() = default;

  // This rank's part, in the type that it is stored in.
  virtual Tensor Get(NodeWriter& out, const Parameter& parameter) = 0;

  // This rank's parts, one after another along the first axis, in one tensor.
  // Nothing if they are stored apart; otherwise they are not to be got singly.
  virtual std::optional<Tensor> GetStacked(
      NodeWriter& /*out*/, const std::string& /*name*/,
      const std::vector<Parameter>& /*parts*/) {
    return std::nullopt;
  }
};

// For inference: each is a weight.
class FrozenParameters : public ParameterStore {
 public:
  explicit FrozenParameters(std::shared_ptr<const Model> model)
      : model_(std::move(model)) {}

  Tensor Get(NodeWriter& out, const Parameter& parameter) override;
  std::optional<Tensor> GetStacked(
      NodeWriter& out, const std::string& name,
      const std::vector<Parameter>& parts) override;

 private:
  std::shared_ptr<const Model> model_;
  std::map<std::string, Tensor> known_;
};

}  // namespace memplan::models

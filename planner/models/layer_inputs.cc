#include "planner/models/layer_inputs.h"

#include <cmath>
#include <numbers>

#include "planner/models/layers.h"

namespace memplan::models {
namespace {

constexpr const char* kInputsNorm = "model.per_layer_projection_norm";
constexpr const char* kMixedNorm = ".post_per_layer_input_norm";

Linear InputsTable(const LayerInputs& inputs, const DecoderSpec& spec) {
  return {"model.embed_tokens_per_layer", inputs.vocabulary,
          std::ssize(spec.layers) * inputs.width};
}

Linear InputsProjection(const LayerInputs& inputs, const DecoderSpec& spec) {
  return {"model.per_layer_model_projection",
          std::ssize(spec.layers) * inputs.width, spec.hidden,
          Partition::kReplicated};
}

// Into the input's width, and back. They are too small to divide among ranks.
std::vector<Linear> MixingLayers(const LayerInputs& inputs, int64_t layer,
                                 int64_t hidden) {
  return {{LayerName(layer) + ".per_layer_input_gate", inputs.width, hidden,
           Partition::kReplicated},
          {LayerName(layer) + ".per_layer_projection", hidden, inputs.width,
           Partition::kReplicated}};
}

}  // namespace

std::vector<Parameter> LayerInputs::Parameters(const DecoderSpec& spec) const {
  std::vector<Parameter> all =
      ParametersOf({InputsTable(*this, spec), InputsProjection(*this, spec)});
  llvm::append_range(all, spec.norm.Parameters(kInputsNorm, width));
  for (int64_t layer = 0; layer < std::ssize(spec.layers); ++layer) {
    llvm::append_range(all,
                       ParametersOf(MixingLayers(*this, layer, spec.hidden)));
    llvm::append_range(
        all, spec.norm.Parameters(LayerName(layer) + kMixedNorm, spec.hidden));
  }
  return all;
}

Tensor LayerInputs::Make(DecoderBuilder& build, const Tensor& ids,
                         const Tensor& embedded) const {
  const DecoderSpec& spec = build.spec;
  const Dims shape = {embedded.shape[0], std::ssize(spec.layers), width};
  const Tensor found =
      SumOverRanks(build, OwnRows(build, InputsTable(*this, spec), ids));
  const Linear projection = InputsProjection(*this, spec);
  build.Enter(projection.module, "linear");
  const Tensor projected =
      build.Apply(Function::kMul,
                  {Project(build, projection, embedded),
                   1 / std::sqrt(static_cast<double>(spec.hidden))},
                  embedded.dtype);
  const Tensor normed =
      spec.norm.Build(build, kInputsNorm, ViewAs(projected, shape));
  build.Enter("model", "add", "per_layer_inputs");
  const Pointwise sum =
      Transpose(normed, 0, 1) + Transpose(ViewAs(found, shape), 0, 1) *
                                    std::sqrt(static_cast<double>(width));
  return build.Compute("", embedded.dtype, {shape[1], shape[0], width},
                       sum / std::numbers::sqrt2);
}

Tensor LayerInputs::MixIn(DecoderBuilder& build, int64_t layer,
                          const Tensor& hidden, const Tensor& input) const {
  const std::vector<Linear> both = MixingLayers(*this, layer, hidden.shape[1]);
  build.Enter(both[0].module, "linear");
  const Tensor gated =
      build.Compute(".gated", hidden.dtype, input.shape,
                    activation.Gated(Project(build, both[0], hidden), input));
  build.Enter(both[1].module, "linear");
  const Tensor y = build.spec.norm.Build(build, LayerName(layer) + kMixedNorm,
                                         Project(build, both[1], gated));
  build.Enter(LayerName(layer), "add", "mixed");
  return build.Apply(Function::kAdd, {hidden, y}, hidden.dtype);
}

std::string LayerInputs::Facts() const {
  return Format(" inputs {0} {1} {2}{3}", vocabulary, width,
                static_cast<int>(activation.function),
                activation.OptionFacts());
}

}  // namespace memplan::models

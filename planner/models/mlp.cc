#include "planner/models/mlp.h"

#include "planner/models/layers.h"

namespace memplan::models {
namespace {

std::vector<Linear> ProjectionsOf(const GatedMlp& mlp, int64_t layer,
                                  int64_t hidden) {
  const std::string module = LayerName(layer) + ".mlp";
  const int64_t width = mlp.intermediate;
  return {
      {module + ".gate_proj", width, hidden, Partition::kRows, mlp.biased},
      {module + ".up_proj", width, hidden, Partition::kRows, mlp.biased},
      {module + ".down_proj", hidden, width, Partition::kColumns, mlp.biased}};
}

Tensor Gate(DecoderBuilder& build, const std::string& module,
            const ColumnParallel& linear, Function activation,
            const Tensor& x) {
  if (!build.fuses_pointwise()) {
    const Tensor gate = linear.One(0, x);
    build.Enter(module + ".act_fn", "activation");
    const Tensor activated = build.Apply(activation, {gate}, x.dtype);
    const Tensor up = linear.One(1, x);
    build.Enter(module, "mul", "gated");
    return build.Apply(Function::kMul, {activated, up}, x.dtype);
  }
  const std::optional<Tensor> both = linear.All(x);
  const auto half = [&](int64_t index) {
    if (!both) return linear.One(index, x);
    return Slice(*both, 1, index * both->shape[1] / 2, both->shape[1] / 2);
  };
  const Tensor gate = half(0);
  const Tensor up = half(1);
  build.Enter(module, "mul", "gated");
  return build.Compute("", x.dtype, gate.shape,
                       Pointwise(activation, {gate}) * up);
}

}  // namespace

std::vector<Parameter> GatedMlp::Parameters(int64_t layer,
                                            int64_t hidden) const {
  return ParametersOf(ProjectionsOf(*this, layer, hidden));
}

Tensor GatedMlp::Build(DecoderBuilder& build, int64_t layer, const Tensor& x,
                       const Tensor& residual) const {
  const std::string module = LayerName(layer) + ".mlp";
  const std::vector<Linear> all =
      ProjectionsOf(*this, layer, build.spec.hidden);
  const ColumnParallel gate_up(build, module + ".gate_up_proj",
                               {all[0], all[1]});
  return RowParallel(build, all[2], Gate(build, module, gate_up, activation, x),
                     residual, "output");
}

}  // namespace memplan::models

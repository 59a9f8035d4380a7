#include "planner/models/mlp.h"

#include "planner/models/facts.h"
#include "planner/models/layers.h"

namespace memplan::models {

Pointwise Activation::Of(const Pointwise& x) const {
  const Pointwise y = sharpness == 1
                          ? Pointwise(function, {x})
                          : x * Pointwise(Function::kSigmoid, {x * sharpness});
  return squared ? y * y : y;
}

Pointwise Activation::Gated(const Pointwise& gate, const Pointwise& up) const {
  const Pointwise held =
      limit == 0 ? up : Pointwise(Function::kClamp, {up, -limit, limit});
  return Of(limit == 0 ? gate : Pointwise(Function::kMinimum, {gate, limit})) *
         (up_offset == 0 ? held : held + up_offset);
}

std::string Activation::OptionFacts() const {
  return Fact("squared", squared) + Fact("sharpness", sharpness, 1) +
         Fact("limit", limit) + Fact("up_offset", up_offset);
}

std::vector<Linear> Mlp::Projections(const std::string& module,
                                     int64_t hidden) const {
  std::vector<Linear> all = {
      {module + ".gate_proj", intermediate, hidden, Partition::kRows, biased},
      {module + ".up_proj", intermediate, hidden, Partition::kRows, biased},
      {module + ".down_proj", hidden, intermediate, Partition::kColumns,
       biased}};
  if (!gated) all.erase(all.begin());
  return all;
}

Tensor Mlp::Inner(DecoderBuilder& build, const std::string& module,
                  const Tensor& x) const {
  std::vector<Linear> inward = Projections(module, x.shape[1]);
  inward.pop_back();
  const ColumnParallel linear(
      build, gated ? module + ".gate_up_proj" : inward[0].module, inward);
  const auto activated = [&] {
    const Tensor y = linear.One(0, x);
    build.Enter(module + ".act_fn", "activation");
    return activation.OptionFacts().empty()
               ? build.Apply(activation.function, {y}, x.dtype)
               : build.Compute("", x.dtype, y.shape, activation.Of(y));
  };
  if (!gated) return activated();
  if (!build.fuses_pointwise() && activation.OptionFacts().empty()) {
    const Tensor gate = activated();
    const Tensor up = linear.One(1, x);
    build.Enter(module, "mul", "gated");
    return build.Apply(Function::kMul, {gate, up}, x.dtype);
  }
  const std::optional<Tensor> both = linear.All(x);
  const auto half = [&](int64_t index) {
    if (!both) return linear.One(index, x);
    return Slice(*both, 1, index * both->shape[1] / 2, both->shape[1] / 2);
  };
  const Tensor gate = half(0);
  const Tensor up = half(1);
  build.Enter(module, "mul", "gated");
  return build.Compute("", x.dtype, gate.shape, activation.Gated(gate, up));
}

std::vector<Parameter> Mlp::Parameters(int64_t layer, int64_t hidden) const {
  return ParametersOf(Projections(LayerName(layer) + ".mlp", hidden));
}

Tensor Mlp::Build(DecoderBuilder& build, int64_t layer, const Tensor& x,
                  const std::optional<Tensor>& residual) const {
  const std::string module = LayerName(layer) + ".mlp";
  return RowParallel(build, Projections(module, build.spec.hidden).back(),
                     Inner(build, module, x), residual, "output");
}

std::string Mlp::Facts() const {
  return Format(" mlp {0} {1} {2}{3}", intermediate,
                static_cast<int>(activation.function), biased, OptionFacts());
}

std::string Mlp::OptionFacts() const {
  return activation.OptionFacts() + Fact("gated", gated, 1);
}

}  // namespace memplan::models

#include "planner/models/delta_net.h"

#include <cmath>

#include "llvm/ADT/STLExtras.h"
#include "planner/models/decoder_builder.h"
#include "planner/models/recurrent_state.h"

namespace memplan::models {
namespace {

// x / sqrt(its sum of squares + 1e-6), as an RMS norm.
Tensor ToUnitLength(DecoderBuilder& build, const Tensor& x) {
  constexpr double kEpsilon = 1e-6;
  const auto size = static_cast<double>(x.shape.back());
  Tensor y = build.Temporary(AccumulatorType(x.dtype), x.shape);
  const Tensor factors = build.New(".factors", y.dtype, {x.shape.back()});
  build.Fill(factors, 1 / std::sqrt(size));
  build.Norm(x, y, {.epsilon = kEpsilon / size, .weight = factors});
  return y;
}

}  // namespace

std::vector<Parameter> DeltaNet::Parameters(int64_t layer,
                                            int64_t hidden) const {
  const RecurrentLayer own(*this, layer, hidden, Projection::kStrength);
  std::vector<Parameter> all = own.Parameters();
  llvm::append_range(all,
                     Norm().Parameters(own.module() + ".norm", value_size));
  return all;
}

Tensor DeltaNet::Build(DecoderBuilder& build, int64_t layer, const Tensor& x,
                       const std::optional<Tensor>& residual) const {
  RecurrentLayer own(*this, layer, x.shape[1], Projection::kStrength);
  const std::string& module = own.module();
  own.Begin(build, x);
  const auto [both, values] = own.Convolve();
  build.Enter(module, "l2_norm", "unit_keys");
  const Tensor unit = ToUnitLength(build, both);

  const Tensor raw = own.Of(Projection::kStrength);
  build.Enter(module, "sigmoid", "strengths");
  const Tensor strengths =
      build.Compute("", unit.dtype, raw.shape,
                    IfPresent(build, {Function::kSigmoid, {raw}}, 0));
  const Pointwise steps = own.StepSizes();
  const Tensor y =
      AdvanceState(build, layer, module,
                   {SplitQueriesAndKeys(unit, values), own.DecayRates() * steps,
                    strengths, 1 / std::sqrt(static_cast<double>(key_size))});

  // Its weight has no offset, whatever the model's other norms have.
  const Tensor normed = Norm{.epsilon = build.spec.norm.epsilon}.Build(
      build, module + ".norm", y);
  const Tensor gate = own.Of(Projection::kGate);
  build.Enter(module, "mul", "gated");
  return own.End(
      build.Compute("", y.dtype, y.shape, Activation().Gated(gate, normed)),
      residual);
}

}  // namespace memplan::models

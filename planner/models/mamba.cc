#include "planner/models/mamba.h"

#include "planner/models/decoder_builder.h"
#include "planner/models/recurrent_state.h"

namespace memplan::models {
namespace {

Parameter GroupNormWeight(const Mamba& mamba, const std::string& module) {
  return {module + ".norm.weight",
          {mamba.heads * mamba.value_size},
          Partition::kRows};
}

// An RMS norm over all the heads of each group, into the model's type. With
// more ranks than groups, a group's heads lie on several.
Tensor NormOfGroups(DecoderBuilder& build, const Mamba& mamba,
                    const std::string& module, const Tensor& heads) {
  build.Enter(module + ".norm", "rms_norm");
  const ProcessGroup& tp = build.mesh.tp;
  const double epsilon = build.spec.norm.epsilon;
  const int64_t rows = heads.shape[0] * heads.shape[1];
  const int64_t groups = DivideUp(mamba.groups, tp.size);
  const int64_t width = heads.shape[2] * heads.shape[3] / groups;
  const Tensor x = ViewAs(heads, {rows, groups, width});
  const Tensor weight =
      ViewAs(ParameterToCompute(build, GroupNormWeight(mamba, module)),
             {groups, width});
  Tensor y = build.Temporary(build.recipe.dtype, heads.shape);
  const int64_t sharers = tp.size / mamba.groups;
  if (sharers < 2) {
    build.Norm(x, ViewAs(y, x.shape), {.epsilon = epsilon, .weight = weight});
    return y;
  }
  const Tensor own = build.New(".length", x.dtype, {1, rows});
  build.Reduce(Reduction::kNorm2, x, {1, 2}, ViewAs(own, {rows}));
  const Tensor all = ViewAs(build.AllGather(own, tp.communicator),
                            {mamba.groups, sharers, rows});
  // For each rank, the length of its whole group.
  const Tensor lengths = build.New(".lengths", x.dtype, all.shape);
  build.Reduce(Reduction::kNorm2, Repeated(all, 1, {sharers}), {2}, lengths);
  const Pointwise length =
      Select(ViewAs(lengths, {tp.size, rows, 1, 1}), 0, tp.member);
  const Tensor scale = build.Compute(
      ".scale", x.dtype, {rows, 1, 1},
      {Function::kRsqrt, {length * length / (sharers * width) + epsilon}});
  (x * scale * weight).Store(build, ViewAs(y, x.shape));
  return y;
}

}  // namespace

std::vector<Parameter> Mamba::Parameters(int64_t layer, int64_t hidden) const {
  const RecurrentLayer own(*this, layer, hidden, Projection::kStep);
  std::vector<Parameter> all = own.Parameters();
  all.push_back(own.OfEachHead("D"));
  all.push_back(GroupNormWeight(*this, own.module()));
  return all;
}

Tensor Mamba::Build(DecoderBuilder& build, int64_t layer, const Tensor& x,
                    const std::optional<Tensor>& residual) const {
  RecurrentLayer own(*this, layer, x.shape[1], Projection::kStep);
  const std::string& module = own.module();
  const DType wide = AccumulatorType(x.dtype);
  own.Begin(build, x);
  const auto [both, values] = own.Convolve();

  Pointwise size = own.StepSizes();
  if (bounds_steps() && (build.caches == nullptr || build.caches->prefills()))
    size = {Function::kClamp, {size, least_step, most_step}};
  build.Enter(module, "softplus", "steps");
  const Tensor steps =
      build.Compute("", wide, {values.shape.begin(), values.shape.end() - 1},
                    IfPresent(build, size, 0));
  build.Enter(module, "mul", "stepped");
  const Tensor stepped =
      build.Apply(Function::kMul, {values, Unsqueeze(steps, 3)}, wide);
  const Tensor y = AdvanceState(
      build, layer, module,
      {SplitQueriesAndKeys(both, stepped), own.DecayRates() * steps});

  const Tensor gate = own.Of(Projection::kGate);
  build.Enter(module, "mul", "gated");
  const Tensor skip = Unsqueeze(StoredParameter(build, own.OfEachHead("D")), 1);
  const Tensor gated = build.Compute(
      "", wide, y.shape, Activation().Gated(gate, y + skip * values));
  return own.End(NormOfGroups(build, *this, module, gated), residual);
}

std::string Mamba::Facts() const {
  return " mamba" + SharedFacts() +
         (bounds_steps() ? Format(" {0:e9} {1:e9}", least_step, most_step)
                         : "");
}

}  // namespace memplan::models

#include "planner/models/norm.h"

#include "planner/models/decoder_builder.h"
#include "planner/models/facts.h"
#include "planner/models/linear.h"

namespace memplan::models {
namespace {

Tensor FactorsOf(DecoderBuilder& build, const Norm& norm,
                 const Parameter& weight) {
  Tensor stored = ParameterToCompute(build, weight);
  if (!norm.offset) return stored;
  // In 16 bits, the sum would lose most of a small weight.
  return build.Compute(".factors", AccumulatorType(stored.dtype), stored.shape,
                       stored + 1);
}

}  // namespace

std::vector<Parameter> Norm::Parameters(const std::string& module,
                                        int64_t features) const {
  std::vector<Parameter> all;
  if (weighted) all.push_back({module + ".weight", {features}});
  if (centered) all.push_back({module + ".bias", {features}});
  return all;
}

Tensor Norm::Build(DecoderBuilder& build, const std::string& module,
                   const Tensor& x, std::optional<Tensor> y) const {
  build.Enter(module, centered ? "layer_norm" : "rms_norm");
  const std::vector<Parameter> own = Parameters(module, x.shape.back());
  NormOptions options{.centered = centered, .epsilon = epsilon};
  if (weighted) options.weight = FactorsOf(build, *this, own.front());
  if (centered) options.bias = ParameterToCompute(build, own.back());
  if (!y) y = build.Temporary(x.dtype, x.shape);
  build.Norm(x, *y, options);
  return *y;
}

Tensor Norm::BuildAcrossRanks(DecoderBuilder& build, const Parameter& weight,
                              const Tensor& x) const {
  build.Enter(ParentOf(weight.name), "rms_norm");
  const Tensor factors = FactorsOf(build, *this, weight);
  const ProcessGroup& tp = build.mesh.tp;
  if (tp.size == 1) {
    Tensor y = build.Temporary(x.dtype, x.shape);
    build.Norm(x, y, {.epsilon = epsilon, .weight = factors});
    return y;
  }
  const DType wide = AccumulatorType(x.dtype);
  const Dims last = {std::ssize(x.shape) - 1};
  const Tensor own = build.New(".squares", wide, ReducedShape(x.shape, last));
  build.Reduce(Reduction::kSum,
               build.Compute("", wide, x.shape, Pointwise(x) * x), last, own);
  // Ranks that share a part each add it, and each count.
  const Pointwise mean =
      build.AllReduce(own, tp.communicator) / (x.shape.back() * tp.size);
  const Tensor scale = build.Compute(".scale", wide, own.shape,
                                     {Function::kRsqrt, {mean + epsilon}});
  return build.Compute("", x.dtype, x.shape, x * scale * factors);
}

std::string Norm::Facts() const {
  return Fact("centered", centered) + Fact("offset", offset);
}

std::string BlockNorms::Facts() const {
  return Fact("norm_before", before != nullptr, 1) +
         Fact("norm_after", after != nullptr);
}

}  // namespace memplan::models

#include "planner/models/experts.h"

#include <algorithm>

#include "llvm/ADT/STLExtras.h"
#include "planner/models/dispatch.h"
#include "planner/models/facts.h"
#include "planner/models/layers.h"

namespace memplan::models {
namespace {

constexpr const char* kRouterModule = ".mlp.gate";
constexpr const char* kRoutedModule = ".mlp.experts";
constexpr const char* kSharedModule = ".mlp.shared_experts";

// See Experts::own_norms.
constexpr BlockNorms kSharedNorms = {".pre_feedforward_layernorm",
                                     ".post_feedforward_layernorm_1"};
constexpr BlockNorms kRoutedNorms = {".pre_feedforward_layernorm_2",
                                     ".post_feedforward_layernorm_2"};

// The gate if they have one, up and down.
std::vector<RoutedLinear> RoutedProjections(const Experts& block, int64_t layer,
                                            int64_t features) {
  std::vector<RoutedLinear> all;
  for (const Linear& each :
       block.expert.Projections(LayerName(layer) + kRoutedModule, features)) {
    all.push_back({each, block.router.experts});
  }
  return all;
}

// To the latent features, and back. Both are whole on every rank: the second is
// linear, so it can take a rank's part of a sum.
std::vector<Linear> LatentProjections(const Experts& block, int64_t layer,
                                      int64_t hidden) {
  const std::string module = LayerName(layer) + ".mlp";
  return {{module + ".fc1_latent_proj", block.latent, hidden,
           Partition::kReplicated, block.latent_bias},
          {module + ".fc2_latent_proj", hidden, block.latent,
           Partition::kReplicated, block.latent_bias}};
}

Linear SharedGate(int64_t layer, int64_t hidden) {
  return {LayerName(layer) + ".mlp.shared_expert_gate", 1, hidden,
          Partition::kReplicated};
}

// A sum of which each tensor-parallel rank has a part, and the biases that join
// it once the parts are summed.
struct PartialSum {
  std::optional<Tensor> own;
  std::vector<Parameter> biases;

  void AddProduct(DecoderBuilder& build, const Linear& layer, const Tensor& x) {
    build.Enter(layer.module, "linear");
    own = Project(build, layer, x, own);
    if (layer.biased) biases.push_back(layer.bias());
  }

  Tensor Total(DecoderBuilder& build) const {
    Tensor y = SumOverRanks(build, *own);
    for (const Parameter& bias : biases) {
      y = build.Apply(Function::kAdd, {y, ParameterToCompute(build, bias)},
                      y.dtype);
    }
    return y;
  }
};

void AddSharedExpert(DecoderBuilder& build, const Experts& block, int64_t layer,
                     const Tensor& x, PartialSum& sum) {
  const std::string module = LayerName(layer) + kSharedModule;
  Tensor inner = block.shared->Inner(build, module, x);
  if (block.shared_gate) {
    build.Enter(module, "mul", "weighted");
    const Linear gate = SharedGate(layer, x.shape[1]);
    const Tensor weight = ParameterToCompute(build, gate.weight());
    Tensor logit = build.New(".logit", x.dtype, {x.shape[0], 1});
    build.Matmul(x, Transpose(weight, 0, 1), logit);
    logit = WithAdapter(build, gate, x, logit);
    inner = build.Compute("", x.dtype, inner.shape,
                          inner * Pointwise(Function::kSigmoid, {logit}));
  }
  sum.AddProduct(build, block.shared->Projections(module, x.shape[1]).back(),
                 inner);
}

// Passes each row through those of this rank's experts that it chose, and adds
// the weighted results to any `added`. The ranks that divide the experts' width
// each give a part of the sum.
Tensor ApplyOwnExperts(DecoderBuilder& build, const Experts& block,
                       int64_t layer, const RoutedRows& rows,
                       const std::optional<Tensor>& added) {
  const Tensor& x = rows.x;
  const std::string module = LayerName(layer) + kRoutedModule;
  const std::vector<RoutedLinear> linear =
      RoutedProjections(block, layer, x.shape[1]);
  const auto inward = [&](size_t index) {
    return Project(build, linear[index], Unsqueeze(x, 1), rows.choices);
  };
  // A weight on the input passes through the products.
  const auto weighted = [&](const Tensor& y) {
    return block.weights_input ? y * Unsqueeze(rows.weights, 2) : Pointwise(y);
  };
  const Tensor first = inward(0);
  Pointwise activated =
      block.expert.gated
          ? block.expert.activation.Gated(weighted(first), weighted(inward(1)))
          : block.expert.activation.Of(first);
  // Weighted here, the results of down need not be kept for the way back.
  const bool weights_inner = build.recipe.mode == Mode::kTrain &&
                             !block.weights_input && !block.expert.biased;
  if (weights_inner) activated = activated * Unsqueeze(rows.weights, 2);
  build.Enter(module + ".act_fn", "activation");
  const Tensor results =
      Project(build, linear.back(),
              build.Compute("", x.dtype, first.shape, activated), rows.choices);

  build.Enter(module, "combine", "output");
  const Tensor shares =
      block.weights_input || weights_inner
          ? BroadcastTo(build.ToTensor(1, x.dtype), rows.weights.shape)
          : rows.weights;
  Tensor y = build.Temporary(x.dtype, x.shape);
  MatmulOptions options;
  if (added) options.bias = Unsqueeze(*added, 1);
  build.Matmul(Unsqueeze(shares, 1), results, Unsqueeze(y, 1), options);
  return y;
}

// The same for this rank's tokens, wherever their experts are.
Tensor ApplyExperts(DecoderBuilder& build, const Experts& block, int64_t layer,
                    const RoutedRows& tokens,
                    const std::optional<Tensor>& added) {
  const bool are_local = build.mesh.experts.count == 1;
  Tensor y = DispatchToExperts(
      build, LayerName(layer) + kRoutedModule, block.router.experts, tokens,
      [&](const RoutedRows& rows) {
        return ApplyOwnExperts(build, block, layer, rows,
                               are_local ? added : std::nullopt);
      });
  if (are_local || !added) return y;
  return build.Apply(Function::kAdd, {*added, y}, y.dtype);
}

void AddRoutedExperts(DecoderBuilder& build, const Experts& block,
                      int64_t layer, const Tensor& x, const Routing& routing,
                      PartialSum& sum) {
  const auto apply = [&](const Tensor& rows,
                         const std::optional<Tensor>& added) {
    return ApplyExperts(build, block, layer,
                        {rows, routing.choices, routing.weights}, added);
  };
  if (block.latent == 0) {
    sum.own = apply(x, sum.own);
    return;
  }
  const std::vector<Linear> latent =
      LatentProjections(block, layer, x.shape[1]);
  const Tensor narrow = ApplyLinear(build, latent[0], x);
  sum.AddProduct(build, latent[1], apply(narrow, std::nullopt));
}

// The norms need each branch's whole result, so the ranks sum twice.
Tensor SumOfNormedBranches(DecoderBuilder& build, const Experts& block,
                           int64_t layer, const Tensor& x,
                           const Routing& routing) {
  const std::string name = LayerName(layer);
  const auto normed = [&](const char* norm, const Tensor& y) {
    return build.spec.norm.Build(build, name + norm, y);
  };
  PartialSum shared;
  AddSharedExpert(build, block, layer, normed(kSharedNorms.before, x), shared);
  const Tensor of_shared = normed(kSharedNorms.after, shared.Total(build));
  PartialSum routed;
  AddRoutedExperts(build, block, layer, normed(kRoutedNorms.before, x), routing,
                   routed);
  const Tensor of_routed = normed(kRoutedNorms.after, routed.Total(build));
  build.Enter(name + ".mlp", "add", "output");
  return build.Apply(Function::kAdd, {of_shared, of_routed}, x.dtype);
}

}  // namespace

std::vector<Parameter> Experts::Parameters(int64_t layer,
                                           int64_t hidden) const {
  const std::string name = LayerName(layer);
  std::vector<Parameter> all = router.Parameters(name + kRouterModule, hidden);
  for (const RoutedLinear& linear :
       RoutedProjections(*this, layer, latent != 0 ? latent : hidden)) {
    all.push_back(linear.weight());
    if (expert.biased) all.push_back(linear.bias());
  }
  if (shared) {
    llvm::append_range(
        all, ParametersOf(shared->Projections(name + kSharedModule, hidden)));
  }
  if (shared_gate) all.push_back(SharedGate(layer, hidden).weight());
  if (latent != 0) {
    llvm::append_range(all,
                       ParametersOf(LatentProjections(*this, layer, hidden)));
  }
  if (!own_norms) return all;
  for (const char* norm : {kSharedNorms.before, kSharedNorms.after,
                           kRoutedNorms.before, kRoutedNorms.after}) {
    llvm::append_range(all, Norm().Parameters(name + norm, hidden));
  }
  return all;
}

Tensor Experts::Build(DecoderBuilder& build, int64_t layer, const Tensor& x,
                      const std::optional<Tensor>& residual) const {
  const std::string name = LayerName(layer);
  const Routing routing = router.Build(build, name + kRouterModule, x);
  // Without other ranks, the products can add it.
  const bool adds_early = build.mesh.tp.size == 1 && !own_norms;
  Tensor y;
  if (own_norms) {
    y = SumOfNormedBranches(build, *this, layer, x, routing);
  } else {
    PartialSum sum{adds_early ? residual : std::nullopt};
    if (shared) AddSharedExpert(build, *this, layer, x, sum);
    AddRoutedExperts(build, *this, layer, x, routing, sum);
    y = sum.Total(build);
  }
  if (adds_early || !residual) return y;
  build.Enter(name, "add", "output");
  return build.Apply(Function::kAdd, {*residual, y}, y.dtype);
}

int64_t Experts::Width() const {
  return std::max({router.experts,
                   router.chosen * std::max(expert.intermediate, latent),
                   shared ? shared->intermediate : 0});
}

std::string Experts::Facts() const {
  return router.Facts() + expert.Facts() + (shared ? shared->Facts() : "") +
         Fact("weights_input", weights_input) +
         Fact("shared_gate", shared_gate) +
         Fact("latent", static_cast<double>(latent)) +
         Fact("latent_bias", latent_bias) + Fact("own_norms", own_norms);
}

}  // namespace memplan::models

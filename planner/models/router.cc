#include "planner/models/router.h"

#include <cmath>
#include <limits>
#include <optional>

#include "planner/models/decoder_builder.h"
#include "planner/models/facts.h"
#include "planner/models/train/lora.h"

namespace memplan::models {
namespace {

struct RouterParameters {
  RouterParameters(const Router& router, const std::string& module,
                   int64_t hidden)
      : weight{.name = module + ".weight",
               .shape = {router.experts, hidden},
               .is_wide = router.wide},
        bias{module + ".bias", {router.experts}},
        correction{.name = module + ".e_score_correction_bias",
                   .shape = {router.experts},
                   .is_buffer = true,
                   .is_wide = true},
        feature_scales{module + ".scale", {hidden}},
        expert_scales{module + ".per_expert_scale", {router.experts}} {}

  Parameter weight;
  Parameter bias;
  Parameter correction;
  Parameter feature_scales;
  Parameter expert_scales;
};

Tensor RouterLogits(DecoderBuilder& build, const Router& router,
                    const RouterParameters& own, Tensor x) {
  MatmulOptions options;
  if (router.learns_scales) {
    const Tensor normed = build.New(".normed", x.dtype, x.shape);
    build.Norm(x, normed,
               {.epsilon = build.spec.norm.epsilon,
                .weight = ParameterToCompute(build, own.feature_scales)});
    x = normed;
    options.alpha = 1 / std::sqrt(static_cast<double>(x.shape[1]));
  }
  if (router.biased) options.bias = ParameterToCompute(build, own.bias);
  const Tensor matrix = ParameterToCompute(build, own.weight);
  Tensor logits =
      build.New(".logits", matrix.dtype, {x.shape[0], router.experts});
  build.Matmul(build.Cast(x, matrix.dtype), Transpose(matrix, 0, 1), logits,
               options);
  return logits;
}

// The `count` largest along the last axis, as the weights, and their places.
Routing BestOf(DecoderBuilder& build, const Tensor& x, int64_t count) {
  Dims shape = x.shape;
  shape.back() = count;
  Routing best{build.New(".choices", DType::kI64, shape),
               build.New(".best", x.dtype, shape)};
  build.TopK(x, x.rank() - 1, /*largest=*/true, best.weights, best.choices);
  return best;
}

Tensor AlongLastAxis(DecoderBuilder& build, Reduction reduction,
                     const Tensor& x) {
  const Dims last = {std::ssize(x.shape) - 1};
  Tensor y = build.Temporary(x.dtype, ReducedShape(x.shape, last));
  build.Reduce(reduction, x, last, y);
  return y;
}

Tensor ExpertScores(DecoderBuilder& build, Scoring scoring,
                    const Tensor& logits, DType dtype) {
  Tensor scores = build.New(".scores", dtype, logits.shape);
  if (scoring == Scoring::kSoftmax) {
    build.Softmax(logits, 1, scores);
  } else {
    build.Map(Function::kSigmoid, {logits}, scores);
  }
  return scores;
}

// Gives -inf outside each token's best groups.
Tensor WithinBestGroups(DecoderBuilder& build, const ExpertGroups& groups,
                        const Tensor& scores) {
  const int64_t tokens = scores.shape[0];
  const Tensor grouped =
      ViewAs(scores, {tokens, groups.count, scores.shape[1] / groups.count});
  Tensor merits = BestOf(build, grouped, groups.leaders).weights;
  if (groups.leaders > 1)
    merits = AlongLastAxis(build, Reduction::kSum, merits);
  const Tensor best = BestOf(build, Select(merits, 2, 0), groups.kept).choices;
  const Tensor matches =
      build.Apply(Function::kEq,
                  {Unsqueeze(best, 1), Unsqueeze(build.Count(groups.count), 1)},
                  DType::kBool);
  return ViewAs(build.Apply(Function::kWhere,
                            {AlongLastAxis(build, Reduction::kAny, matches),
                             grouped, -std::numeric_limits<double>::infinity()},
                            scores.dtype),
                scores.shape);
}

// The entries that `choices` name in table[tokens, experts] or table[experts].
Tensor AtChoices(DecoderBuilder& build, const Tensor& table,
                 const Tensor& choices) {
  return build.Take(BroadcastTo(Unsqueeze(table, table.rank() - 1),
                                WithAxis(choices.shape, 2, table.shape.back())),
                    choices);
}

// The choices, with their scores as weights.
Routing ChooseByScores(DecoderBuilder& build, const Router& router,
                       const RouterParameters& own, const Tensor& logits) {
  const Tensor scores = ExpertScores(build, router.scoring, logits,
                                     AccumulatorType(logits.dtype));
  Tensor merits = scores;
  if (router.corrected) {
    merits = build.Apply(Function::kAdd,
                         {scores, ParameterToCompute(build, own.correction)},
                         scores.dtype);
  }
  if (router.groups.kept < router.groups.count)
    merits = WithinBestGroups(build, router.groups, merits);
  Routing routing = BestOf(build, merits, router.chosen);
  if (router.corrected)
    routing.weights = AtChoices(build, scores, routing.choices);
  return routing;
}

}  // namespace

std::vector<Parameter> Router::Parameters(const std::string& module,
                                          int64_t hidden) const {
  const RouterParameters own(*this, module, hidden);
  std::vector<Parameter> all = {own.weight};
  if (biased) all.push_back(own.bias);
  if (corrected) all.push_back(own.correction);
  if (learns_scales)
    all.insert(all.end(), {own.feature_scales, own.expert_scales});
  return all;
}

Routing Router::Build(DecoderBuilder& build, const std::string& module,
                      const Tensor& x) const {
  build.Enter(module, "router");
  const RouterParameters own(*this, module, x.shape[1]);
  Tensor logits = RouterLogits(build, *this, own, x);
  if (build.recipe.lora.adapted.contains(module)) {
    logits = WithAdapter(build,
                         {module, experts, x.shape[1], Partition::kReplicated},
                         build.Cast(x, logits.dtype), logits);
    build.Enter(module, "router");
  }
  // The best logits give the best scores. A softmax of those alone is
  // normalised, and a sigmoid is not.
  const bool scores_last = !corrected && groups.kept == groups.count &&
                           normalized == (scoring == Scoring::kSoftmax);
  Routing routing = scores_last ? BestOf(build, logits, chosen)
                                : ChooseByScores(build, *this, own, logits);
  Tensor& weights = routing.weights;
  if (scores_last) weights = ExpertScores(build, scoring, weights, x.dtype);

  const bool divides = normalized && !scores_last;
  if (!divides && scale == 1 && !learns_scales) {
    weights = build.Cast(weights, x.dtype);
    return routing;
  }
  Pointwise weight = weights;
  if (divides) {
    // Every chosen sigmoid may be 0.
    constexpr double kLeastSum = 1e-20;
    weight =
        weight / (AlongLastAxis(build, Reduction::kSum, weights) + kLeastSum);
  }
  if (scale != 1) weight = weight * scale;
  if (learns_scales) {
    weight =
        weight * AtChoices(build, ParameterToCompute(build, own.expert_scales),
                           routing.choices);
  }
  weights = build.Compute(".weights", x.dtype, weights.shape, weight);
  return routing;
}

std::string Router::Facts() const {
  return Format(" router {0} {1} {2} {3} {4} {5} {6}", experts, chosen,
                static_cast<int>(scoring), normalized, groups.count,
                groups.kept, groups.leaders) +
         Fact("scale", scale, 1) + Fact("biased", biased) +
         Fact("corrected", corrected) + Fact("wide", wide) +
         Fact("learns_scales", learns_scales);
}

}  // namespace memplan::models

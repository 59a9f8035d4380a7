#include "planner/models/indexer.h"

#include <algorithm>
#include <limits>
#include <utility>
#include <variant>

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/SaveAndRestore.h"
#include "planner/models/layers.h"

namespace memplan::models {
namespace {

constexpr Norm kIndexKeyNorm = {.epsilon = 1e-6, .centered = true};

struct IndexerModules {
  IndexerModules(const Indexer& indexer, int64_t layer, int64_t hidden,
                 int64_t query_rank)
      : name(LayerName(layer) + ".self_attn.indexer"),
        queries{name + ".wq_b", indexer.heads * indexer.head_size, query_rank,
                Partition::kReplicated},
        keys{name + ".wk", indexer.head_size, hidden, Partition::kReplicated},
        shares{name + ".weights_proj", indexer.heads, hidden,
               Partition::kReplicated} {}

  std::string name;
  Linear queries;
  Linear keys;
  std::string key_norm = name + ".k_norm";
  // How much each head counts.
  Linear shares;
};

// A plan has few variables, so all loops over as many tokens share one.
VariableId TokenVariable(DecoderBuilder& build) {
  Graph& graph = build.graph();
  const std::string name = Format("query_of_{0}", build.tokens.local);
  for (size_t i = 0; i < graph.variables.size(); ++i) {
    if (graph.variables[i].name == name) return static_cast<VariableId>(i);
  }
  return graph.AddVariable(
      {name, VariableKind::kLoopIndex, build.tokens.local});
}

// q[batch, heads, features] by the keys, each [batch, 1, slots, features].
Tensor IndexProducts(DecoderBuilder& build, const Tensor& q,
                     const std::vector<Tensor>& keys, int64_t slots) {
  Tensor y = build.New(".products", AccumulatorType(q.dtype),
                       {q.shape[0], q.shape[1], slots});
  if (const auto& method = build.recipe.kv_quantization) {
    std::vector<Operand> operands = {Read(q)};
    for (const Tensor& part : keys) operands.push_back(Read(part));
    operands.push_back(Write(y));
    build.Emit(Op::kOpaque, QuantizedKernel(*method, "index_products"),
               std::move(operands));
  } else {
    build.Matmul(build.Cast(q, keys[0].dtype),
                 Transpose(Select(keys[0], 1, int64_t{0}), 1, 2), y);
  }
  return y;
}

// Sets the `kept` places of selected[batch, slots] with the highest of the
// `visible` scores.
void MarkBest(DecoderBuilder& build, const Tensor& scores,
              const Pointwise& visible, int64_t kept, const Tensor& selected) {
  constexpr double kUnseen = -std::numeric_limits<double>::infinity();
  const Dims shape = {scores.shape[0], std::min(kept, scores.shape[1])};
  const Tensor best = build.New(".best", scores.dtype, shape);
  const Tensor places = build.New(".places", DType::kI64, shape);
  build.TopK(build.Compute(".visible", scores.dtype, scores.shape,
                           Choose(visible, scores, kUnseen)),
             1, /*largest=*/true, best, places);
  build.Scatter(build.Apply(Function::kNe, {best, kUnseen}, DType::kBool),
                ElementsAt(selected, 1, places));
}

}  // namespace

std::vector<Parameter> Indexer::Parameters(int64_t layer, int64_t hidden,
                                           int64_t query_rank) const {
  const IndexerModules m(*this, layer, hidden, query_rank);
  std::vector<Parameter> all = ParametersOf({m.queries, m.keys, m.shares});
  llvm::append_range(all, kIndexKeyNorm.Parameters(m.key_norm, head_size));
  return all;
}

// A score is the sum over heads of share * relu(q . k). transformers also
// scales it, which leaves the order as it is.
Tensor Indexer::SelectKeys(DecoderBuilder& build, int64_t layer,
                           const Tensor& x, const Tensor& query_latents) const {
  if (build.recipe.cp > 1) {
    Refuse(
        "--cp {0} divides the keys, but sparse attention picks the "
        "'index_topk' best of them all; use --tp or --pp",
        build.recipe.cp);
  }
  const IndexerModules m(*this, layer, x.shape[1], query_latents.shape[1]);
  // A choice has no gradient, so PyTorch leaves these weights as they are.
  const llvm::SaveAndRestore<bool> untrained(build.without_gradients, true);
  const int64_t tokens = build.tokens.local;
  const int64_t batch = build.batch;
  const Tensor own_keys = Rotate(
      build, m.keys.module,
      ViewAs(
          kIndexKeyNorm.Build(build, m.key_norm, ApplyLinear(build, m.keys, x)),
          {tokens, batch, 1, head_size}),
      rope);
  const Tensor queries =
      Rotate(build, m.queries.module,
             ViewAs(ApplyLinear(build, m.queries, query_latents),
                    {tokens, batch, heads, head_size}),
             rope);
  const DType wide = AccumulatorType(x.dtype);
  const Tensor shares =
      ViewAs(build.Cast(ApplyLinear(build, m.shares, x), wide),
             {tokens, batch, 1, heads});

  build.Enter(m.name, "select_keys");
  std::vector<Tensor> keys = {HeadsFirst(own_keys)};
  // Of a call with caches, its mask. Otherwise the tokens' positions.
  Tensor sight;
  if (build.caches != nullptr) {
    keys = std::get<LatentCache>(build.spec.layers[layer].cache)
               .IndexKeys(build, layer);
    sight = build.caches->Append(layer, keys, own_keys);
    build.Enter(m.name, "select_keys");
  } else {
    sight = build.Count(tokens);
  }
  const int64_t slots = sight.shape.back();
  Tensor selected = build.New("", DType::kBool, {batch, 1, tokens, slots});
  build.Fill(selected, false);

  // All heads' products for all queries would dwarf everything else, so it
  // takes one token of each row at a time.
  std::optional<VariableId> token;
  if (tokens > 1) token = TokenVariable(build);
  const auto at = [&](const Tensor& all, size_t axis) {
    return token ? Select(all, axis, *token) : Select(all, axis, int64_t{0});
  };
  const auto row_of = [&](const Tensor& mask) {
    return Select(at(mask, 2), 1, int64_t{0});
  };
  if (token) build.Emit(Op::kLoop, {.variable = Index(*token)}, {});
  const Tensor products = IndexProducts(build, at(queries, 0), keys, slots);
  const Tensor scores = build.New(".scores", wide, {batch, slots});
  build.Matmul(at(shares, 0), build.Apply(Function::kRelu, {products}, wide),
               Unsqueeze(scores, 1));
  MarkBest(
      build, scores,
      build.caches != nullptr
          ? row_of(sight)
          : build.Apply(Function::kLe, {sight, at(sight, 0)}, DType::kBool),
      kept, row_of(selected));
  if (token) build.Emit(Op::kEnd, {}, {});
  return selected;
}

std::string Indexer::Facts() const {
  return Format(" indexer {0} {1} {2}", heads, head_size, kept);
}

}  // namespace memplan::models

#include "planner/models/latent_attention.h"

#include <algorithm>

#include "planner/models/facts.h"
#include "planner/models/layers.h"

namespace memplan::models {
namespace {

// In transformers these norms do not follow rms_norm_eps.
constexpr Norm kLatentNorm = {.epsilon = 1e-6};

// Every tensor-parallel rank computes both short vectors, and then its own
// heads.
struct LatentModules {
  LatentModules(const LatentAttention& a, int64_t layer, int64_t hidden)
      : name(LayerName(layer) + ".self_attn"),
        query_down{name + ".q_a_proj", a.query_rank, hidden,
                   Partition::kReplicated, a.biased},
        query_up{name + (a.query_rank == 0 ? ".q_proj" : ".q_b_proj"),
                 a.heads * (a.plain_size + a.rope_size),
                 a.query_rank == 0 ? hidden : a.query_rank},
        down{name + ".kv_a_proj_with_mqa", a.rank + a.rope_size, hidden,
             Partition::kReplicated, a.biased},
        up{name + ".kv_b_proj", a.heads * (a.plain_size + a.value_size),
           a.rank},
        output{name + ".o_proj", hidden, a.heads * a.value_size,
               Partition::kColumns, a.biased} {}

  std::string name;
  Linear query_down;
  std::string query_norm = name + ".q_a_layernorm";
  Linear query_up;
  Linear down;
  std::string norm = name + ".kv_a_layernorm";
  // For each head, the plain features of its key and then its value.
  Linear up;
  Linear output;
};

// Tensors are [tokens, batch, heads, features], unless they are rows.
class LatentWriter {
 public:
  LatentWriter(DecoderBuilder& build, const LatentAttention& attention,
               int64_t layer, const LatentModules& modules)
      : build_(build),
        a_(attention),
        layer_(layer),
        modules_(modules),
        heads_(attention.heads / build.mesh.tp.size) {}

  Tensor Attended(const Tensor& x) {
    Tensor from = x;
    if (a_.query_rank != 0) {
      from = kLatentNorm.Build(build_, modules_.query_norm,
                               ApplyLinear(build_, modules_.query_down, x));
    }
    if (a_.indexer)
      build_.selected[layer_] = a_.indexer->SelectKeys(build_, layer_, x, from);
    if (a_.indexer || a_.source)
      scores_.selected = build_.selected.at(a_.source.value_or(layer_));
    const Tensor q =
        InHeads(ApplyLinear(build_, modules_.query_up, from), heads_);
    const Tensor latents = InHeads(ApplyLinear(build_, modules_.down, x), 1);
    return build_.caches != nullptr ? Absorbed(q, latents)
                                    : Expanded(q, latents);
  }

 private:
  Tensor InHeads(const Tensor& rows, int64_t heads) const {
    return ViewAs(rows, {build_.tokens.local, build_.batch, heads,
                         rows.shape[1] / heads});
  }

  Tensor NewHeads(const char* suffix, int64_t heads, int64_t features) const {
    return build_.New(suffix, build_.recipe.dtype,
                      {build_.tokens.local, build_.batch, heads, features});
  }

  static Tensor Front(const Tensor& x, int64_t features) {
    return Slice(x, 3, 0, features);
  }
  static Tensor Back(const Tensor& x, int64_t features) {
    return Slice(x, 3, x.shape[3] - features, features);
  }
  // A matrix for each head, with a row for each token of each row of the batch.
  static Tensor ByHead(const Tensor& x) {
    return Transpose(
        ViewAs(x, {x.shape[0] * x.shape[1], x.shape[2], x.shape[3]}), 0, 1);
  }

  // From the last features of `x` to those of `y`.
  void Turn(const Linear& from, const Tensor& x, const Tensor& y) const {
    Rotate(build_, from.module, Back(x, a_.rope_size), a_.rope,
           Back(y, a_.rope_size));
  }

  Tensor Weigh(const Builder::Qkv& qkv) const {
    build_.Enter(modules_.name, "attention");
    return Attend(build_, layer_, qkv, scores_);
  }

  // Each head gets keys and values of its own, which takes the least arithmetic
  // when every token is a query.
  Tensor Expanded(const Tensor& q, const Tensor& latents) const {
    const int64_t size = a_.plain_size + a_.rope_size;
    const Tensor queries = NewHeads(".queries", heads_, size);
    build_.Copy(Front(q, a_.plain_size), Front(queries, a_.plain_size));
    Turn(modules_.query_up, q, queries);
    const Tensor turned = Rotate(build_, modules_.down.module,
                                 Back(latents, a_.rope_size), a_.rope);
    const Tensor normed =
        kLatentNorm.Build(build_, modules_.norm, Front(latents, a_.rank));
    const Tensor both =
        InHeads(ApplyLinear(build_, modules_.up,
                            ViewAs(normed, {q.shape[0] * q.shape[1], a_.rank})),
                heads_);
    const Tensor keys = NewHeads(".keys", heads_, size);
    const Tensor shared = Back(keys, a_.rope_size);
    build_.Copy(Front(both, a_.plain_size), Front(keys, a_.plain_size));
    build_.Copy(BroadcastTo(turned, shared.shape), shared);
    const Tensor values = NewHeads(".values", heads_, a_.value_size);
    build_.Copy(Back(both, a_.value_size), values);
    return Weigh({queries, keys, values});
  }

  // q . (K c) is (K^T q) . c, and a weighted sum of V c is V times that of c.
  // So the heads attend to the cached vectors c as they are.
  Tensor Absorbed(const Tensor& q, const Tensor& latents) const {
    const int64_t size = a_.rank + a_.rope_size;
    const Tensor keys = NewHeads(".latents", 1, size);
    kLatentNorm.Build(build_, modules_.norm, Front(latents, a_.rank),
                      Front(keys, a_.rank));
    Turn(modules_.down, latents, keys);

    build_.Enter(modules_.up.module, "linear", "keys");
    const Tensor up = ViewAs(MatrixToCompute(build_, modules_.up),
                             {heads_, a_.plain_size + a_.value_size, a_.rank});
    const Tensor queries = NewHeads(".queries", heads_, size);
    build_.Matmul(ByHead(Front(q, a_.plain_size)),
                  Slice(up, 1, 0, a_.plain_size),
                  ByHead(Front(queries, a_.rank)));
    Turn(modules_.query_up, q, queries);

    const Tensor mixed = Weigh({queries, keys, Front(keys, a_.rank)});
    build_.Enter(modules_.up.module, "linear", "values");
    Tensor y = NewHeads("", heads_, a_.value_size);
    build_.Matmul(ByHead(mixed),
                  Transpose(Slice(up, 1, a_.plain_size, a_.value_size), 1, 2),
                  ByHead(y));
    return y;
  }

  DecoderBuilder& build_;
  const LatentAttention& a_;
  int64_t layer_;
  const LatentModules& modules_;
  // This rank's.
  int64_t heads_;
  Scores scores_{.scale = a_.scale};
};

}  // namespace

std::vector<Parameter> LatentAttention::Parameters(int64_t layer,
                                                   int64_t hidden) const {
  const LatentModules m(*this, layer, hidden);
  std::vector<Parameter> all =
      ParametersOf({m.query_up, m.down, m.up, m.output});
  llvm::append_range(all, kLatentNorm.Parameters(m.norm, rank));
  if (query_rank == 0) return all;
  llvm::append_range(all, ParametersOf({m.query_down}));
  llvm::append_range(all, kLatentNorm.Parameters(m.query_norm, query_rank));
  if (indexer)
    llvm::append_range(all, indexer->Parameters(layer, hidden, query_rank));
  return all;
}

Tensor LatentAttention::Build(DecoderBuilder& build, int64_t layer,
                              const Tensor& x,
                              const std::optional<Tensor>& residual) const {
  const LatentModules modules(*this, layer, x.shape[1]);
  const Tensor y = LatentWriter(build, *this, layer, modules).Attended(x);
  return RowParallel(build, modules.output,
                     ViewAs(y, {x.shape[0], y.shape[2] * y.shape[3]}), residual,
                     "attended");
}

int64_t LatentAttention::Width() const {
  return std::max(
      {heads * (std::max(plain_size, rank) + std::max(rope_size, value_size)),
       query_rank, indexer ? indexer->heads * indexer->head_size : 0});
}

std::string LatentAttention::Facts() const {
  return Format(" latent {0} {1} {2} {3} {4} {5} {6} {7:e9}", heads, query_rank,
                rank, plain_size, rope_size, value_size, biased, scale) +
         (indexer ? indexer->Facts() : "") +
         Fact("source", static_cast<double>(source.value_or(-1)), -1);
}

}  // namespace memplan::models

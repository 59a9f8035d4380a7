#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "llvm/ADT/STLExtras.h"
#include "planner/build/node_writer.h"
#include "planner/transform/fuse/fuse.h"
#include "planner/transform/fuse/scores.h"
#include "planner/transform/fuse/sequence.h"
#include "planner/transform/fuse/sites.h"

namespace memplan::fuse {
namespace {

// An operand, as `scale` times the factors times an earlier value.
struct Source {
  Value x;
  double scale = 1;
  // Each is a single number.
  std::vector<Factor> factors;
  // The steps from `x` to the operand, which nothing else reads.
  NodeList steps;
  NodeList bypassed;
};

// The operand itself first, and then the values further and further back.
using Sources = std::vector<Source>;

// Which steps to look through, besides copies.
struct Reach {
  bool scales = false;
  bool factors = false;
  // Casts from this type.
  std::optional<DType> narrow;
};

// A source as the operand [batch, heads, rows, width].
struct Choice {
  const Source* source = nullptr;
  Tensor view;
};

struct KeysAndValues {
  Choice k;
  Choice v;
};

constexpr int kMaxSourceSteps = 6;

bool HasPackedRows(const Tensor& x, int64_t width) {
  const std::optional<Runs> rows = CutIntoRuns(x, width);
  return width == 1 || (rows && rows->stride == 1);
}

// Moves `source` to before the step that made it.
bool StepBack(const Flow& flow, const Formula& step, const Reach& reach,
              Source& source) {
  const DType dtype = source.x.elements.dtype;
  if (!step.function) {
    const DType from = step.arguments[0].elements.dtype;
    source.x = step.arguments[0];
    return from == dtype || (from == reach.narrow && Holds(dtype, from));
  }
  for (size_t slot = 0; reach.scales && slot < step.arguments.size(); ++slot) {
    std::optional<Scaling> scaling =
        AsScaling(flow, step, slot, source.bypassed);
    if (!scaling || scaling->x.elements.dtype != dtype) continue;
    if (scaling->factor) {
      if (!reach.factors || !IsUniform(scaling->factor->by.elements)) continue;
      source.factors.push_back(*scaling->factor);
    }
    source.scale *= scaling->number;
    source.x = std::move(scaling->x);
    return true;
  }
  return false;
}

// How many times in a row each head of the earliest source comes.
int64_t RepeatsOf(const Sources& sources, const Dims& shape) {
  const std::optional<Runs> rows =
      CutIntoRuns(sources.back().x.elements, shape[3]);
  const std::optional<Runs> matrices =
      rows ? CutIntoRuns(rows->starts, shape[2]) : std::nullopt;
  if (!matrices) return 1;
  const Tensor& heads = matrices->starts;
  return heads.rank() > 0 && heads.strides.back() == 0 ? heads.shape.back() : 1;
}

// For a step at node `last`. The operand has rows of `width` elements.
Sources TraceSources(const Flow& flow, const Value& operand, int64_t width,
                     const Reach& reach, uint32_t last) {
  Sources sources;
  Source source{operand};
  if (flow.LastsUntil(operand, last)) sources.push_back(source);
  for (int i = 0; i < kMaxSourceSteps; ++i) {
    const Tensor later = source.x.elements;
    const std::optional<Formula> step = flow.FormulaOf(source.x);
    if (!step || flow.IsExposed(step->node) ||
        flow.readers(step->node).size() != 1 ||
        !StepBack(flow, *step, reach, source)) {
      break;
    }
    source.steps.push_back(step->node);
    // Plain copies are not this transform's to judge, and a factor only moves.
    const Tensor& earlier = source.x.elements;
    const bool shrinks = DistinctCount(earlier) < DistinctCount(later) ||
                         earlier.dtype != later.dtype;
    const bool folds = step->function && source.factors.empty();
    const auto lasts = [&](const Factor& factor) {
      return flow.LastsUntil(factor.by, last);
    };
    if ((shrinks || folds) && flow.LastsUntil(source.x, last) &&
        llvm::all_of(source.factors, lasts) &&
        (HasPackedRows(earlier, width) ||
         !HasPackedRows(operand.elements, width))) {
      sources.push_back(source);
    }
  }
  return sources;
}

// The earliest source of that type that can take the shape, and in which each
// head comes `repeats` times in a row. The view has each of them once.
std::optional<Choice> Choose(const Sources& sources, DType dtype,
                             const Dims& shape, int64_t repeats = 1) {
  for (const Source& source : llvm::reverse(sources)) {
    const std::optional<Tensor> view =
        Reshape(source.x.elements,
                {shape[0], shape[1] / repeats, repeats, shape[2], shape[3]});
    if (view && view->dtype == dtype &&
        (repeats == 1 || view->strides[2] == 0)) {
      return Choice{&source, Select(*view, 2, 0)};
    }
  }
  return std::nullopt;
}

// With as few heads as their repeats allow.
std::optional<KeysAndValues> ChooseGrouped(const Sources& k,
                                           const Dims& k_shape,
                                           const Sources& v,
                                           const Dims& v_shape, DType dtype) {
  if (k.empty() || v.empty()) return std::nullopt;
  const int64_t most = std::gcd(
      k_shape[1], std::gcd(RepeatsOf(k, k_shape), RepeatsOf(v, v_shape)));
  for (const int64_t repeats : {most, int64_t{1}}) {
    std::optional<Choice> keys = Choose(k, dtype, k_shape, repeats);
    std::optional<Choice> values = Choose(v, dtype, v_shape, repeats);
    if (keys && values) return KeysAndValues{*keys, *values};
  }
  return std::nullopt;
}

void Absorb(const Choice& choice, Site& site, double& scale) {
  site.replaced.append(choice.source->steps);
  site.bypassed.append(choice.source->bypassed);
  scale *= choice.source->scale;
}

// Fuses the scores with the product that weighs the values by them.
class AttentionWriter {
 public:
  AttentionWriter(Graph& graph, const Flow& flow, uint32_t product,
                  Scores scores)
      : graph_(graph),
        flow_(flow),
        product_(product),
        scores_(std::move(scores)),
        y_(flow.result(product)),
        queries_(y_.shape[y_.rank() - 2]),
        keys_(operand(MatmulOp::kA).shape.back()),
        features_(y_.shape.back()),
        matrices_(ElementCount(y_.shape) / (queries_ * features_)),
        site_{product, scores_.steps, scores_.bypassed} {}

  std::optional<Site> Fuse() {
    if (!site_.Encloses(flow_, scores_.steps)) return std::nullopt;
    const std::optional<DType> narrow = AbsorbNarrowing();
    if (!MasksAndFactorsLast()) return std::nullopt;
    const Sources q = TraceSources(flow_, scores_.q, scores_.depth,
                                   {true, false, narrow}, site_.last);
    const Sources k = TraceSources(flow_, scores_.k, scores_.depth,
                                   {true, true, narrow}, site_.last);
    const Sources v = TraceSources(
        flow_, flow_.ValueOf(product_, MatmulOp::kB, operand(MatmulOp::kB)),
        features_, {.narrow = narrow}, site_.last);
    std::optional<Arrangement> best;
    for (const int64_t batch : Batches()) {
      for (const DType dtype : {y_.dtype, operand(MatmulOp::kB).dtype}) {
        std::optional<Arrangement> next = Arrange(q, k, v, batch, dtype);
        if (next && (!best || next->steps() > best->steps())) best = next;
      }
    }
    if (!best || !Emit(*best)) return std::nullopt;
    return std::move(site_);
  }

 private:
  struct Arrangement {
    Choice q;
    KeysAndValues kv;

    size_t steps() const {
      return q.source->steps.size() + kv.k.source->steps.size() +
             kv.v.source->steps.size();
    }
  };

  const Tensor& operand(size_t i) const {
    return flow_.node(product_).operands[i].tensor;
  }

  // If the result is next cast to a narrower type, the operands may have that.
  std::optional<DType> AbsorbNarrowing() {
    std::optional<Successor> next = flow_.SuccessorOf(product_, y_);
    if (!next || next->formula.function || !IsFloat(next->result.dtype) ||
        ElementBytes(next->result.dtype) >= ElementBytes(y_.dtype) ||
        llvm::none_of(Batches(), [&](int64_t batch) {
          return Fits(next->result, batch);
        })) {
      return std::nullopt;
    }
    site_.replaced.push_back(std::exchange(site_.last, next->formula.node));
    y_ = std::move(next->result);
    return y_.dtype;
  }

  bool MasksAndFactorsLast() const {
    const auto lasts = [&](const Value& x) {
      return !x.literal && flow_.LastsUntil(x, site_.last) &&
             !llvm::is_contained(site_.replaced, x.producer);
    };
    return llvm::all_of(scores_.masks,
                        [&](const Mask& mask) { return lasts(mask.x); }) &&
           llvm::all_of(scores_.factors,
                        [&](const Factor& factor) { return lasts(factor.by); });
  }

  // The ways to part the matrices into batches of heads, the model's own first.
  Dims Batches() const {
    Dims batches;
    if (operand(MatmulOp::kA).rank() > 3)
      batches.push_back(operand(MatmulOp::kA).shape[0]);
    for (int64_t low = 1; low * low <= matrices_; ++low) {
      if (matrices_ % low == 0) batches.append({low, matrices_ / low});
    }
    return batches;
  }

  Dims Shape(int64_t batch, int64_t rows, int64_t width) const {
    return {batch, matrices_ / batch, rows, width};
  }

  // Whether a result, the masks and the factors can be parted that way.
  bool Fits(const Tensor& y, int64_t batch) const {
    const auto mask_fits = [&](const Mask& mask) {
      return Reshape(mask.x.elements, Shape(batch, queries_, keys_));
    };
    const auto factor_fits = [&](const Factor& factor) {
      return Reshape(factor.by.elements, Shape(batch, queries_, 1));
    };
    return Reshape(y, Shape(batch, queries_, features_)) &&
           llvm::all_of(scores_.masks, mask_fits) &&
           llvm::all_of(scores_.factors, factor_fits);
  }

  std::optional<Arrangement> Arrange(const Sources& q, const Sources& k,
                                     const Sources& v, int64_t batch,
                                     DType dtype) const {
    if (!Fits(y_, batch)) return std::nullopt;
    const std::optional<Choice> queries =
        Choose(q, dtype, Shape(batch, queries_, scores_.depth));
    const std::optional<KeysAndValues> grouped =
        ChooseGrouped(k, Shape(batch, keys_, scores_.depth), v,
                      Shape(batch, keys_, features_), dtype);
    if (!queries || !grouped) return std::nullopt;
    return Arrangement{*queries, *grouped};
  }

  // The factors of the keys and of the scores move to the queries.
  Tensor ScaledQueries(const Arrangement& chosen, Preparation& steps) const {
    Tensor q = chosen.q.view;
    const auto scale = [&](Function function, const Tensor& by) {
      q = steps.Map(function, {q, *Broadcast(by, q.shape)}, q.dtype);
    };
    for (const Factor& factor : chosen.kv.k.source->factors) {
      const Tensor& by = factor.by.elements;
      scale(factor.function, by.rank() == 0 ? by : Select(by, 0, 0));
    }
    for (const Factor& factor : scores_.factors) {
      scale(factor.function,
            *Reshape(factor.by.elements, Shape(q.shape[0], queries_, 1)));
    }
    return q;
  }

  // Kernels read keys and values many times, and fastest along their rows. The
  // copy that allows it must be small beside the scores.
  Tensor WithFastRows(const Tensor& x, Preparation& steps) const {
    const bool is_small =
        4 * ElementCount(x.shape) <= matrices_ * queries_ * keys_;
    return x.shape[3] > 1 && x.strides[3] != 1 && is_small ? steps.Packed(x)
                                                           : x;
  }

  bool Emit(const Arrangement& chosen) {
    const int64_t batch = chosen.q.view.shape[0];
    Preparation steps(graph_, site_.fused);
    const std::optional<Operand> mask =
        CombineMasks(scores_.masks, Shape(batch, queries_, keys_), steps);
    if (!mask || steps.largest_bytes() >=
                     ElementCount(operand(MatmulOp::kA).shape) *
                         ElementBytes(operand(MatmulOp::kA).dtype)) {
      return false;
    }
    AttentionOptions options{.scale = scores_.alpha, .guard = scores_.guard};
    if (mask->present()) options.mask = mask->tensor;
    options.safe = llvm::any_of(scores_.masks, [](const Mask& x) {
      return x.kind != Mask::Kind::kAdds;
    });
    const Tensor q = ScaledQueries(chosen, steps);
    const Tensor k = WithFastRows(chosen.kv.k.view, steps);
    const Tensor v = WithFastRows(chosen.kv.v.view, steps);
    for (const Choice* choice : {&chosen.q, &chosen.kv.k, &chosen.kv.v}) {
      if (llvm::is_contained(scores_.steps, choice->source->x.producer)) {
        return false;
      }
      Absorb(*choice, site_, *options.scale);
    }
    NodeWriter(graph_, site_.fused)
        .Attention(q, k, v, *Reshape(y_, Shape(batch, queries_, features_)),
                   options);
    return true;
  }

  Graph& graph_;
  const Flow& flow_;
  uint32_t product_;
  Scores scores_;
  Tensor y_;
  int64_t queries_;
  int64_t keys_;
  int64_t features_;
  int64_t matrices_;
  Site site_;
};

std::optional<Site> FuseProducts(Graph& graph, const Flow& flow,
                                 uint32_t index) {
  const Node& product = flow.node(index);
  const Tensor& p = product.tensor(MatmulOp::kA);
  if (product.operands[MatmulOp::kBias].present() ||
      product.attributes.alpha != 1 || !IsFloat(p.dtype)) {
    return std::nullopt;
  }
  std::optional<Scores> scores =
      MatchScores(flow, flow.ValueOf(index, MatmulOp::kA, p),
                  p.shape[p.rank() - 2], p.shape.back());
  if (!scores) return std::nullopt;
  return AttentionWriter(graph, flow, index, *std::move(scores)).Fuse();
}

// Gives a kAttention its keys and values from before they were repeated, and
// its mask from before it became numbers.
std::optional<Site> SlimOperands(const Flow& flow, uint32_t index) {
  using enum AttentionOp::Operand;
  Node attention = flow.node(index);
  const auto sources = [&](size_t i) {
    const Tensor& x = attention.operands[i].tensor;
    return TraceSources(flow, flow.ValueOf(index, i, x), x.shape[3], {}, index);
  };
  const Sources k = sources(kK);
  const Sources v = sources(kV);
  Tensor& keys = attention.operands[kK].tensor;
  Tensor& values = attention.operands[kV].tensor;
  Site site{index};
  if (const std::optional<KeysAndValues> grouped =
          ChooseGrouped(k, keys.shape, v, values.shape, keys.dtype)) {
    Absorb(grouped->k, site, attention.attributes.alpha);
    Absorb(grouped->v, site, attention.attributes.alpha);
    keys = grouped->k.view;
    values = grouped->v.view;
  }
  Tensor& given = attention.operands[kMask].tensor;
  if (attention.operands[kMask].present() && IsFloat(given.dtype)) {
    NodeList passed;
    const Mask mask = AddedMask(flow, flow.ValueOf(index, kMask, given), 1,
                                given.dtype, passed);
    const std::optional<Tensor> view = Reshape(mask.x.elements, given.shape);
    if (mask.kind == Mask::Kind::kKeeps && view &&
        flow.LastsUntil(mask.x, index)) {
      given = *view;
      site.bypassed.append(passed);
    }
  }
  if (site.replaced.empty() && site.bypassed.empty()) return std::nullopt;
  site.fused.push_back(std::move(attention));
  return site;
}

std::optional<Site> FindAttention(Graph& graph, const Flow& flow,
                                  uint32_t index, const std::vector<bool>&) {
  const Node& node = flow.node(index);
  if (HasEmptyOperand(node)) return std::nullopt;
  if (node.op == Op::kMatmul) return FuseProducts(graph, flow, index);
  if (node.op == Op::kAttention) return SlimOperands(flow, index);
  return std::nullopt;
}

}  // namespace
}  // namespace memplan::fuse

namespace memplan {

Rewritten FuseAttention(Graph graph, const Goal& goal) {
  return fuse::FuseSites(std::move(graph), goal, fuse::FindAttention);
}

}  // namespace memplan

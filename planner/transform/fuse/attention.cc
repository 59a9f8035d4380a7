#include "planner/transform/fuse/attention.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/transform/fuse/heads.h"
#include "planner/transform/fuse/sequence.h"
#include "planner/transform/fuse/sites.h"

namespace memplan::fuse {
namespace {

void Absorb(const Choice& choice, Site& site, Node& attention) {
  site.replaced.append(choice.source->steps);
  site.bypassed.append(choice.source->bypassed);
  attention.attributes.alpha *= choice.source->scale;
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
    const auto is_enclosed = [&](uint32_t i) {
      return site_.Encloses(flow_, i);
    };
    if (!llvm::all_of(scores_.steps, is_enclosed)) return std::nullopt;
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
    Node attention{
        .op = Op::kAttention,
        .operands = {Read(ScaledQueries(chosen, steps)),
                     Read(WithFastRows(chosen.kv.k.view, steps)),
                     Read(WithFastRows(chosen.kv.v.view, steps)), *mask,
                     Write(*Reshape(y_, Shape(batch, queries_, features_))),
                     Operand()}};
    attention.attributes.alpha = scores_.alpha;
    attention.attributes.guard = scores_.guard;
    attention.attributes.safe = llvm::any_of(scores_.masks, [](const Mask& x) {
      return x.kind != Mask::Kind::kAdds;
    });
    for (const Choice* choice : {&chosen.q, &chosen.kv.k, &chosen.kv.v}) {
      if (llvm::is_contained(scores_.steps, choice->source->x.producer)) {
        return false;
      }
      Absorb(*choice, site_, attention);
    }
    site_.fused.push_back(std::move(attention));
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
    Absorb(grouped->k, site, attention);
    Absorb(grouped->v, site, attention);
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

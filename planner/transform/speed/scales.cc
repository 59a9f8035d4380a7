// Folds what scales and shifts each channel by constants.
#include <array>
#include <map>

#include "llvm/ADT/STLExtras.h"
#include "planner/build/node_writer.h"
#include "planner/transform/speed/derived_weights.h"
#include "planner/transform/speed/handoffs.h"
#include "planner/transform/speed/speed.h"

namespace memplan::speed {
namespace {

// A product takes in one step a pass, and some models have three in a row.
constexpr int kMaxScalePasses = 4;

// y = (x - mean) * factor / sqrt(variance + epsilon) + offset. The tensors are
// vectors with an element for each channel, and any may be absent.
struct Affine {
  OptionalTensor mean;
  OptionalTensor factor;
  OptionalTensor variance;
  OptionalTensor offset;
  double epsilon = 0;

  auto parts() { return std::array{&mean, &factor, &variance, &offset}; }
  bool scales() const { return factor || variance; }

  Pointwise Scale() const {
    const Pointwise top = factor ? Pointwise(*factor) : Pointwise(1);
    if (!variance) return top * 1;
    return top / Pointwise(Function::kSqrt, {*variance + Pointwise(epsilon)});
  }

  Pointwise Of(Pointwise x) const {
    if (mean) x = x - *mean;
    if (scales()) x = x * Scale();
    return offset ? x + *offset : x;
  }
};

// With its vectors repeated to the shape of x. Without an epsilon, a variance
// of zero would put infinities in a weight.
std::optional<Affine> AffineOfBatchNorm(const Node& node) {
  using enum BatchNormOp::Operand;
  if (node.op != Op::kBatchNorm || node.attributes.training ||
      !(node.attributes.epsilon > 0) || !node.operands[kVariance].present() ||
      node.operands[kUsedMean].present() ||
      node.operands[kUsedRstd].present() || HasEmptyOperand(node)) {
    return std::nullopt;
  }
  const Dims& shape = node.tensor(kX).shape;
  const auto spread = [&](size_t operand) -> OptionalTensor {
    if (!node.operands[operand].present()) return std::nullopt;
    return Repeated(Repeated(node.tensor(operand), 1,
                             llvm::ArrayRef<int64_t>(shape).drop_front(2)),
                    0, {shape[0]});
  };
  return Affine{spread(kMean), spread(kWeight), spread(kVariance),
                spread(kBias), node.attributes.epsilon};
}

// Of an elementwise step, as a function of its input `x`.
std::optional<Affine> AffineOfArithmetic(const Node& node, size_t x) {
  if (node.op != Op::kElementwise || node.operands.size() != 3 ||
      !IsFloat(node.attributes.compute)) {
    return std::nullopt;
  }
  const Tensor& other = node.tensor(1 - x);
  if (DistinctCount(other) == 1 || other.dtype != node.tensor(x).dtype) {
    return std::nullopt;
  }
  const Function function = node.attributes.function;
  if (function == Function::kAdd) return Affine{.offset = other};
  if (function == Function::kMul) return Affine{.factor = other};
  if (function == Function::kSub && x == 0) return Affine{.mean = other};
  return std::nullopt;
}

// Whether one element of the weight has several places in it, other than in a
// matrix product's batch.
bool RepeatsWithin(const Node& product) {
  const Tensor& weight = product.tensor(kProductWeight);
  const Dims distinct = Compact(weight).shape;
  return product.op == Op::kConv ? distinct != weight.shape
                                 : distinct.back() != weight.shape.back();
}

class ScaleFolder {
 public:
  explicit ScaleFolder(Graph& graph) : graph_(graph), deriver_(graph) {}

  // False if nothing changed.
  bool FoldIntoProducts(EntryPoint& entry) {
    counts_ = CountOperands(graph_);
    const size_t sites_before = sites_.size();
    const Handoffs handoffs(graph_, entry);
    std::vector<bool> erased(entry.nodes.size());
    std::map<uint32_t, Node> products;
    for (uint32_t i = 0; i < entry.nodes.size(); ++i) {
      const Node& node = entry.nodes[i];
      const auto fold = [&](std::optional<Affine> affine, size_t x, size_t y) {
        if (!affine || !IsConstant(*affine)) return false;
        const std::optional<Handoff> handoff = handoffs.Find(i, x, y);
        if (!handoff) return false;
        Node product = entry.nodes[handoff->product];
        if (!Absorb(*std::move(affine), *handoff, product)) return false;
        products[handoff->product] = std::move(product);
        return true;
      };
      erased[i] =
          fold(AffineOfBatchNorm(node), BatchNormOp::kX, BatchNormOp::kY) ||
          fold(AffineOfArithmetic(node, 0), 0, 2) ||
          fold(AffineOfArithmetic(node, 1), 1, 2);
      if (erased[i]) sites_.push_back(node.origin);
    }
    for (auto& [i, product] : products) entry.nodes[i] = std::move(product);
    EraseNodes(entry.nodes, erased);
    return sites_.size() > sites_before;
  }

  void MakeMultiplyAdds(EntryPoint& entry) {
    counts_ = CountOperands(graph_);
    for (Node& node : entry.nodes) {
      std::optional<Affine> affine = AffineOfBatchNorm(node);
      if (!affine || !IsConstant(*affine)) continue;
      for (OptionalTensor* part : affine->parts()) {
        if (*part) *part = Compact(**part);
      }
      const Tensor x = node.tensor(BatchNormOp::kX);
      const DType dtype = AccumulatorType(x.dtype);
      const int64_t bytes = x.shape[1] * ElementBytes(dtype);
      if (!FitsInPlaceOf({bytes, bytes}, FreedBytes(*affine))) continue;
      const std::string name = StemOf(*affine->variance);
      Dims shape(x.rank(), 1);
      shape[1] = x.shape[1];
      const auto vector = [&](const char* suffix, const Pointwise& value) {
        const Tensor y = graph_.AddTensor(name + suffix, dtype, {shape[1]});
        Derive(ViewAs(y, shape), value, node.origin);
        return Read(BroadcastTo(ViewAs(y, shape), x.shape));
      };
      node.operands = {vector(".shift", affine->Of(0)), Read(x),
                       vector(".scale", affine->Scale()),
                       node.operands[BatchNormOp::kY]};
      node.op = Op::kElementwise;
      node.attributes = {.function = Function::kMulAdd, .compute = dtype};
      sites_.push_back(node.origin);
    }
  }

  std::vector<OriginId> Finish() && {
    deriver_.Finish();
    return std::move(sites_);
  }

 private:
  bool IsConstant(Affine& affine) const {
    return llvm::all_of(affine.parts(), [&](const OptionalTensor* part) {
      return !*part || deriver_.IsConstant(**part);
    });
  }

  bool IsUnshared(const Tensor& x) const {
    return counts_[Index(x.storage)] == 1 && CoversStorage(graph_, Compact(x));
  }

  std::vector<int64_t> FreedBytes(Affine& affine) const {
    std::vector<int64_t> freed;
    for (const OptionalTensor* part : affine.parts()) {
      if (*part && IsUnshared(**part)) {
        freed.push_back(graph_.storage((*part)->storage).size_bytes());
      }
    }
    return freed;
  }

  // "layer.0" for "layer.0.weight".
  std::string StemOf(const Tensor& x) const {
    return llvm::StringRef(graph_.storage(x.storage).name)
        .rsplit('.')
        .first.str();
  }

  void Derive(const Tensor& y, const Pointwise& value, OriginId origin) {
    std::vector<Node> steps;
    NodeWriter writer(graph_, steps);
    writer.set_origin(origin);
    value.Store(writer, y);
    deriver_.Fold(steps);
  }

  // False if it cannot, which leaves the graph as it was.
  bool Absorb(Affine affine, const Handoff& handoff, Node& product) {
    const size_t channels = ChannelAxis(product);
    for (OptionalTensor* part : affine.parts()) {
      if (!*part) continue;
      *part = handoff.PerChannel(**part, channels);
      if (!*part) return false;
    }
    const Tensor weight = product.tensor(kProductWeight);
    product.operands[kProductResult].tensor = handoff.result;
    // A scale could take a float16 weight out of its range.
    if (!deriver_.IsConstant(weight) || weight.dtype != handoff.result.dtype ||
        !CanRun(product) ||
        (affine.scales() && (weight.dtype == DType::kF16 ||
                             !IsUnshared(weight) || RepeatsWithin(product)))) {
      return false;
    }
    if (!ReplaceBias(affine, product)) return false;
    if (affine.scales()) ScaleWeight(affine, product);
    return true;
  }

  bool ReplaceBias(Affine& affine, Node& product) {
    Operand& bias = product.operands[kProductBias];
    const Tensor& y = product.tensor(kProductResult);
    const bool is_conv = product.op == Op::kConv;
    const auto set = [&](const Tensor& vector) {
      bias = Read(is_conv ? vector : BroadcastTo(vector, y.shape));
      product.attributes.beta = 1;
      return true;
    };
    if (!bias.present() && !affine.mean) {
      if (!affine.offset) return true;
      if (!affine.scales()) return set(*affine.offset);
    }
    std::vector<int64_t> freed = FreedBytes(affine);
    std::string name = StemOf(product.tensor(kProductWeight)) + ".bias";
    Pointwise start = 0;
    const int64_t channels = y.shape[ChannelAxis(product)];
    if (bias.present()) {
      const OptionalTensor old = Reshape(Compact(bias.tensor), {channels});
      if (!old || !deriver_.IsConstant(*old) || product.attributes.beta == 0 ||
          Compact(bias.tensor).shape.back() != channels) {
        return false;
      }
      start = *old * Pointwise(product.attributes.beta);
      if (IsUnshared(*old)) {
        name = graph_.storage(old->storage).name;
        freed.push_back(graph_.storage(old->storage).size_bytes());
      }
    }
    if (!FitsInPlaceOf({channels * ElementBytes(y.dtype)}, freed)) return false;
    const Tensor vector = graph_.AddTensor(name, y.dtype, {channels});
    Derive(vector, affine.Of(start), product.origin);
    return set(vector);
  }

  void ScaleWeight(const Affine& affine, Node& product) {
    Tensor& weight = product.operands[kProductWeight].tensor;
    const int64_t channels =
        product.tensor(kProductResult).shape[ChannelAxis(product)];
    Tensor scale = graph_.AddTensor(StemOf(weight) + ".scale",
                                    AccumulatorType(weight.dtype), {channels});
    Derive(scale, affine.Scale(), product.origin);
    Tensor old = Compact(weight);
    if (product.op == Op::kConv) {
      Dims spread(weight.rank(), 1);
      spread[0] = channels;
      if (product.attributes.transposed) {
        // As [groups, inputs, outputs, ...].
        const int64_t groups = product.attributes.groups;
        Dims split = WithAxis(weight.shape, 0, groups);
        split[1] /= groups;
        old = ViewAs(weight, split);
        spread = WithAxis(Dims(weight.rank(), 1), 2, channels / groups);
        spread[0] = groups;
      }
      scale = ViewAs(scale, spread);
    }
    const Storage like = graph_.storage(weight.storage);
    Tensor scaled = old;
    scaled.storage = weight.storage =
        graph_.AddTensor(like.name, like.dtype, like.shape).storage;
    graph_.storage(scaled.storage).role = like.role;
    Derive(scaled, old * Pointwise(scale), product.origin);
  }

  Graph& graph_;
  WeightDeriver deriver_;
  // As CountOperands gave them when the pass began.
  std::vector<int64_t> counts_;
  std::vector<OriginId> sites_;
};

}  // namespace
}  // namespace memplan::speed

namespace memplan {

Rewritten FoldScales(Graph graph) {
  speed::ScaleFolder folder(graph);
  for (EntryPoint& entry : graph.entry_points) {
    for (int pass = 0; pass < speed::kMaxScalePasses; ++pass) {
      if (!folder.FoldIntoProducts(entry)) break;
    }
    folder.MakeMultiplyAdds(entry);
  }
  std::vector<OriginId> sites = std::move(folder).Finish();
  return {std::move(graph), std::move(sites)};
}

}  // namespace memplan

// MakeRandomModel. A motif is a piece of a model, as an export lowers it.

#include <cmath>
#include <limits>
#include <string>
#include <utility>

#include "tests/support/graph_sampler.h"

namespace memplan {
namespace {

using enum fb::Function;

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();
// Large, so that a row of equal values does not magnify rounding.
constexpr double kEpsilon = 0.125;

Tensor Shaped(const Tensor& x, const Dims& shape) {
  return Reshape(x, shape).value();
}

// Repeats each element of a reduction along the axis that it removed.
Tensor AlongRows(const Tensor& reduced, const Dims& shape) {
  return Broadcast(Unsqueeze(reduced, reduced.rank()), shape).value();
}

class ModelSampler final : public GraphSampler {
 public:
  explicit ModelSampler(uint32_t seed)
      : GraphSampler(seed),
        exact_(AddInput("exact", {8, 8})),
        digest_(b_.Stored("digest", {1}, Space::kState)) {
    b_.Output(digest_);
  }

 private:
  Tensor Comparand() override {
    const Tensor row = Slice(exact_, 0, Below(8), 1);
    return Slice(row, 1, Below(8), 1);
  }

  bool MaybeAddMotif(int depth) override {
    if (in_motif_ || !OneIn(depth == 0 ? 6 : 10)) return false;
    static constexpr Tensor (ModelSampler::* kMotifs[])() = {
        &ModelSampler::DeadSteps, &ModelSampler::Clones,
        &ModelSampler::Concat,    &ModelSampler::Branches,
        &ModelSampler::Casts,     &ModelSampler::Chain,
        &ModelSampler::Norm,      &ModelSampler::Attention,
        &ModelSampler::Mlp,       &ModelSampler::Gradients,
        &ModelSampler::LongIdle};
    in_motif_ = true;
    depth_ = depth;
    near_miss_ = OneIn(3);
    touched_.clear();
    const Tensor result = (this->*kMotifs[Below(std::size(kMotifs))])();
    Observe(result);
    values_.push_back(result);
    in_motif_ = false;
    return true;
  }

  bool OneIn(size_t n) { return Below(n) == 0; }

  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }

  // Small enough that a product along the first axis does not grow.
  Tensor Weight(const Dims& shape) {
    std::vector<float> numbers(ElementCount(shape));
    const float scale = 64 * std::sqrt(static_cast<float>(shape[0]));
    for (float& x : numbers) x = static_cast<float>(Below(201) - 100) / scale;
    Tensor weight = b_.Stored("w" + std::to_string(b_.graph.storages.size()),
                              shape, Space::kWeight);
    b_.graph.storage(weight.storage).contents = [numbers](ByteSink sink) {
      sink({reinterpret_cast<const char*>(numbers.data()), 4 * numbers.size()});
      return llvm::Error::success();
    };
    return weight;
  }

  // Makes every element of a finite f32 matrix count in some output.
  void Observe(const Tensor& x) {
    if (depth_ == 0 && OneIn(2)) return b_.Output(x);
    const Tensor weighted = New(x.shape);
    b_.Apply(kMul, {x, Weight(x.shape)}, weighted);
    const Tensor sum = New({1});
    b_.Add(Op::kReduce, {Read(weighted), Write(Select(sum, 0, 0))})
        .attributes.axes = 2;
    b_.Apply(kAdd, {digest_, sum}, digest_);
  }

  // Follows each step of a motif. Now and then it weaves in other work, or
  // spoils the pattern by another use of something that the motif has made.
  Tensor Made(const Tensor& y) {
    if (y.dtype == DType::kF32 && y.rank() > 0) touched_.push_back(y);
    if (OneIn(12)) AddSteps(1, 3);
    if (!near_miss_ || touched_.empty() || !OneIn(5)) return y;
    const Tensor x =
        OneIn(2) ? touched_.back() : touched_[Below(touched_.size())];
    const int64_t choice = Below(3);
    if (choice == 0 && depth_ == 0) {
      b_.Output(x);
    } else if (choice == 1) {
      const Tensor part = OneIn(2) ? x : Slice(x, x.rank() - 1, 0, 1);
      ApplyWith(kMul, part, 0.5, part);
    } else {
      const Tensor finite = New(x.shape);
      ApplyWith(kMaximum, x, -3, finite);
      Observe(Shaped(finite, {1, ElementCount(x.shape)}));
    }
    return y;
  }

  void ApplyWith(Function function, const Tensor& x, double literal,
                 const Tensor& y) {
    b_.Apply(function, {x}, y);
    b_.entry().nodes.back().attributes.literals = {{0, literal, 1}};
  }

  Tensor Map(Function function, std::vector<Tensor> arguments,
             DType dtype = DType::kF32) {
    const Tensor y = New(arguments[0].shape, dtype);
    for (Tensor& x : arguments) x = Broadcast(x, y.shape).value();
    b_.Apply(function, arguments, y);
    return Made(y);
  }

  Tensor MapWith(Function function, const Tensor& x, double literal,
                 DType dtype = DType::kF32) {
    const Tensor y = New(x.shape, dtype);
    ApplyWith(function, x, literal, y);
    return Made(y);
  }

  Tensor Cast(const Tensor& x, DType dtype) {
    const Tensor y = New(x.shape, dtype);
    b_.Copy(x, y);
    return Made(y);
  }

  Tensor Clone(const Tensor& x) { return Cast(x, x.dtype); }

  Tensor Full(const Dims& shape, double value) {
    const Tensor y = New(shape);
    b_.Add(Op::kFill, {Write(y)}).attributes.literals = {{0, value, 0}};
    return Made(y);
  }

  Tensor Reduce(Reduction reduction, const Tensor& x) {
    const Tensor y = New(Select(x, x.rank() - 1, 0).shape, x.dtype);
    b_.Add(Op::kReduce, {Read(x), Write(y)}).attributes.reduction = reduction;
    return Made(y);
  }

  Tensor Softmax(const Tensor& x, bool safe = false) {
    const Tensor y = New(x.shape);
    b_.Add(Op::kSoftmax, {Read(x), Write(y)}).attributes.safe = safe;
    return Made(y);
  }

  Tensor Product(const Tensor& a, const Tensor& b, bool biased = false) {
    Dims shape = a.shape;
    shape.back() = b.shape.back();
    const Tensor y = New(shape);
    const Operand bias =
        biased ? Read(*Broadcast(Weight({shape.back()}), shape)) : Operand{};
    b_.Add(Op::kMatmul, {Read(a), Read(b), bias, Write(y)});
    return Made(y);
  }

  Tensor Linear(const Tensor& x, int64_t columns) {
    const Tensor weight = OneIn(2)
                              ? Weight({x.shape[1], columns})
                              : Transpose(Weight({columns, x.shape[1]}), 0, 1);
    return Product(x, weight, OneIn(2));
  }

  // A new matrix within [-1, 1] that depends on what came before.
  Tensor Source(const Dims& shape) {
    const Tensor y = New(shape);
    b_.Apply(kAdd, {ViewShaped(shape), Weight(shape)}, y);
    return Map(kSin, {y});
  }

  int64_t AwkwardRows() { return OneOf<int64_t>({7, 33, 64, 67, 130}); }

  Tensor DeadSteps() {
    Mutate(PartOf(Map(kAbs, {ComputeNew(RandomShape())})));
    const Tensor x = Source(RandomShape());
    const Tensor y = New(x.shape);
    const Tensor mean = New({x.shape[0]});
    const Tensor rstd = New({x.shape[0]});
    Attributes& attributes =
        b_.Add(Op::kNorm, {Read(x), {}, {}, Write(y), Write(mean), Write(rstd)})
            .attributes;
    attributes.centered = true;
    attributes.epsilon = kEpsilon;
    return OneOf({y, y, Unsqueeze(mean, 0), Unsqueeze(rstd, 0)});
  }

  // Of anything: an input, a weight, state, a slice or a broadcast.
  Tensor Clones() {
    Tensor x = OneIn(2) ? Pick() : ComputeNew(RandomShape());
    for (int64_t i = Below(4); i >= 0; --i) {
      const Tensor original = x;
      if (OneIn(3)) x = Transpose(x, 0, 1);
      if (OneIn(4)) x = PartOf(x);
      x = OneIn(4) ? MapWith(OneOf({kMul, kDiv, kPow}), x, 1) : Clone(x);
      if (OneIn(3)) values_.push_back(x);
      if (OneIn(6)) Mutate(PartOf(OneOf({x, original})));
      if (OneIn(4)) x = Shaped(x, {x.shape[1], x.shape[0]});
    }
    if (OneIn(4)) x = Map(kAdd, {x, Full(x.shape, 2)});
    return OneIn(2) ? x : Map(kNeg, {x});
  }

  Tensor Joined(const std::vector<Tensor>& parts, size_t axis) {
    Dims shape = parts[0].shape;
    shape[axis] = 0;
    for (const Tensor& part : parts) shape[axis] += part.shape[axis];
    const Tensor whole = New(shape);
    int64_t start = 0;
    for (const Tensor& part : parts) {
      b_.Copy(part, Slice(whole, axis, start, part.shape[axis]));
      start += part.shape[axis];
    }
    return Made(whole);
  }

  // Nested, of a part twice, growing as DenseNet's do, and split again.
  Tensor Concat() {
    const size_t axis = Below(2);
    Dims shape = RandomShape();
    std::vector<Tensor> parts;
    for (int64_t i = 2 + Below(3); i > 0; --i) {
      shape[axis] = 2 + Below(6);
      const bool viewed = OneIn(6);
      parts.push_back(viewed ? ViewShaped(shape) : Source(shape));
      if (!viewed && OneIn(4)) values_.push_back(parts.back());
      if (OneIn(8)) parts.push_back(parts[0]);
      if (parts.size() < 2 || !OneIn(3)) continue;
      const Tensor inner = Joined(parts, axis);
      if (OneIn(2)) {
        parts = {inner};
      } else {
        parts.push_back(Map(kTanh, {inner}));
      }
    }
    Tensor whole = Joined(parts, axis);
    if (OneIn(2)) return whole;
    const int64_t half = whole.shape[axis] / 2;
    const Tensor first = Clone(Slice(whole, axis, 0, half));
    return Map(kSub, {first, Clone(Slice(whole, axis, half, half))});
  }

  // Every branch widens before any narrows, which is the worst order.
  Tensor Branches() {
    const Tensor x = Source({8, 4});
    std::vector<Tensor> wide;
    for (int64_t i = 2 + Below(3); i > 0; --i) {
      wide.push_back(Linear(x, 32 * (1 + Below(4))));
    }
    Tensor sum = x;
    for (const Tensor& branch : wide) sum = Map(kAdd, {sum, Linear(branch, 4)});
    return sum;
  }

  // A narrow type would magnify rounding, so it gets only exact values.
  Tensor Casts() {
    const DType dtype = OneOf({DType::kBF16, DType::kF16, DType::kI32});
    const Tensor scaled = MapWith(kMul, PartOf(exact_), 1.37);
    const Tensor narrow = Cast(scaled, dtype);
    const Tensor product = Map(kMul, {narrow, narrow}, dtype);
    return Cast(Cast(product, OneOf({DType::kF32, DType::kF64})), DType::kF32);
  }

  Tensor Activation(const Tensor& x) {
    if (OneIn(3)) return Map(OneOf({kRelu, kGelu, kSilu}), {x});
    if (OneIn(2)) return Map(kMul, {x, Map(kSigmoid, {x})});
    const Tensor half = MapWith(kMul, x, 0.5);
    const Tensor cubic = MapWith(kMul, MapWith(kPow, x, 3), 0.044715);
    const Tensor curve = Map(kTanh, {Map(kAdd, {x, cubic})});
    return Map(kMul, {half, MapWith(kAdd, curve, 1)});
  }

  Tensor Chain() {
    const Tensor x = Source({12, 12});
    Tensor y = Activation(x);
    for (int64_t i = Below(4); i > 0; --i) {
      const Tensor other =
          OneOf({x, Transpose(x, 0, 1), Transpose(y, 0, 1), Weight({12})});
      y = Map(OneOf({kAdd, kSub, kMul, kMinimum}), {y, other});
    }
    return OneIn(3) ? Softmax(y) : y;
  }

  Tensor Normalized(Tensor x) {
    const bool centered = OneIn(2);
    if (centered) {
      x = Map(kSub, {x, AlongRows(Reduce(Reduction::kMean, x), x.shape)});
    }
    const Tensor squares = OneIn(3) ? Map(kMul, {x, x}) : MapWith(kPow, x, 2);
    const Tensor variance =
        MapWith(kAdd, Reduce(Reduction::kMean, squares), kEpsilon);
    const bool divides = OneIn(2);
    const Tensor root = Map(divides ? kSqrt : kRsqrt, {variance});
    x = Map(divides ? kDiv : kMul, {x, AlongRows(root, x.shape)});
    if (!OneIn(4)) x = Map(kMul, {x, Weight({x.shape[1]})});
    return centered && OneIn(2) ? Map(kAdd, {x, Weight({x.shape[1]})}) : x;
  }

  Tensor Norm() { return Normalized(Source({AwkwardRows(), 8})); }

  // [1, heads, rows, depth], from a projection that holds `groups` of them.
  Tensor Heads(int64_t heads, int64_t groups, int64_t rows, int64_t depth) {
    Tensor x = Transpose(
        Shaped(Source({rows, groups * depth}), {1, rows, groups, depth}), 1, 2);
    if (heads == groups) return OneIn(3) ? Clone(x) : x;
    const Dims repeated = {1, groups, heads / groups, rows, depth};
    return Shaped(Clone(*Broadcast(Unsqueeze(x, 2), repeated)),
                  {1, heads, rows, depth});
  }

  // Causal. If `blind`, the first query sees nothing.
  Tensor Masked(const Tensor& scores, bool blind) {
    const Dims plane = {scores.shape[2], scores.shape[3]};
    const Tensor places = New({std::max(plane[0], plane[1])}, DType::kI64);
    b_.Add(Op::kFill, {Write(places)}).attributes.literals = {{0, 0, 0},
                                                              {1, 1, 1}};
    const Tensor kept = Map(blind ? kGt : kGe,
                            {AlongRows(Slice(places, 0, 0, plane[0]), plane),
                             Slice(places, 0, 0, plane[1])},
                            DType::kBool);
    const Tensor hidden = Full({}, kMinusInfinity);
    if (OneIn(3)) {
      return Map(kWhere, {*Broadcast(kept, scores.shape), scores, hidden});
    }
    return Map(kAdd, {scores, Map(kWhere, {kept, Full({}, 0), hidden})});
  }

  // As Core ATen spells a softmax that gives zeros for a row of -inf.
  Tensor SpelledSafeSoftmax(const Tensor& x) {
    const Tensor weights = Softmax(x);
    const Tensor hidden = MapWith(kEq, x, kMinusInfinity, DType::kBool);
    const Tensor any =
        Reduce(Reduction::kAny, Map(kLogicalNot, {hidden}, DType::kBool));
    const Tensor none = Map(kLogicalNot, {any}, DType::kBool);
    return Map(kWhere, {AlongRows(none, x.shape), Full(x.shape, 0), weights});
  }

  Tensor Attention() {
    const int64_t groups = 1 + Below(2);
    const int64_t heads = groups * (1 + Below(2));
    const int64_t queries = OneOf<int64_t>({1, 13, 24, 35});
    const int64_t keys = OneIn(2) ? queries : 19;
    constexpr int64_t kDepth = 4;
    Tensor q = Heads(heads, heads, queries, kDepth);
    Tensor k = Transpose(Heads(heads, groups, keys, kDepth), 2, 3);
    const Tensor v = Heads(heads, groups, keys, kDepth);
    const bool scales_first = OneIn(2);
    if (scales_first) {
      q = MapWith(kMul, q, 0.75);
      k = MapWith(kMul, k, 0.75);
    }
    Tensor scores = Unsqueeze(Product(Select(q, 0, 0), Select(k, 0, 0)), 0);
    if (!scales_first) scores = MapWith(OneOf({kMul, kDiv}), scores, 2);
    const int64_t form = Below(3);
    // A near miss could show the NaN that a blind row has on the way.
    if (!OneIn(4)) scores = Masked(scores, form > 0 && !near_miss_ && OneIn(2));
    const Tensor weights =
        form == 2 ? SpelledSafeSoftmax(scores) : Softmax(scores, form == 1);
    const Tensor y = Product(Select(weights, 0, 0), Select(v, 0, 0));
    return Shaped(Clone(Transpose(y, 0, 1)), {queries, heads * kDepth});
  }

  Tensor Mlp() {
    const Tensor x = Source({AwkwardRows(), 4});
    const Tensor normal = OneIn(3) ? Normalized(x) : x;
    const int64_t width = OneOf<int64_t>({24, 40});
    Tensor wide = Activation(Linear(normal, width));
    if (OneIn(2)) wide = Map(kMul, {wide, Linear(normal, width)});
    if (OneIn(4)) wide = Softmax(wide);
    const Tensor y = Linear(wide, 4);
    return OneIn(2) ? Map(kAdd, {x, y}) : y;
  }

  // Sums over the rows, as the gradients of a weight and a bias are.
  Tensor Gradients() {
    const Tensor x = Source({AwkwardRows(), 4});
    const Tensor wide = Activation(Linear(x, 24));
    const Tensor by_columns = Transpose(wide, 0, 1);
    if (OneIn(2)) {
      const Reduction reduction =
          OneOf({Reduction::kSum, Reduction::kMean, Reduction::kMax});
      Observe(Unsqueeze(Reduce(reduction, by_columns), 0));
    }
    if (OneIn(2)) Observe(Linear(wide, 4));
    return Map(kTanh, {MapWith(kMul, Product(by_columns, x), 0.0625)});
  }

  // Activations that are kept through a forward pass for the way back.
  Tensor LongIdle() {
    Tensor x = Source({OneOf<int64_t>({33, 64}), 4});
    std::vector<Tensor> kept;
    for (int64_t i = 2 + Below(2); i > 0; --i) {
      const Tensor wide = Linear(x, 24);
      kept.push_back(Map(kTanh, {wide}));
      if (OneIn(2)) kept.push_back(Map(kMul, {kept.back(), wide}));
      x = Linear(kept.back(), 4);
    }
    for (; !kept.empty(); kept.pop_back()) {
      x = Linear(Map(kMul, {Linear(x, 24), kept.back()}), 4);
    }
    return x;
  }

  // Never changed, and the same under every transform.
  Tensor exact_;
  // A weighted sum of the results that are not outputs themselves.
  Tensor digest_;
  bool in_motif_ = false;
  // Of the motif that is being drawn.
  int depth_ = 0;
  bool near_miss_ = false;
  std::vector<Tensor> touched_;
};

}  // namespace

RandomGraph MakeRandomModel(uint32_t seed) { return ModelSampler(seed).Make(); }

}  // namespace memplan

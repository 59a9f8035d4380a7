// The forms, with casts among floating-point types anywhere in the statistics:
//
//   y = d * rsqrt(t) | d * pow(t, -0.5) | d * (1 / s) | d / s
//   s = sqrt(t) | pow(t, 0.5)
//   t = v + epsilon | v
//   v = mean(pow(d, 2)) | mean(d * d) | variance(x)
//   d = x - mean(x) | x
//
// and a mean may be a sum divided by the count.

#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/transform/fuse/fuse.h"
#include "planner/transform/fuse/sequence.h"
#include "planner/transform/fuse/sites.h"

namespace memplan::fuse {
namespace {

// The elements of a step with the axes along which a statistic repeats last.
struct Lines {
  Tensor result;
  size_t axes = 0;
  int64_t length = 1;
};

Lines LinesOf(const Tensor& result, const Tensor& statistic) {
  Dims order;
  Dims inner;
  Lines lines;
  for (size_t axis = 0; axis < result.rank(); ++axis) {
    const bool repeats = statistic.strides[axis] == 0 && result.shape[axis] > 1;
    (repeats ? inner : order).push_back(static_cast<int64_t>(axis));
    if (repeats) lines.length *= result.shape[axis];
  }
  order.append(inner);
  lines.result = Permute(result, order);
  lines.axes = inner.size();
  return lines;
}

// One attempt to read a product or quotient as a norm.
class NormMatcher {
 public:
  NormMatcher(const Flow& flow, Lines lines, bool centered)
      : flow_(flow), lines_(std::move(lines)), centered_(centered) {}

  // `slot` is the argument that would be the statistic.
  std::optional<Site> Match(const Formula& scaling, size_t slot) {
    site_.last = scaling.node;
    const std::optional<Value> statistic = PerLine(scaling.arguments[slot]);
    if (!statistic) return std::nullopt;
    const bool divides = scaling.function == Function::kDiv;
    if (!divides) rstd_ = statistic;
    const std::optional<Value> sum =
        divides ? UnderRoot(*statistic) : UnderReciprocalRoot(*statistic);
    if (!sum || !MatchSpread(WithoutEpsilon(*sum), scaling.arguments[1 - slot]))
      return std::nullopt;
    y_ = lines_.result;
    while (AbsorbSuccessor()) continue;
    return Finish();
  }

 private:
  std::optional<Value> PerLine(const Value& x) const {
    if (x.literal) return std::nullopt;
    std::optional<Tensor> each = OnePerRun(x.elements, lines_.length);
    if (!each) return std::nullopt;
    return x.With(*std::move(each));
  }

  std::optional<double> NumberIn(const Value& x) {
    return flow_.Constant(x, Weights::kRead, site_.bypassed);
  }

  // The step that made `x`, which the site then replaces.
  std::optional<Formula> Open(const Value& x) {
    std::optional<Formula> formula =
        flow_.FormulaOf(flow_.BeforeCasts(x, site_.replaced));
    if (!formula || !formula->function ||
        !IsFloat(flow_.result(formula->node).dtype)) {
      return std::nullopt;
    }
    site_.replaced.push_back(formula->node);
    return formula;
  }

  bool IsPower(const Formula& formula, double exponent) {
    return formula.function == Function::kPow &&
           NumberIn(formula.arguments[1]) == exponent;
  }

  std::optional<Value> UnderRoot(const Value& x) {
    const std::optional<Formula> root = Open(x);
    if (root && (root->function == Function::kSqrt || IsPower(*root, 0.5))) {
      return root->arguments[0];
    }
    return std::nullopt;
  }

  std::optional<Value> UnderReciprocalRoot(const Value& x) {
    const std::optional<Formula> step = Open(x);
    if (!step) return std::nullopt;
    const Value& first = step->arguments[0];
    if (step->function == Function::kRsqrt || IsPower(*step, -0.5))
      return first;
    if (step->function == Function::kReciprocal) return UnderRoot(first);
    if (step->function == Function::kDiv && NumberIn(first) == 1) {
      return UnderRoot(step->arguments[1]);
    }
    return std::nullopt;
  }

  Value WithoutEpsilon(const Value& sum) {
    Value x = flow_.BeforeCasts(sum, site_.replaced);
    const std::optional<Formula> add = flow_.FormulaOf(x, Function::kAdd);
    for (size_t slot = 0; add && slot < 2; ++slot) {
      if (const std::optional<double> number = NumberIn(add->arguments[slot])) {
        epsilon_ = *number;
        site_.replaced.push_back(add->node);
        return flow_.BeforeCasts(add->arguments[1 - slot], site_.replaced);
      }
    }
    return x;
  }

  std::optional<Value> Reduced(const Value& x, Reduction reduction) {
    std::optional<Value> lines = flow_.Reduced(x, reduction, lines_.length);
    if (!lines || !IsFloat(lines->elements.dtype) ||
        !IsFloat(x.elements.dtype)) {
      return std::nullopt;
    }
    site_.replaced.push_back(*x.producer);
    return lines;
  }

  // The lines of which `x` holds the means.
  std::optional<Value> Averaged(const Value& x) {
    const Value mean = flow_.BeforeCasts(x, site_.replaced);
    if (flow_.Producer(mean, Op::kReduce)) {
      return Reduced(mean, Reduction::kMean);
    }
    const std::optional<Formula> step = Open(mean);
    if (!step || step->arguments.size() != 2) return std::nullopt;
    const std::optional<double> number = NumberIn(step->arguments[1]);
    if (!number) return std::nullopt;
    const auto count = static_cast<double>(lines_.length);
    const bool averages =
        step->function == Function::kDiv
            ? *number == count
            : step->function == Function::kMul &&
                  static_cast<float>(*number) == static_cast<float>(1 / count);
    if (!averages) return std::nullopt;
    return Reduced(step->arguments[0], Reduction::kSum);
  }

  // Whether `x` is the norm's input, which the first call decides.
  bool IsInput(const Value& x) {
    if (x.literal || !IsFloat(x.elements.dtype)) return false;
    Value narrow = flow_.BeforeWidening(x, widenings_);
    if (narrow_x_) return flow_.AreSame(*narrow_x_, narrow);
    wide_x_ = x;
    narrow_x_ = std::move(narrow);
    return true;
  }

  bool IsDeviation(const Value& x) {
    if (!centered_) return IsInput(x);
    const std::optional<Formula> difference = Open(x);
    if (!difference || difference->function != Function::kSub ||
        !IsInput(difference->arguments[0])) {
      return false;
    }
    const std::optional<Value> mean = PerLine(difference->arguments[1]);
    if (!mean) return false;
    if (!mean_) mean_ = mean;
    const std::optional<Value> lines = Averaged(*mean);
    return lines && IsInput(*lines);
  }

  bool MatchSpread(const Value& variance, const Value& deviation) {
    if (!IsDeviation(deviation)) return false;
    if (const std::optional<Value> x =
            Reduced(variance, Reduction::kVariance)) {
      return centered_ &&
             flow_.node(*variance.producer).attributes.correction == 0 &&
             IsInput(*x);
    }
    const std::optional<Value> squares = Averaged(variance);
    const std::optional<Formula> square =
        squares ? Open(*squares) : std::nullopt;
    return square && IsDeviation(square->arguments[0]) &&
           (square->function == Function::kMul
                ? IsDeviation(square->arguments[1])
                : IsPower(*square, 2));
  }

  // Takes in the cast, weight or bias that comes next.
  bool AbsorbSuccessor() {
    std::optional<Successor> next = flow_.SuccessorOf(site_.last, y_);
    // A wider result would show that the rounding before it is gone.
    if (!next || !IsFloat(next->result.dtype) ||
        !Holds(y_.dtype, next->result.dtype) ||
        !Reshape(next->result, lines_.result.shape)) {
      return false;
    }
    const Formula& step = next->formula;
    if (step.function) {
      const bool weighs = step.function == Function::kMul && !weight_;
      if (bias_ || (!weighs && step.function != Function::kAdd)) return false;
      const Value& other =
          step.arguments[step.arguments[0].producer == site_.last ? 1 : 0];
      // One as large as x, such as a residual, is not part of the norm.
      if (other.literal || !IsFloat(other.elements.dtype) ||
          !Reshape(other.elements, lines_.result.shape) ||
          (ElementCount(y_.shape) > lines_.length &&
           !llvm::is_contained(other.elements.strides, 0))) {
        return false;
      }
      (weighs ? weight_ : bias_) = other;
    } else if (next->result.dtype == y_.dtype) {
      return false;
    }
    site_.replaced.push_back(std::exchange(site_.last, step.node));
    y_ = std::move(next->result);
    return true;
  }

  // The casts of x go too, unless something else reads them.
  Value ChooseInput() {
    Site wider = site_;
    wider.replaced.append(widenings_);
    if (wider.Encloses(flow_, widenings_) &&
        flow_.LastsUntil(*narrow_x_, site_.last) &&
        Reshape(narrow_x_->elements, lines_.result.shape)) {
      site_ = std::move(wider);
      return *narrow_x_;
    }
    site_.bypassed.append(widenings_);
    return *wide_x_;
  }

  // The result that serves the other readers of a statistic, if it has any and
  // they can wait for the fused step.
  Operand Serve(const std::optional<Value>& statistic, NodeList& served) const {
    if (!statistic || site_.Encloses(flow_, *statistic->producer)) return {};
    const Tensor& x = statistic->elements;
    const auto can_wait = [&](uint32_t reader) {
      return reader >= site_.last || llvm::is_contained(site_.replaced, reader);
    };
    const std::optional<Tensor> view = Reshape(
        x, llvm::ArrayRef<int64_t>(lines_.result.shape).drop_back(lines_.axes));
    if (!view || !flow_.uses().Definition(x.storage) ||
        !CoversStorage(flow_.graph(), x) ||
        !llvm::all_of(flow_.readers(*statistic->producer), can_wait)) {
      return {};
    }
    served.push_back(*statistic->producer);
    return Write(*view);
  }

  std::optional<Site> Finish() {
    Node norm{.op = Op::kNorm};
    norm.attributes.axes = static_cast<uint8_t>(lines_.axes);
    norm.attributes.centered = centered_;
    norm.attributes.epsilon = epsilon_;
    const Dims& shape = lines_.result.shape;
    for (const std::optional<Value>& x :
         {std::optional(ChooseInput()), weight_, bias_}) {
      norm.operands.emplace_back();
      if (!x) continue;
      const std::optional<Tensor> view = Reshape(x->elements, shape);
      if (!view || !flow_.LastsUntil(*x, site_.last) ||
          llvm::is_contained(site_.replaced, x->producer)) {
        return std::nullopt;
      }
      norm.operands.back() = Read(*view);
    }
    NodeList served;
    norm.operands.push_back(Write(*Reshape(y_, shape)));
    norm.operands.push_back(Serve(mean_, served));
    norm.operands.push_back(Serve(rstd_, served));
    for (const uint32_t index : site_.replaced) {
      if (!llvm::is_contained(served, index) && !site_.Encloses(flow_, index)) {
        return std::nullopt;
      }
    }
    site_.fused.push_back(std::move(norm));
    return std::move(site_);
  }

  const Flow& flow_;
  Lines lines_;
  bool centered_;
  Site site_;
  double epsilon_ = 0;
  // The input before and after the casts in `widenings_`.
  std::optional<Value> narrow_x_;
  std::optional<Value> wide_x_;
  NodeList widenings_;
  std::optional<Value> weight_;
  std::optional<Value> bias_;
  std::optional<Value> mean_;
  std::optional<Value> rstd_;
  Tensor y_;
};

std::optional<Site> FindNorm(Graph&, const Flow& flow, uint32_t index,
                             const std::vector<bool>&) {
  const Node& node = flow.node(index);
  const Function function = node.attributes.function;
  if (node.op != Op::kElementwise || node.operands.size() != 3 ||
      (function != Function::kMul && function != Function::kDiv) ||
      !IsFloat(flow.result(index).dtype)) {
    return std::nullopt;
  }
  for (size_t slot = function == Function::kDiv ? 1 : 0; slot < 2; ++slot) {
    const Lines lines = LinesOf(flow.result(index), node.operands[slot].tensor);
    if (lines.axes == 0) continue;
    const bool reorders =
        Sequence(lines.result) != Sequence(flow.result(index));
    if (reorders && !CoversStorage(flow.graph(), lines.result)) continue;
    const std::optional<Formula> scaling = flow.FormulaOf(index, lines.result);
    if (!scaling) continue;
    // If others read x - mean(x), the rest is still the RMS norm of that.
    for (const bool centered : {true, false}) {
      std::optional<Site> site =
          NormMatcher(flow, lines, centered).Match(*scaling, slot);
      if (site) return site;
    }
  }
  return std::nullopt;
}

}  // namespace
}  // namespace memplan::fuse

namespace memplan {

Rewritten FuseNorms(Graph graph, const Goal& goal) {
  return fuse::FuseSites(std::move(graph), goal, fuse::FindNorm);
}

}  // namespace memplan

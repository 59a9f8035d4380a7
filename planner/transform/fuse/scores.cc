#include "planner/transform/fuse/scores.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/transform/fuse/sequence.h"
#include "schema/attention_mask.h"

namespace memplan::fuse {
namespace {

using Kind = Mask::Kind;

constexpr double kNever = -std::numeric_limits<double>::infinity();
// A score replaced by this or less has no weight beside one that was kept.
constexpr double kNegligible = -1e4;
constexpr double kLowestHalf = -65504;

std::optional<Mask> Conditional(const Flow& flow, Value condition, bool keeps,
                                double fill, NodeList& bypassed) {
  const auto is_bool = [](const Value& x) {
    return !x.literal && x.elements.dtype == DType::kBool;
  };
  if (!is_bool(condition)) return std::nullopt;
  const std::optional<Formula> negation =
      flow.FormulaOf(condition, Function::kLogicalNot);
  if (!keeps && negation && is_bool(negation->arguments[0])) {
    bypassed.push_back(negation->node);
    return Mask{Kind::kKeeps, negation->arguments[0], fill};
  }
  return Mask{keeps ? Kind::kKeeps : Kind::kHides, std::move(condition), fill};
}

// A kWhere with the scores at argument `slot`.
std::optional<Mask> ReplacingMask(const Flow& flow, const Formula& where,
                                  size_t slot, NodeList& bypassed) {
  if (slot == 0) return std::nullopt;
  const std::optional<double> fill =
      flow.Constant(where.arguments[3 - slot], Weights::kRead, bypassed);
  if (!fill) return std::nullopt;
  const DType dtype = flow.result(where.node).dtype;
  std::optional<Mask> mask = Conditional(flow, where.arguments[0], slot == 1,
                                         RoundedTo(dtype, *fill), bypassed);
  if (mask) mask->dtype = dtype;
  return mask;
}

bool IsStrict(const Mask& mask) {
  return mask.kind != Kind::kAdds && mask.number == kNever;
}

Tensor CombineStrict(const std::vector<Mask>& masks, Preparation& steps) {
  std::optional<Tensor> kept;
  for (const Mask& mask : masks) {
    Tensor x = mask.x.elements;
    if (mask.kind == Kind::kHides) {
      x = steps.Map(Function::kLogicalNot, {x}, DType::kBool);
    }
    kept =
        kept ? steps.Map(Function::kLogicalAnd, {*kept, x}, DType::kBool) : x;
  }
  return *kept;
}

// f16 scores vanish beside the lowest f16, but the kernel's f32 ones would not.
Tensor Addend(const Mask& mask, Preparation& steps) {
  const Tensor& x = mask.x.elements;
  if (mask.dtype != DType::kF16) return x;
  const Tensor lowest =
      steps.Map(Function::kEq, {x, kLowestHalf}, DType::kBool);
  return steps.Map(Function::kWhere, {lowest, kReplacesScore, x}, DType::kF32);
}

// What the masks would make of scores of zero.
Tensor CombineAdditive(const std::vector<Mask>& masks, Preparation& steps) {
  const auto is_double = [](const Mask& x) { return x.dtype == DType::kF64; };
  const DType dtype =
      llvm::any_of(masks, is_double) ? DType::kF64 : DType::kF32;
  Preparation::Argument sum = 0.0;
  for (const Mask& mask : masks) {
    const Tensor& x = mask.x.elements;
    if (mask.kind == Kind::kKeeps) {
      sum = steps.Map(Function::kWhere, {x, sum, mask.number}, dtype);
    } else if (mask.kind == Kind::kHides) {
      sum = steps.Map(Function::kWhere, {x, mask.number, sum}, dtype);
    } else if (&mask == masks.data() && mask.number == 1 && IsFloat(x.dtype)) {
      sum = Addend(mask, steps);
    } else {
      sum = steps.Map(Function::kMulAdd,
                      {sum, Addend(mask, steps), mask.number}, dtype);
    }
  }
  return std::get<Tensor>(sum);
}

// Between the product and the softmax. Each may have the scores on either side.
constexpr int kMaxScoreSteps = 6;

class ScoresMatcher {
 public:
  ScoresMatcher(const Flow& flow, int64_t queries, int64_t keys)
      : flow_(flow), queries_(queries), keys_(keys) {}

  std::optional<Scores> Match(const Value& probabilities) {
    Value p = flow_.BeforeCasts(probabilities, steps_);
    const std::optional<Formula> guard = flow_.FormulaOf(p, Function::kWhere);
    if (guard) {
      if (NumberOf(guard->arguments[1]) != 0) return std::nullopt;
      steps_.push_back(guard->node);
      p = flow_.BeforeCasts(guard->arguments[2], steps_);
    }
    const std::optional<Value> logits = UnderSoftmax(p);
    if (!logits) return std::nullopt;
    const bool finds_nans = guard && FindsNans(guard->arguments[0], p);
    if (guard && !finds_nans &&
        !FindsHiddenRows(guard->arguments[0], *logits)) {
      return std::nullopt;
    }
    std::optional<Scores> scores = Trace(*logits, kMaxScoreSteps);
    if (!scores) return std::nullopt;
    if (finds_nans) {
      scores->guard = fb::RowGuard::kNans;
    } else if (guard || flow_.node(*p.producer).attributes.safe) {
      scores->guard = fb::RowGuard::kHidden;
    }
    scores->steps.append(steps_);
    scores->bypassed.append(bypassed_);
    return scores;
  }

 private:
  std::optional<double> NumberOf(const Value& x) {
    return flow_.Constant(x, Weights::kRead, bypassed_);
  }

  // The input of the softmax whose rows are those of `p`.
  std::optional<Value> UnderSoftmax(const Value& p) {
    const Node* softmax = flow_.Producer(p, Op::kSoftmax);
    if (softmax == nullptr || softmax->attributes.log) return std::nullopt;
    const Tensor& y = flow_.result(*p.producer);
    if (y.shape.back() != keys_ || !CoversStorage(flow_.graph(), p.elements)) {
      return std::nullopt;
    }
    // No element comes twice, so a run within one row is all of that row.
    Tensor row_starts = y;
    row_starts.strides.back() = 0;
    const std::optional<Tensor> rows = Corresponding(p.elements, y, row_starts);
    const std::optional<Tensor> x =
        Corresponding(p.elements, y, softmax->tensor(SoftmaxOp::kX));
    if (!rows || !x || !OnePerRun(*rows, keys_)) return std::nullopt;
    steps_.push_back(*p.producer);
    return flow_.ValueOf(*p.producer, SoftmaxOp::kX, *x);
  }

  std::optional<Value> Under(const std::optional<Value>& x, Function function) {
    const std::optional<Formula> step =
        x ? flow_.FormulaOf(*x, function) : std::nullopt;
    if (!step) return std::nullopt;
    steps_.push_back(step->node);
    return step->arguments[0];
  }

  std::optional<Value> Under(const std::optional<Value>& x,
                             Reduction reduction) {
    std::optional<Value> rows =
        x ? flow_.Reduced(*x, reduction, keys_) : std::nullopt;
    if (rows) steps_.push_back(*x->producer);
    return rows;
  }

  bool FindsNans(const Value& condition, const Value& p) {
    const std::optional<Value> tested = Under(condition, Function::kIsNan);
    return tested && flow_.AreSame(flow_.BeforeCasts(*tested, steps_), p);
  }

  // all(logits == -inf), which may be spelt not(any(not(...))).
  bool FindsHiddenRows(const Value& condition, const Value& logits) {
    if (condition.literal) return false;
    const std::optional<Tensor> each = OnePerRun(condition.elements, keys_);
    if (!each) return false;
    const Value rows = condition.With(*each);
    std::optional<Value> hidden = Under(rows, Reduction::kAll);
    if (!hidden) {
      hidden = Under(Under(Under(rows, Function::kLogicalNot), Reduction::kAny),
                     Function::kLogicalNot);
    }
    const std::optional<Formula> equal =
        hidden ? flow_.FormulaOf(*hidden, Function::kEq) : std::nullopt;
    if (!equal || NumberOf(equal->arguments[1]) !=
                      -std::numeric_limits<double>::infinity()) {
      return false;
    }
    steps_.push_back(equal->node);
    return flow_.AreSame(flow_.BeforeWidening(equal->arguments[0], steps_),
                         flow_.BeforeWidening(logits, steps_));
  }

  std::optional<Scores> Trace(const Value& logits, int steps_left) const {
    NodeList steps;
    const Value x = flow_.BeforeCasts(logits, steps);
    if (!x.producer || !IsFloat(x.elements.dtype) ||
        !CoversStorage(flow_.graph(), x.elements)) {
      return std::nullopt;
    }
    steps.push_back(*x.producer);
    std::optional<Scores> scores;
    if (flow_.Producer(x, Op::kMatmul)) {
      scores = FromProduct(x, MatmulOp::kA);
      if (!scores) scores = FromProduct(x, MatmulOp::kB);
    } else if (const std::optional<Formula> step = flow_.FormulaOf(x);
               step && steps_left > 0) {
      for (size_t slot = 0; !scores && slot < step->arguments.size(); ++slot) {
        scores = Trace(step->arguments[slot], steps_left - 1);
        if (scores && !Apply(*step, slot, *scores)) scores.reset();
      }
    }
    if (scores) scores->steps.append(steps);
    return scores;
  }

  // For each of the scores `x`, where the row of a or the column of b that made
  // it starts.
  std::optional<Tensor> StartsIn(const Value& x, size_t operand) const {
    const Tensor& y = flow_.result(*x.producer);
    Tensor starts = flow_.node(*x.producer).operands[operand].tensor;
    starts.shape = y.shape;
    starts.strides[y.rank() - 1 - operand] = 0;
    return Corresponding(x.elements, y, starts);
  }

  // With the queries in operand `q`.
  std::optional<Scores> FromProduct(const Value& x, size_t q) const {
    const uint32_t index = *x.producer;
    const Node& product = flow_.node(index);
    const size_t k = 1 - q;
    const std::optional<Tensor> q_starts = StartsIn(x, q);
    const std::optional<Tensor> k_starts = StartsIn(x, k);
    if (!q_starts || !k_starts) return std::nullopt;
    const std::optional<Tensor> q_rows = OnePerRun(*q_starts, keys_);
    const std::optional<Runs> k_rows = CutIntoRuns(*k_starts, keys_);
    const std::optional<Tensor> k_matrices =
        k_rows ? OnePerRun(k_rows->starts, queries_) : std::nullopt;
    const int64_t depth = product.tensor(MatmulOp::kA).shape.back();
    if (!q_rows || !k_matrices || depth == 0) return std::nullopt;

    const auto with_depth = [&](size_t operand, const Tensor& rows) {
      const Dims& strides = product.operands[operand].tensor.strides;
      return flow_.ValueOf(
          index, operand,
          Extended(rows, depth, strides[strides.size() - 1 - operand]));
    };
    Scores scores{
        .q = with_depth(q, *q_rows),
        .k = with_depth(k, Extended(*k_matrices, keys_, k_rows->stride)),
        .depth = depth,
        .alpha = product.attributes.alpha};
    const Operand& bias = product.operands[MatmulOp::kBias];
    if (bias.present() && product.attributes.beta != 0) {
      const std::optional<Tensor> added =
          Corresponding(x.elements, flow_.result(index), bias.tensor);
      if (!added) return std::nullopt;
      scores.masks.push_back(AddedMask(
          flow_, flow_.ValueOf(index, MatmulOp::kBias, *added),
          product.attributes.beta, x.elements.dtype, scores.bypassed));
    }
    return scores;
  }

  // Accounts for a step that has the scores at argument `slot`.
  bool Apply(const Formula& step, size_t slot, Scores& scores) const {
    const bool subtracts = step.function == Function::kSub && slot == 0;
    if (step.function == Function::kAdd || subtracts) {
      scores.masks.push_back(
          AddedMask(flow_, step.arguments[1 - slot], subtracts ? -1 : 1,
                    flow_.result(step.node).dtype, scores.bypassed));
      return true;
    }
    if (step.function == Function::kWhere) {
      std::optional<Mask> mask =
          ReplacingMask(flow_, step, slot, scores.bypassed);
      if (!mask) return false;
      scores.masks.push_back(*std::move(mask));
      return true;
    }
    std::optional<Scaling> scaling =
        AsScaling(flow_, step, slot, scores.bypassed);
    if (!scaling) return false;
    scores.alpha *= scaling->number;
    for (Mask& mask : scores.masks) mask.number *= scaling->number;
    if (!scaling->factor) return true;
    Value& by = scaling->factor->by;
    const std::optional<Tensor> each = OnePerRun(by.elements, keys_);
    if (!each || !scores.masks.empty()) return false;
    by.elements = *each;
    scores.factors.push_back(*std::move(scaling->factor));
    return true;
  }

  const Flow& flow_;
  int64_t queries_;
  int64_t keys_;
  NodeList steps_;
  NodeList bypassed_;
};

}  // namespace

Mask AddedMask(const Flow& flow, const Value& x, double weight, DType dtype,
               NodeList& bypassed) {
  NodeList passed;
  const std::optional<Formula> where =
      flow.FormulaOf(flow.BeforeCasts(x, passed), Function::kWhere);
  if (where && weight > 0 && IsFloat(flow.result(where->node).dtype)) {
    passed.push_back(where->node);
    const auto on = flow.Constant(where->arguments[1], Weights::kRead, passed);
    const auto off = flow.Constant(where->arguments[2], Weights::kRead, passed);
    if ((on == 0 && off == kNever) || (on == kNever && off == 0)) {
      if (std::optional<Mask> mask =
              Conditional(flow, where->arguments[0], on == 0, kNever, passed)) {
        bypassed.append(passed);
        return *std::move(mask);
      }
    }
  }
  return {Kind::kAdds, x, weight, dtype};
}

Tensor Preparation::Map(Function function,
                        const std::vector<Argument>& arguments, DType dtype) {
  Node node{.op = Op::kElementwise};
  node.attributes.function = function;
  if (dtype == DType::kF64) node.attributes.compute = dtype;
  for (size_t slot = 0; slot < arguments.size(); ++slot) {
    if (const Tensor* x = std::get_if<Tensor>(&arguments[slot])) {
      node.operands.push_back(Read(*x));
    } else {
      node.attributes.literals.emplace_back(
          0, std::get<double>(arguments[slot]), static_cast<uint8_t>(slot));
    }
  }
  return Finish(std::move(node), dtype);
}

Tensor Preparation::Packed(const Tensor& x) {
  return Finish({.op = Op::kCopy, .operands = {Read(x)}}, x.dtype);
}

Tensor Preparation::Finish(Node node, DType dtype) {
  const Dims shape = node.operands.front().tensor.shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const auto repeats = [&](const Operand& x) {
      return x.tensor.strides[axis] == 0;
    };
    if (!llvm::all_of(node.operands, repeats)) continue;
    for (Operand& x : node.operands) x.tensor.shape[axis] = 1;
  }
  const Tensor& first = node.operands.front().tensor;
  const Tensor y = graph_.AddTensor(
      graph_.storage(first.storage).name + "_prepared", dtype, first.shape);
  largest_bytes_ =
      std::max(largest_bytes_, graph_.storage(y.storage).size_bytes());
  node.operands.push_back(Write(y));
  nodes_.push_back(std::move(node));
  return *Broadcast(y, shape);
}

std::optional<Operand> CombineMasks(std::vector<Mask> masks, const Dims& shape,
                                    Preparation& steps) {
  if (masks.empty()) return Operand();
  for (Mask& mask : masks) {
    mask.x.elements = *Reshape(mask.x.elements, shape);
    if (mask.kind == Kind::kAdds || mask.number <= kReplacesScore) continue;
    // Beside another mask, how the two compare would matter.
    if (masks.size() > 1 || !(mask.number <= kNegligible)) return std::nullopt;
    mask.number = kReplacesScore;
  }
  return Read(llvm::all_of(masks, IsStrict) ? CombineStrict(masks, steps)
                                            : CombineAdditive(masks, steps));
}

std::optional<Scores> MatchScores(const Flow& flow, const Value& probabilities,
                                  int64_t queries, int64_t keys) {
  return ScoresMatcher(flow, queries, keys).Match(probabilities);
}

std::optional<Scaling> AsScaling(const Flow& flow, const Formula& formula,
                                 size_t slot, NodeList& bypassed) {
  const bool divides = formula.function == Function::kDiv && slot == 0;
  if (formula.function != Function::kMul && !divides) return std::nullopt;
  const Value& x = formula.arguments[slot];
  const Value& by = formula.arguments[1 - slot];
  if (x.literal || !IsFloat(x.elements.dtype)) return std::nullopt;
  // A scale in a weight may be a trained one, so it stays there.
  const std::optional<double> number =
      flow.Constant(by, Weights::kUnknown, bypassed);
  if (!number) return Scaling{x, 1, Factor{*formula.function, by}};
  if (*number <= 0 || !std::isnormal(*number)) return std::nullopt;
  return Scaling{x, divides ? 1 / *number : *number};
}

}  // namespace memplan::fuse

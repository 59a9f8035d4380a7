#include "planner/transform/fuse/scores.h"

#include <cmath>
#include <limits>
#include <utility>

#include "planner/transform/fuse/sequence.h"

namespace memplan::fuse {
namespace {

// Between the product and the softmax. Each may have the scores on either side.
constexpr int kMostScoreSteps = 6;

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
    std::optional<Scores> scores = Trace(*logits, kMostScoreSteps);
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

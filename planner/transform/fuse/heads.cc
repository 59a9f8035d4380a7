#include "planner/transform/fuse/heads.h"

#include <numeric>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/transform/fuse/sequence.h"

namespace memplan::fuse {
namespace {

constexpr int kMostSourceSteps = 6;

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

}  // namespace

Sources TraceSources(const Flow& flow, const Value& operand, int64_t width,
                     const Reach& reach, uint32_t last) {
  Sources sources;
  Source source{operand};
  if (flow.LastsUntil(operand, last)) sources.push_back(source);
  for (int i = 0; i < kMostSourceSteps; ++i) {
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

std::optional<Choice> Choose(const Sources& sources, DType dtype,
                             const Dims& shape, int64_t repeats) {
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

}  // namespace memplan::fuse

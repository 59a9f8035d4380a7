// The batch norms, scales and shifts that stand between a product and the step
// that quantises it.
#include <algorithm>
#include <cmath>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/build/constants.h"
#include "planner/transform/speed/handoffs.h"
#include "planner/transform/speed/integers/operators.h"

namespace memplan::speed {
namespace {

constexpr size_t kMaxMappingSteps = 4;

// The one operand of such a step that is not a constant.
size_t MappedOperand(const Trace& trace, const Node& step) {
  const Function function = step.attributes.function;
  if (step.op == Op::kBatchNorm) {
    Require(!step.attributes.training &&
            step.operands[BatchNormOp::kMean].present() &&
            step.operands[BatchNormOp::kVariance].present());
    return BatchNormOp::kX;
  }
  Require(step.op == Op::kElementwise &&
          (function == Function::kAdd || function == Function::kMul));
  const size_t operand = trace.IsConstant(step.tensor(0)) ? 1 : 0;
  Require(step.operands[operand].access == Access::kRead);
  return operand;
}

const Tensor& MappedResult(const Node& step) {
  return step.op == Op::kBatchNorm ? step.tensor(BatchNormOp::kY)
                                   : step.operands.back().tensor;
}

// Makes the map follow one more step, in the order of the product's result.
void Extend(Trace& trace, const Node& step, MappedProduct& mapped) {
  const size_t operand = MappedOperand(trace, step);
  const Tensor& x = step.tensor(operand);
  ChannelMap& map = mapped.map;
  // Applies `change` to each channel's gain and shift, with its number.
  const auto apply = [&](Input list, const auto& change) {
    if (const Tensor* tensor = std::get_if<Tensor>(&list)) {
      list = Must(Behind(mapped.result, x, *tensor));
    }
    for (const int64_t axis : VaryingAxes(list)) {
      Require(std::cmp_equal(axis, map.axis));
    }
    Require(trace.IsConstant(list));
    const std::vector<double> numbers = trace.List(list);
    for (size_t i = 0; i < map.gains.size(); ++i) {
      change(numbers[i % numbers.size()], map.gains[i], map.shifts[i]);
    }
  };
  const auto add = [](double number, double&, double& shift) {
    shift += number;
  };
  const auto multiply = [](double number, double& gain, double& shift) {
    gain *= number;
    shift *= number;
  };
  if (step.op == Op::kElementwise) {
    const std::vector<Input> inputs = InputsInOrder(step);
    const Input& other = inputs[trace.IsConstant(inputs[0]) ? 0 : 1];
    if (step.attributes.function == Function::kAdd) apply(other, add);
    if (step.attributes.function == Function::kMul) apply(other, multiply);
  } else {
    const auto with = [&](size_t list, const auto& change) {
      if (!step.operands[list].present()) return;
      apply(BroadcastTo(ListAlong(step.tensor(list), 1, x.rank()), x.shape),
            change);
    };
    with(BatchNormOp::kMean,
         [](double mean, double&, double& shift) { shift -= mean; });
    with(BatchNormOp::kVariance, [&](double variance, double& gain,
                                     double& shift) {
      multiply(1 / std::sqrt(variance + step.attributes.epsilon), gain, shift);
    });
    with(BatchNormOp::kWeight, multiply);
    with(BatchNormOp::kBias, add);
  }
  mapped.result = Must(Behind(mapped.result, x, MappedResult(step)));
}

ChannelMap IdentityMap(const Tensor& x, size_t axis) {
  const auto count = static_cast<size_t>(x.shape[axis]);
  return {axis, std::vector<double>(count, 1), std::vector<double>(count)};
}

}  // namespace

void NormalizeByMulAdd(Trace& trace, uint32_t at, Builder& build,
                       const Tensor& y) {
  const Node& norm = trace.node(at);
  const Tensor& x = norm.tensor(BatchNormOp::kX);
  Require(!HasEmptyOperand(norm) && CoversStorage(trace.graph(), x));
  MappedProduct mapped{at, x, IdentityMap(x, 1)};
  Extend(trace, norm, mapped);
  const auto list = [&](const char* kind, const std::vector<double>& numbers) {
    const std::vector<float> narrow(numbers.begin(), numbers.end());
    return ListAlong(
        AddConstant(trace.graph(), kind, DType::kF32, {x.shape[1]}, narrow), 1,
        x.rank());
  };
  const Tensor gains = list("gains", mapped.map.gains);
  build.Map(Function::kMulAdd, {list("shifts", mapped.map.shifts), x, gains},
            y);
}

MappedProduct FindMappedProduct(Trace& trace, uint32_t at) {
  const UseLists& uses = trace.uses();
  Require(uses.Definition(MappedResult(trace.node(at)).storage) &&
          !HasEmptyOperand(trace.node(at)));
  std::vector<uint32_t> steps;
  while (!IsProduct(trace.node(at))) {
    const Node& step = trace.node(at);
    const Tensor& x = step.tensor(MappedOperand(trace, step));
    Require(steps.size() < kMaxMappingSteps && uses.IsPrivate(x.storage) &&
            uses.of(x.storage).size() == 2 && CoversStorage(trace.graph(), x));
    steps.push_back(at);
    at = Must(trace.Producer(x, at));
  }
  const Node& product = trace.node(at);
  const Tensor& y = product.tensor(kProductResult);
  MappedProduct mapped{at, y, IdentityMap(y, ChannelAxis(product))};
  for (const uint32_t step : llvm::reverse(steps)) {
    Extend(trace, trace.node(step), mapped);
  }
  return mapped;
}

}  // namespace memplan::speed

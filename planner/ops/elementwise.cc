// Copies, fills, elementwise functions and chains of them.

#include <variant>
#include <vector>

#include "planner/build/formulas.h"
#include "planner/ops/family.h"

namespace memplan::ops {
namespace {

double FunctionFlops(Function function) {
  return function == Function::kMulAdd ? 2 : 1;
}

double ResultElements(const Node& node) {
  return ElementsOf(node.operands.back().tensor);
}

double ElementwiseFlops(const Node& node) {
  return FunctionFlops(node.attributes.function) * ResultElements(node);
}

double ChainFlops(const Node& node) {
  return LinkFlops(node) * ResultElements(node);
}

void TileEveryAxis(const Node& node, Tiling& tiling) {
  tiling.AddLeading(node.operands.back().tensor.rank());
}

// A counting fill would start again in each tile.
void TileFill(const Node& node, Tiling& tiling) {
  if (node.attributes.literals.size() == 1) TileEveryAxis(node, tiling);
}

void CopyGradient(Node& node, const Tensor& g, Gradients& grads) {
  grads.PassOn(node.tensor(CopyOp::kX), g);
}

std::vector<Input> ArgumentsOf(const Node& node) {
  std::vector<Input> arguments;
  for (const Operand& operand :
       llvm::ArrayRef<Operand>(node.operands).drop_back()) {
    arguments.emplace_back(operand.tensor);
  }
  for (const fb::Literal& literal : node.attributes.literals) {
    arguments.insert(arguments.begin() + literal.slot(),
                     Scalar(literal.real()));
  }
  return arguments;
}

using Arguments = std::vector<Pointwise>;

// `derivative` gives argument i's gradient from the result's and the arguments.
void ContributeDerivative(
    Gradients& grads, const std::vector<Input>& x, size_t i, const Tensor& g,
    llvm::function_ref<Pointwise(const Pointwise&, const Arguments&)>
        derivative) {
  const Tensor* const wanted = std::get_if<Tensor>(&x[i]);
  if (wanted == nullptr) return;
  // Along an axis that it reads backwards, the others are read so instead.
  const auto upright = [&](Tensor any) {
    for (size_t axis = 0; axis < any.rank(); ++axis) {
      if (wanted->strides[axis] < 0) any = Reverse(any, axis);
    }
    return any;
  };
  Arguments values;
  for (const Input& argument : x) {
    const Tensor* const tensor = std::get_if<Tensor>(&argument);
    values.push_back(tensor != nullptr
                         ? Pointwise(upright(*tensor))
                         : Pointwise(std::get<Scalar>(argument).real));
  }
  grads.Contribute(upright(*wanted), [&](const Tensor& part) {
    derivative(upright(g), values).Store(grads.out(), part);
  });
}

void ElementwiseGradient(Node& node, const Tensor& result, Gradients& grads) {
  const std::vector<Input> inputs = ArgumentsOf(node);
  const auto pass_on = [&](size_t i) {
    if (const Tensor* x = std::get_if<Tensor>(&inputs[i]))
      grads.PassOn(*x, result);
  };
  const auto give = [&](size_t i, const auto& derivative) {
    ContributeDerivative(grads, inputs, i, result, derivative);
  };
  const auto product = [&](size_t a, size_t b) {
    give(b, [&](auto& g, auto& x) { return g * x[a]; });
    give(a, [&](auto& g, auto& x) { return g * x[b]; });
  };
  switch (const Function function = node.attributes.function) {
    case Function::kAdd:
      pass_on(0);
      return pass_on(1);
    case Function::kMul:
      return product(0, 1);
    case Function::kMulAdd:
      pass_on(0);
      return product(1, 2);
    case Function::kWhere:
      give(1, [](auto& g, auto& x) { return Choose(x[0], g, 0); });
      return give(2, [](auto& g, auto& x) { return Choose(x[0], 0, g); });
    default:
      return give(0, [&](auto& g, auto& x) {
        return formulas::ActivationGradient(function, g, x[0]);
      });
  }
}

}  // namespace

double LinkFlops(const Node& node) {
  double flops = 0;
  for (const fb::Link& link : node.attributes.links) {
    if (!link.cast()) flops += FunctionFlops(link.function());
  }
  return flops;
}

Features FunctionFeatures(const Node& node) {
  Features features = FeatureOf(node.attributes.function);
  for (const fb::Link& link : node.attributes.links) {
    if (!link.cast()) features |= FeatureOf(link.function());
  }
  return features;
}

OpRules Rules(For<Op::kCopy>) {
  return {.tiling = TileEveryAxis,
          .takes_layout = TakesAnyLayout,
          .takes_rows_in_any_order = Always,
          .follows_layout = true,
          .pointwise = true,
          .gradient = CopyGradient};
}

OpRules Rules(For<Op::kFill>) {
  return {.tiling = TileFill,
          .takes_layout = TakesAnyLayout,
          .follows_layout = true};
}

OpRules Rules(For<Op::kElementwise>) {
  return {.flops = ElementwiseFlops,
          .tiling = TileEveryAxis,
          .takes_layout = KeepsInnerAxis,
          .takes_rows_in_any_order = Always,
          .follows_layout = true,
          .pointwise = true,
          .gradient = ElementwiseGradient,
          .features = FunctionFeatures};
}

OpRules Rules(For<Op::kChain>) {
  return {.flops = ChainFlops,
          .tiling = TileEveryAxis,
          .takes_layout = KeepsInnerAxis,
          .takes_rows_in_any_order = Always,
          .follows_layout = true,
          .pointwise = true,
          .features = FunctionFeatures};
}

OpRules Rules(For<Op::kRescale>) {
  return {.flops = ResultElements,
          .tiling = TileEveryAxis,
          .takes_layout = KeepsInnerAxis,
          .takes_rows_in_any_order = Always,
          .follows_layout = true,
          .pointwise = true};
}

OpRules Rules(For<Op::kLookup>) { return Rules(For<Op::kRescale>()); }

}  // namespace memplan::ops

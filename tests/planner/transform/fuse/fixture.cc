#include "tests/planner/transform/fuse/fixture.h"

#include <gmock/gmock.h>

#include <random>

#include "planner/analysis/footprint.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

std::vector<Floats> RunOnSeededInputs(const Graph& graph) {
  std::mt19937 random(1);
  std::vector<Array> inputs;
  for (const Port& input : graph.entry_points[0].inputs) {
    const Dims& shape = input.operand.tensor.shape;
    Floats values(ElementCount(shape));
    for (float& x : values) x = static_cast<float>(random() % 2001) / 1000 - 1;
    inputs.push_back(ToArray(values, shape));
  }
  return Invoke(*TestPlan(graph, {.as_given = true}).Load(), inputs);
}

}  // namespace

Tensor Formulas::Given(const Dims& shape, DType dtype) {
  const Tensor x = Input("x" + std::to_string(entry().inputs.size()), shape);
  if (dtype == DType::kBool) return Map(Function::kGt, {x, 0.0});
  return dtype == DType::kF32 ? x : Cast(x, dtype);
}

Tensor Formulas::Weight(double number) {
  const auto value = static_cast<float>(number);
  Tensor x = graph.AddTensor("w" + std::to_string(graph.storages.size()),
                             DType::kF32, {}, Space::kWeight);
  graph.storage(x.storage).contents = [value](ByteSink sink) {
    sink({reinterpret_cast<const char*>(&value), sizeof value});
    return llvm::Error::success();
  };
  return x;
}

Tensor Formulas::Filled(const Dims& shape, double value, DType dtype) {
  Tensor y = New("fill", shape, dtype);
  Add(Op::kFill, {Write(y)}).attributes.literals = {{0, value, 0}};
  return y;
}

Tensor Formulas::Map(Function function,
                     const std::vector<Argument>& arguments) {
  Dims shape;
  DType dtype = DType::kF32;
  for (const Argument& argument : arguments) {
    if (const Tensor* x = std::get_if<Tensor>(&argument)) {
      if (ElementCount(x->shape) >= ElementCount(shape)) shape = x->shape;
      dtype = x->dtype;
    }
  }
  if (function == Function::kIsNan || IsComparison(function)) {
    dtype = DType::kBool;
  }
  Tensor y = New("map", shape, dtype);
  Node& node = Add(Op::kElementwise);
  node.attributes.function = function;
  for (size_t slot = 0; slot < arguments.size(); ++slot) {
    if (const Tensor* x = std::get_if<Tensor>(&arguments[slot])) {
      node.operands.push_back(Read(Broadcast(*x, shape).value()));
    } else {
      node.attributes.literals.emplace_back(
          0, std::get<double>(arguments[slot]), static_cast<uint8_t>(slot));
    }
  }
  node.operands.push_back(Write(y));
  return y;
}

Tensor Formulas::Cast(const Tensor& x, DType dtype) {
  Tensor y = New("cast", x.shape, dtype);
  Copy(x, y);
  return y;
}

Tensor Formulas::Reduce(Reduction reduction, const Tensor& x) {
  const Tensor y =
      New("reduced", Dims(x.shape.begin(), x.shape.end() - 1), x.dtype);
  Add(Op::kReduce, {Read(x), Write(y)}).attributes.reduction = reduction;
  return Unsqueeze(y, y.rank());
}

Tensor Formulas::Softmax(const Tensor& x) {
  Tensor y = New("softmax", x.shape, x.dtype);
  Add(Op::kSoftmax, {Read(x), Write(y)});
  return y;
}

Tensor Formulas::Matmul(const Tensor& a, const Tensor& b) {
  Dims shape = a.shape;
  shape.back() = b.shape.back();
  Tensor y = New("product", shape, a.dtype);
  Add(Op::kMatmul, {Read(a), Read(b), Operand(), Write(y)});
  return y;
}

std::vector<Node> FuseAndCompare(Fusion fusion, const Graph& graph,
                                 float tolerance) {
  const Graph fused = fusion(graph, {}).graph;
  EXPECT_LE(PeakBytes(fused, 1), PeakBytes(graph, 1));
  const std::vector<Floats> expected = RunOnSeededInputs(graph);
  const std::vector<Floats> actual = RunOnSeededInputs(fused);
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_THAT(actual[i],
                testing::Pointwise(testing::FloatNear(tolerance), expected[i]));
  }
  return fused.entry_points[0].nodes;
}

std::vector<Op> OpsOf(const std::vector<Node>& nodes) {
  std::vector<Op> ops;
  for (const Node& node : nodes) ops.push_back(node.op);
  return ops;
}

}  // namespace memplan

#include "tests/support/test_graph.h"

#include <numeric>
#include <utility>

namespace memplan {

Tensor TestGraph::New(const std::string& name, const Dims& shape, DType dtype) {
  return graph.AddTensor(name, dtype, shape);
}

Tensor TestGraph::Input(const std::string& name, const Dims& shape,
                        DType dtype) {
  Tensor x = New(name, shape, dtype);
  entry().inputs.push_back({name, Write(x)});
  return x;
}

Tensor TestGraph::Stored(const std::string& name, const Dims& shape,
                         Space space) {
  Tensor x = graph.AddTensor(name, DType::kF32, shape, space);
  graph.storage(x.storage).contents = [count =
                                           ElementCount(shape)](ByteSink sink) {
    std::vector<float> values(count);
    std::iota(values.begin(), values.end(), 1.0F);
    sink({reinterpret_cast<const char*>(values.data()), 4 * values.size()});
    return llvm::Error::success();
  };
  return x;
}

void TestGraph::Output(const Tensor& x) {
  entry().outputs.push_back({graph.storage(x.storage).name, Read(x)});
}

Node& TestGraph::Add(Op op, std::vector<Operand> operands) {
  entry().nodes.push_back(
      {.op = op, .operands = std::move(operands), .stream = stream});
  return entry().nodes.back();
}

void TestGraph::Fill(const Tensor& y, double value) {
  Add(Op::kFill, {Write(y)}).attributes.literals = {
      {static_cast<int64_t>(value), value, 0}};
}

void TestGraph::Copy(const Tensor& x, const Tensor& y) {
  Add(Op::kCopy, {Read(x), Write(y)});
}

void TestGraph::Apply(Function function, const std::vector<Tensor>& arguments,
                      const Tensor& y) {
  Node& node = Add(Op::kElementwise);
  node.attributes.function = function;
  for (const Tensor& x : arguments) node.operands.push_back(Read(x));
  node.operands.push_back(Write(y));
}

Tensor TestGraph::Negated(const std::string& name, const Tensor& x) {
  Tensor y = New(name, x.shape);
  Apply(Function::kNeg, {x}, y);
  return y;
}

VariableId TestGraph::Loop(int64_t count) {
  const VariableId index =
      graph.AddVariable({"i", VariableKind::kLoopIndex, count});
  Add(Op::kLoop).attributes.variable = Index(index);
  return index;
}

void TestGraph::Record(uint32_t event) {
  Add(Op::kRecord).attributes.event = event;
}

void TestGraph::Wait(uint32_t event) {
  Add(Op::kWait).attributes.event = event;
}

}  // namespace memplan

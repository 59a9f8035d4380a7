// Small graphs, written by hand.
#pragma once

#include <string>
#include <vector>

#include "planner/ir/graph.h"

namespace memplan {

// Tensors are f32 unless a type is given. Nodes go on the current stream.
class TestGraph {
 public:
  TestGraph() { graph.entry_points.emplace_back(); }

  Tensor New(const std::string& name, const Dims& shape,
             DType dtype = DType::kF32);
  Tensor Input(const std::string& name, const Dims& shape,
               DType dtype = DType::kF32);
  // Holds 1, 2, 3, ...
  Tensor Stored(const std::string& name, const Dims& shape, Space space);
  void Output(const Tensor& x);

  Node& Add(Op op, std::vector<Operand> operands = {});
  void Fill(const Tensor& y, double value);
  void Copy(const Tensor& x, const Tensor& y);
  void Apply(Function function, const std::vector<Tensor>& arguments,
             const Tensor& y);
  // Into a new tensor.
  Tensor Negated(const std::string& name, const Tensor& x);

  VariableId Loop(int64_t count);
  void Record(uint32_t event);
  void Wait(uint32_t event);

  EntryPoint& entry() { return graph.entry_points.back(); }

  Graph graph;
  uint8_t stream = 0;
};

}  // namespace memplan

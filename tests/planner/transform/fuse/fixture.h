// Writing graphs as formulas, and running them before and after a fusion.
#pragma once

#include <variant>
#include <vector>

#include "planner/transform/rewrite.h"
#include "tests/support/test_graph.h"

namespace memplan {

class Formulas : public TestGraph {
 public:
  using Argument = std::variant<Tensor, double>;

  // An f32 input, cast if need be. A bool is true where the input is positive.
  Tensor Given(const Dims& shape, DType dtype = DType::kF32);
  // A weight of one f32.
  Tensor Weight(double number);
  Tensor Filled(const Dims& shape, double value, DType dtype = DType::kF32);
  // Arguments broadcast to the largest. Predicates give bools, and the other
  // functions the type of the last tensor.
  Tensor Map(Function function, const std::vector<Argument>& arguments);
  Tensor Cast(const Tensor& x, DType dtype);
  // Over the last axis, which keeps an extent of 1.
  Tensor Reduce(Reduction reduction, const Tensor& x);
  Tensor Softmax(const Tensor& x);
  Tensor Matmul(const Tensor& a, const Tensor& b);
};

using Fusion = Rewritten (*)(Graph, const Goal&);

// The nodes after the fusion. Expects that the peak does not rise, and that the
// outputs on seeded inputs are within `tolerance` of what they were.
std::vector<Node> FuseAndCompare(Fusion fusion, const Graph& graph,
                                 float tolerance);

std::vector<Op> OpsOf(const std::vector<Node>& nodes);

}  // namespace memplan

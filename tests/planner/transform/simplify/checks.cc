#include "tests/planner/transform/simplify/checks.h"

#include <numeric>
#include <utility>

#include "profiler/verify/verify.h"
#include "tests/support/test_plan.h"

namespace memplan {

void ExpectSameOutputs(const Graph& before, const Graph& after) {
  std::vector<Array> inputs;
  for (const Port& input : before.entry_points[0].inputs) {
    Floats values(ElementCount(input.operand.tensor.shape));
    std::iota(values.begin(), values.end(), -2.5F);
    inputs.push_back(ToArray(values, input.operand.tensor.shape));
  }
  const TestPlan given(before, {.as_given = true});
  const TestPlan changed(after, {.as_given = true});
  ASSERT_THAT(Verify(given.plan()), testing::IsEmpty());
  ASSERT_THAT(Verify(changed.plan()), testing::IsEmpty());
  const auto reference = given.Load();
  const auto ours = changed.Load();
  for (int call = 0; call < 2; ++call) {
    EXPECT_EQ(Invoke(*ours, inputs), Invoke(*reference, inputs));
  }
}

std::string Steps(const Graph& graph) {
  std::string steps;
  for (const Node& node : graph.entry_points[0].nodes) {
    if (!steps.empty()) steps += ' ';
    steps += OpName(node.op);
  }
  return steps;
}

Tensor Cloned(TestGraph& b, const Tensor& x) {
  Tensor y = b.New("clone", x.shape, x.dtype);
  b.Copy(x, y);
  return y;
}

Tensor Multiplied(TestGraph& b, const Tensor& left, const Tensor& right) {
  Dims shape = left.shape;
  shape.back() = right.shape.back();
  Tensor y = b.New("product", shape);
  b.Add(Op::kMatmul, {Read(left), Read(right), {}, Write(y)});
  return y;
}

void AddOpaque(TestGraph& b, std::vector<Operand> operands) {
  b.Add(Op::kOpaque, std::move(operands)).attributes.kernel = "custom";
}

}  // namespace memplan

#include "planner/transform/differentiate/differentiate.h"

#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <random>

#include "planner/build/node_writer.h"
#include "planner/transform/differentiate/checkpoints.h"
#include "runtime/session/array.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using enum Function;
using Doubles = std::vector<double>;
constexpr DType kReal = DType::kF64;

// A function in f64 of some random variables.
class DifferentiateTest : public testing::Test {
 protected:
  DifferentiateTest() { b_.set_origin(graph_.AddOrigin({"step"})); }

  Tensor Variable(const Dims& shape, double low = -2, double high = 2) {
    Tensor x = Input(shape, low, high);
    variables_.push_back(x.storage);
    return x;
  }
  Tensor New(const Dims& shape, DType dtype = kReal) {
    return b_.Temporary(dtype, shape);
  }
  Tensor Compute(const Dims& shape, const Pointwise& value) {
    return b_.Compute("", kReal, shape, value);
  }
  Tensor Map(Function function, std::vector<memplan::Input> inputs) {
    return b_.Apply(function, std::move(inputs), kReal);
  }
  // The places of each row's two largest.
  Tensor TopTwo(const Tensor& x, const Tensor& values) {
    Tensor places = New(values.shape, DType::kI64);
    b_.TopK(x, 1, true, values, places);
    return places;
  }

  // Of a random weighting of y: with the forward values kept, and with them
  // computed again.
  void ExpectFiniteDifferences(const Tensor& y) {
    const Tensor seed = Input(y.shape, -1, 1);
    const Derivative derivative = Differentiate(
        graph_, entry_.nodes, variables_, y.storage, seed.storage);
    entry_.outputs.push_back({"y", Read(y)});
    for (size_t i = 0; i < variables_.size(); ++i) {
      Tensor gradient = entry_.inputs[i].operand.tensor;
      gradient.storage = derivative.gradients.at(variables_[i]);
      entry_.outputs.push_back({"d" + std::to_string(i), Read(gradient)});
    }
    std::vector<const Node*> dropped;
    for (const Node& node : entry_.nodes) dropped.push_back(&node);
    dropped.pop_back();
    const TestPlan kept = PlanWith(derivative.nodes);
    const TestPlan repeated = PlanWith(
        RepeatDropped(graph_, entry_.nodes, dropped, derivative.nodes));
    const std::unique_ptr<Session> session = kept.Load();
    const std::vector<Doubles> results = Run(*session);
    EXPECT_EQ(Run(*repeated.Load()), results);

    constexpr double kStep = 1e-6;
    for (size_t i = 0; i < variables_.size(); ++i) {
      for (size_t j = 0; j < values_[i].size(); ++j) {
        const double middle = values_[i][j];
        const auto loss = [&](double step) {
          values_[i][j] = middle + step;
          const Doubles moved = Run(*session)[0];
          values_[i][j] = middle;
          return std::inner_product(moved.begin(), moved.end(),
                                    values_.back().begin(), 0.0);
        };
        const double slope = (loss(kStep) - loss(-kStep)) / (2 * kStep);
        ASSERT_NEAR(results[i + 1][j], slope, 1e-6 * (1 + std::abs(slope)))
            << "variable " << i << ", element " << j;
      }
    }
  }

  Graph graph_;
  EntryPoint entry_;
  NodeWriter b_{graph_, entry_.nodes};

 private:
  Tensor Input(const Dims& shape, double low, double high) {
    const std::string name = "x" + std::to_string(values_.size());
    Tensor x = graph_.AddTensor(name, kReal, shape);
    entry_.inputs.push_back({name, Write(x)});
    for (double& value : values_.emplace_back(ElementCount(shape)))
      value = low + (high - low) * static_cast<double>(random_()) * 0x1p-32;
    return x;
  }

  TestPlan PlanWith(const std::vector<Node>& backward) const {
    Graph graph = graph_;
    std::vector<Node>& nodes = graph.entry_points.emplace_back(entry_).nodes;
    nodes.insert(nodes.end(), backward.begin(), backward.end());
    return TestPlan(std::move(graph));
  }

  std::vector<Doubles> Run(Session& session) const {
    std::vector<Array> inputs;
    for (size_t i = 0; i < values_.size(); ++i) {
      const Dims& shape = entry_.inputs[i].operand.tensor.shape;
      inputs.push_back(
          ArrayOf(kReal, {shape.begin(), shape.end()}, values_[i]));
    }
    llvm::cantFail(session.SetInputs(inputs));
    EXPECT_TRUE(session.Run().ok());
    std::vector<Doubles> outputs;
    for (const auto& output : Must(session.ReadOutputs()))
      outputs.push_back(ElementsAs<double>(*output));
    return outputs;
  }

  std::mt19937 random_{7};
  std::vector<StorageId> variables_;
  std::vector<Doubles> values_;
};

TEST_F(DifferentiateTest, ElementwiseFunctions) {
  const Tensor x = Variable({6});
  const Tensor other = Variable({6});
  const Tensor positive = Variable({6}, 0.5, 2);
  std::vector<Tensor> parts;
  for (const Function f : {kNeg, kAbs, kSign, kRelu, kExp, kExpm1, kSin, kCos,
                           kTanh, kErf, kSigmoid, kSilu, kGelu, kGeluTanh}) {
    parts.push_back(Map(f, {x}));
  }
  for (const Function f : {kReciprocal, kSqrt, kRsqrt, kLog, kLog1p})
    parts.push_back(Map(f, {positive}));
  for (const Function f :
       {kAdd, kSub, kMul, kDiv, kPow, kMinimum, kMaximum, kLt}) {
    parts.push_back(Map(f, {positive, x}));
  }
  for (const Function f : {kMulAdd, kLerp, kClamp})
    parts.push_back(Map(f, {x, Map(kSub, {other, 2}), positive}));
  parts.push_back(Map(kLeakyRelu, {x, other}));
  parts.push_back(Map(kSub, {1, x}));
  parts.push_back(Map(kClamp, {x, -1, 0.5}));
  parts.push_back(Map(kSoftplus, {x, 2, 1}));
  parts.push_back(Map(kWhere, {Map(kLt, {x, 0}), other, positive}));
  const Tensor y = New({6 * std::ssize(parts)});
  b_.Concat(parts, 0, y);
  ExpectFiniteDifferences(y);
}

TEST_F(DifferentiateTest, ChainsWhoseGradientsAreLongerThanAChain) {
  const Tensor x = Variable({3, 4});
  const Tensor row = Variable({4});
  const Pointwise gate(kGeluTanh, {Pointwise(kMinimum, {x, 1})});
  const Pointwise up(kClamp, {Reverse(x, 1) * row, -1, 1});
  ExpectFiniteDifferences(Compute(
      {3, 4}, Pointwise(kSilu, {gate * (up + 1)}) / (2 + gate * gate) - row));
}

TEST_F(DifferentiateTest, ReductionsScansAndSoftmax) {
  const Tensor x = Variable({3, 2, 4});
  Tensor y = x;
  for (const Reduction reduction :
       {Reduction::kSum, Reduction::kMean, Reduction::kMax, Reduction::kMin,
        Reduction::kNorm2}) {
    const Tensor reduced = New({1, 2, 1});
    b_.Reduce(reduction, y, {0, 2}, reduced);
    y = Compute(x.shape, Pointwise(kSin, {y + reduced}));
  }
  b_.Scan(Reduction::kSum, y, 2, y);
  b_.Softmax(y, 0, y);
  b_.Softmax(y, 2, y, {.log = true});
  ExpectFiniteDifferences(y);
}

TEST_F(DifferentiateTest, ElementsThatTieShareAMaximum) {
  const Tensor y = New({3});
  b_.Reduce(Reduction::kMax, Repeated(Variable({3}), 1, {2}), {1}, y);
  ExpectFiniteDifferences(y);
}

TEST_F(DifferentiateTest, LayerNormsOverSeveralAxes) {
  const Tensor x = Variable({2, 3, 4});
  const Tensor y = New(x.shape);
  b_.Norm(x, y,
          {.axes = 2,
           .centered = true,
           .epsilon = 0.01,
           .weight = Variable({3, 4}),
           .bias = Variable({4})});
  ExpectFiniteDifferences(y);
}

TEST_F(DifferentiateTest, ARouterAndItsExperts) {
  const Tensor x = Variable({5, 3});
  const Tensor logits = New({5, 4});
  b_.Matmul(x, Variable({3, 4}), logits);
  const Tensor scores = Map(kSigmoid, {logits});
  // The bias only chooses, and so has no gradient.
  const Tensor choices =
      TopTwo(Map(kAdd, {scores, Variable({4})}), New({5, 2}));
  const Tensor weights = New({5, 2});
  b_.Gather(ElementsAt(scores, 1, choices), weights);
  // As on a rank that has only some of the experts.
  const Tensor own = b_.Apply(kSub, {choices, 1}, DType::kI64);
  const Tensor each = New({5, 2, 2});
  b_.RoutedMatmul(Unsqueeze(x, 1), Transpose(Variable({3, 2, 3}), 1, 2), own,
                  each, Variable({3, 2}));
  const Tensor y = New({5, 2});
  b_.Reduce(Reduction::kSum, Map(kMul, {each, Unsqueeze(weights, 2)}), {1}, y);
  ExpectFiniteDifferences(y);
}

TEST_F(DifferentiateTest, TopValuesAndScatters) {
  const Tensor x = Variable({3, 4});
  const Tensor values = New({3, 2});
  const Tensor places = TopTwo(x, values);
  const Tensor y = Map(kSin, {x});
  b_.Scatter(Map(kExp, {values}), ElementsAt(y, 1, places));
  b_.Scatter(values, ElementsAt(y, 1, places), {.accumulate = true});
  ExpectFiniteDifferences(y);
}

TEST_F(DifferentiateTest, PartsOfStorages) {
  const Tensor weight = Variable({4, 6});
  const Tensor x = Map(kTanh, {Variable({2, 3, 5})});
  const Tensor y = New({2, 3, 7});
  b_.Fill(y, 1);
  b_.Matmul(Slice(x, 2, 1, 4), Slice(weight, 1, 0, 4), Slice(y, 2, 0, 4));
  // It replaces one of the product's columns, and repeats along an axis.
  b_.Copy(Slice(Slice(x, 2, 0, 3), 1, 0, 1), Slice(y, 2, 3, 3));
  b_.Map(kMul, {Slice(y, 2, 0, 2), 3}, Slice(y, 2, 0, 2));
  const Tensor sum = Map(kAdd, {y, Select(Select(weight, 0, 1), 0, 2)});
  ExpectFiniteDifferences(Map(kMul, {sum, y}));
}

// As in latent attention, the heads share a part of their keys.
TEST_F(DifferentiateTest, AttentionOverParts) {
  const Tensor all = Map(kTanh, {Variable({1, 2, 3, 6})});
  const Tensor keys = New({1, 2, 3, 3});
  b_.Copy(Slice(all, 3, 0, 2), Slice(keys, 3, 0, 2));
  b_.Copy(Variable({3, 1}), Slice(keys, 3, 2, 1));
  const Tensor y = New({1, 2, 3, 2});
  b_.Attention(Slice(all, 3, 1, 3), keys, Slice(all, 3, 4, 2), y,
               {.causal = true});
  ExpectFiniteDifferences(y);
}

TEST_F(DifferentiateTest, RefusesAStepWithoutARule) {
  const Tensor y = Map(kAtan2, {Variable({2}), 1});
  EXPECT_THAT([&] { ExpectFiniteDifferences(y); },
              testing::ThrowsMessage<Refusal>(testing::HasSubstr("'step'")));
}

TEST_F(DifferentiateTest, RefusesToReadAnOverwrittenPart) {
  const Tensor y = Map(kSin, {Variable({4})});
  b_.Map(kExp, {Slice(y, 0, 0, 2)}, Slice(y, 0, 0, 2));
  EXPECT_THAT(
      [&] { ExpectFiniteDifferences(y); },
      testing::ThrowsMessage<Refusal>(testing::HasSubstr("overwritten")));
}

}  // namespace
}  // namespace memplan

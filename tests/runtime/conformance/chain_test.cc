// kChain, against the kElementwise and kCopy steps that it stands for.

#include <cmath>

#include "tests/runtime/conformance/harness.h"

namespace memplan::conformance {
namespace {

using enum fb::DType;

class Chain : public Conformance {
 protected:
  // Runs each link as a step with a result of its own, and returns the last.
  Tensor RunApart(const Attributes& chain, std::vector<Tensor> values,
                  const Dims& shape) {
    const size_t inputs = values.size();
    values.resize(inputs + chain.literals.size());
    for (const fb::Link& link : chain.links) {
      Attributes step{.function = link.function(), .compute = chain.compute};
      std::vector<Operand> operands;
      const uint8_t arguments[] = {link.a(), link.b(), link.c()};
      const size_t arity = link.cast() ? 1 : Arity(link.function());
      for (size_t slot = 0; slot < arity; ++slot) {
        const Tensor& value = values[arguments[slot]];
        if (value.present()) {
          operands.push_back(In(value));
          continue;
        }
        const fb::Literal& literal = chain.literals[arguments[slot] - inputs];
        step.literals.emplace_back(literal.integer(), literal.real(), slot);
      }
      values.push_back(Dense(link.dtype(), shape));
      operands.push_back(Out(values.back()));
      Run(link.cast() ? Op::kCopy : Op::kElementwise, step, operands);
    }
    return values.back();
  }

  // A type whose values `compute` holds, so that a cast reads them as they are.
  DType AnyHeldIn(DType compute) {
    if (OneIn(8)) return kBool;
    if (compute == kI64) return AnyInteger();
    if (OneIn(8)) return kI16;
    const DType dtype = AnyFloat();
    return dtype == kF64 ? compute : dtype;
  }

  Attributes AnyChain(DType compute, int64_t inputs, int64_t literals,
                      int64_t links) {
    Attributes chain{.compute = compute};
    for (int64_t i = 0; i < literals; ++i) {
      const int64_t value = Between(-1, 3);
      chain.literals.emplace_back(
          value, static_cast<double>(value) + (OneIn(2) ? 0.1 : 0), 0);
    }
    for (int64_t next = inputs + literals; std::ssize(chain.links) < links;) {
      const auto function = static_cast<Function>(
          Between(0, static_cast<int64_t>(Function::MAX)));
      if (!(compute == kI64 ? TakesIntegers(function)
                            : TakesFloats(function))) {
        continue;
      }
      const bool cast = OneIn(6);
      const size_t arity = cast ? 1 : Arity(function);
      // Each link takes the last, and arguments that it lacks hold rubbish.
      chain.links.emplace_back(
          function, cast, OneIn(2) ? compute : AnyHeldIn(compute),
          chain.links.empty() ? Between(0, inputs - 1) : next - 1,
          arity > 1 ? Between(0, next - 1) : 255,
          arity > 2 ? Between(0, next - 1) : 255);
      ++next;
    }
    return chain;
  }

  void ExpectSameBits(const Attributes& chain, const std::vector<Tensor>& xs,
                      const Tensor& y) {
    const Tensor expected = Dense(y.dtype, y.shape);
    Run(Op::kCopy, {}, {In(RunApart(chain, xs, y.shape)), Out(expected)});
    std::vector<Operand> operands;
    operands.reserve(xs.size() + 1);
    for (const Tensor& x : xs) operands.push_back(In(x));
    operands.push_back(Out(y));
    Run(Op::kChain, chain, operands);
    for (int64_t i = 0, count = y.count(); i < count; ++i) {
      const Exact actual = y.Get(i);
      const Exact wanted = expected.Get(i);
      if (std::isnan(actual) && std::isnan(wanted)) continue;
      ASSERT_EQ(actual, wanted) << "element " << i;
      ASSERT_EQ(std::signbit(actual), std::signbit(wanted)) << "element " << i;
    }
  }
};

TEST_P(Chain, GivesTheBitsOfSeparateSteps) {
  for (int trial = 0; trial < 300; ++trial) {
    SCOPED_TRACE(trial);
    const DType compute = std::array{kF32, kF32, kF64, kI64}[trial % 4];
    const bool longest = trial < 8;
    const Dims shape = longest ? Dims{2, 1100} : AnyShape(0, 3);
    std::vector<Tensor> xs(longest ? kMaxChainInputs : Between(1, 4));
    for (Tensor& x : xs) x = Input(AnyHeldIn(compute), shape, -4, 4);
    const Attributes chain = AnyChain(
        compute, std::ssize(xs), longest ? kMaxChainLiterals : Between(0, 2),
        longest ? kMaxChainLinks : Between(1, 3));
    ExpectSameBits(
        chain, xs,
        Output(OneIn(4) ? AnyNumber() : chain.links.back().dtype(), shape));
  }
}

// GPT-2's activation: x / 2 * (1 + tanh(c * (x + d * x^3))).
TEST_P(Chain, RunsAnActivationInPlaceOnEitherOperand) {
  using enum fb::Function;
  for (const DType dtype : {kF32, kBF16, kF16}) {
    for (const int place : {0, 1}) {
      Attributes chain{.literals = {{0, 0.5, 0},
                                    {3, 3, 0},
                                    {0, 0.044715, 0},
                                    {0, 0.7978845608, 0},
                                    {1, 1, 0}}};
      chain.links = {
          {kPow, false, dtype, 0, 3, 0},   {kMul, false, dtype, 7, 4, 0},
          {kAdd, false, dtype, 0, 8, 0},   {kMul, false, dtype, 9, 5, 0},
          {kTanh, false, dtype, 10, 0, 0}, {kAdd, false, dtype, 11, 6, 0},
          {kMul, false, dtype, 1, 2, 0},   {kMul, false, dtype, 13, 12, 0}};
      const auto operand = [&] {
        const Dims shape = {3, 1500};
        return place == 0 ? Randomised(Dense(dtype, shape))
                          : Filled(dtype, shape);
      };
      const std::vector xs = {operand(), operand()};
      ExpectSameBits(chain, xs, xs[place]);
    }
  }
}

TEST_P(Chain, RoundsEachLinkAndCastsInPlace) {
  Attributes chain{.literals = {{1, 1, 0}}};
  chain.links = {{Function::kAdd, false, kBF16, 0, 1, 0},
                 {Function::kNeg, true, kF32, 2, 0, 0},
                 {Function::kAdd, false, kF32, 3, 1, 0}};
  const Tensor x = Vector(kI32, {256, 258, -1});
  Tensor y = x;
  y.dtype = kF32;
  Run(Op::kChain, chain, {In(x), Out(y)});
  EXPECT_TRUE(Holds(y, {257, 261, 1}));
}

INSTANTIATE_TEST_SUITE_P(, Chain, testing::ValuesIn(Devices()),
                         [](const auto& test) { return test.param->name(); });

}  // namespace
}  // namespace memplan::conformance

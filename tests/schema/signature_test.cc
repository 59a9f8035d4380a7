#include <gtest/gtest.h>

#include <functional>
#include <vector>

#include "schema/ops/primitives.h"

namespace memplan {
namespace {

using enum fb::DType;
using fb::Access::kRead;
using fb::Access::kUpdate;
using fb::Access::kWrite;

struct Described {
  Access access = Access::kAbsent;
  std::vector<int64_t> shape;
  DType dtype = kF32;
  // If empty, they leave gaps.
  std::vector<int64_t> strides;
};

struct SignedStep {
  Op op;
  fb::AttributesT attributes;
  std::vector<Described> operands;
};

bool IsAccepted(const SignedStep& step) {
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(fb::Attributes::Pack(builder, &step.attributes));
  constexpr int64_t kStrides[] = {1000, 100, 10, 1};
  std::vector<OperandLayout> layouts;
  layouts.reserve(step.operands.size());
  for (const auto& [access, shape, dtype, strides] : step.operands) {
    const auto all =
        strides.empty() ? std::span<const int64_t>(kStrides) : strides;
    layouts.push_back({{dtype, shape, all.last(shape.size())}, access});
  }
  return !SignatureFault(
      step.op,
      *flatbuffers::GetRoot<fb::Attributes>(builder.GetBufferPointer()),
      layouts);
}

using Damage = std::function<void(SignedStep&)>;

// Beyond `damages`, it tries each operand with another shape, type and access.
void ExpectOnlyIntactAccepted(const SignedStep& step,
                              std::vector<Damage> damages) {
  EXPECT_TRUE(IsAccepted(step));
  damages.emplace_back([](SignedStep& s) { s.operands.pop_back(); });
  damages.emplace_back([](SignedStep& s) { s.operands.clear(); });
  for (size_t i = 0; i < step.operands.size(); ++i) {
    damages.emplace_back([i](SignedStep& s) { ++s.operands[i].shape[0]; });
    damages.emplace_back(
        [i](SignedStep& s) { s.operands[i].shape.pop_back(); });
    damages.emplace_back(
        [i](SignedStep& s) { s.operands[i].dtype = kComplex64; });
    damages.emplace_back([i](SignedStep& s) {
      Access& access = s.operands[i].access;
      access = access == kUpdate ? kWrite : kUpdate;
    });
  }
  for (size_t i = 0; i < damages.size(); ++i) {
    SignedStep damaged = step;
    damages[i](damaged);
    EXPECT_FALSE(IsAccepted(damaged)) << "damage " << i;
  }
}

Damage Without(size_t operand) {
  return [operand](SignedStep& s) { s.operands[operand] = {}; };
}

TEST(SignatureTest, ChecksEveryLinkOfAChain) {
  using enum fb::Function;
  SignedStep step{
      Op::kChain, {}, {{kRead, {2, 3}}, {kRead, {2, 3}}, {kWrite, {2, 3}}}};
  step.attributes.literals.resize(1);
  step.attributes.links = {{kExp, false, kF16, 2, 255, 255},
                           {kWhere, false, kF32, 0, 1, 3}};
  const auto last = [](fb::Link link) -> Damage {
    return [link](SignedStep& s) { s.attributes.links.back() = link; };
  };
  ExpectOnlyIntactAccepted(
      step,
      {last({kWhere, false, kF32, 4, 1, 3}),
       last({kWhere, false, kF32, 0, 4, 3}),
       last({kWhere, false, kF32, 0, 1, 4}), last({kNeg, true, kF32, 4, 0, 0}),
       last({kBitwiseAnd, false, kF32, 0, 1, 0}),
       last({static_cast<Function>(200), false, kF32, 0, 0, 0}),
       last({kNeg, false, kComplex64, 0, 0, 0}),
       last({kNeg, true, static_cast<DType>(200), 0, 0, 0}), Without(0),
       [](SignedStep& s) { s.attributes.compute = kI64; },
       [](SignedStep& s) { s.attributes.compute = kF16; },
       [](SignedStep& s) { s.attributes.links.clear(); },
       [](SignedStep& s) {
         s.attributes.links.resize(kMaxChainLinks + 1,
                                   {kNeg, false, kF32, 0, 0, 0});
       },
       [](SignedStep& s) {
         s.attributes.literals.resize(kMaxChainLiterals + 1);
       },
       [](SignedStep& s) {
         s.operands.insert(s.operands.begin(), kMaxChainInputs - 1,
                           {kRead, {2, 3}});
       }});
}

// With a packed weight, an activation and a bias.
SignedStep FusedMatmul() {
  return {Op::kMatmul,
          {.links = {{Function::kRelu, false, kF32, 0, 0, 0}}, .packed = true},
          {{kRead, {2, 3, 6}, kBF16},
           {kRead, {2, 6, 5}, kBF16, {0, 1, 6}},
           {kRead, {2, 3, 5}},
           {kWrite, {2, 3, 5}}}};
}

SignedStep FusedConv() {
  return {Op::kConv,
          {.strides = {1},
           .pads_before = {0},
           .pads_after = {0},
           .dilations = {1},
           .groups = 2,
           .links = {{Function::kRelu, false, kF32, 0, 0, 0}},
           .packed = true},
          {{kRead, {1, 4, 7}, kBF16},
           {kRead, {6, 2, 3}, kBF16, {6, 1, 2}},
           {kRead, {6}},
           {kWrite, {1, 6, 5}}}};
}

Damage WeightStrides(const std::vector<int64_t>& strides) {
  return [strides](SignedStep& s) { s.operands[1].strides = strides; };
}

TEST(SignatureTest, ChecksAProductsAddendAndActivation) {
  for (SignedStep step : {FusedMatmul(), FusedConv()}) {
    step.attributes.packed = false;
    EXPECT_TRUE(IsAccepted(step));
    step.operands.push_back({kRead, step.operands[3].shape});
    EXPECT_TRUE(IsAccepted(step));
    const Damage damages[] = {
        Without(4), [](SignedStep& s) { ++s.operands[4].shape[1]; },
        [](SignedStep& s) { s.operands[4].shape.pop_back(); },
        [](SignedStep& s) { s.operands[4].dtype = kF16; },
        [](SignedStep& s) { s.operands[4].access = kUpdate; },
        [](SignedStep& s) { s.operands.push_back(s.operands[4]); },
        [](SignedStep& s) { s.operands[2].dtype = kF64; },
        [](SignedStep& s) { s.operands[0].dtype = s.operands[1].dtype = kI8; },
        [](SignedStep& s) { s.operands[3].dtype = s.operands[4].dtype = kF64; },
        [](SignedStep& s) { s.attributes.compute = kF64; },
        // The addend is no value of the activation's.
        [](SignedStep& s) {
          s.attributes.links = {{Function::kAdd, false, kF32, 0, 1, 0}};
        },
        [](SignedStep& s) {
          s.attributes.links.resize(kMaxChainLinks + 1, s.attributes.links[0]);
        },
        [](SignedStep& s) {
          s.attributes.literals.resize(kMaxChainLiterals + 1);
        }};
    for (const Damage& damage : damages) {
      SignedStep damaged = step;
      damage(damaged);
      EXPECT_FALSE(IsAccepted(damaged)) << "damage " << &damage - damages;
    }
  }
}

// A kernel reads every word of the panels, so the view must cover them all.
TEST(SignatureTest, APackedMatrixIsDenseWholeWordsAndShared) {
  const auto depth = [](int64_t k) -> Damage {
    return [k](SignedStep& s) {
      s.operands[0].shape[2] = k;
      s.operands[1] = {kRead, {2, k, 5}, kBF16, {0, 1, k}};
    };
  };
  ExpectOnlyIntactAccepted(FusedMatmul(),
                           {WeightStrides({30, 1, 6}), WeightStrides({0, 5, 1}),
                            WeightStrides({0, 1, 8}), WeightStrides({0, 0, 6}),
                            WeightStrides({0, 1, 0}), WeightStrides({0, -1, 6}),
                            WeightStrides({0, 1, -6}), depth(5), depth(0)});
}

TEST(SignatureTest, APackedFilterIsDenseWithItsOutputsOutermost) {
  ExpectOnlyIntactAccepted(FusedConv(),
                           {WeightStrides({1, 6, 12}), WeightStrides({8, 1, 2}),
                            WeightStrides({6, 1, 1}), WeightStrides({6, 0, 2}),
                            WeightStrides({6, 3, -1})});

  SignedStep transposed = FusedConv();
  transposed.attributes.transposed = true;
  transposed.attributes.groups = 1;
  transposed.operands[0].shape[2] = 3;
  transposed.operands[1] = {kRead, {4, 6, 3}, kBF16, {1, 12, 4}};
  ExpectOnlyIntactAccepted(transposed,
                           {WeightStrides({18, 3, 1}), [](SignedStep& s) {
                              s.attributes.groups = 2;
                              s.operands[1].shape[1] = 3;
                            }});
}

TEST(SignatureTest, BatchNormUpdatesItsStatisticsOnlyInTraining) {
  for (const bool training : {false, true}) {
    for (const Access access : fb::EnumValuesAccess()) {
      const SignedStep step{Op::kBatchNorm,
                            {.training = training},
                            {{kRead, {2, 3}},
                             {},
                             {},
                             {access, {3}},
                             {access, {3}},
                             {kWrite, {2, 3}},
                             {},
                             {}}};
      EXPECT_EQ(IsAccepted(step),
                training ? access == kUpdate || access == Access::kAbsent
                         : access == kRead)
          << training << ' ' << fb::EnumNameAccess(access);
    }
  }
}

TEST(SignatureTest, VariadicOperandsComeInTheirOrderAndNumber) {
  const Described in{kRead, {1}, kBool};
  const Described out{kWrite, {1}, kBool};
  EXPECT_TRUE(IsAccepted({Op::kExchange, {.peers = {1, 1, 1}}, {in, in, out}}));
  EXPECT_TRUE(IsAccepted({Op::kExchange, {.peers = {1}}, {out}}));
  EXPECT_FALSE(IsAccepted({Op::kExchange, {.peers = {1, 1}}, {out, in}}));
  EXPECT_TRUE(IsAccepted({Op::kIf, {}, {}}));
  EXPECT_TRUE(IsAccepted({Op::kIf, {}, {in}}));
  EXPECT_FALSE(IsAccepted({Op::kIf, {}, {in, in}}));
  EXPECT_FALSE(IsAccepted({Op::kEnd, {}, {in}}));
  // A gather needs an index.
  EXPECT_FALSE(IsAccepted({Op::kGather, {}, {in, out}}));
  EXPECT_FALSE(IsAccepted({static_cast<Op>(200), {}, {in, out}}));
}

TEST(SignatureTest, RowsSayWhatRunsInPlace) {
  EXPECT_TRUE(IsInPlaceSafe(Op::kMatmul, MatmulOp::kBias));
  EXPECT_FALSE(IsInPlaceSafe(Op::kMatmul, MatmulOp::kA));
  EXPECT_TRUE(IsInPlaceSafe(Op::kConv, ProductOp::kAddend));
  EXPECT_FALSE(IsInPlaceSafe(Op::kConv, ConvOp::kX));
  EXPECT_TRUE(IsInPlaceSafe(Op::kChain, kMaxChainInputs - 1));
  EXPECT_FALSE(IsInPlaceSafe(Op::kGather, GatherOp::kIndices + 1));
  EXPECT_FALSE(IsInPlaceSafe(Op::kAllGather, CollectiveOp::kX));
  EXPECT_FALSE(IsInPlaceSafe(Op::kOpaque, 0));
}

SignedStep IntegerConvStep() {
  SignedStep step = FusedConv();
  step.op = Op::kIntegerConv;
  step.attributes.links.clear();
  step.attributes.packed = false;
  step.operands = {{kRead, {1, 4, 7}, kI8}, {kRead, {6, 2, 3}, kI8},
                   {kRead, {6}, kI32},      {kWrite, {1, 6, 5}, kI8},
                   {kRead, {6}, kI32},      {kRead, {6}, kI8},
                   {kRead, {6}, kI8}};
  return step;
}

Damage Retyped(size_t operand, DType dtype) {
  return [=](SignedStep& s) { s.operands[operand].dtype = dtype; };
}

TEST(SignatureTest, ChecksIntegerConv) {
  ExpectOnlyIntactAccepted(
      IntegerConvStep(),
      {Without(4), Without(5), Retyped(0, kI32), Retyped(1, kU8),
       Retyped(1, kI4x2), Retyped(2, kI64), Retyped(3, kI32), Retyped(3, kF16),
       Retyped(5, kI32), [](SignedStep& s) { s.attributes.packed = true; },
       [](SignedStep& s) { s.attributes.input_offset = 1 << 15; },
       [](SignedStep& s) { s.attributes.padding = INT32_MIN; },
       [](SignedStep& s) { s.attributes.zero_point = 1 << 15; },
       [](SignedStep& s) { s.attributes.rounding = fb::Rounding{3}; },
       [](SignedStep& s) { s.attributes.links.resize(1); },
       [](SignedStep& s) {
         std::swap(s.attributes.lowest, s.attributes.highest);
       }});

  SignedStep halved = IntegerConvStep();
  halved.operands[1] = {kRead, {6, 1, 3}, kI4x2};
  ExpectOnlyIntactAccepted(halved, {Retyped(1, kI8), [](SignedStep& s) {
                                      s.attributes.transposed = true;
                                    }});
}

TEST(SignatureTest, ChecksRescale) {
  const Described in{kRead, {2, 3}, kI8};
  ExpectOnlyIntactAccepted(
      {Op::kRescale,
       {.function = Function::kSub, .scalings = {{}, {}, {}}, .headroom = 30},
       {in, in, {kWrite, {2, 3}, kI32}}},
      {Without(0), Without(1), Retyped(0, kI64), Retyped(2, kF32),
       [](SignedStep& s) { s.attributes.function = Function::kDiv; },
       [](SignedStep& s) { s.attributes.headroom = 31; },
       [](SignedStep& s) { s.attributes.scalings.pop_back(); },
       [](SignedStep& s) { s.attributes.scalings[1] = {0, 0, 1 << 15}; }});
}

TEST(SignatureTest, ATableHasAnEntryForEveryByte) {
  for (const auto& [op, words] :
       {std::pair(Op::kLookup, 128), {Op::kIntegerSoftmax, 256}}) {
    ExpectOnlyIntactAccepted(
        {op,
         {.entries = std::vector<uint32_t>(words)},
         {{kRead, {2, 3}, kU8}, {kWrite, {2, 3}, kI16}}},
        {Retyped(0, kI16), Retyped(1, kI32),
         [](SignedStep& s) { s.attributes.entries.pop_back(); },
         [](SignedStep& s) { s.attributes.entries.clear(); }});
  }
}

TEST(SignatureTest, APoolOfIntegersHasNoIndices) {
  SignedStep step{Op::kPool,
                  {.window = {2},
                   .strides = {2},
                   .pads_before = {0},
                   .pads_after = {0},
                   .dilations = {1}},
                  {{kRead, {1, 2, 6}, kI8}, {kWrite, {1, 2, 3}, kI8}, {}}};
  EXPECT_TRUE(IsAccepted(step));
  step.operands[2] = {kWrite, {1, 2, 3}, kI64};
  EXPECT_FALSE(IsAccepted(step));
}

TEST(SignatureTest, ChecksRoutedProducts) {
  const Described x{kRead, {2, 3, 4}};
  const Described choices{kRead, {2, 3}, kI64};
  const Damage mixed = [](SignedStep& s) { s.operands[0].dtype = kBF16; };
  ExpectOnlyIntactAccepted(
      {Op::kRoutedMatmul,
       {},
       {x, {kRead, {6, 4, 5}}, choices, {kRead, {6, 5}}, {kWrite, {2, 3, 5}}}},
      {Without(2), mixed, [](SignedStep& s) { s.operands[2].dtype = kI32; }});

  SignedStep backward{Op::kRoutedMatmulBackward,
                      {},
                      {{kRead, {2, 3, 5}}, x, choices, {kWrite, {6, 4, 5}}}};
  EXPECT_TRUE(IsAccepted(backward));
  ++backward.operands[3].shape[1];
  EXPECT_FALSE(IsAccepted(backward));
}

TEST(SignatureTest, ChecksSoftmaxBackward) {
  ExpectOnlyIntactAccepted(
      {Op::kSoftmaxBackward,
       {},
       {{kRead, {2, 3}}, {kRead, {2, 3}}, {kWrite, {2, 3}}}},
      {Without(1), [](SignedStep& s) {
         for (Described& operand : s.operands) operand.shape.clear();
       }});
}

TEST(SignatureTest, ChecksNormBackward) {
  ExpectOnlyIntactAccepted(
      {Op::kNormBackward,
       {.axes = 1, .centered = true},
       {{kRead, {2, 3}},
        {kRead, {2, 3}},
        {kRead, {2, 3}},
        {kRead, {2}},
        {kRead, {2}},
        {kWrite, {2, 3}}}},
      {Without(3), Without(4),
       [](SignedStep& s) { s.attributes.centered = false; },
       [](SignedStep& s) { s.attributes.axes = 3; }});
}

TEST(SignatureTest, ChecksPoolBackward) {
  ExpectOnlyIntactAccepted(
      {Op::kPoolBackward,
       {.pooling = Pooling::kAverage,
        .window = {2},
        .strides = {2},
        .pads_before = {0},
        .pads_after = {0},
        .dilations = {1}},
       {{kRead, {1, 2, 3}}, {kWrite, {1, 2, 6}}}},
      {[](SignedStep& s) { s.attributes.pooling = Pooling::kMax; },
       [](SignedStep& s) { s.attributes.strides = {0}; },
       [](SignedStep& s) { s.attributes.window.clear(); },
       [](SignedStep& s) { s.operands[0].shape[2] = 6; }});
}

TEST(SignatureTest, ChecksLinearAttention) {
  ExpectOnlyIntactAccepted({Op::kLinearAttention,
                            {},
                            {{kRead, {1, 2, 3, 6}},
                             {kRead, {1, 2, 3, 6}},
                             {kRead, {1, 4, 3, 7}},
                             {kRead, {1, 4, 3}},
                             {kRead, {1, 4, 3}},
                             {kWrite, {1, 4, 3, 7}},
                             {kUpdate, {1, 4, 6, 7}}}},
                           {Without(3), Without(6),
                            [](SignedStep& s) { s.operands[6].dtype = kI64; },
                            [](SignedStep& s) {
                              s.operands[0].shape[3] = s.operands[1].shape[3] =
                                  513;
                              s.operands[6].shape[2] = 513;
                            }});
}

TEST(SignatureTest, ChecksAttentionBackward) {
  ExpectOnlyIntactAccepted({Op::kAttentionBackward,
                            {},
                            {{kRead, {1, 4, 3, 7}},
                             {kRead, {1, 4, 3, 6}},
                             {kRead, {1, 2, 5, 6}},
                             {kRead, {1, 2, 5, 7}},
                             {kRead, {1, 4, 3, 5}, kBool},
                             {kRead, {1, 4, 3, 7}},
                             {kRead, {1, 4, 3}},
                             {kWrite, {1, 4, 3, 6}},
                             {kWrite, {1, 2, 5, 6}},
                             {kWrite, {1, 2, 5, 7}}}},
                           {Without(5), Without(6), Without(9),
                            [](SignedStep& s) { s.operands[6].dtype = kF16; }});
}

}  // namespace
}  // namespace memplan

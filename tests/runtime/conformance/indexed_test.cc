// kGather and kScatter.

#include "tests/runtime/conformance/harness.h"

namespace memplan::conformance {
namespace {

using enum fb::DType;

TEST_P(Conformance, GatherAndAccumulatingScatterMirrorEachOther) {
  for (int trial = 0; trial < 100; ++trial) {
    const Dims shape = trial == 0 ? Dims{9, 2000} : AnyShape(0, 3);
    const bool wraps = OneIn(2);
    Dims extents(trial == 0 ? 1 : Between(1, 3));
    std::vector<Operand> operands(1);
    for (int64_t& extent : extents) {
      extent = Between(1, 3);
      const auto high = static_cast<double>(extent);
      operands.push_back(In(
          Input(OneIn(2) ? kI32 : kI64, shape, wraps ? -high : 0, high - 1)));
    }
    Dims targets(Count(shape));
    for (int64_t i = 0; i < Count(shape); ++i) {
      Dims place = extents;
      for (size_t k = 0; k < place.size(); ++k) {
        place[k] += static_cast<int64_t>(operands[1 + k].tensor.Get(i));
        place[k] %= extents[k];
      }
      targets[i] = i * Count(extents) + Ravel(place, extents);
    }
    const Tensor table = Filled(AnyNumber(), Concat(shape, extents));
    const Tensor y = Output(table.dtype, shape);
    Values entries = table.ToValues();
    SCOPED_TRACE(trial);

    operands.front() = In(table);
    operands.push_back(Out(y));
    Run(Op::kGather, {.wrap_negative = wraps}, operands);
    std::vector<Exact> expected;
    for (const int64_t target : targets) expected.push_back(entries[target]);
    ASSERT_TRUE(Holds(y, expected));

    const Tensor values = Input(table.dtype, shape);
    const bool adds = OneIn(2);
    operands.front() = In(values);
    operands.back() = InOut(table);
    Run(Op::kScatter, {.wrap_negative = wraps, .accumulate = adds}, operands);
    for (int64_t i = 0; i < Count(shape); ++i) {
      double& entry = entries[targets[i]];
      entry = (adds ? entry : 0) + static_cast<double>(values.Get(i));
    }
    ASSERT_TRUE(IsClose(table, entries, table.dtype));
  }
}

// A [rows, features] table as the operand that `ids` index.
Tensor AsEmbedding(const Tensor& table, const Tensor& ids) {
  return table.Transposed(0, 1).Expanded(0, ids.shape[0]);
}

TEST_P(Conformance, EmbeddingsGatherAndSumWholeRows) {
  const Tensor table = Dense(kF32, {3, 2}, {1, 2, 3, 4, 5, 6});
  const Tensor ids = Vector(kI64, {2, 0, 2}).Expanded(1, 2);
  const Tensor y = Dense(kF32, {3, 2});
  Run(Op::kGather, {}, {In(AsEmbedding(table, ids)), In(ids), Out(y)});
  EXPECT_TRUE(Holds(y, {5, 6, 1, 2, 5, 6}));
  Run(Op::kScatter, {.accumulate = true},
      {In(y), In(ids), InOut(AsEmbedding(table, ids))});
  EXPECT_TRUE(Holds(table, {2, 4, 3, 4, 15, 18}));
}

TEST_P(Conformance, ScatterCountsEveryValueForOneElement) {
  const Tensor counts = Vector(kI32, {0, 0});
  const Tensor ones = Dense(kI32, {}, {1}).Expanded(0, 50000);
  Run(Op::kScatter, {.accumulate = true},
      {In(ones), In(ones), InOut(counts.Expanded(0, 50000))});
  EXPECT_TRUE(Holds(counts, {0, 50000}));
}

TEST_P(Conformance, BadIndicesFailTheRun) {
  struct Case {
    int64_t extent;
    Exact index;
    bool wraps;
  };
  const Case cases[] = {{3, 3, true},         {3, -1, false},
                        {3, -4, true},        {3, INT64_MIN, true},
                        {3, INT64_MAX, true}, {3, 1LL << 32, false},
                        {0, 0, true}};
  for (const auto& [extent, index, wraps] : cases) {
    const Tensor table = Filled(kF32, {2, extent});
    const Tensor indices = Vector(kI64, {0, index});
    const Tensor values = Vector(kF32, {1, 2});
    EXPECT_EQ(TryRun(Op::kGather, {.wrap_negative = wraps},
                     {In(table), In(indices), Out(values)}),
              Code::kIndexOutOfRange);
    EXPECT_EQ(TryRun(Op::kScatter, {.wrap_negative = wraps},
                     {In(values), In(indices), InOut(table)}),
              Code::kIndexOutOfRange);
  }
}

}  // namespace
}  // namespace memplan::conformance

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

TEST_P(Conformance, CacheWriteMovesOnlyTheTokensThatItKeeps) {
  for (int trial = 0; trial < 60; ++trial) {
    SCOPED_TRACE(trial);
    const Dims rows = AnyShape(3, 3);
    const int64_t tokens = rows[2];
    const int64_t slot_count = tokens + Between(1, 3);
    const Tensor keeps = Input(kBool, {rows[0], tokens});
    const Tensor slots = Output(kI64, keeps.shape);
    const int64_t shift = Between(0, slot_count);
    for (int64_t i = 0; i < slots.count(); ++i) {
      slots.Set(i, keeps.Get(i) != 0 ? (i + shift) % slot_count : -7);
    }
    std::vector<Tensor> fresh;
    std::vector<Tensor> caches;
    std::vector<Values> expected;
    for (int which = 0; which < 2; ++which) {
      const int64_t width = OneIn(3) ? 24 : AnyExtent();
      const Tensor& x =
          fresh.emplace_back(Input(AnyNumber(), Concat(rows, {width})));
      caches.push_back(Filled(x.dtype, {rows[0], rows[1], slot_count, width}));
      Values& cache = expected.emplace_back(caches.back().ToValues());
      for (int64_t i = 0; i < x.count(); ++i) {
        const int64_t matrix = i / width / tokens;
        const int64_t token = matrix / rows[1] * tokens + i / width % tokens;
        if (keeps.Get(token) == 0) continue;
        const auto slot = static_cast<int64_t>(slots.Get(token));
        cache[(matrix * slot_count + slot) * width + i % width] =
            static_cast<double>(x.Get(i));
      }
    }
    if (trial % 2 == 0) {
      Run(Op::kCacheWrite, {},
          {In(fresh[0]), In(fresh[1]), In(slots), In(keeps), InOut(caches[0]),
           InOut(caches[1])});
    } else {
      for (const int i : {0, 1}) {
        Run(Op::kCacheWrite, {},
            {In(fresh[i]), In({}), In(slots), In(keeps), InOut(caches[i]),
             InOut({})});
      }
    }
    EXPECT_EQ(caches[0].ToValues(), expected[0]);
    EXPECT_EQ(caches[1].ToValues(), expected[1]);
  }
}

TEST_P(Conformance, CacheWriteRefusesASlotOutOfRange) {
  const Tensor x = Filled(kF32, {1, 1, 1, 2});
  for (const Exact slot : {-1, 3}) {
    EXPECT_EQ(TryRun(Op::kCacheWrite, {},
                     {In(x), In(x), In(Dense(kI64, {1, 1}, {slot})),
                      In(Dense(kBool, {1, 1}, {1})),
                      InOut(Filled(kF32, {1, 1, 3, 2})),
                      InOut(Filled(kF32, {1, 1, 3, 2}))}),
              Code::kIndexOutOfRange);
  }
}

}  // namespace
}  // namespace memplan::conformance

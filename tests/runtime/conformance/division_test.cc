// Sizes, layouts and addresses at which a parallel kernel divides its work, or
// reaches its elements, in another way.

#include <algorithm>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "tests/runtime/conformance/harness.h"

namespace memplan::conformance {
namespace {

using enum fb::DType;

// The same elements, one place later in their storage.
Tensor Misaligned(Tensor tensor) {
  if (!tensor.present()) return tensor;
  tensor.storage = std::make_shared<std::vector<uint8_t>>(*tensor.storage);
  tensor.storage->insert(tensor.storage->begin(), ElementBytes(tensor.dtype),
                         0);
  ++tensor.offset;
  return tensor;
}

TEST_P(Conformance, AlignmentChangesNoBitOfAResult) {
  for (const DType dtype : {kF32, kF16, kBF16}) {
    const Tensor x = Randomised(Dense(dtype, {3, 520}));
    const Tensor row = Randomised(Dense(dtype, {520}), 1, 2);
    const Tensor rows = row.Expanded(0, 3);
    const Tensor columns = Randomised(Dense(dtype, {3})).Expanded(1, 520);
    const Operand none = In({});
    const auto check = [&](Op op, const Attributes& attributes,
                           std::vector<Operand> operands, size_t result) {
      std::vector<Operand> moved = operands;
      for (Operand& each : moved) each.tensor = Misaligned(each.tensor);
      Run(op, attributes, operands);
      Run(op, attributes, moved);
      EXPECT_EQ(operands[result].tensor.ToValues(),
                moved[result].tensor.ToValues())
          << OpName(op) << " " << DTypeName(dtype);
    };
    const auto y = [&] { return Out(Dense(dtype, x.shape)); };
    check(Op::kCopy, {}, {In(rows), y()}, 1);
    check(Op::kCopy, {}, {In(Randomised(Dense(kF32, x.shape))), y()}, 1);
    check(Op::kFill, {.literals = {{0, 1.5, 0}}}, {y()}, 0);
    check(Op::kElementwise, {.function = Function::kMulAdd},
          {In(x), In(rows), In(columns), y()}, 3);
    check(Op::kReduce, {.reduction = Reduction::kMean},
          {In(x), Out(Dense(kF32, {3}))}, 1);
    check(Op::kSoftmax, {}, {In(x), y()}, 1);
    check(Op::kNorm, {.centered = true},
          {In(x), In(rows), In(rows), y(), none, none}, 3);
    check(Op::kBatchNorm, {},
          {In(x), In(row), In(row), In(row), In(row), y(), none, none}, 5);
  }
}

TEST_P(Conformance, CopyMovesChannelsLastAndBack) {
  for (const DType dtype : {kF32, kBF16}) {
    const Tensor x = Randomised(Dense(kBF16, {3, 21, 37}));
    const Tensor last = Dense(dtype, {3, 37, 21}).Transposed(1, 2);
    const Tensor back = Dense(kBF16, x.shape);
    Run(Op::kCopy, {}, {In(x), Out(last)});
    Run(Op::kCopy, {}, {In(last), Out(back)});
    EXPECT_EQ(last.ToValues(), x.ToValues());
    EXPECT_EQ(back.ToValues(), x.ToValues());
  }
}

TEST_P(Conformance, LinesOfEveryLengthStayApart) {
  constexpr int64_t kLines = 11;
  for (int64_t length = 3; length < 3000; length = length * 2 - 1) {
    SCOPED_TRACE(length);
    const Tensor x = Filled(kI32, {kLines, length}, -99, 99);
    // Two reduced axes that cannot be walked as one.
    const Tensor twice = x.Expanded(1, 2).Transposed(1, 2);
    const Tensor sums = Output(kI64, {kLines});
    const Tensor places = Output(kI64, {kLines});
    const Tensor running = Output(kI64, x.shape);
    Run(Op::kReduce, {.reduction = Reduction::kSum}, {In(x), Out(sums)});
    Run(Op::kReduce, {.reduction = Reduction::kArgMax, .axes = 2},
        {In(twice), Out(places)});
    Run(Op::kScan, {.reduction = Reduction::kSum}, {In(x), Out(running)});

    Values expected = x.ToValues();
    for (int64_t i = 0; i < kLines; ++i) {
      const auto line = std::span(expected).subspan(i * length, length);
      EXPECT_EQ(places.Get(i),
                2 * (std::ranges::max_element(line) - line.begin()));
      std::partial_sum(line.begin(), line.end(), line.begin());
      EXPECT_EQ(sums.Get(i), line.back());
    }
    EXPECT_EQ(running.ToValues(), expected);
  }
}

TEST_P(Conformance, ScatterAddsEveryValueThatMeetsAnother) {
  // The table is [groups, entries, features], and each of `rivals` rows of
  // values goes to an entry of its group.
  struct Case {
    int64_t groups;
    int64_t rivals;
    int64_t entries;
    int64_t features;
    int64_t entry_stride;
  };
  const Case cases[] = {{1, 70, 9, 136, 136},
                        {3, 45, 4, 1, 1},
                        {2, 33, 5, 6, 6},
                        {2, 40, 5, 6, 2}};  // Whose entries overlap.
  for (const auto& [groups, rivals, entries, features, entry_stride] : cases) {
    const Dims shape = {groups, rivals, features};
    const Tensor table =
        Randomised(Strided(kI32, Concat(shape, {entries}),
                           {entries * features, 0, 1, entry_stride}));
    const Tensor ids =
        Filled(kI64, {groups, rivals}, 0, static_cast<double>(entries - 1))
            .Expanded(2, features);
    const Tensor values = Randomised(Dense(kI32, shape), 1, 99);
    Tensor expected = table;
    expected.storage = std::make_shared<std::vector<uint8_t>>(*table.storage);
    for (int64_t i = 0; i < values.count(); ++i) {
      const int64_t target = i * entries + static_cast<int64_t>(ids.Get(i));
      expected.Set(target, expected.Get(target) + values.Get(i));
    }
    Run(Op::kScatter, {.accumulate = true},
        {In(values), In(ids), InOut(table)});
    EXPECT_EQ(*table.storage, *expected.storage) << rivals;
  }
}

TEST_P(Conformance, ScatteredRowsReturnByGather) {
  constexpr int64_t kRows = 50;
  constexpr int64_t kFeatures = 264;
  const Tensor table = Randomised(Strided(kBF16, {kRows, kFeatures, 8, 8},
                                          {0, 1, 8 * kFeatures, kFeatures}));
  const Tensor major = Dense(kI32, {kRows});
  const Tensor minor = Dense(kI64, {kRows});
  for (int64_t i = 0; i < kRows; ++i) {
    major.Set(i, i % 8);
    const int64_t group = i / 8;
    minor.Set(i, group);
  }
  const Operand first = In(major.Expanded(1, kFeatures));
  const Operand second = In(minor.Expanded(1, kFeatures));
  const Tensor values = Randomised(Dense(kBF16, {kRows, kFeatures}));
  const Tensor y = Dense(kBF16, values.shape);
  Run(Op::kScatter, {}, {In(values), first, second, InOut(table)});
  Run(Op::kGather, {}, {In(table), first, second, Out(y)});
  EXPECT_EQ(y.ToValues(), values.ToValues());
}

}  // namespace
}  // namespace memplan::conformance

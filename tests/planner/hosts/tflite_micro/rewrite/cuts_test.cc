#include "planner/hosts/tflite_micro/rewrite/cuts.h"

#include <gtest/gtest.h>

#include <memory>

#include "planner/hosts/tflite_micro/rewrite/tilings.h"
#include "tests/planner/hosts/tflite_micro/rewrite/small_model.h"

namespace memplan::tflite {
namespace {

// A SAME window of 1 by 5 over 40 columns.
ParsedFile FlatConvolution(int32_t rows, int32_t stride) {
  SmallModel small;
  const int x = small.Tensor("x", {1, rows, 40, 4});
  const int y = small.Tensor("y", {1, rows, 40 / stride, 1});
  const int filter =
      small.Tensor("filter", {1, 1, 5, 4}, WireType::kI8, std::string(20, 1));
  SmallModel::Options(small.Operator(WireBuiltin::kConv, {x, filter}, {y}), 1,
                      {{}, NumberField(4, stride), NumberField(4, 1)});
  small.Ports({x}, {y});
  return small.Finish();
}

TEST(OneRowTest, NoStripeOfRowsMeetsTheFaultyKernel) {
  const auto cuts_rows = [](int32_t stride) {
    const ParsedFile file = FlatConvolution(8, stride);
    return RowRuleOf(file.model, file.model.subgraphs[0].operators[0], 1)
        .has_value();
  };
  EXPECT_TRUE(cuts_rows(1));
  EXPECT_FALSE(cuts_rows(2));
}

TEST(OneRowTest, WindowsCoverEachStripeOfColumnsExactly) {
  const ParsedFile file = FlatConvolution(1, 2);
  const fb::Target targets[] = {fb::Target::kCortexM55};
  const Survey survey = llvm::cantFail(SurveyModel(file.model, targets));
  const Stretch stretch = DescribeStretch(survey, 0, 1, 2).value();
  const Division division{&stretch, {}, {{7}, {14}, {20}}};

  const ParsedFile cut = file.With(TilingSearch(survey, 1).DraftFor(
      {{std::make_shared<const Division>(division)}}));

  int copies = 0;
  for (const OperatorInfo& op : cut.model.subgraphs[0].operators) {
    if (!op.Is("CONV_2D")) continue;
    ++copies;
    EXPECT_EQ(cut.model.Input(op, 0)->shape[2],
              2 * (cut.model.tensors[op.outputs[0]].shape[2] - 1) + 5);
  }
  EXPECT_EQ(copies, 3);
}

TEST(WeightPartTest, ASharedBiasIsCutForEachReader) {
  const ParsedFile file = FlatConvolution(1, 1);
  const Survey survey = llvm::cantFail(SurveyModel(file.model, {}));
  Sketch sketch(survey);
  EXPECT_NE(sketch.WeightPart(2, {3, 0, 2}), sketch.WeightPart(2, {3, 0, 3}));
}

}  // namespace
}  // namespace memplan::tflite

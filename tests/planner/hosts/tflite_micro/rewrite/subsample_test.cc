#include "planner/hosts/tflite_micro/rewrite/subsample.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "planner/import/tflite/windows.h"
#include "tests/planner/hosts/tflite_micro/rewrite/small_model.h"

namespace memplan::tflite {
namespace {

// A 1x1 convolution of two channels, with strides of 3 down and 2 across.
ParsedFile Shortcut(int32_t channels, WireType type = WireType::kI8) {
  SmallModel small;
  const int image = small.Tensor("image", {1, 7, 8, 2}, type);
  const int filter = small.Tensor("filter", {channels, 1, 1, 2}, type,
                                  std::string(size_t{8} * channels, 1));
  const int result = small.Tensor("result", {1, 3, 4, channels}, type);
  SmallModel::Options(
      small.Operator(WireBuiltin::kConv, {image, filter}, {result}), 1,
      {NumberField(1, 0), NumberField(4, 2), NumberField(4, 3)});
  small.Ports({image}, {result});
  return small.Finish();
}

TEST(SubsampleFirstTest, APoolTakesTheStrides) {
  const ParsedFile file = Shortcut(4);

  const ParsedFile split =
      file.With(SubsampleFirst(file.model).value_or(Draft()));

  std::vector<int64_t> strides;
  for (const OperatorInfo& op : split.model.subgraphs[0].operators) {
    for (const size_t axis : {1, 2}) {
      const Window window = WindowOf(split.model, op, axis).value_or(Window{0});
      EXPECT_EQ(window.span, 1);
      strides.push_back(window.stride);
    }
  }
  EXPECT_THAT(strides, testing::ElementsAre(3, 2, 1, 1));
}

TEST(SubsampleFirstTest, LeavesFloatsAndWhatDoesNotWiden) {
  EXPECT_FALSE(SubsampleFirst(Shortcut(4, WireType::kF32).model));
  EXPECT_FALSE(SubsampleFirst(Shortcut(2).model));
}

}  // namespace
}  // namespace memplan::tflite

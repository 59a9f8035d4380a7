#include "planner/hosts/tflite_micro/rewrite/fold_reshapes.h"

#include <gtest/gtest.h>

#include "tests/planner/hosts/tflite_micro/rewrite/small_model.h"

namespace memplan::tflite {
namespace {

struct Flattening {
  bool keep_rank = false;
  float scale = 1;
  bool flat_is_output = false;
};

std::optional<Draft> WithoutFlattening(const Flattening& f) {
  SmallModel small;
  const int image = small.Tensor("image", {1, 2, 2, 3});
  const int flat = small.Tensor("flat", {1, 12});
  const int weight =
      small.Tensor("weight", {1, 12}, WireType::kI8, std::string(12, 1));
  const int result = small.Tensor("result", {1, 1});
  small.Quantize(image, {1});
  small.Quantize(flat, {f.scale});
  small.Operator(WireBuiltin::kReshape, {image}, {flat});
  SmallModel::Options(
      small.Operator(WireBuiltin::kFullyConnected, {flat, weight}, {result}), 8,
      {NumberField(1, 0), NumberField(1, 0),
       NumberField(1, f.keep_rank ? 1 : 0)});
  small.Ports({image}, {result, f.flat_is_output ? flat : result});
  return FoldReshapes(small.Finish().model);
}

TEST(FoldReshapesTest, AProductReadsTheImage) {
  const Draft draft = WithoutFlattening({}).value_or(Draft());

  ASSERT_EQ(draft.operators.size(), 1);
  EXPECT_EQ(draft.operators[0].inputs[0], 0);
}

TEST(FoldReshapesTest, KeepsOneWhoseResultMatters) {
  EXPECT_FALSE(WithoutFlattening({.keep_rank = true}));
  EXPECT_FALSE(WithoutFlattening({.scale = 2}));
  EXPECT_FALSE(WithoutFlattening({.flat_is_output = true}));
}

}  // namespace
}  // namespace memplan::tflite

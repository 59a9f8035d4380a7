#include "planner/hosts/tflite_micro/rewrite/fold_pads.h"

#include <gtest/gtest.h>

#include "tests/planner/hosts/tflite_micro/rewrite/small_model.h"

namespace memplan::tflite {
namespace {

// A PAD of a square image, and a VALID window over it.
struct PaddedWindow {
  int extent = 8;
  int before = 1;
  int after = 1;
  int window = 3;
  int stride = 1;
  int zero_point = 5;
  int padded_zero_point = zero_point;
  std::optional<char> value;
  bool pools = false;
  bool padded_is_output = false;
};

std::optional<Draft> Folded(const PaddedWindow& p) {
  SmallModel small;
  const int wide = p.before + p.extent + p.after;
  const int count = (wide - p.window) / p.stride + 1;
  const int image = small.Tensor("image", {1, p.extent, p.extent, 1});
  const int padded = small.Tensor("padded", {1, wide, wide, 1});
  const int result = small.Tensor("result", {1, count, count, 1});
  small.Quantize(image, {1}, p.zero_point);
  small.Quantize(padded, {1}, p.padded_zero_point);
  std::vector<int32_t> inputs = {
      image, small.Tensor("widths", {4, 2}, WireType::kI32,
                          BytesOf<int32_t>({0, 0, p.before, p.after, p.before,
                                            p.after, 0, 0}))};
  if (p.value)
    inputs.push_back(small.Tensor("value", {}, WireType::kI8, {*p.value}));
  small.Operator(p.value ? WireBuiltin::kPadV2 : WireBuiltin::kPad, inputs,
                 {padded});
  std::vector options = {NumberField(1, 1), NumberField(4, p.stride),
                         NumberField(4, p.stride)};
  if (p.pools) {
    options.resize(5, NumberField(4, p.window));
    SmallModel::Options(
        small.Operator(WireBuiltin::kMaxPool, {padded}, {result}), 5, options);
  } else {
    const int filter =
        small.Tensor("filter", {1, p.window, p.window, 1}, WireType::kI8,
                     std::string(p.window * p.window, 1));
    SmallModel::Options(
        small.Operator(WireBuiltin::kConv, {padded, filter}, {result}), 1,
        options);
  }
  small.Ports({image}, {p.padded_is_output ? padded : result});
  return FoldPads(small.Finish().model);
}

TEST(FoldPadsTest, TheReaderPadsInstead) {
  const std::optional<Draft> draft = Folded({});
  ASSERT_TRUE(draft);
  ASSERT_EQ(draft->operators.size(), 1);
  EXPECT_EQ(draft->operators[0].like, 1);
  EXPECT_EQ(draft->operators[0].inputs[0], 0);
  EXPECT_EQ(draft->operators[0].pads_same, true);
}

TEST(FoldPadsTest, TheWindowsMustLieAlike) {
  EXPECT_TRUE(Folded({.before = 0, .stride = 2}));
  EXPECT_TRUE(Folded({.extent = 7, .stride = 2}));
  EXPECT_TRUE(Folded({.before = 0, .after = 2, .stride = 2}));
  EXPECT_FALSE(Folded({.stride = 2}));
  EXPECT_FALSE(Folded({.after = 2}));
  EXPECT_FALSE(Folded({.after = 0, .window = 2}));
}

TEST(FoldPadsTest, TheBorderMustChangeNothing) {
  EXPECT_TRUE(Folded({.value = 5}));
  EXPECT_FALSE(Folded({.value = 0}));
  EXPECT_FALSE(Folded({.padded_zero_point = 6}));
  EXPECT_FALSE(Folded({.padded_is_output = true}));
  EXPECT_TRUE(Folded({.zero_point = -128, .pools = true}));
  EXPECT_FALSE(Folded({.pools = true}));
}

}  // namespace
}  // namespace memplan::tflite

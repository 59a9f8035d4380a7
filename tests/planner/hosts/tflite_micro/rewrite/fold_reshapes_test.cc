#include "planner/hosts/tflite_micro/rewrite/fold_reshapes.h"

#include <gtest/gtest.h>

#include "planner/hosts/tflite_micro/kernels.h"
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

TEST(KeepSequencesAsImagesTest, APadAndASumTakeImages) {
  SmallModel small;
  const int image = small.Tensor("image", {1, 1, 5, 2});
  const int flat = small.Tensor("flat", {1, 5, 2});
  const int sum = small.Tensor("sum", {1, 5, 2});
  const int padded = small.Tensor("padded", {1, 7, 2});
  const int wide = small.Tensor("wide", {1, 1, 7, 2});
  const int result = small.Tensor("result", {1, 1, 7, 2});
  const int pads = small.Tensor("pads", {3, 2}, WireType::kI32,
                                BytesOf<int32_t>({0, 0, 2, 0, 0, 0}));
  small.Operator(WireBuiltin::kReshape, {image}, {flat});
  small.Operator(WireBuiltin::kAdd, {flat, flat}, {sum});
  small.Operator(WireBuiltin::kPad, {sum, pads}, {padded});
  small.Operator(WireBuiltin::kReshape, {padded}, {wide});
  small.Operator(WireBuiltin::kRelu, {wide}, {result});
  small.Ports({image}, {result, sum});
  const ParsedFile file = small.Finish();

  const ParsedFile lifted =
      file.With(KeepSequencesAsImages(file.model).value_or(Draft()));

  const Model& model = lifted.model;
  std::vector<std::pair<std::string, Dims>> steps;
  for (const OperatorInfo& op : model.subgraphs[0].operators) {
    steps.emplace_back(op.name, model.Input(op, 0)->shape);
    if (!op.Is("PAD")) continue;
    EXPECT_EQ(IntegersOf(model.Input(op, 1)), (Dims{0, 0, 0, 0, 2, 0, 0, 0}));
  }
  EXPECT_EQ(steps, (decltype(steps){{"ADD", {1, 1, 5, 2}},
                                    {"RESHAPE", {1, 1, 5, 2}},
                                    {"PAD", {1, 1, 5, 2}},
                                    {"RELU", {1, 1, 7, 2}}}));
}

}  // namespace
}  // namespace memplan::tflite

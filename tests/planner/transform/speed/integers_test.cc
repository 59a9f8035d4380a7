// The rewrites for speed keep the bits of integer convolutions.
#include <gtest/gtest.h>

#include <random>

#include "planner/build/constants.h"
#include "planner/build/node_writer.h"
#include "planner/build/quantized.h"
#include "planner/transform/speed/speed.h"
#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

class IntegerSpeedTest : public testing::Test {
 protected:
  struct Layer {
    int64_t outputs;
    int64_t groups = 1;
    bool transposed = false;
    DType weight_type = DType::kI8;
    int32_t weight_zero = 0;
  };

  template <typename T>
  Tensor Random(DType dtype, const Dims& shape) {
    std::vector<T> values(ElementCount(shape));
    for (T& value : values)
      value = static_cast<T>(static_cast<int>(random() % 256) - 128);
    return AddConstant(g.graph, "w", dtype, shape, values);
  }

  // Planar and 3 x 3, as ONNX has it.
  Quantized Conv(const Quantized& x, const Layer& layer) {
    Dims shape = x.values.shape;
    const bool halved = layer.weight_type == DType::kI4x2;
    const Tensor weight = Random<int8_t>(
        layer.weight_type,
        layer.transposed
            ? Dims{shape[1], layer.outputs / layer.groups, 3, 3}
            : Dims{layer.outputs, shape[1] / layer.groups / (halved ? 2 : 1), 3,
                   3});
    shape[1] = layer.outputs;
    const Quantized y{build.Temporary(x.values.dtype, shape), {1}, {30}};
    integers.Conv(x, {weight, {halved ? 0.02F : 0.001F}, {layer.weight_zero}},
                  y,
                  {.conv = {.window = {{}, {1, 1}, {1, 1}, {1, 1}, {1, 1}},
                            .bias = Random<int32_t>(DType::kI32, {shape[1]}),
                            .groups = layer.groups,
                            .transposed = layer.transposed}});
    return y;
  }

  std::mt19937 random{19};
  TestGraph g;
  NodeWriter build{g.graph, g.entry().nodes};
  QuantizedBuilder integers{build, g.graph};
};

TEST_F(IntegerSpeedTest, LayoutsPanelsAndFoldedOffsetsKeepEveryBit) {
  const Dims shape = {1, 3, 5, 4};
  Floats values(ElementCount(shape));
  for (float& value : values) value = static_cast<int8_t>(random());
  const Tensor input = g.Input("x", shape);
  for (const DType dtype : {DType::kI8, DType::kU8}) {
    Quantized x{build.Temporary(dtype, shape), {1}, {100}};
    integers.Quantize(input, x);
    for (const Layer& layer : {Layer{8},
                               {72},
                               {72, 72},
                               {8, 2, false, DType::kU8, 120},
                               {16, 8},
                               {12, 1, true},
                               {12, 12, true},
                               {6, 1, false, DType::kI4x2},
                               {4}}) {
      x = Conv(x, layer);
      const Tensor y = build.Temporary(DType::kF32, x.values.shape);
      integers.Dequantize(x, y);
      g.Output(y);
    }
  }
  const TestPlan tuned(g.graph);
  const TestPlan plain(g.graph, {.target = fb::Target::kCustom});
  EXPECT_EQ(Invoke(*tuned.Load(), {ToArray(values, shape)}),
            Invoke(*plain.Load(), {ToArray(values, shape)}));
  EXPECT_EQ(tuned.table().weight_bytes(), plain.table().weight_bytes());
}

TEST_F(IntegerSpeedTest, AnInnerLayerIsAsTheKernelsWantIt) {
  Quantized x{g.Input("x", {1, 8, 4, 4}, DType::kI8), {1}, {5}};
  for (int i = 0; i < 3; ++i) x = Conv(x, {8});
  g.Output(x.values);
  const Graph graph =
      PackWeights(PutChannelsLast(FoldInputOffsets(g.graph).graph, 4).graph)
          .graph;
  const Node& inner = graph.entry_points[0].nodes[1];
  EXPECT_EQ(inner.tensor(IntegerConvOp::kX).strides[1], 1);
  EXPECT_EQ(inner.tensor(IntegerConvOp::kY).strides[1], 1);
  EXPECT_TRUE(inner.attributes.packed);
  EXPECT_EQ(inner.attributes.input_offset, -128);
  EXPECT_EQ(inner.attributes.padding, 30);
}

}  // namespace
}  // namespace memplan

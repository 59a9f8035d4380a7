#include "planner/ir/tensor.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

namespace memplan {
namespace {

// Each element's offset, in C order.
std::vector<int64_t> Offsets(const Tensor& x) {
  if (x.rank() == 0) return {x.offset};
  std::vector<int64_t> offsets;
  for (int64_t i = 0; i < x.shape[0]; ++i) {
    for (const int64_t offset : Offsets(Select(x, 0, i)))
      offsets.push_back(offset);
  }
  return offsets;
}

// The only strides that could give these offsets.
bool SomeViewHas(const std::vector<int64_t>& offsets, const Dims& shape) {
  Tensor view{.shape = shape,
              .strides = ContiguousStrides(shape),
              .offset = offsets[0]};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1)
      view.strides[axis] = offsets[view.strides[axis]] - offsets[0];
  }
  return Offsets(view) == offsets;
}

TEST(TensorTest, ReshapeIsAViewExactlyWhenOneExists) {
  const std::vector<Dims> shapes = {{24},         {2, 12},   {6, 4},
                                    {4, 6},       {2, 3, 4}, {3, 1, 8},
                                    {1, 2, 2, 6}, {12, 2, 1}};
  std::mt19937 random(2);
  int views = 0;
  for (int round = 0; round < 2000; ++round) {
    const Dims& from = shapes[random() % shapes.size()];
    const Dims& to = shapes[random() % shapes.size()];
    Tensor x{.shape = from, .strides = ContiguousStrides(from), .offset = 5};
    x.strides[random() % x.rank()] *= static_cast<int64_t>(random() % 3);
    const size_t first = random() % x.rank();
    x = Transpose(x, first, random() % x.rank());

    const std::optional<Tensor> reshaped = Reshape(x, to);

    ASSERT_EQ(reshaped.has_value(), SomeViewHas(Offsets(x), to)) << round;
    if (reshaped) ASSERT_EQ(Offsets(*reshaped), Offsets(x)) << round;
    views += reshaped.has_value();
  }
  EXPECT_GT(views, 200);
  EXPECT_LT(views, 1800);
}

TEST(TensorTest, ViewsChain) {
  const Tensor x{.shape = {4, 6}, .strides = {6, 1}};
  const Tensor column = Select(Slice(Transpose(x, 0, 1), 1, 1, 2, 2), 0, 3);
  EXPECT_EQ(Offsets(column), (std::vector<int64_t>{9, 21}));
  EXPECT_EQ(Offsets(*Broadcast(column, {2, 2})),
            (std::vector<int64_t>{9, 21, 9, 21}));
  EXPECT_FALSE(Broadcast(column, {2, 3}));
}

}  // namespace
}  // namespace memplan

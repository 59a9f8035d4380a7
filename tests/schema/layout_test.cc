#include "schema/layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>
#include <vector>

namespace memplan {
namespace {

struct View {
  DType dtype = DType::kF32;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  int64_t offset = 0;

  Layout layout() const { return {dtype, shape, strides, offset}; }
};

View RandomView(std::mt19937& random) {
  constexpr DType kTypes[] = {DType::kU8, DType::kF16, DType::kF32};
  View view{kTypes[random() % 3], {}, {}, static_cast<int64_t>(random() % 12)};
  for (size_t axis = random() % 4; axis > 0; --axis) {
    view.shape.push_back(static_cast<int64_t>(random() % 5));
    view.strides.push_back(static_cast<int64_t>(random() % 12) - 3);
  }
  return view;
}

std::multiset<int64_t> Bytes(const View& view) {
  std::multiset<int64_t> bytes;
  const int64_t width = ElementBytes(view.dtype);
  for (int64_t i = 0; i < ElementCount(view.shape); ++i) {
    int64_t element = view.offset;
    int64_t rest = i;
    for (size_t axis = 0; axis < view.shape.size(); ++axis) {
      element += rest % view.shape[axis] * view.strides[axis];
      rest /= view.shape[axis];
    }
    for (int64_t k = 0; k < width; ++k) bytes.insert(element * width + k);
  }
  return bytes;
}

TEST(LayoutTest, ExtentAndOverlapAgreeWithEnumeration) {
  std::mt19937 random(1);
  for (int round = 0; round < 5000; ++round) {
    const View a = RandomView(random);
    const View b = RandomView(random);
    const auto in_a = Bytes(a);
    const auto in_b = Bytes(b);
    ASSERT_EQ(
        MayOverlap(a.layout(), b.layout()),
        std::ranges::any_of(in_a, [&](int64_t x) { return in_b.contains(x); }))
        << round;
    const ByteRange extent = Extent(a.layout());
    ASSERT_EQ(extent.begin, in_a.empty() ? 0 : *in_a.begin());
    ASSERT_EQ(extent.end, in_a.empty() ? 0 : *in_a.rbegin() + 1);
  }
}

TEST(LayoutTest, HalvesOfManyRowsAreKnownToBeDisjoint) {
  const View left{DType::kF32, {1 << 20, 64}, {128, 1}, 0};
  const View right{DType::kF32, {1 << 20, 64}, {128, 1}, 64};
  EXPECT_FALSE(MayOverlap(left.layout(), right.layout()));
}

TEST(LayoutTest, DenseMeansNoHolesAndNoRepeats) {
  EXPECT_TRUE(IsDense(View{DType::kF32, {3, 1, 4}, {1, 99, 3}}.layout()));
  EXPECT_FALSE(IsContiguous(View{DType::kF32, {3, 4}, {1, 3}}.layout()));
  EXPECT_FALSE(IsDense(View{DType::kF32, {3, 4}, {5, 1}}.layout()));
  EXPECT_FALSE(IsDense(View{DType::kF32, {3, 4}, {0, 1}}.layout()));
}

TEST(LayoutTest, OverflowIsRefused) {
  constexpr int64_t kHuge = int64_t{1} << 40;
  EXPECT_FALSE(
      CheckedExtent(View{DType::kF32, {kHuge, kHuge}, {0, 0}}.layout()));
  EXPECT_FALSE(CheckedExtent(View{DType::kF32, {kHuge}, {kHuge}}.layout()));
  EXPECT_FALSE(CheckedExtent(View{DType::kF32, {2}, {1}, INT64_MAX}.layout()));
  EXPECT_FALSE(CheckedExtent(View{DType::kF32, {-1}, {1}}.layout()));
}

}  // namespace
}  // namespace memplan

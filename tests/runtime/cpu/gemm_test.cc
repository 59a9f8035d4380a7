// The conformance suite reaches only the vector width of this processor. The
// compiler lowers any other to what it has, so all are tested here.

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "runtime/cpu/gemm_loops.h"

namespace memplan::cpu {
namespace {

// Small integers, whose sums are exact in any order.
std::vector<float> Pattern(int64_t count, int64_t step) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) {
    values[i] = static_cast<float>(i * step % 7 - 3);
  }
  return values;
}

template <typename Loops>
void CheckProduct(int64_t rows, int64_t depth, int64_t width, bool by_columns) {
  const std::vector<float> a = Pattern(rows * depth, 3);
  const std::vector<float> b = Pattern(depth * width, 5);
  const auto b_at = [&](int64_t k, int64_t j) {
    return &b[by_columns ? j * depth + k : k * width + j];
  };
  std::vector<float> room(PanelElements(depth, width), NAN);
  const Panels panels = {room.data(), depth, width};
  for (int64_t k = 0; k < depth && !by_columns; ++k) {
    Loops::PackRow(b_at(k, 0), k, panels);
  }
  for (int64_t first = 0; first < width && by_columns; first += kColumnGroup) {
    const float* columns[kColumnGroup];
    for (int j = 0; j < kColumnGroup; ++j) {
      columns[j] = b_at(0, std::min(first + j, width - 1));
    }
    Loops::PackColumns(columns, first, panels);
    float sums[kColumnGroup] = {};
    Loops::Dots(a.data(), columns, depth, sums);
    for (int64_t k = 0; k < depth; ++k) sums[1] -= a[k] * columns[1][k];
    ASSERT_EQ(sums[1], 0);
  }

  // The last column is not the product's.
  const int64_t pitch = width + 1;
  std::vector<float> c = Pattern(rows * pitch, 2);
  std::vector<float> wanted = c;
  const bool accumulate = rows % 2 == 0;
  Loops::Multiply(
      {a.data(), rows, depth, 1, panels, c.data(), pitch, accumulate, {}});
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < width; ++j) {
      float& sum = wanted[i * pitch + j];
      if (!accumulate) sum = 0;
      for (int64_t k = 0; k < depth; ++k) sum += a[i * depth + k] * *b_at(k, j);
    }
  }
  ASSERT_EQ(c, wanted) << rows << " x " << depth << " x " << width;
}

template <typename Loops>
void CheckProducts() {
  for (int64_t width = 1; width <= 130; ++width) {
    for (const bool by_columns : {false, true}) {
      CheckProduct<Loops>(1 + width % 13, 1 + width * 7 % 37, width,
                          by_columns);
      // At whole vectors of depth, the last few columns are dot products.
      CheckProduct<Loops>(1 + width % 13, width % 3 == 0 ? kMaxPanelDepth : 32,
                          width, by_columns);
    }
  }
}

TEST(GemmTest, FourLanes) { CheckProducts<GemmLoops<4, 2>>(); }
TEST(GemmTest, SixteenLanes) { CheckProducts<GemmLoops<16, 4>>(); }

}  // namespace
}  // namespace memplan::cpu

#include "planner/hosts/tflite_micro/rewrite/order.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/planner/hosts/tflite_micro/rewrite/small_model.h"

namespace memplan::tflite {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

struct OrderStep {
  std::vector<int32_t> inputs;
  int32_t result_bytes = 0;
  WireBuiltin builtin = WireBuiltin::kAdd;
};

// Tensor 0 is the input, and step i writes tensor i + 1.
std::vector<std::vector<uint32_t>> OrdersOf(
    const std::vector<OrderStep>& steps) {
  SmallModel small;
  int last = small.Tensor("input", {16});
  for (const OrderStep& step : steps) {
    last = small.Tensor("", {step.result_bytes});
    small.Operator(step.builtin, step.inputs, {last});
  }
  small.Ports({0}, {last});
  std::vector<std::vector<uint32_t>> orders;
  for (const Draft& draft : OtherOrders(small.Finish().model)) {
    orders.emplace_back();
    for (const auto& op : draft.operators) orders.back().push_back(*op.like);
  }
  return orders;
}

TEST(OtherOrdersTest, FinishesABranchBeforeTheNext) {
  EXPECT_THAT(
      OrdersOf({{{0}, 1024}, {{0}, 1024}, {{1}, 16}, {{2}, 16}, {{3, 4}, 16}}),
      ElementsAre(testing::AnyOf(ElementsAre(0, 2, 1, 3, 4),
                                 ElementsAre(1, 3, 0, 2, 4))));
}

TEST(OtherOrdersTest, AShortcutFollowsItsSibling) {
  EXPECT_THAT(OrdersOf({{{0}, 16}, {{1}, 16}, {{0}, 16}, {{2, 3}, 16}}),
              ElementsAre(ElementsAre(0, 2, 1, 3)));
}

TEST(OtherOrdersTest, CustomOperatorsKeepTheirOrder) {
  const auto custom = WireBuiltin::kCustom;
  EXPECT_THAT(
      OrdersOf({{{0}, 16}, {{1}, 16, custom}, {{0}, 16, custom}, {{2, 3}, 16}}),
      IsEmpty());
}

}  // namespace
}  // namespace memplan::tflite

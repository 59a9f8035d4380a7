#include "planner/driver/target.h"

#include <gmock/gmock.h>

#include "tests/support/test_graph.h"

namespace memplan {
namespace {

TEST(TargetTest, FirmwareRefusesThePrimitivesThatItLacks) {
  for (const Op op : {Op::kRoutedMatmul, Op::kLinearAttention}) {
    TestGraph b;
    b.Add(op);
    PlanOptions options;
    EXPECT_EQ(llvm::toString(CheckTarget(b.graph, options)), "");
    options.target = fb::Target::kCortexM4;
    EXPECT_THAT(llvm::toString(CheckTarget(b.graph, options)),
                testing::HasSubstr(std::string(OpName(op))));
  }
}

}  // namespace
}  // namespace memplan

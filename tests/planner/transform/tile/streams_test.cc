#include <gmock/gmock.h>

#include "planner/transform/tile/tile.h"
#include "profiler/verify/verify.h"
#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

TEST(TileStreamsTest, AValueThatAnotherStreamMayBeReadingIsNotTakenOver) {
  for (const int stream : {0, 1}) {
    SCOPED_TRACE(stream);
    TestGraph b;
    const Tensor x = b.Input("x", {512, 4});
    b.stream = stream;
    b.Output(b.Negated("aside", Slice(x, 0, 0, 1)));
    if (stream != 0) b.Record(0);
    b.stream = 0;
    const Tensor wide =
        b.Negated("wide", *Broadcast(Unsqueeze(x, 2), {512, 4, 16}));
    const Tensor y = b.New("y", x.shape);
    b.Add(Op::kReduce, {Read(wide), Write(y)});
    if (stream != 0) b.Wait(0);
    b.Output(y);

    const auto [graph, sites] = Tile(b.graph, {0, 4});
    ASSERT_EQ(sites.size(), 1);
    const Tensor& result = graph.entry_points[0].outputs[1].operand.tensor;
    ASSERT_EQ(result.storage == x.storage, stream == 0);
    EXPECT_THAT(Verify(TestPlan(graph, {.as_given = true}).plan()),
                testing::IsEmpty());
  }
}

}  // namespace
}  // namespace memplan

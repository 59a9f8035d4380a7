#include "profiler/measure/profile.h"

#include <gmock/gmock.h>

#include "tests/support/builder.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using testing::Contains;
using testing::HasSubstr;

Array Ones() { return ToArray(Floats(16, 1), {16}); }

// x -> a -> b -> c, each of 64 bytes.
Graph Chain() {
  Builder b;
  b.Output(b.Negated("c", b.Negated("b", b.Negated("a", b.Input("x", {16})))));
  return b.graph;
}

TEST(ProfileTest, LiveBytesDoNotDependOnThePlacement) {
  const Profile planned =
      TestPlan(Chain(), {.as_given = true}).Measure({Ones()});
  const Profile apart =
      TestPlan(Chain(), {.algorithm = Algorithm::kNone}).Measure({Ones()});

  EXPECT_EQ(planned.measured_bytes, 128);
  EXPECT_EQ(apart.measured_bytes, 256);
  EXPECT_EQ(planned.measured_live_bytes, 128);
  EXPECT_EQ(apart.measured_live_bytes, 128);
  EXPECT_TRUE(planned.outputs_match);
  EXPECT_EQ(planned.steps_run, 3);
}

TEST(ProfileTest, AnArmThatDoesNotRunIsNotMeasured) {
  Builder b;
  const Tensor x = b.Input("x", {16});
  b.Add(Op::kIf, {Read(b.Input("flag", {}, DType::kBool))});
  b.Fill(b.New("large", {1024}), 1);
  b.Add(Op::kEnd);
  b.Output(x);
  const TestPlan plan(b.graph, {.algorithm = Algorithm::kNone});
  const auto measure = [&](std::byte flag) {
    return plan.Measure({Ones(), {DType::kBool, {}, {flag}}});
  };

  EXPECT_EQ(measure(std::byte{0}).measured_bytes, 128);
  EXPECT_EQ(measure(std::byte{0}).measured_live_bytes, 128);
  EXPECT_EQ(measure(std::byte{1}).measured_bytes, 128 + 4096);
  EXPECT_EQ(measure(std::byte{1}).measured_live_bytes, 64 + 4096);
}

TEST(ProfileTest, ABrokenOffsetShowsEvenWhenTheValuesHappenToAgree) {
  Builder b;
  const Tensor x = b.Input("x", {16});
  b.Fill(b.New("intruder", {16}), 1);
  b.Output(b.Negated("y", x));
  TestPlan plan(b.graph, {.algorithm = Algorithm::kNone});
  plan.MoveOnto("intruder", "x");

  const Profile profile = plan.Measure({Ones()});

  EXPECT_EQ(ToFloats(*profile.outputs[0]), Floats(16, -1));
  EXPECT_FALSE(profile.outputs_match);
  EXPECT_THAT(profile.findings,
              Contains(HasSubstr(
                  "read 'x' after step 0 (fill) had written 'intruder'")));
}

TEST(ProfileTest, ReadingBytesThatWereNeverWrittenShows) {
  Builder b;
  const Tensor y = b.New("y", {16});
  b.Fill(Slice(y, 0, 0, 8), 1);
  b.Output(y);
  EXPECT_FALSE(TestPlan(b.graph).Measure({}).outputs_match);
}

TEST(ProfileTest, AllocationsAreCounted) {
  const auto profile = TestPlan(Chain()).Measure({Ones()});
  if (!profile.heap) GTEST_SKIP() << "a sanitizer owns malloc";
  EXPECT_EQ(profile.heap->own_allocations, 0);

  Builder b;
  b.Add(Op::kOpaque).attributes.kernel = "wasteful";
  const TestPlan plan(b.graph);
  std::vector<std::unique_ptr<int>> kept;
  kept.reserve(8);
  const Kernel kernel{"wasteful",
                      [](const Call&, void* context) noexcept {
                        static_cast<decltype(kept)*>(context)->push_back(
                            std::make_unique<int>());
                        return Status{};
                      },
                      &kept};
  const SessionOptions options = plan.Complete({.kernels = {&kernel, 1}});
  EXPECT_EQ(Must(MeasurePlan(plan.plan(), options, {})).heap->own_allocations,
            1);
}

}  // namespace
}  // namespace memplan

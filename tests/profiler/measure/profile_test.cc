#include "profiler/measure/profile.h"

#include <gmock/gmock.h>

#include <cstring>

#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

Array Ones() { return ToArray(Floats(16, 1), {16}); }

// x -> a -> b -> c, each of 64 bytes.
Graph Chain() {
  TestGraph b;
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
  TestGraph b;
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
  TestGraph b;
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
  TestGraph b;
  const Tensor y = b.New("y", {16});
  b.Fill(Slice(y, 0, 0, 8), 1);
  b.Output(y);
  EXPECT_FALSE(TestPlan(b.graph).Measure({}).outputs_match);
}

TEST(ProfileTest, AWriteOnBytesThatThePlanGivesToAnotherShows) {
  // Nothing that runs reads `held` again, so no value is wrong.
  TestGraph b;
  const Tensor flag = b.Input("flag", {}, DType::kBool);
  const Tensor held = b.New("held", {16});
  b.Fill(held, 1);
  b.Fill(b.New("intruder", {16}), 2);
  b.Add(Op::kIf, {Read(flag)});
  b.Negated("unused", held);
  b.Add(Op::kEnd);
  TestPlan plan(b.graph, {.algorithm = Algorithm::kNone});
  plan.MoveOnto("intruder", "held");

  EXPECT_THAT(plan.Measure({{DType::kBool, {}, {std::byte{0}}}}).findings,
              ElementsAre(HasSubstr("step 1 (fill) wrote 'intruder' while its "
                                    "bytes belonged to 'held'")));
}

// The host's memory, reached only as a GPU's is.
class DistantDevice final : public Device {
 public:
  const char* name() const override { return "distant"; }
  bool is_host() const override { return false; }
  Status QueryMemory(std::optional<MemoryUse>&) override { return {}; }
  Status MakeBackend(const BackendOptions& options,
                     std::unique_ptr<Backend>& backend) override {
    return CpuDevice().MakeBackend(options, backend);
  }
  Status Allocate(int64_t bytes, bool sparse,
                  std::span<std::byte>& memory) override {
    return CpuDevice().Allocate(bytes, sparse, memory);
  }
  void Free(std::span<std::byte> memory) override { CpuDevice().Free(memory); }
  Status Copy(std::span<const std::byte> from, std::byte* to) override {
    return CpuDevice().Copy(from, to);
  }
  Status Fill(std::span<std::byte> range, std::byte value) override {
    return CpuDevice().Fill(range, value);
  }
};

// The kernel "spill" zeroes its result, and the float `*context` bytes from its
// start.
Status Spill(const Call& call, void* context) noexcept {
  const TensorRef& result = call.operands[0];
  for (int64_t i = 0; i < result.shape[0]; ++i) {
    std::memset(result.data + 4 * i * result.strides[0], 0, 4);
  }
  std::memset(result.data + *static_cast<int64_t*>(context), 0, 4);
  return {};
}

std::vector<std::string> FindingsOfSpill(const TestPlan& plan,
                                         int64_t distance) {
  const Kernel kernel{"spill", Spill, &distance};
  DistantDevice distant;
  SessionOptions options = plan.Complete({.kernels = {&kernel, 1}});
  const Profile on_host = Must(MeasurePlan(plan.plan(), options, {}));
  options.device = &distant;
  EXPECT_EQ(Must(MeasurePlan(plan.plan(), options, {})).findings,
            on_host.findings);
  return on_host.findings;
}

TEST(ProfileTest, AKernelThatWritesOutsideItsResultIsNamed) {
  // bytes  0     64    128      188  192    256
  //        dead  live  spilled  gap  later
  TestGraph b;
  b.Fill(b.New("dead", {16}), 0);
  const Tensor live = b.New("live", {16});
  b.Fill(live, 1);
  b.Add(Op::kOpaque, {Write(b.New("spilled", {15}))}).attributes.kernel =
      "spill";
  b.Output(b.Negated("later", live));
  TestPlan plan(b.graph, {.algorithm = Algorithm::kNone});
  const std::vector<std::string> order = {"dead", "live", "spilled", "later"};
  for (int64_t i = 0; i < 4; ++i) {
    const uint32_t index = plan.BufferNamed(order[i]);
    ASSERT_TRUE(plan.Edit([&](fb::ProgramT& program) {
                      fb::Buffer& old = program.buffers[index];
                      old = {64 * i, old.size(), old.name(), old.pool(),
                             old.space()};
                    })
                    .ok());
  }

  EXPECT_THAT(FindingsOfSpill(plan, 56), IsEmpty());
  for (const auto& [at, place] : {std::pair(-4, "before its start"),
                                  {0, "where no buffer is live"},
                                  {124, "in the live buffer 'live'"},
                                  {188, "where no buffer is live"},
                                  {200, "where no buffer is live"},
                                  {256, "which ends at 256"},
                                  {60000, "which ends at 256"}}) {
    // 1.0f begins with two zero bytes, which a zero does not change.
    const int first_changed = at == 124 ? 126 : at;
    EXPECT_THAT(
        FindingsOfSpill(plan, at - 128),
        ElementsAre("step 2 (spill) wrote outside its results, at byte " +
                    std::to_string(first_changed) + " of the arena, " + place));
  }
}

TEST(ProfileTest, AWriteBetweenAResultsElementsShowsInALoopToo) {
  TestGraph b;
  Tensor evens = b.Stored("cache", {16}, Space::kState);
  evens.shape = {8};
  evens.strides = {2};
  b.Loop(3);
  b.Add(Op::kOpaque, {Update(evens)}).attributes.kernel = "spill";
  b.Add(Op::kEnd);
  const TestPlan plan(b.graph, {.algorithm = Algorithm::kNone});

  EXPECT_THAT(FindingsOfSpill(plan, 8), IsEmpty());
  EXPECT_THAT(FindingsOfSpill(plan, 4),
              ElementsAre("step 1 (spill) wrote outside its results, at byte 7 "
                          "of the state, in 'cache'"));
}

TEST(ProfileTest, AllocationsAreCounted) {
  const auto profile = TestPlan(Chain()).Measure({Ones()});
  if (!profile.heap) GTEST_SKIP() << "a sanitizer owns malloc";
  EXPECT_EQ(profile.heap->own_allocations, 0);

  TestGraph b;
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

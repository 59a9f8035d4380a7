// Whole plans on CUDA: streams, graphs, memory and the profiler. Each test runs
// on a GPU and on the emulator, and skips where one is absent.

#include <gmock/gmock.h>

#include "runtime/loader/loader.h"
#include "tests/support/builder.h"
#include "tests/support/random_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

class CudaTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const char* folder = nullptr;
    if (GetParam() == "emulated_cuda") {
#ifdef MEMPLAN_EMULATED_DIR
      folder = MEMPLAN_EMULATED_DIR;
#else
      GTEST_SKIP() << "the emulator needs the CUDA toolkit's headers";
#endif
    }
    const Status status = OpenCudaDevice(folder, device_);
    if (!status.ok()) GTEST_SKIP() << status.message;
  }

  SessionOptions OnDevice() const { return {.device = device_}; }

  int64_t UsedBytes() const {
    std::optional<MemoryUse> use;
    EXPECT_TRUE(device_->QueryMemory(use).ok());
    return use->used_bytes;
  }

 private:
  Device* device_ = nullptr;
};

INSTANTIATE_TEST_SUITE_P(Devices, CudaTest,
                         testing::Values("cuda", "emulated_cuda"),
                         [](const auto& test) { return test.param; });

Array Ramp(float start) {
  Floats values(16);
  for (float& value : values) value = start++;
  return ToArray(values, {16});
}

Floats Replayed(Session& session, const std::vector<Array>& inputs) {
  llvm::cantFail(session.SetInputs(inputs));
  EXPECT_TRUE(session.executor().Replay(0).ok());
  return ToFloats(*Must(session.ReadOutputs())[0]);
}

TEST_P(CudaTest, RandomGraphsGiveWhatTheCpuGives) {
  for (uint32_t seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    const auto [graph, inputs] = MakeRandomGraph(seed);
    const TestPlan plan(graph, {.alignment = 4});
    const auto ours = plan.Load(OnDevice());
    const auto reference = plan.Load();
    for (int call = 0; call < 2; ++call) {
      ASSERT_EQ(Invoke(*ours, inputs), Invoke(*reference, inputs));
    }
  }
}

TEST_P(CudaTest, TwoStreamsRunAndReplayInOrder) {
  for (uint32_t seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    const TestPlan plan(MakeTwoStreamGraph(seed), {.as_given = true});
    const auto session = plan.Load(OnDevice());
    ASSERT_THAT(Invoke(*session, {Ramp(1)})[0], testing::Each(1));
    ASSERT_TRUE(session->executor().Capture(0).ok());
    ASSERT_THAT(Replayed(*session, {Ramp(2)}), testing::Each(2));
    ASSERT_THAT(Invoke(*session, {Ramp(3)})[0], testing::Each(3));
    ASSERT_THAT(Replayed(*session, {Ramp(4)}), testing::Each(4));
  }
}

TEST_P(CudaTest, CapturingRunsNothingAndAScalarMakesItStale) {
  Builder b;
  const VariableId lane =
      b.graph.AddVariable({"lane", VariableKind::kCallScalar, 2});
  const Tensor totals = b.Stored("totals", {2}, Space::kState);
  const Tensor total = Select(totals, 0, lane);
  b.Loop(3);
  b.Apply(Function::kAdd, {total, total}, total);
  b.Add(Op::kEnd);
  b.Output(totals);
  const TestPlan plan(b.graph, {.as_given = true});
  const auto session = plan.Load(OnDevice());
  Executor& executor = session->executor();

  EXPECT_EQ(executor.Replay(0).code, Code::kBadArgument);
  ASSERT_TRUE(executor.Capture(0).ok());
  EXPECT_EQ(Replayed(*session, {}), (Floats{8, 2}));
  ASSERT_TRUE(executor.SetScalar(Index(lane), 1).ok());
  EXPECT_EQ(executor.Replay(0).code, Code::kBadArgument);
  ASSERT_TRUE(executor.Capture(0).ok());
  EXPECT_EQ(Replayed(*session, {}), (Floats{8, 16}));
}

TEST_P(CudaTest, ABranchOnDataRunsButIsNotCaptured) {
  Builder b;
  const Tensor y = b.New("y", {});
  b.Fill(y, 1);
  b.Add(Op::kIf, {Read(b.Input("flag", {}, DType::kBool))});
  b.Fill(y, 2);
  b.Add(Op::kEnd);
  b.Output(y);
  const TestPlan plan(b.graph, {.as_given = true});
  const auto session = plan.Load(OnDevice());

  EXPECT_THAT(session->executor().Capture(0).message,
              HasSubstr("branch on data"));
  EXPECT_EQ(session->executor().Replay(0).code, Code::kBadArgument);
  EXPECT_EQ(Invoke(*session, {{DType::kBool, {}, {std::byte{1}}}})[0],
            Floats{2});
  EXPECT_EQ(Invoke(*session, {{DType::kBool, {}, {std::byte{0}}}})[0],
            Floats{1});
}

TEST_P(CudaTest, RunsTakeNoDeviceMemory) {
  const TestPlan plan(MakeTwoStreamGraph(1), {.as_given = true});
  const auto session = plan.Load(OnDevice());
  // The driver loads a kernel's code when it first runs.
  Invoke(*session, {Ramp(0)});
  const int64_t before = UsedBytes();
  for (int call = 0; call < 20; ++call) Invoke(*session, {Ramp(0)});
  EXPECT_EQ(UsedBytes(), before);
}

TEST_P(CudaTest, TheLibrariesTakeOrdinaryLayersAlsoInAGraph) {
  Builder b;
  const Tensor image = b.New("image", {2, 8, 8, 8});
  b.Fill(image, 1);
  const Tensor features = b.New("features", {2, 8, 6, 6});
  Attributes& conv =
      b.Add(Op::kConv, {Read(image),
                        Read(b.Stored("filter", {8, 8, 3, 3}, Space::kWeight)),
                        {},
                        Write(features)})
          .attributes;
  conv.strides = conv.dilations = {1, 1};
  conv.pads_before = conv.pads_after = {0, 0};
  const Tensor linear = b.New("linear", {16, 16});
  b.Add(Op::kMatmul,
        {Read(*Reshape(features, {16, 36})),
         Read(Transpose(b.Stored("weight", {16, 36}, Space::kWeight), 0, 1)),
         {},
         Write(linear)});
  const Tensor heads = *Reshape(linear, {4, 8, 8});
  const Tensor scores = b.New("scores", {4, 8, 8});
  b.Add(Op::kMatmul,
        {Read(heads), Read(Transpose(heads, 1, 2)), {}, Write(scores)});
  b.Output(scores);
  // No library multiplies integers.
  const Tensor whole = b.New("whole", {2, 2}, DType::kI64);
  b.Fill(whole, 1);
  b.Add(Op::kMatmul, {Read(whole),
                      Read(whole),
                      {},
                      Write(b.New("square", {2, 2}, DType::kI64))});
  const TestPlan plan(b.graph, {.as_given = true});

  const Profile profile =
      Must(MeasurePlan(plan.plan(), plan.Complete(OnDevice()), {}));

  EXPECT_EQ(profile.fallback_launches, 1);
  EXPECT_TRUE(profile.graph_seconds.has_value());
  EXPECT_THAT(profile.findings, IsEmpty());
}

TEST_P(CudaTest, AnEmbeddersKernelIsRefused) {
  Builder b;
  b.Add(Op::kOpaque).attributes.kernel = "custom";
  const TestPlan plan(b.graph, {.as_given = true});
  const Kernel kernel{"custom",
                      [](const Call&, void*) noexcept { return Status{}; }};
  SessionOptions options = OnDevice();
  options.kernels = {&kernel, 1};
  EXPECT_THAT(llvm::toString(Session::Load(plan.plan(), options).takeError()),
              HasSubstr("only on the CPU"));
}

TEST_P(CudaTest, TooLittleMemoryIsReportedAtLoad) {
  Builder b;
  b.Fill(b.New("huge", {int64_t{1} << 40}), 0);
  const TestPlan plan(b.graph, {.as_given = true});
  EXPECT_THAT(
      llvm::toString(Session::Load(plan.plan(), OnDevice()).takeError()),
      testing::AllOf(HasSubstr("needs 4,398,046,511,104 bytes"),
                     HasSubstr("are free")));
}

TEST_P(CudaTest, TheProfileAgreesWithTheCpuAndCatchesABrokenOffset) {
  Builder b;
  const Tensor x = b.Input("x", {16});
  b.Fill(b.New("intruder", {16}), 1);
  b.Output(b.Negated("y", x));
  TestPlan plan(b.graph, {.algorithm = Algorithm::kNone});
  const auto measure = [&] {
    return Must(MeasurePlan(plan.plan(), plan.Complete(OnDevice()),
                            std::vector{Ramp(0)}));
  };

  const Profile profile = measure();
  EXPECT_THAT(profile.findings, IsEmpty());
  EXPECT_EQ(profile.measured_bytes, 192);
  EXPECT_EQ(profile.measured_live_bytes, 128);
  EXPECT_EQ(profile.step_times.size(), 2);
  EXPECT_TRUE(profile.graph_seconds.has_value());
  EXPECT_GE(profile.device->allocated_bytes, 192);

  plan.MoveOnto("intruder", "x");
  EXPECT_FALSE(measure().outputs_match);
}

}  // namespace
}  // namespace memplan

// Whole plans on CUDA: streams, graphs, memory and the profiler. Each test runs
// on a GPU and on the emulator, and skips where one is absent.

#include <dlfcn.h>
#include <gmock/gmock.h>

#include <filesystem>

#include "runtime/api/handles.h"
#include "runtime/loader/loader.h"
#include "tests/runtime/cuda/emulator/libraries.h"
#include "tests/support/random_graph.h"
#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

class CudaTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "emulated_cuda") {
#ifdef MEMPLAN_EMULATED_DIR
      folder_ = MEMPLAN_EMULATED_DIR;
#else
      GTEST_SKIP() << "the emulator needs the CUDA toolkit's headers";
#endif
    }
    const Status status = OpenCudaDevice(folder_, device_);
    if (!status.ok()) GTEST_SKIP() << status.message;
  }

  SessionOptions OnDevice() const { return {.device = device_}; }

  int64_t UsedBytes() const {
    std::optional<MemoryUse> use;
    EXPECT_TRUE(device_->QueryMemory(use).ok());
    return use->used_bytes;
  }

  bool emulated() const { return folder_ != nullptr; }

  // The one that the loader opens for this thread.
  Device* CurrentDevice() const {
    Device* device = nullptr;
    EXPECT_TRUE(OpenCudaDevice(folder_, device).ok());
    return device;
  }

  template <typename Function>
  Function* InModule(const char* symbol) const {
    const std::filesystem::path folder =
        emulated()
            ? folder_
            : std::filesystem::canonical("/proc/self/exe").parent_path() /
                  "../lib";
    void* module =
        dlopen((folder / "libmemplan_cuda.so").c_str(), RTLD_NOW | RTLD_NOLOAD);
    return reinterpret_cast<Function*>(dlsym(module, symbol));
  }

 private:
  const char* folder_ = nullptr;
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

Array Flag(bool value) {
  return {DType::kBool, {}, {static_cast<std::byte>(value)}};
}

int64_t Replays(const Session& session) {
  return session.backend().report().replays;
}

TEST_P(CudaTest, RandomGraphsGiveWhatTheCpuGives) {
  for (uint32_t seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    const auto [graph, inputs] = MakeRandomGraph(seed);
    const TestPlan plan(graph, {.alignment = 4});
    const auto ours = plan.Load(OnDevice());
    const auto reference = plan.Load();
    for (int call = 0; call < 3; ++call) {
      ASSERT_EQ(Invoke(*ours, inputs), Invoke(*reference, inputs));
    }
  }
}

TEST_P(CudaTest, TwoStreamsRunAndReplayInOrder) {
  for (uint32_t seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    const TestPlan plan(MakeTwoStreamGraph(seed), {.as_given = true});
    const auto session = plan.Load(OnDevice());
    for (const float start : {1.0F, 2.0F, 3.0F}) {
      ASSERT_THAT(Invoke(*session, {Ramp(start)})[0], testing::Each(start));
    }
    ASSERT_EQ(Replays(*session), 2);
  }
}

TEST_P(CudaTest, AnEmbedderCanDoWithoutGraphs) {
  const TestPlan plan(MakeTwoStreamGraph(1), {.as_given = true});
  SessionOptions options = OnDevice();
  options.backend.no_graphs = true;
  const auto session = plan.Load(options);
  for (const float start : {1.0F, 2.0F, 3.0F}) {
    EXPECT_THAT(Invoke(*session, {Ramp(start)})[0], testing::Each(start));
  }
  EXPECT_EQ(Replays(*session), 0);
}

TEST_P(CudaTest, EachValueOfAScalarKeepsItsGraph) {
  TestGraph b;
  const VariableId lane =
      b.graph.AddVariable({"lane", VariableKind::kCallScalar, 2});
  const Tensor totals = b.Stored("totals", {2}, Space::kState);
  const Tensor total = Select(totals, 0, lane);
  b.Loop(2);
  b.Apply(Function::kAdd, {total, total}, total);
  b.Add(Op::kEnd);
  b.Output(totals);
  const TestPlan plan(b.graph, {.as_given = true});
  const auto session = plan.Load(OnDevice());

  Floats expected = {1, 2};
  for (int call = 0; call < 6; ++call) {
    llvm::cantFail(session->Select(0, call % 2));
    expected[call % 2] *= 4;
    EXPECT_EQ(Invoke(*session, {})[0], expected);
  }
  EXPECT_EQ(Replays(*session), 4);
  EXPECT_EQ(session->backend().report().replayed_launches, 8);
}

TEST_P(CudaTest, AGraphServesOnlyTheMemoryThatItWasRecordedOn) {
  TestGraph b;
  const Tensor total = b.Stored("total", {1}, Space::kState);
  b.Apply(Function::kAdd, {total, total}, total);
  b.Output(total);
  const TestPlan plan(b.graph, {.as_given = true});
  const auto session = plan.Load(OnDevice());
  const auto other = plan.Load(OnDevice());
  const Memory bindings[] = {session->executor().memory(),
                             other->executor().memory()};

  for (const float expected : {2.0F, 4.0F, 8.0F}) {
    for (const Memory& memory : bindings) {
      ASSERT_TRUE(session->executor().Bind(memory).ok());
      EXPECT_EQ(Invoke(*session, {})[0], Floats{expected});
    }
  }
  EXPECT_EQ(Replays(*session), 4);
}

TEST_P(CudaTest, ABranchOnDataRunsBetweenTwoGraphs) {
  TestGraph b;
  const Tensor y = b.New("y", {});
  b.Fill(y, 1);
  b.Add(Op::kIf, {Read(b.Input("flag", {}, DType::kBool))});
  b.Fill(y, 2);
  b.Add(Op::kEnd);
  b.Output(b.Negated("z", y));
  const TestPlan plan(b.graph, {.as_given = true});
  const auto session = plan.Load(OnDevice());

  for (const bool flag : {true, false, true, false}) {
    EXPECT_EQ(Invoke(*session, {Flag(flag)})[0], Floats{flag ? -2.0F : -1.0F});
  }
  EXPECT_EQ(Replays(*session), 6);
}

TEST_P(CudaTest, AnEventReachesPastABranchOnData) {
  TestGraph b;
  const Tensor flag = b.Input("flag", {}, DType::kBool);
  const Tensor x = b.Input("x", {16});
  b.Add(Op::kRecord).attributes.event = 0;
  Node& side_waits = b.Add(Op::kWait);
  side_waits.stream = 1;
  const Tensor y = b.Negated("y", x);
  b.graph.entry_points[0].nodes.back().stream = 1;
  Node& side_ends = b.Add(Op::kRecord);
  side_ends.attributes.event = 1;
  side_ends.stream = 1;
  b.Add(Op::kIf, {Read(flag)});
  b.Fill(b.New("unused", {}), 0);
  b.Add(Op::kEnd);
  b.Add(Op::kWait).attributes.event = 1;
  b.Output(b.Negated("z", y));
  const TestPlan plan(b.graph, {.as_given = true});
  const auto session = plan.Load(OnDevice());

  for (const float start : {1.0F, 2.0F, 3.0F}) {
    EXPECT_EQ(Invoke(*session, {Flag(true), Ramp(start)})[0],
              ToFloats(Ramp(start)));
  }
  EXPECT_EQ(Replays(*session), 4);
  EXPECT_EQ(session->backend().report().warning, nullptr);
}

TEST_P(CudaTest, AnIndexOutOfRangeFailsAReplay) {
  TestGraph b;
  const Tensor y = b.New("y", {});
  b.Add(Op::kGather, {Read(b.Stored("table", {4}, Space::kWeight)),
                      Read(b.Input("index", {}, DType::kI64)), Write(y)});
  b.Output(y);
  const TestPlan plan(b.graph, {.as_given = true});
  const auto session = plan.Load(OnDevice());

  for (const int index : {1, 2, 4, 3}) {
    Array array{DType::kI64, {}, std::vector<std::byte>(8)};
    array.bytes[0] = static_cast<std::byte>(index);
    llvm::cantFail(session->SetInputs(std::vector{array}));
    EXPECT_EQ(session->Run().code,
              index == 4 ? Code::kIndexOutOfRange : Code::kOk);
  }
  EXPECT_EQ(Replays(*session), 3);
}

TEST_P(CudaTest, OnlyRecordingAGraphTakesDeviceMemory) {
  const TestPlan plan(MakeTwoStreamGraph(1), {.as_given = true});
  const auto session = plan.Load(OnDevice());
  const int64_t loaded = UsedBytes();
  Invoke(*session, {Ramp(0)});
  EXPECT_EQ(UsedBytes(), loaded);
  Invoke(*session, {Ramp(0)});
  const int64_t recorded = UsedBytes();
  for (int call = 0; call < 20; ++call) Invoke(*session, {Ramp(0)});
  EXPECT_EQ(UsedBytes(), recorded);
}

TEST_P(CudaTest, TheLibrariesTakeOrdinaryLayersAlsoInAGraph) {
  TestGraph b;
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

TEST_P(CudaTest, ALibrarysRefusalAtLaunchIsWorkedRoundAndToldOnce) {
  if (!emulated()) GTEST_SKIP() << "only a stand-in refuses on request";
  TestGraph b;
  const Tensor x = b.New("x", {4, 4});
  b.Fill(x, 2);
  const Tensor y = b.New("y", {4, 4});
  b.Add(Op::kMatmul, {Read(x), Read(x), {}, Write(y)});
  b.Output(y);
  const TestPlan plan(b.graph, {.as_given = true});
  std::vector<std::string> warnings;
  SessionOptions options = OnDevice();
  options.warn = [&](const char* text) { warnings.emplace_back(text); };
  bool& refuses =
      InModule<emulator::LibraryState*()>(emulator::kLibraryStateSymbol)()
          ->refuses_launches;

  // From the first run on, or only once the graph is being recorded.
  for (const int first_refusal : {0, 1}) {
    const auto session = plan.Load(options);
    for (int call = 0; call < 3; ++call) {
      refuses = call >= first_refusal;
      EXPECT_THAT(Invoke(*session, {})[0], testing::Each(16));
    }
    refuses = false;
    EXPECT_EQ(Replays(*session), first_refusal == 0 ? 2 : 0);
  }
  EXPECT_THAT(warnings, testing::ElementsAre(HasSubstr("a library refused"),
                                             HasSubstr("no CUDA graph")));
}

TEST_P(CudaTest, AnEmbedderChoosesTheGpuAndKeepsItsOwn) {
  const auto backend_on =
      InModule<decltype(memplan_cuda_backend_on)>("memplan_cuda_backend_on");
  EXPECT_EQ(backend_on(-1), nullptr);
  const auto open = [&](int ordinal, Device*& device) {
    const memplan_backend* backend = backend_on(ordinal);
    return backend->open_device(backend->ordinal, device);
  };
  const Device* own = CurrentDevice();
  const TestPlan plan(MakeTwoStreamGraph(1), {.as_given = true});
  int ordinal = 0;
  for (Device* device = nullptr; open(ordinal, device).ok(); ++ordinal) {
    EXPECT_EQ(device->ordinal(), ordinal);
    const auto session = plan.Load({.device = device});
    for (const float start : {1.0F, 2.0F, 3.0F}) {
      EXPECT_THAT(Invoke(*session, {Ramp(start)})[0], testing::Each(start));
    }
    EXPECT_EQ(CurrentDevice(), own);
  }
  EXPECT_GE(ordinal, emulated() ? 2 : 1);
  Device* none = nullptr;
  EXPECT_THAT(open(ordinal, none).message, HasSubstr("no visible GPU"));
}

TEST_P(CudaTest, ARunFollowsTheWorkOnTheEmbeddersStream) {
  std::unique_ptr<Backend> embedder;
  ASSERT_TRUE(CurrentDevice()->MakeBackend({}, embedder).ok());
  ASSERT_TRUE(embedder->Reserve({.steps = 1}).ok());
  SessionOptions options = OnDevice();
  options.backend.stream = embedder->native_stream(0);
  const TestPlan plan(MakeTwoStreamGraph(1), {.as_given = true});
  const auto session = plan.Load(options);
  const TensorRef input =
      session->executor().Resolve(session->entry().inputs()->Get(0)->operand());

  for (const float start : {1.0F, 2.0F, 3.0F}) {
    const Attributes ramp{.literals = {{0, start, 0}, {0, 1, 0}}};
    flatbuffers::FlatBufferBuilder builder;
    builder.Finish(fb::Attributes::Pack(builder, &ramp));
    const Call fill{.op = Op::kFill,
                    .attributes = flatbuffers::GetRoot<fb::Attributes>(
                        builder.GetBufferPointer()),
                    .operands = {&input, 1}};
    ASSERT_TRUE(embedder->Prepare(fill).ok());
    ASSERT_TRUE(embedder->Launch(fill).ok());
    ASSERT_TRUE(session->Run().ok());
    EXPECT_THAT(ToFloats(*Must(session->ReadOutputs())[0]),
                testing::Each(start));
  }
  EXPECT_EQ(Replays(*session), 2);
}

TEST_P(CudaTest, AnEmbeddersKernelIsRefused) {
  TestGraph b;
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
  TestGraph b;
  b.Fill(b.New("huge", {int64_t{1} << 40}), 0);
  const TestPlan plan(b.graph, {.as_given = true});
  EXPECT_THAT(
      llvm::toString(Session::Load(plan.plan(), OnDevice()).takeError()),
      testing::AllOf(HasSubstr("needs 4,398,046,511,104 bytes"),
                     HasSubstr("are free")));
}

TEST_P(CudaTest, TheProfileAgreesWithTheCpuAndCatchesABrokenOffset) {
  TestGraph b;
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

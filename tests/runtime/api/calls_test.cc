#include <thread>

#include "tests/runtime/api/embedded.h"
#include "tests/support/test_graph.h"

namespace memplan {
namespace {

using testing::HasSubstr;

// y = (state += x) * weight, where both start as 1, 2.
Graph Accumulator() {
  TestGraph b;
  const Tensor state = b.Stored("state", {2}, Space::kState);
  const Tensor y = b.New("y", {2});
  b.Apply(Function::kAdd, {state, b.Input("x", {2})}, state);
  b.Apply(Function::kMul, {state, b.Stored("weight", {2}, Space::kWeight)}, y);
  b.Output(y);
  return b.graph;
}

TEST(CApiTest, StateStartsAsSavedAndSurvivesRunsAndRebinding) {
  const TestPlan plan(Accumulator());
  const EmbeddedModel model(plan);
  Embedded e(model);
  e.Start();

  EXPECT_EQ(e.Run({10, 20}), (Floats{11, 44}));
  ASSERT_EQ(e.Bind(), MEMPLAN_OK);
  EXPECT_EQ(e.Run({1, 1}), (Floats{12, 46}));
  ASSERT_EQ(memplan_reset_state(e.instance, &e.error), MEMPLAN_OK);
  EXPECT_EQ(e.Run({1, 1}), (Floats{2, 6}));

  Embedded heir(model);
  heir.Start();
  heir.memory.state = e.memory.state;
  heir.memory.keep_state = true;
  ASSERT_EQ(heir.Bind(), MEMPLAN_OK);
  EXPECT_EQ(heir.Run({1, 1}), (Floats{3, 8}));
}

TEST(CApiTest, OptionsMayEndBeforeTheStream) {
  const TestPlan plan(Accumulator());
  const EmbeddedModel model(plan);
  Embedded e(model);
  e.options.size = offsetof(memplan_options, stream) - 1;
  EXPECT_EQ(e.Create(), MEMPLAN_BAD_ARGUMENT);
  ++e.options.size;
  e.Start();
  EXPECT_EQ(e.Run({10, 20}), (Floats{11, 44}));
  EXPECT_EQ(memplan_warning(e.instance), nullptr);
}

TEST(CApiTest, AnInstanceCanSwitchBetweenStates) {
  const TestPlan plan(Accumulator());
  const EmbeddedModel model(plan);
  Embedded e(model);
  e.Start();
  const Floats first = e.Run({1, 1});
  const Floats second = e.Run({1, 1});
  const memplan_region own = e.memory.state;

  e.memory.state = e.blocks.Take(own.bytes);
  ASSERT_EQ(e.Bind(), MEMPLAN_OK);
  ASSERT_EQ(memplan_reset_state(e.instance, nullptr), MEMPLAN_OK);
  EXPECT_EQ(e.Run({1, 1}), first);
  e.memory.state = own;
  ASSERT_EQ(e.Bind(), MEMPLAN_OK);
  EXPECT_EQ(e.Run({0, 0}), second);
}

TEST(CApiTest, BindingRefusesTheWholeFileAndSharedRegions) {
  const TestPlan plan(Accumulator());
  const EmbeddedModel model(plan);
  Embedded e(model);
  e.Start();
  const memplan_memory right = e.memory;

  e.memory.weights = model.file.data;
  e.memory.weight_bytes = model.file.bytes;
  EXPECT_EQ(e.Bind(), MEMPLAN_BAD_ARGUMENT);
  EXPECT_THAT(e.error.message, testing::HasSubstr("memplan_find_weights"));
  e.memory = right;
  e.memory.state = e.arenas[0];
  EXPECT_EQ(e.Bind(), MEMPLAN_BAD_ARGUMENT);
  EXPECT_THAT(e.error.message, testing::HasSubstr("overlaps"));
}

TEST(CApiTest, StridedPortsAreCopiedInCOrder) {
  TestGraph b;
  b.Output(Transpose(b.Negated("y", b.Input("x", {2, 3})), 0, 1));
  const TestPlan plan(b.graph, {.as_given = true});
  const EmbeddedModel model(plan);
  Embedded e(model);
  e.Start();

  EXPECT_EQ(e.Run({1, 2, 3, 4, 5, 6}), (Floats{-1, -4, -2, -5, -3, -6}));
  memplan_tensor y = {sizeof y};
  ASSERT_EQ(memplan_get_output(e.instance, 0, 0, &y, &e.error), MEMPLAN_OK);
  EXPECT_STREQ(y.name, "y");
  EXPECT_FALSE(y.contiguous);
  EXPECT_THAT(std::vector(y.shape, y.shape + y.axis_count),
              testing::ElementsAre(3, 2));
  EXPECT_EQ(static_cast<float*>(y.data)[y.strides[1]], -4);
}

TEST(CApiTest, AnExternalInputIsReadWhereItLies) {
  const TestPlan plan(Accumulator(),
                      {.input_rules = {{"", InputPolicy::kExternal}}});
  const EmbeddedModel model(plan);
  Embedded e(model);
  e.Start();
  float frame[] = {3, 4};
  e.externals.at(0) = {frame, sizeof frame};

  ASSERT_EQ(e.Bind(), MEMPLAN_OK);
  ASSERT_EQ(memplan_run(e.instance, 0, &e.error), MEMPLAN_OK);
  EXPECT_EQ(e.Output(), (Floats{4, 12}));
}

TEST(CApiTest, AScalarIsSetByName) {
  TestGraph b;
  const VariableId lane =
      b.graph.AddVariable({"lane", VariableKind::kCallScalar, 2});
  const Tensor caches =
      b.graph.AddTensor("caches", DType::kF32, {2, 1}, Space::kState);
  b.Copy(b.Input("x", {1}), Select(caches, 0, lane));
  b.Output(caches);
  const TestPlan plan(b.graph);
  const EmbeddedModel model(plan);
  Embedded e(model);
  e.Start();

  ASSERT_EQ(memplan_set_scalar(e.instance, "lane", 1, &e.error), MEMPLAN_OK);
  EXPECT_EQ(e.Run({7}), (Floats{0, 7}));
  EXPECT_EQ(memplan_set_scalar(e.instance, "lane", 2, &e.error),
            MEMPLAN_BAD_ARGUMENT);
  EXPECT_EQ(memplan_set_scalar(e.instance, "row", 0, &e.error),
            MEMPLAN_BAD_ARGUMENT);
}

const char* ScaleByContext(const memplan_call* call, void* context) {
  memplan_tensor x = {sizeof x};
  memplan_tensor y = {sizeof y};
  EXPECT_EQ(memplan_call_operand_count(call), 2);
  EXPECT_EQ(memplan_call_operand(call, 0, &x, nullptr), MEMPLAN_OK);
  EXPECT_EQ(memplan_call_operand(call, 1, &y, nullptr), MEMPLAN_OK);
  EXPECT_EQ(memplan_call_operand(call, 2, &y, nullptr), MEMPLAN_BAD_ARGUMENT);
  EXPECT_TRUE(y.writable && !x.writable);
  EXPECT_STREQ(memplan_call_arguments(call), R"({"mode":1})");
  const float value = *static_cast<float*>(x.data);
  *static_cast<float*>(y.data) = value * *static_cast<float*>(context);
  return value < 0 ? "it is negative" : nullptr;
}

TEST(CApiTest, AnOpaqueStepRunsTheCallersKernel) {
  TestGraph b;
  const Tensor y = b.New("y", {});
  b.Add(Op::kOpaque, {Read(b.Input("x", {})), Write(y)}).attributes = {
      .kernel = "my.scale", .arguments = R"({"mode":1})"};
  b.Output(y);
  const TestPlan plan(b.graph);
  const EmbeddedModel model(plan);
  Embedded e(model);

  EXPECT_EQ(e.Create(), MEMPLAN_NO_KERNEL);
  EXPECT_STREQ(e.error.message,
               "step 0, my.scale: no kernel is registered for it");
  EXPECT_EQ(e.instance, nullptr);

  // As a later header might have them.
  struct Longer {
    memplan_kernel kernel;
    int64_t more = 0;
  };
  float factor = 3;
  const Longer kernels[] = {
      {{sizeof(Longer), "other", ScaleByContext}},
      {{sizeof(Longer), "my.scale", ScaleByContext, &factor}}};
  e.options.kernels = &kernels[0].kernel;
  e.options.kernel_count = 2;
  e.Start();
  ASSERT_EQ(e.Write(Floats{-1}), MEMPLAN_OK);
  EXPECT_EQ(memplan_run(e.instance, 0, &e.error), MEMPLAN_BACKEND_FAILED);
  EXPECT_STREQ(e.error.message, "step 0, my.scale: it is negative");
  EXPECT_EQ(e.Run({2}), Floats{6});
}

TEST(CApiTest, WrongFilesHaveCodesOfTheirOwn) {
  const TestPlan plan(Accumulator());
  const EmbeddedModel model(plan);
  memplan_error error = {sizeof error};
  const memplan_plan* loaded = model.plan;
  const void* weights = nullptr;

  EXPECT_EQ(memplan_load_plan(nullptr, 100, &loaded, &error),
            MEMPLAN_NOT_A_PLAN);
  EXPECT_EQ(memplan_load_plan(plan.bytes().data(), 40, &loaded, &error),
            MEMPLAN_DAMAGED_PLAN);
  EXPECT_EQ(loaded, nullptr);
  EXPECT_EQ(memplan_find_weights(model.plan, 0, model.file.data,
                                 model.file.bytes - 1, &weights, &error),
            MEMPLAN_WRONG_WEIGHTS);
  EXPECT_EQ(error.code, MEMPLAN_WRONG_WEIGHTS);
  EXPECT_THAT(error.message, HasSubstr("cut off"));
}

TEST(CApiTest, MisuseIsRefusedWithItsCause) {
  const TestPlan plan(Accumulator());
  const EmbeddedModel model(plan);
  Embedded e(model);
  const auto refused = [&](memplan_code code) -> std::string {
    return code == MEMPLAN_BAD_ARGUMENT ? e.error.message : "not refused";
  };
  memplan_sizes sizes = {};
  char small[64];

  EXPECT_THAT(refused(memplan_get_sizes(model.plan, 0, &sizes, &e.error)),
              HasSubstr("its size"));
  EXPECT_THAT(refused(memplan_get_sizes(model.plan, 1, &sizes, &e.error)),
              HasSubstr("no such rank"));
  EXPECT_THAT(refused(memplan_run(nullptr, 0, &e.error)), HasSubstr("null"));
  EXPECT_THAT(refused(memplan_create(model.plan, &e.options, small,
                                     sizeof small, &e.instance, &e.error)),
              HasSubstr("storage"));
  e.Start();
  EXPECT_THAT(refused(e.Write(Floats{1})), HasSubstr("number of bytes"));
  EXPECT_THAT(refused(e.Write(Floats{1, 2}, 1)), HasSubstr("no such input"));
  EXPECT_THAT(refused(memplan_run(e.instance, 1, &e.error)),
              HasSubstr("no such entry"));
  --e.arenas[0].bytes;
  EXPECT_THAT(refused(e.Bind()), HasSubstr("arena is too small"));
  EXPECT_THAT(refused(memplan_run(e.instance, 0, &e.error)),
              HasSubstr("no memory"));
  EXPECT_THAT(refused(e.Write(Floats{1, 2})), HasSubstr("no memory"));
}

TEST(CApiThreadsTest, InstancesShareAPlanAndItsWeights) {
  const TestPlan plan(Accumulator());
  const EmbeddedModel model(plan);
  std::vector<std::jthread> threads;
  for (const float step : {1, 2, 3, 4}) {
    threads.emplace_back([&model, step] {
      Embedded e(model);
      e.Start();
      for (int run = 1; run < 200; ++run) e.Run({step, step});
      EXPECT_EQ(e.Run({step, step}), (Floats{1 + 200 * step, 4 + 400 * step}));
    });
  }
}

TEST(CApiThreadsTest, RanksMeetInAWorld) {
  TestGraph b;
  b.graph.communicators.push_back({"all", 2});
  const Tensor y = b.New("y", {2});
  b.Add(Op::kAllReduce, {Read(b.Input("x", {2})), Write(y)});
  b.Output(y);
  Job job{{Normalize(b.graph)}, {{.groups = {0}}, {.groups = {0}}}};
  job.groups = {{0, 1}};
  const TestPlan plan(job, {});
  const EmbeddedModel model(plan);
  Embedded alone(model);
  EXPECT_EQ(alone.Create(), MEMPLAN_BAD_ARGUMENT);
  memplan_world* world = nullptr;
  ASSERT_EQ(memplan_open_world(plan.bytes().data(), plan.bytes().size(),
                               memplan_cpu_backend(), 60, &world, nullptr),
            MEMPLAN_OK);
  uint32_t first = 0;
  uint32_t count = 0;
  memplan_get_local_ranks(world, &first, &count);
  ASSERT_EQ(count, 2);

  std::vector<std::jthread> threads;
  for (uint32_t rank = first; rank < first + count; ++rank) {
    threads.emplace_back([&, rank] {
      Embedded e(model);
      e.options.world = world;
      e.options.rank = rank;
      e.Start();
      const auto own = static_cast<float>(rank + 1);
      EXPECT_EQ(e.Run({own, 10 * own}), (Floats{3, 30}));
    });
  }
  threads.clear();
  EXPECT_EQ(memplan_close_world(world, nullptr), MEMPLAN_OK);
}

}  // namespace
}  // namespace memplan

#include "runtime/core/executor.h"

#include <gmock/gmock.h>

#include "profiler/verify/verify.h"
#include "runtime/cpu/cpu_backend.h"
#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

TEST(ExecutorTest, NestedLoopsMoveViewsAndCarryValues) {
  TestGraph b;
  const Tensor table = b.Stored("table", {2, 3}, Space::kWeight);
  const Tensor sum = b.New("sum", {});
  const Tensor running = b.New("running", {2, 3});
  b.Fill(sum, 0);
  const VariableId row = b.Loop(2);
  const VariableId column = b.Loop(3);
  b.Apply(Function::kAdd, {sum, Select(Select(table, 0, row), 0, column)}, sum);
  b.Copy(sum, Select(Select(running, 0, row), 0, column));
  b.Add(Op::kEnd);
  b.Add(Op::kEnd);
  b.Output(running);
  const TestPlan plan(b.graph);

  EXPECT_THAT(Verify(plan.plan()), IsEmpty());
  EXPECT_EQ(Invoke(*plan.Load(), {})[0], (Floats{1, 3, 6, 10, 15, 21}));
}

TEST(ExecutorTest, AScalarChoosesALaneOfTheState) {
  TestGraph b;
  const VariableId lane =
      b.graph.AddVariable({"lane", VariableKind::kCallScalar, 2});
  const Tensor caches =
      b.graph.AddTensor("caches", DType::kF32, {2, 1}, Space::kState);
  const Tensor cache = Select(caches, 0, lane);
  b.Apply(Function::kAdd, {cache, b.Input("x", {1})}, cache);
  b.Output(caches);
  const TestPlan plan(b.graph);
  const auto session = plan.Load();

  EXPECT_EQ(Invoke(*session, {ToArray({5}, {1})})[0], (Floats{5, 0}));
  ASSERT_TRUE(session->executor().SetScalar(Index(lane), 1).ok());
  EXPECT_EQ(Invoke(*session, {ToArray({7}, {1})})[0], (Floats{5, 7}));
  EXPECT_EQ(session->executor().SetScalar(Index(lane), 2).code,
            Code::kBadArgument);
}

TEST(ExecutorTest, RanksShareAProgramAndDifferByBindings) {
  TestGraph b;
  const VariableId shard =
      b.graph.AddVariable({"tp", VariableKind::kRankBinding, 2});
  const Tensor mine =
      Select(b.Stored("weight", {2, 2}, Space::kWeight), 0, shard);
  const Tensor y = b.New("y", {2});
  b.Add(Op::kIf).attributes.variable = Index(shard);
  b.Apply(Function::kNeg, {mine}, y);
  b.Add(Op::kElse);
  b.Copy(mine, y);
  b.Add(Op::kEnd);
  b.Output(y);
  const TestPlan plan(Job{{Normalize(b.graph)}, {{0, {0}}, {0, {1}}}}, {});

  EXPECT_THAT(Verify(plan.plan()), IsEmpty());
  EXPECT_EQ(plan.plan().program_count(), 1);
  EXPECT_EQ(Invoke(*plan.Load({.rank = 0}), {})[0], (Floats{1, 2}));
  EXPECT_EQ(Invoke(*plan.Load({.rank = 1}), {})[0], (Floats{-3, -4}));
}

TEST(ExecutorTest, EntryPointsShareTheArenaAndTheState) {
  TestGraph b;
  const Tensor state = b.Stored("state", {16}, Space::kState);
  b.Copy(b.Input("x", {16}), state);
  b.graph.entry_points.push_back({.name = "read"});
  b.Output(b.Negated("y", state));
  const TestPlan plan(b.graph);
  const auto session = plan.Load();

  Invoke(*session, {ToArray(Floats(16, 3), {16})});
  ASSERT_TRUE(session->executor().Run(1).ok());

  EXPECT_THAT(Verify(plan.plan()), IsEmpty());
  EXPECT_EQ(plan.arena_bytes(), 64);
  EXPECT_EQ(ToFloats(Must(session->ReadPort(
                *plan.table().entry_points()->Get(1)->outputs()->Get(0)))),
            Floats(16, -3));
}

TEST(ExecutorTest, AnOpaqueStepRunsOnceItHasAKernel) {
  TestGraph b;
  const Tensor y = b.New("y", {});
  b.Add(Op::kOpaque, {Read(b.Input("x", {})), Write(y)}).attributes.kernel =
      "my.triple";
  b.Output(y);
  const TestPlan plan(b.graph);
  const Kernel triple{
      "my.triple", [](const Call& call, void*) noexcept {
        *reinterpret_cast<float*>(call.operands[1].data) =
            3 * *reinterpret_cast<const float*>(call.operands[0].data);
        return Status{};
      }};

  EXPECT_THAT(llvm::toString(Session::Load(plan.plan(), {}).takeError()),
              HasSubstr("my.triple"));
  EXPECT_EQ(
      Invoke(*plan.Load({.kernels = {&triple, 1}}), {ToArray({2}, {})})[0],
      Floats{6});
}

TEST(ExecutorTest, MemoryThatIsShortOrMisalignedIsRefused) {
  TestGraph b;
  b.Output(b.Input("x", {16}));
  const TestPlan plan(b.graph);
  const auto backend = MakeCpuBackend();
  StandaloneExecutor executor(plan.plan(), 0, *backend);
  ASSERT_TRUE(executor.Prepare().ok());

  alignas(64) std::array<std::byte, 128> memory;
  const auto bind = [&](size_t offset, size_t size) {
    const std::span<std::byte> pool = std::span(memory).subspan(offset, size);
    return executor.Bind({.pools = {&pool, 1}}).code;
  };

  EXPECT_EQ(executor.Run(0).code, Code::kBadArgument);
  EXPECT_EQ(bind(0, 63), Code::kBadArgument);
  EXPECT_EQ(bind(32, 64), Code::kBadArgument);
  EXPECT_EQ(bind(64, 64), Code::kOk);
}

}  // namespace
}  // namespace memplan

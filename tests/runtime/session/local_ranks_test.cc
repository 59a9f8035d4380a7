// What no decoder's plan reaches: flat shards, and kernels at fault.

#include "runtime/session/local_ranks.h"

#include <gmock/gmock.h>

#include <cstring>

#include "profiler/ranks/job_profile.h"
#include "runtime/session/runner.h"
#include "schema/support/error.h"
#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

void OnThreads(const TestPlan& plan,
               llvm::function_ref<llvm::Error(Peers&)> work) {
  LocalRanks ranks =
      Must(LocalRanks::Open(plan.plan(), {.device = &CpuDevice()}));
  EXPECT_EQ(llvm::toString(ranks.End(ranks.OnEachRank(work))), "");
}

TEST(RunnerTest, CallsAddUpInFlatShardsThatAnotherEntryPointShows) {
  // The columns of x[2, 3] go to two halves, the second padded. Each half is
  // flattened behind one other element, and cut in two:
  //   0 1 | 2 .     half 0:  . 0 1 | 3 4 .
  //   3 4 | 5 .     half 1:  . 2 . | 5 . .
  TestGraph b;
  const auto binding = [&](const char* name) {
    return static_cast<uint32_t>(
        b.graph.AddVariable({name, VariableKind::kRankBinding, 2}));
  };
  const fb::ShardingT sharding{
      .shape = {2, 3},
      .splits = {{2, 0, binding("half"), 1, fb::SplitKind::kBlock},
                 {3, 1, binding("piece"), 0, fb::SplitKind::kFlat}}};
  const Tensor sum = b.Stored("sum", {3}, Space::kState);
  b.Apply(Function::kAdd, {sum, b.Input("x", {3})}, sum);
  b.entry().inputs[0].sharding = sharding;
  b.graph.entry_points.push_back({.name = "show"});
  b.Output(sum);
  b.entry().outputs[0].sharding = sharding;
  const TestPlan plan(
      Job{{Normalize(b.graph)},
          {{0, {0, 0}}, {0, {0, 1}}, {0, {1, 0}}, {0, {1, 1}}, {0, {1, 1}}}},
      {.as_given = true});
  const Interface add = Must(DescribeEntryPoint(plan.plan(), "forward"));
  const Interface show = Must(DescribeEntryPoint(plan.plan(), "show"));
  EXPECT_EQ(show.outputs[0].holders.size(), 4);

  LocalRanks ranks =
      Must(LocalRanks::Open(plan.plan(), {.device = &CpuDevice()}));
  Engine engine = Must(Engine::Load(plan.plan(), plan.Complete({}), ranks));
  const Array x = ToArray({0, 10, 20, 30, 40, 50}, {2, 3});
  Must(engine.Call(add, {&x, 1}));
  Must(engine.Call(add, {&x, 1}));
  const Outputs shown = Must(engine.Call(show, {}));

  // Every shard began as 1, 2, 3.
  EXPECT_THAT(ToFloats(*shown.at(0)), ElementsAre(2, 23, 42, 61, 82, 101));
}

TEST(LocalRanksTest, AFailureKeepsItsCodeAndEndsOnlyAJobOfSeveralRanks) {
  TestGraph b;
  b.Output(b.Input("x", {1}));
  for (const size_t count : {1, 3}) {
    const TestPlan plan(Job{{Normalize(b.graph)}, std::vector<Rank>(count)},
                        {.as_given = true});
    LocalRanks ranks =
        Must(LocalRanks::Open(plan.plan(), {.device = &CpuDevice()}));
    const auto last_fails = [&](Peers& peers) {
      return peers.rank() + 1 == count ? ToError({Code::kIndexOutOfRange, "no"})
                                       : Barrier(&peers);
    };
    const auto outcome = [&](llvm::function_ref<llvm::Error(Peers&)> work) {
      llvm::Error error = ranks.OnEachRank(work);
      return error ? CodeOf(llvm::errorToErrorCode(std::move(error)))
                   : Code::kOk;
    };
    EXPECT_EQ(outcome(last_fails), Code::kIndexOutOfRange);
    EXPECT_EQ(outcome([](Peers& peers) { return Barrier(&peers); }),
              count == 1 ? Code::kOk : Code::kRankLost);
  }
}

struct KernelFaults {
  int64_t spilled_bytes = 0;
  bool allocates = false;
  std::unique_ptr<int> kept;
};

Status ZeroWithFaults(const Call& call, void* context) noexcept {
  auto& faults = *static_cast<KernelFaults*>(context);
  std::memset(call.operands[0].data, 0, 64 + faults.spilled_bytes);
  if (faults.allocates) faults.kept = std::make_unique<int>();
  return {};
}

// Three ranks zero a tensor and reduce it.
JobProfile MeasureWithFaultsOnRank1(KernelFaults faults) {
  TestGraph b;
  b.graph.communicators = {{"world", 3}};
  const Tensor x = b.New("x", {16});
  b.Add(Op::kOpaque, {Write(x)}).attributes.kernel = "zero";
  b.Add(Op::kAllReduce, {Read(x), Write(x)});
  b.Output(x);
  const TestPlan plan(Job{{Normalize(b.graph)},
                          std::vector<Rank>(3, {.groups = {0}}),
                          {{0, 1, 2}}},
                      {.as_given = true});
  const EntryCall call{Must(DescribeEntryPoint(plan.plan(), "forward"))};
  JobProfile job;
  OnThreads(plan, [&](Peers& peers) -> llvm::Error {
    KernelFaults none;
    const Kernel kernel{"zero", ZeroWithFaults,
                        peers.rank() == 1 ? &faults : &none};
    MEMPLAN_ASSIGN_OR_RETURN(
        JobProfile measured,
        MeasureJob(plan.plan(), plan.Complete({.kernels = {&kernel, 1}}),
                   {&call, 1}, {}, peers));
    if (peers.rank() == 0) job = std::move(measured);
    return llvm::Error::success();
  });
  return job;
}

TEST(JobProfileTest, OneRanksStrayWriteIsFoundWhileTheOthersKeepInStep) {
  EXPECT_THAT(MeasureWithFaultsOnRank1({.spilled_bytes = 4}).findings,
              ElementsAre(AllOf(StartsWith("rank 1: step 0"),
                                HasSubstr("outside its results"))));
}

TEST(JobProfileTest, AnAllocationCountsOnlyOnItsRank) {
  const JobProfile job = MeasureWithFaultsOnRank1({.allocates = true});
  std::vector<int64_t> counts;
  for (const RankProfile& rank : job.ranks) {
    if (!rank.calls[0].heap) GTEST_SKIP() << "a sanitizer owns malloc";
    counts.push_back(rank.calls[0].heap->own_allocations);
  }
  EXPECT_THAT(counts, ElementsAre(0, 1, 0));
}

}  // namespace
}  // namespace memplan

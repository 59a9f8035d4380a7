#include <gmock/gmock.h>

#include <functional>

#include "profiler/verify/verify.h"
#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// A program whose one communicator is the whole world, and whose one variable
// is bound to the rank.
class Member : public TestGraph {
 public:
  explicit Member(uint32_t world = 2)
      : self(graph.AddVariable({"self", VariableKind::kRankBinding, world})) {
    graph.communicators = {{"world", world}};
  }

  Tensor Ones(const Dims& shape, DType dtype = DType::kF32) {
    const Tensor x = New("x", shape, dtype);
    Fill(x, 1);
    return x;
  }
  Node& AllReduce(const Tensor& x) {
    return Add(Op::kAllReduce, {Read(x), Write(x)});
  }
  void Exchange(std::vector<Operand> operands, std::vector<int64_t> peers) {
    Add(Op::kExchange, std::move(operands)).attributes.peers = std::move(peers);
  }
  void Send(int64_t count, int64_t peer = 1) {
    Exchange({Read(Ones({count}))}, {peer});
  }
  void Receive(int64_t count, int64_t peer = 1, DType dtype = DType::kF32) {
    Exchange({Write(New("got", {count}, dtype))}, {peer});
  }
  void OutputPart(const Dims& part, std::vector<int64_t> whole,
                  std::vector<fb::Split> splits) {
    Output(Ones(part));
    entry().outputs.back().sharding = {.shape = std::move(whole),
                                       .splits = std::move(splits)};
  }

  VariableId self;
};

// Ranks take the programs in turn.
Job WorldOf(const std::vector<Member>& members) {
  Job job{.groups = {{}}, .axes = {"tp"}};
  for (const Member& member : members) {
    job.programs.push_back(Normalize(member.graph));
  }
  for (uint32_t i = 0; i < members[0].graph.communicators[0].size; ++i) {
    job.ranks.push_back(
        {static_cast<uint32_t>(i % members.size()), {i}, {0}, {i}});
    job.groups[0].push_back(i);
  }
  return job;
}

std::vector<std::string> FaultsOf(const Job& job) {
  return Verify(TestPlan(job, {.as_given = true}).plan());
}

std::vector<std::string> FaultsOf(const std::vector<Member>& members) {
  return FaultsOf(WorldOf(members));
}

TEST(RanksTest, InPlaceCollectivesMustUseTheMembersOwnPart) {
  for (const Op op : {Op::kAllGather, Op::kReduceScatter}) {
    Member m(3);
    const Tensor whole = m.Ones({3, 4});
    const Tensor part = Select(whole, 0, m.self);
    m.Add(op, {Read(op == Op::kAllGather ? part : whole),
               Write(op == Op::kAllGather ? whole : part)});
    Job job = WorldOf({m});
    EXPECT_THAT(FaultsOf(job), IsEmpty());
    job.ranks[2].bindings = {1};
    EXPECT_THAT(FaultsOf(job),
                ElementsAre(HasSubstr("on rank 2 the part begins at element 4 "
                                      "of the whole, but that of member 2 "
                                      "begins at 8")));
  }
}

TEST(RanksTest, APartMayLieBesideItsWholeButNotAcrossIt) {
  const auto faults = [](int64_t start) {
    Member m;
    const Tensor x = m.Ones({12});
    m.Add(Op::kAllGather,
          {Read(Slice(x, 0, start, 4)), Write(Slice(x, 0, 0, 8))});
    return FaultsOf({m});
  };
  EXPECT_THAT(faults(8), IsEmpty());
  EXPECT_THAT(faults(7), ElementsAre(HasSubstr("on rank 0")));
  EXPECT_THAT(faults(0), ElementsAre(HasSubstr("on rank 1")));
}

TEST(RanksTest, AnAllToAllNeedsOperandsApartAndItsLikeOnEachMember) {
  const auto swapping = [](int64_t start) {
    Member m;
    const Tensor x = m.Ones({8});
    m.Add(Op::kAllToAll,
          {Read(Slice(x, 0, start, 4)), Write(Slice(x, 0, 0, 4))});
    return m;
  };
  EXPECT_THAT(FaultsOf({swapping(4)}), IsEmpty());
  EXPECT_THAT(FaultsOf({swapping(0)}), ElementsAre(HasSubstr("overwrites")));
  Member summing;
  summing.AllReduce(summing.Ones({4}));
  EXPECT_THAT(FaultsOf({swapping(4), summing}),
              ElementsAre(HasSubstr("an all-to-all of 4 float32")));
}

TEST(RanksTest, APartMayNotMoveWithTheCall) {
  Member m;
  const VariableId lane =
      m.graph.AddVariable({"lane", VariableKind::kCallScalar, 2});
  const Tensor whole = m.Ones({2, 4});
  m.Add(Op::kAllGather, {Read(Select(whole, 0, lane)), Write(whole)});
  EXPECT_THAT(FaultsOf({m}), ElementsAre(HasSubstr("changes with 'lane'")));
}

// Sends "sent" round the ring on stream 1 while stream 0 does `meanwhile`.
Job Overlapped(const std::function<void(Member&, const Tensor&)>& meanwhile,
               bool holds) {
  Member m;
  const Tensor sent = m.New("sent", {16});
  const Tensor got = m.New("got", {16});
  m.Fill(sent, 1);
  m.Record(0);
  m.stream = 1;
  m.Wait(0);
  m.Exchange({Read(sent), Write(got)}, {1, 1});
  m.Record(1);
  m.stream = 0;
  meanwhile(m, sent);
  m.Wait(1);
  if (holds) m.entry().nodes.back().operands = {Read(sent), Read(got)};
  m.Output(got);
  return WorldOf({m});
}

TEST(RanksTest, ATransfersBufferIsNotFreeUntilItsWait) {
  const auto other_work = [](Member& m, const Tensor&) {
    m.Fill(m.New("other", {16}), 2);
  };
  for (const bool holds : {true, false}) {
    TestPlan plan(Overlapped(other_work, holds), {.as_given = true});
    EXPECT_THAT(Verify(plan.plan()), IsEmpty());
    plan.MoveOnto("other", "sent");
    EXPECT_THAT(Verify(plan.plan()),
                Contains(AllOf(
                    HasSubstr("'sent' and 'other' share bytes"),
                    HasSubstr(holds ? "both are live" : "no event orders"))));
  }
}

TEST(RanksTest, ATransfersOperandMayNotBeOverwrittenBeforeItsWait) {
  const auto overwrite = [](Member& m, const Tensor& sent) {
    m.Fill(Slice(sent, 0, 0, 8), 2);
  };
  EXPECT_THAT(FaultsOf(Overlapped(overwrite, /*holds=*/true)),
              Contains(HasSubstr("race for 'sent'")));
}

TEST(RanksTest, ARingTurnsOnlyIfItsSendAndReceiveAreOneStep) {
  Member together(3);
  together.Exchange({Read(together.Ones({4})), Write(together.New("y", {4}))},
                    {1, 2});
  EXPECT_THAT(FaultsOf({together}), IsEmpty());

  Member apart(3);
  apart.Send(4, 1);
  apart.Receive(4, 2);
  EXPECT_THAT(
      FaultsOf({apart}),
      ElementsAre("entry point 'forward': the waits are circular: rank 0 at "
                  "step 1 (exchange) waits for rank 1 at step 1 (exchange), "
                  "which waits for rank 2 at step 1 (exchange), which waits "
                  "for rank 0"));
}

TEST(RanksTest, OneExchangeMayMeetSeveralOfItsPartners) {
  Member both;
  both.Exchange(
      {Read(both.Ones({4})), Read(both.Ones({5})), Write(both.New("y", {6}))},
      {1, 1, 1});
  const auto partner = [](int64_t first, int64_t second) {
    Member m;
    m.Receive(first);
    m.Send(6);
    m.Receive(second);
    return m;
  };
  EXPECT_THAT(FaultsOf({both, partner(4, 5)}), IsEmpty());
  EXPECT_THAT(FaultsOf({both, partner(5, 4)}),
              ElementsAre(HasSubstr(
                  "rank 0 at step 2 (exchange) sends 4 float32 elements, but "
                  "rank 1 at step 0 (exchange) receives 5 float32 elements")));
}

TEST(RanksTest, AMessageKeepsItsType) {
  Member sender;
  sender.Send(4);
  Member receiver;
  receiver.Receive(4, 1, DType::kI32);
  EXPECT_THAT(FaultsOf({receiver, sender}),
              ElementsAre(HasSubstr("receives 4 int32")));
}

TEST(RanksTest, EverySendNeedsItsReceive) {
  Member sender;
  sender.Send(4);
  sender.Send(4);
  Member receiver;
  receiver.Receive(4);
  EXPECT_THAT(
      FaultsOf({sender, receiver}),
      ElementsAre(AllOf(
          HasSubstr("rank 0 at step 3 (exchange) waits for rank 1, whose last "
                    "transfer is step 0"),
          HasSubstr("rank 0 has 2 sends and rank 1 has 1 receive to match"))));
  EXPECT_THAT(FaultsOf({Member(), receiver}),
              ElementsAre(HasSubstr("rank 0, which never communicates")));
}

TEST(RanksTest, CollectivesMustAgree) {
  Member first;
  first.AllReduce(first.Ones({4}));
  const auto against = [&](const std::function<void(Member&)>& build) {
    Member second;
    build(second);
    return FaultsOf({first, second});
  };
  const auto meets = [](const char* other) {
    return ElementsAre(
        AllOf(HasSubstr("is an all-reduce (sum) of 4 float32 elements, but "
                        "rank 1 at step 1"),
              HasSubstr(other)));
  };
  EXPECT_THAT(against([](Member& m) { m.AllReduce(m.Ones({2, 2})); }),
              IsEmpty());
  EXPECT_THAT(against([](Member& m) { m.AllReduce(m.Ones({8})); }),
              meets("of 8 float32"));
  EXPECT_THAT(against([](Member& m) { m.AllReduce(m.Ones({4}, DType::kI32)); }),
              meets("of 4 int32"));
  EXPECT_THAT(against([](Member& m) {
                m.AllReduce(m.Ones({4})).attributes.reduction = Reduction::kMax;
              }),
              meets("(max)"));
  EXPECT_THAT(against([](Member& m) {
                m.Add(Op::kAllGather,
                      {Read(m.Ones({4})), Write(m.New("y", {8}))});
              }),
              meets("an all-gather"));
  EXPECT_THAT(against([](Member&) {}),
              ElementsAre(HasSubstr("rank 1 has 0 collectives")));
}

TEST(RanksTest, TwoGroupsMustBeUsedInOneOrder) {
  const auto faults = [](uint32_t first_on_rank_1) {
    std::vector<Member> members(2);
    for (const uint32_t rank : {0, 1}) {
      Member& m = members[rank];
      m.graph.communicators.push_back({"again", 2});
      const uint32_t first = rank * first_on_rank_1;
      m.AllReduce(m.Ones({4})).attributes.communicator = first;
      m.AllReduce(m.Ones({4})).attributes.communicator = 1 - first;
    }
    Job job = WorldOf(members);
    job.groups = {{0, 1}, {0, 1}};
    for (Rank& rank : job.ranks) rank.groups = {0, 1};
    return FaultsOf(job);
  };
  EXPECT_THAT(faults(0), IsEmpty());
  EXPECT_THAT(faults(1), ElementsAre(HasSubstr("the waits are circular")));
}

TEST(RanksTest, EntryPointsAreMatchedByName) {
  Member sender;
  sender.Send(4);
  Member receiver;
  receiver.entry().name = "idle";
  receiver.graph.entry_points.emplace_back();
  receiver.Receive(4);
  EXPECT_THAT(FaultsOf({sender, receiver}), IsEmpty());
  receiver.entry().name = "idle";
  EXPECT_THAT(FaultsOf({sender, receiver}),
              ElementsAre(HasSubstr("two entry points called 'idle'")));
}

TEST(RanksTest, EveryMemberListsItsGroup) {
  Job job = WorldOf({Member()});
  job.groups.push_back({0, 1});
  job.ranks[1].groups = {1};
  EXPECT_THAT(FaultsOf(job),
              Contains("rank 0 lists group 0, but its member rank 1 does not"));
}

TEST(RanksTest, PortsOfOneNameAgreeUnlessTheModelsAreSeparate) {
  std::vector<Member> members(2);
  members[0].Input("ids", {4});
  members[1].Input("ids", {5});
  Job job = WorldOf(members);
  EXPECT_THAT(FaultsOf(job),
              ElementsAre(HasSubstr("input 'ids' is float32 [4] on rank 0, but "
                                    "float32 [5] on rank 1")));
  job.axes.clear();
  for (Rank& rank : job.ranks) rank.coordinates.clear();
  EXPECT_THAT(FaultsOf(job), IsEmpty());
}

TEST(RanksTest, TheRanksPartsMustCoverAnOutput) {
  const auto faults = [](fb::SplitKind kind, int64_t extent, int64_t begin) {
    Member m;
    m.OutputPart({kind == fb::SplitKind::kZigZag ? 8 : 4}, {extent},
                 {fb::Split(4, begin, 0, 0, kind)});
    return FaultsOf({m});
  };
  EXPECT_THAT(faults(fb::SplitKind::kBlock, 7, 0), IsEmpty());
  EXPECT_THAT(faults(fb::SplitKind::kBlock, 9, 0),
              ElementsAre(HasSubstr("hold 8 of 9 indices along axis 0")));
  EXPECT_THAT(faults(fb::SplitKind::kZigZag, 16, 0), IsEmpty());
  EXPECT_THAT(faults(fb::SplitKind::kZigZag, 17, 0),
              ElementsAre(HasSubstr("hold 16 of 17")));
  EXPECT_THAT(faults(fb::SplitKind::kFlat, 5, 3), IsEmpty());
  EXPECT_THAT(faults(fb::SplitKind::kFlat, 5, 4),
              ElementsAre(HasSubstr("hold 4 of 5 elements")));
}

TEST(RanksTest, TwoSplitsByOneVariableCoverOnlyADiagonal) {
  const auto faults = [](int64_t rows, int64_t columns) {
    Member m;
    m.OutputPart({2, 2}, {rows, columns},
                 {fb::Split(2, 0, 0, 0, fb::SplitKind::kBlock),
                  fb::Split(2, 0, 0, 1, fb::SplitKind::kBlock)});
    return FaultsOf({m});
  };
  // Rank 1 then has only padding.
  EXPECT_THAT(faults(2, 2), IsEmpty());
  EXPECT_THAT(faults(4, 4), ElementsAre(HasSubstr("along axis 1")));
}

}  // namespace
}  // namespace memplan

#include "planner/transform/state_updates.h"

#include <gtest/gtest.h>

#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

TEST(StateUpdatesTest, AFunctionalUpdateRunsInPlace) {
  TestGraph b;
  const Tensor cache = b.Stored("cache", {2, 256}, Space::kState);
  const Tensor key = b.Input("key", {2});
  // next = select_scatter(cache, slice_scatter(cache[1], key), 1)
  const Tensor row = b.New("row", {256});
  b.Copy(Select(cache, 0, 1), row);
  b.Copy(key, Slice(row, 0, 1, 2));
  const Tensor next = b.New("next", {2, 256});
  b.Copy(cache, next);
  b.Copy(row, Select(next, 0, 1));
  b.Output(b.Negated("y", Slice(Select(next, 0, 1), 0, 0, 4)));
  b.Copy(next, cache);

  const TestPlan plan(b.graph, {.as_given = true});

  EXPECT_EQ(plan.table().steps()->size(), 2);
  EXPECT_EQ(plan.arena_bytes(), 64);
  EXPECT_EQ(plan.table().state_bytes(), 2048);
  EXPECT_EQ(Invoke(*plan.Load(), {ToArray({7, 8}, {2})})[0],
            (Floats{-257, -7, -8, -260}));
}

TEST(StateUpdatesTest, ATemporaryMovesIntoAStridedPartOfTheState) {
  TestGraph b;
  const Tensor cache = b.Stored("cache", {2, 3}, Space::kState);
  const Tensor part = Transpose(Slice(cache, 1, 1, 2), 0, 1);
  const Tensor next = b.New("next", {2, 2});
  b.Copy(part, next);
  b.Fill(Select(next, 0, 1), 0);
  b.Copy(next, part);
  b.Output(cache);
  const TestPlan plan(b.graph, {.as_given = true});

  EXPECT_EQ(plan.arena_bytes(), 0);
  EXPECT_EQ(Invoke(*plan.Load(), {})[0], (Floats{1, 2, 0, 4, 5, 0}));
}

TEST(StateUpdatesTest, AnUpdateBeforeABranchRunsInPlaceUnlessAnArmNeedsTheOld) {
  for (const bool reads_old : {false, true}) {
    TestGraph b;
    const Tensor cache = b.Stored("cache", {256}, Space::kState);
    const Tensor flag = b.New("flag", {}, DType::kBool);
    b.Copy(b.Input("x", {}), flag);
    const Tensor next = b.New("next", {256});
    b.Copy(cache, next);
    b.Fill(Slice(next, 0, 0, 1), 9);
    const Tensor y = b.New("y", {2});
    b.Add(Op::kIf, {Read(flag)});
    b.Fill(y, 0);
    b.Add(Op::kElse);
    b.Copy(Slice(reads_old ? cache : next, 0, 0, 2), y);
    b.Add(Op::kEnd);
    b.Copy(next, cache);
    b.Output(y);
    const TestPlan plan(b.graph, {.as_given = true});

    EXPECT_EQ(plan.arena_bytes() > 1024, reads_old);
    EXPECT_EQ(Invoke(*plan.Load(), {ToArray({0}, {})})[0],
              (Floats{reads_old ? 1.0F : 9.0F, 2}));
  }
}

TEST(StateUpdatesTest, AWhereThatPicksOneRowRunsInPlace) {
  TestGraph b;
  const Tensor cache = b.Stored("cache", {3, 64}, Space::kState);
  const Tensor row = *Broadcast(b.Input("row", {1}), {3, 64});
  const Tensor places = b.New("places", {3, 1}, DType::kI64);
  b.Add(Op::kFill, {Write(places)}).attributes.literals = {{0, 0, 0},
                                                           {1, 1, 1}};
  const Tensor mask = b.New("mask", {3, 1}, DType::kBool);
  b.Apply(Function::kEq, {places}, mask);
  b.entry().nodes.back().attributes.compute = DType::kI64;
  b.entry().nodes.back().attributes.literals = {{1, 1, 1}};
  const Tensor next = b.New("next", {3, 64});
  b.Apply(Function::kWhere, {*Broadcast(mask, {3, 64}), row, cache}, next);
  b.Copy(next, cache);
  b.Output(Select(cache, 1, 0));
  const TestPlan plan(b.graph, {.as_given = true});

  EXPECT_EQ(plan.arena_bytes(), 3 * 64);
  EXPECT_EQ(Invoke(*plan.Load(), {ToArray({-1}, {1})})[0],
            (Floats{1, -1, 129}));
}

TEST(StateUpdatesTest, LayerAfterLayerRunsInPlace) {
  TestGraph b;
  const Tensor cache = b.Stored("cache", {2, 2}, Space::kState);
  Tensor current = cache;
  for (const int64_t layer : {0, 1}) {
    const Tensor row = b.New("row", {2});
    b.Copy(Select(current, 0, layer), row);
    b.Fill(Select(row, 0, layer), 0);
    const Tensor next = b.New("next", {2, 2});
    b.Copy(current, next);
    b.Copy(row, Select(next, 0, layer));
    current = next;
  }
  b.Copy(current, cache);
  b.Output(cache);
  const TestPlan plan(b.graph, {.as_given = true});

  EXPECT_EQ(plan.arena_bytes(), 0);
  EXPECT_EQ(Invoke(*plan.Load(), {})[0], (Floats{0, 2, 3, 0}));
}

TEST(StateUpdatesTest, StateSurvivesFromCallToCall) {
  TestGraph b;
  const Tensor total = b.Stored("total", {2}, Space::kState);
  const Tensor next = b.New("next", {2});
  b.Apply(Function::kAdd, {total, b.Input("x", {2})}, next);
  b.Copy(next, total);
  b.Output(next);

  const TestPlan plan(b.graph, {.as_given = true});
  const auto session = plan.Load();

  EXPECT_EQ(plan.table().steps()->size(), 1);
  EXPECT_EQ(Invoke(*session, {ToArray({10, 20}, {2})})[0], (Floats{11, 22}));
  EXPECT_EQ(Invoke(*session, {ToArray({10, 20}, {2})})[0], (Floats{21, 42}));
}

TEST(StateUpdatesTest, TheCopyStaysWhileTheOldValueIsNeeded) {
  TestGraph b;
  const Tensor state = b.Stored("state", {2}, Space::kState);
  const Tensor next = b.Negated("next", state);
  const Tensor change = b.New("change", {2});
  b.Apply(Function::kSub, {next, state}, change);
  b.Copy(next, state);
  b.Output(change);
  EXPECT_EQ(Invoke(*TestPlan(b.graph, {.as_given = true}).Load(), {})[0],
            (Floats{-2, -4}));
}

TEST(StateUpdatesTest, AShiftIsNotRunOverItsSource) {
  TestGraph b;
  const Tensor window = b.Stored("window", {4}, Space::kState);
  const Tensor next = b.New("next", {4});
  b.Fill(Slice(next, 0, 0, 1), 0);
  b.Copy(Slice(window, 0, 0, 3), Slice(next, 0, 1, 3));
  b.Copy(next, window);
  b.Output(window);
  EXPECT_EQ(Invoke(*TestPlan(b.graph, {.as_given = true}).Load(), {})[0],
            (Floats{0, 1, 2, 3}));
}

}  // namespace
}  // namespace memplan

// The search and its parts against brute force.

#include <gtest/gtest.h>

#include <map>
#include <random>

#include "planner/analysis/counts.h"
#include "planner/analysis/footprint.h"
#include "planner/transform/recompute/recompute.h"
#include "tests/support/test_graph.h"

namespace memplan {
namespace {

// Step i makes value i, at one operation an element. The last is the output.
struct TinyStep {
  int64_t elements = 0;
  std::vector<int> reads;
};

std::vector<TinyStep> MakeTinySteps(uint32_t seed) {
  constexpr int kSteps = 7;
  std::mt19937 random(seed);
  std::vector<TinyStep> steps(kSteps);
  for (int i = 0; i < kSteps; ++i) {
    steps[i].elements = 2 + static_cast<int64_t>(random() % 15);
    if (i > 0 && random() % 4 != 0) steps[i].reads.push_back(i - 1);
  }
  for (int i = 0; i + 1 < kSteps; ++i) {
    const int reader = i + 1 + static_cast<int>(random() % (kSteps - 1 - i));
    if (steps[reader].reads.size() < 3) steps[reader].reads.push_back(i);
  }
  return steps;
}

// Each step reads one element of its inputs, so none runs in place.
Graph ToGraph(const std::vector<TinyStep>& steps) {
  TestGraph b;
  const Tensor weight = b.Stored("weight", {1}, Space::kWeight);
  std::vector<Tensor> values;
  for (const TinyStep& step : steps) {
    const Tensor y = b.New("v", {step.elements});
    std::vector<Tensor> arguments(3, *Broadcast(weight, y.shape));
    for (size_t k = 0; k < step.reads.size(); ++k) {
      arguments[k] = *Broadcast(Slice(values[step.reads[k]], 0, 0, 1), y.shape);
    }
    b.Apply(Function::kClamp, arguments, y);
    values.push_back(y);
  }
  b.Output(values.back());
  return b.graph;
}

int64_t PeakOfOrder(const std::vector<TinyStep>& steps,
                    const std::vector<int>& order) {
  uint32_t needed = 0;
  int64_t live = 0;
  int64_t peak = 0;
  const auto need = [&](int value) {
    if ((needed >> value & 1) == 0) live += 4 * steps[value].elements;
    needed |= 1U << value;
  };
  for (size_t i = order.size(); i-- > 0;) {
    need(order[i]);
    for (const int read : steps[order[i]].reads) need(read);
    peak = std::max(peak, live);
    needed &= ~(1U << order[i]);
    live -= 4 * steps[order[i]].elements;
  }
  return peak;
}

// The least added arithmetic for each peak, with each step repeated at most
// once, before any later one.
std::map<int64_t, int64_t> CheapestByPeak(const std::vector<TinyStep>& steps) {
  const int count = static_cast<int>(steps.size());
  int choices = 1;
  for (int i = 0; i < count; ++i) choices *= count - i;
  std::map<int64_t, int64_t> cheapest;
  std::vector<int> before(count);
  std::vector<int> order;
  for (int choice = 0; choice < choices; ++choice) {
    int64_t flops = 0;
    order.clear();
    for (int i = 0, rest = choice; i < count; rest /= count - i, ++i) {
      before[i] = i + rest % (count - i);
      for (int k = 0; k < i; ++k) {
        if (before[k] != i) continue;
        order.push_back(k);
        flops += steps[k].elements;
      }
      order.push_back(i);
    }
    int64_t& least =
        cheapest.try_emplace(PeakOfOrder(steps, order), flops).first->second;
    least = std::min(least, flops);
  }
  return cheapest;
}

TEST(RecomputeSearchTest, ComesCloseToBruteForce) {
  int goals = 0;
  int reached = 0;
  int as_cheap = 0;
  for (uint32_t seed = 0; seed < 100; ++seed) {
    const std::vector<TinyStep> steps = MakeTinySteps(seed);
    const Graph graph = ToGraph(steps);
    int64_t least = std::numeric_limits<int64_t>::max();
    for (const auto& [peak, flops] : CheapestByPeak(steps)) {
      least = std::min(least, flops);
      if (least == 0) {
        ASSERT_EQ(PeakBytes(graph, 4), peak);
        break;
      }
      ++goals;
      const Graph after = Recompute(graph, {peak, 4}, 1e30).graph;
      if (PeakBytes(after, 4) > peak) continue;
      ++reached;
      as_cheap +=
          CountFlops(after) - CountFlops(graph) <= static_cast<double>(least);
    }
  }
  EXPECT_GT(goals, 100);
  EXPECT_GE(reached, 0.95 * goals);
  EXPECT_GE(as_cheap, 0.95 * reached);
}

}  // namespace
}  // namespace memplan

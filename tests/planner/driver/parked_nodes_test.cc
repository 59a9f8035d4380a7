#include "planner/driver/parked_nodes.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace memplan {
namespace {

// Each field varies with a period of its own.
Graph GraphOfLengths(std::initializer_list<uint32_t> lengths) {
  Graph graph;
  for (const uint32_t length : lengths) {
    EntryPoint& entry = graph.entry_points.emplace_back();
    for (uint32_t i = 0; i < length; ++i) {
      Tensor x{.storage = StorageId{i},
               .dtype = i % 2 == 0 ? DType::kF32 : DType::kI64,
               .shape = {i % 3},
               .strides = {i % 5},
               .offset = i};
      if (i % 7 > 0) x.terms.push_back({VariableId{i % 7}, i % 11});
      entry.nodes.push_back(
          {i % 2 == 0 ? Op::kFill : Op::kOpaque,
           {.groups = i % 13},
           {{x, Access::kUpdate, i, i % 3 == 0}, Operand(), Read(x)},
           OriginId{i},
           static_cast<uint8_t>(i % 4)});
      entry.nodes.back().operands.resize(i % 4);
    }
  }
  return graph;
}

bool AreSameNodes(const Node& a, const Node& b) {
  return a.op == b.op && a.attributes.groups == b.attributes.groups &&
         a.origin == b.origin && a.stream == b.stream &&
         std::ranges::equal(
             a.operands, b.operands, [](const Operand& x, const Operand& y) {
               return x.tensor == y.tensor && x.access == y.access &&
                      x.version == y.version && x.may_alias == y.may_alias;
             });
}

TEST(ParkedNodesTest, ALongGraphGivesUpItsNodesAndGetsTheSameBack) {
  const Graph given = GraphOfLengths({15'000, 0, 10'000});
  Graph graph = given;
  const ParkedNodes parked(graph);
  EXPECT_EQ(parked.size(), 25'000U);
  for (const EntryPoint& entry : graph.entry_points)
    EXPECT_EQ(entry.nodes.capacity(), 0U);
  parked.Restore(graph);
  for (size_t i = 0; i < given.entry_points.size(); ++i) {
    EXPECT_TRUE(std::ranges::equal(graph.entry_points[i].nodes,
                                   given.entry_points[i].nodes, AreSameNodes));
  }
}

TEST(ParkedNodesTest, AShortGraphIsLeftAsItIs) {
  Graph graph = GraphOfLengths({10});
  const ParkedNodes parked(graph);
  EXPECT_EQ(parked.size(), 0U);
  parked.Restore(graph);
  EXPECT_EQ(graph.entry_points[0].nodes.size(), 10U);
}

}  // namespace
}  // namespace memplan

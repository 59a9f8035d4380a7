#include "planner/import/pt2/dimensions.h"

#include <gmock/gmock.h>

#include "tests/planner/import/pt2/fixture.h"

namespace memplan {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;

// x[batch <= 64, auto], y[4 * quarter] -> x[-1] * x.shape[1], y.view(4, -1)
std::string Dynamic() { return FixturePath("dynamic"); }

std::vector<DimBinding> Sizes(int64_t batch, int64_t width, int64_t length) {
  return {{"inputs_0.0", batch}, {"inputs_0.1", width}, {"inputs_1.0", length}};
}

TEST(Pt2DimensionsTest, BindsSizesOffsetsAndArguments) {
  const Graph graph = Accepted(Dynamic(), Sizes(7, 9, 20));
  const EntryPoint& entry = graph.entry_points[0];

  ASSERT_EQ(entry.nodes.size(), 1);
  EXPECT_EQ(entry.nodes[0].operands[0].tensor.offset, 6 * 9);
  EXPECT_EQ(entry.nodes[0].attributes.literals.at(0).integer(), 9);
  EXPECT_THAT(entry.outputs[1].operand.tensor.shape, ElementsAre(4, 5));
  EXPECT_THAT(graph.dims, ElementsAre(FieldsAre("inputs_0.0", 7),
                                      FieldsAre("inputs_0.1", 9),
                                      FieldsAre("inputs_1.0", 20)));
}

TEST(Pt2DimensionsTest, AcceptsOneWhereTheMinimumIsTwo) {
  const Graph graph = Accepted(Dynamic(), Sizes(1, 1, 8));

  EXPECT_THAT(graph.entry_points[0].inputs[0].operand.tensor.shape,
              ElementsAre(1, 1));
}

TEST(Pt2DimensionsTest, ListsEveryMissingFlag) {
  EXPECT_THAT(Refused(Dynamic(), {{"inputs_0.1", 3}}),
              HasSubstr("add --dim inputs_0.0=N --dim inputs_1.0=N"));
}

TEST(Pt2DimensionsTest, RefusesValuesThatTheExportDoesNotAllow) {
  EXPECT_THAT(Refused(Dynamic(), Sizes(65, 3, 8)), HasSubstr("at most 64"));
  EXPECT_THAT(Refused(Dynamic(), Sizes(2, 0, 8)), HasSubstr("at least 1"));
  EXPECT_THAT(Refused(Dynamic(), Sizes(2, 3, 9)), HasSubstr("the next is 12"));
  EXPECT_THAT(Refused(Dynamic(), Sizes(64, INT64_MAX / 2, 8)),
              HasSubstr("overflows"));
}

TEST(Pt2DimensionsTest, RefusesUnknownAndContradictoryNames) {
  EXPECT_THAT(Refused(Dynamic(), {{"batch", 2}}),
              AllOf(HasSubstr("--dim batch"), HasSubstr("inputs_0.0")));
  EXPECT_THAT(Refused(Dynamic(), {{"inputs_0.0", 2}, {"inputs_0.0", 3}}),
              HasSubstr("contradicts"));
}

TEST(Pt2DimensionsTest, DataDependentSizeNamesItsNode) {
  EXPECT_THAT(Refused(FixturePath("data_dependent")),
              AllOf(HasSubstr("node 'nonzero'"), HasSubstr("depends on data")));
}

TEST(Pt2DimensionsTest, DataDependentOffsetSuggestsIndexing) {
  EXPECT_THAT(Refused(FixturePath("data_dependent_offset")),
              AllOf(HasSubstr("node 'narrow'"),
                    HasSubstr("index_select and index_copy_")));
}

TEST(Pt2DimensionsTest, RefusesOneOnlyForAnAxisThatIsSqueezed) {
  // x[a, b].squeeze(0), y[c, 1].squeeze(), z[d, 1, e].squeeze((1, -1))
  const auto with_one = [](const std::string& axis) {
    std::vector<DimBinding> dims;
    for (const char* name : {"inputs_0.0", "inputs_0.1", "inputs_1.0",
                             "inputs_2.0", "inputs_2.2"}) {
      dims.push_back({name, name == axis ? 1 : 3});
    }
    return Refused(FixturePath("dynamic_squeeze"), dims);
  };

  for (const char* axis : {"inputs_0.0", "inputs_1.0", "inputs_2.2"}) {
    EXPECT_THAT(with_one(axis), HasSubstr("PyTorch squeezes")) << axis;
  }
  EXPECT_EQ(with_one("inputs_0.1"), "(accepted)");
  EXPECT_EQ(with_one("inputs_2.0"), "(accepted)");
}

TEST(Pt2DimensionsTest, SymbolIsReportedAsItsPlainestAxis) {
  const pt2::DynamicAxis axes[] = {{"x.0", "Mul(Integer(2), Symbol('s1'))"},
                                   {"y.1", "Symbol('s1', positive=True)"}};
  const DimBinding given[] = {{"s1", 5}};

  EXPECT_THAT(pt2::BindDimensions(axes, {}, given).axes,
              ElementsAre(FieldsAre("y.1", 5)));
}

TEST(Pt2ExpressionTest, FollowsPython) {
  const std::pair<const char*, double> cases[] = {
      {"Add(Symbol('n'), Integer(-9), Integer(1))", -1},
      {"FloorDiv(Mul(Integer(-1), Symbol('n')), Integer(2))", -4},
      {"PythonMod(Integer(-1), Symbol('n'))", 6},
      {"CeilToInt(IntTrueDiv(Symbol('n'), Integer(2)))", 4},
      {"Max(Integer(1), Min(Pow(Symbol('n'), Integer(2)), Integer(50)))", 49},
      {"Mul(ToFloat(Symbol('n')), Float('-0.5', precision=53))", -3.5},
      {"Piecewise(ExprCondPair(Integer(1), Equality(Symbol('n'), Integer(1))), "
       "ExprCondPair(Integer(4), true))",
       4},
      {"BitwiseFn_bitwise_and(Symbol('n'), Integer(12))", 4},
      {"And(LessThan(Symbol('n'), Integer(7)), Not(false))", 1},
  };
  for (const auto& [text, expected] : cases) {
    EXPECT_EQ(Evaluate(text, {{"n", 7}}).value.value().real, expected) << text;
  }
}

TEST(Pt2ExpressionTest, BoundsWhatDependsOnData) {
  const std::pair<const char*, int64_t> cases[] = {
      {"Add(Integer(20), Mul(Integer(-1), Symbol('u')))", 18},
      {"FloorDiv(Integer(20), Symbol('u'))", 10},
      {"Mul(Symbol('u'), Symbol('n'))", 63},
      {"Mod(Symbol('u'), Integer(9))", 8},
      {"Abs(Add(Symbol('u'), Integer(-8)))", 6},
      {"Piecewise(ExprCondPair(Integer(3), Equality(Symbol('u'), Integer(9))), "
       "ExprCondPair(Integer(5), true))",
       5},
  };
  for (const auto& [text, expected] : cases) {
    EXPECT_EQ(Evaluate(text, {{"n", 7}}, {{"u", {2, 9}}}).value.value().integer,
              expected)
        << text;
  }
  EXPECT_THAT(
      Evaluate("FloorDiv(Integer(9), Symbol('u'))", {}, {{"u", {-1, 1}}}).fault,
      HasSubstr("cannot bound"));
}

TEST(Pt2ExpressionTest, SaysWhyThereIsNoValue) {
  std::string deep;
  for (int i = 0; i < 100000; ++i) deep += "Abs(";
  const std::pair<std::string, const char*> cases[] = {
      {"Pow(Integer(2), Integer(4000000000))", "overflows"},
      {"Mod(Integer(2), Integer(0))", "divides by zero"},
      {"Gamma(Integer(2))", "'Gamma'"},
      {"Add(Integer(2), ", "not a sympy expression"},
      {deep, "nested too deeply"},
  };
  for (const auto& [text, fault] : cases) {
    EXPECT_THAT(Evaluate(text, {}).fault, HasSubstr(fault));
  }
}

}  // namespace
}  // namespace memplan

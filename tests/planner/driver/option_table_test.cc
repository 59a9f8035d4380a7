#include "planner/driver/option_table.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "planner/driver/list_input.h"
#include "planner/emit/plan_writer.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

// What one could type after the flag, and is no option's default.
std::string SampleText(const OptionSyntax& syntax) {
  const std::string name = syntax.form == OptionSyntax::kValue ? "" : "x=";
  switch (syntax.kind) {
    case OptionSyntax::kSwitch:
      return syntax.words.empty() ? "true" : syntax.words[0];
    case OptionSyntax::kSize:
      return name + "4KiB";
    case OptionSyntax::kCount:
      return name + std::to_string(std::min<int64_t>(syntax.max, 777));
    case OptionSyntax::kReal:
      return name + "0.375";
    case OptionSyntax::kChoice:
      return name + syntax.words.back();
    case OptionSyntax::kRanks:
      return name + "0-3/4,6";
    case OptionSyntax::kText:
      return name + "text";
  }
  return "";
}

OptionItems SampleItems(const Option& row) {
  return {Must(row.syntax.Parse(row.flag, SampleText(row.syntax)))};
}

// The JSON of a plan that has only this row's option, whatever the planner
// would say to it.
llvm::json::Object JsonThroughPlan(const Option& row,
                                   const OptionItems& items) {
  PlanOptions options;
  row.member.set(items, options);
  const Planned empty = Must(PlanBufferList({}, {}));
  fb::PlanT edited;
  empty.plan.root().UnPackTo(&edited);
  *edited.options = RecordOptions(options, {&row, 1});
  const std::vector<std::byte> bytes = Serialize(edited);
  Plan plan;
  EXPECT_TRUE(Plan::Load(bytes, plan).ok());
  return OptionsJson(plan, {&row, 1});
}

bool IsStoredAsGiven(const Option& row) {
  return !row.is_setting() && !row.Has(Option::kNotRecorded) &&
         !std::holds_alternative<Option::Derive>(row.record);
}

TEST(OptionTableTest, KeysAreUniqueAndEachFlagIsDeclaredOnce) {
  std::set<std::string> keys = {"given"};
  std::set<std::string> flags;
  for (const Option& row : OptionTable()) {
    EXPECT_TRUE(keys.insert(row.key).second) << row.key;
    EXPECT_EQ(flags.insert(row.flag).second, row.help != nullptr) << row.key;
  }
}

TEST(OptionTableTest, EveryValueSurvivesJsonAndItsMember) {
  for (const Option& row : OptionTable()) {
    SCOPED_TRACE(row.key);
    const OptionItems items = SampleItems(row);
    EXPECT_EQ(row.syntax.FromJson(row.syntax.ToJson(items)), items);
    if (row.is_setting()) continue;
    EXPECT_NE(row.member.get({}), items);
    EXPECT_EQ(row.member.get(ToPlanOptions({{row.key, items}})), items);
  }
}

// tests/cli/test_options.py covers settings, and options that are derived.
TEST(OptionTableTest, EveryRecordedOptionComesBackFromThePlan) {
  for (const Option& row : OptionTable()) {
    if (!IsStoredAsGiven(row)) continue;
    const OptionItems items = SampleItems(row);
    OptionValues values = Must(ReadOptionsJson(JsonThroughPlan(row, items)));
    EXPECT_EQ(values[row.key], items) << row.key;
  }
}

TEST(OptionTableTest, AnOptionNeedsNoFieldInThePlan) {
  for (Option row : OptionTable()) {
    if (!IsStoredAsGiven(row) || row.syntax.form != OptionSyntax::kValue)
      continue;
    SCOPED_TRACE(row.key);
    row.record = std::monostate();
    const OptionItems items = SampleItems(row);
    OptionValues values = Must(ReadOptionsJson(JsonThroughPlan(row, items)));
    EXPECT_EQ(values[row.key], items);
    // A plan that does not use it keeps its bytes.
    EXPECT_TRUE(RecordOptions({}, {&row, 1}).others.empty());
  }
}

}  // namespace
}  // namespace memplan

#include "memplan/planner.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>
#include <memory>
#include <string>
#include <vector>

namespace {

using testing::HasSubstr;
using Report = std::shared_ptr<const memplan_report>;

constexpr const char* kModel =
    MEMPLAN_SOURCE_DIR "/tests/fixtures/pt2/small_cnn/model.pt2";

Report Execute(const std::vector<const char*>& words) {
  const memplan_command command = {sizeof command, words.data(), words.size()};
  return {memplan_execute(&command), memplan_free_report};
}

TEST(PlannerLibraryTest, GivesBothFormsOfTheReport) {
  const Report report = Execute({"plan", kModel});
  EXPECT_EQ(report->status, 0);
  EXPECT_THAT(report->json, HasSubstr("\"arena_bytes\""));
  EXPECT_THAT(report->text, HasSubstr("rena"));
  EXPECT_STREQ(report->error, "");
}

TEST(PlannerLibraryTest, HasTheProgramsStatuses) {
  EXPECT_EQ(Execute({"plan", kModel, "--capacity", "1"})->status, 1);
  const Report report = Execute({"plan", "absent.pt2"});
  EXPECT_EQ(report->status, 2);
  EXPECT_THAT(report->error, HasSubstr("absent.pt2"));
}

TEST(PlannerLibraryTest, RunsNoPlans) {
  EXPECT_THAT(Execute({"run", "a.mplan"})->error, HasSubstr("command"));
}

TEST(PlannerLibraryTest, RefusesAnIncompleteCommand) {
  EXPECT_EQ(memplan_execute(nullptr), nullptr);
  EXPECT_EQ(Execute({"plan", nullptr}), nullptr);
}

TEST(PlannerLibraryTest, ThreadsGetTheSameReport) {
  const auto plan = [] {
    return std::string(
        Execute({"plan", kModel, "--arena-budget", "min"})->json);
  };
  auto other = std::async(std::launch::async, plan);
  const std::string own = plan();
  EXPECT_EQ(other.get(), own);
}

}  // namespace

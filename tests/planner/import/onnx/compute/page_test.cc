#include <gtest/gtest.h>

#include <fstream>
#include <map>
#include <sstream>
#include <string>

#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

// A row for each level of support in each domain.
std::string OperatorTable() {
  constexpr const char* kLevels[] = {"View", "Runs", "Planned"};
  std::map<std::pair<std::string, Support>, std::string> rows;
  for (const auto& [name, rule] : AllRules().by_name()) {
    const size_t dot = name.rfind('.');
    const bool qualified = dot != std::string::npos;
    std::string& row =
        rows[{qualified ? name.substr(0, dot) : "", rule.support}];
    row += (row.empty() ? "" : ", ") + name.substr(qualified ? dot + 1 : 0);
  }
  std::ostringstream table;
  table << "| Support | Domain | Operators |\n|---|---|---|\n";
  for (const auto& [key, names] : rows) {
    table << "| " << kLevels[static_cast<size_t>(key.second)] << " | "
          << (key.first.empty() ? "default" : key.first) << " | " << names
          << " |\n";
  }
  return table.str() + "\n";
}

TEST(OperatorPageTest, ListsTheRules) {
  std::ostringstream page;
  page << std::ifstream(MEMPLAN_SOURCE_DIR "/docs/onnx.md").rdbuf();
  const std::string table = OperatorTable();
  EXPECT_TRUE(page.str().find(table) != std::string::npos)
      << "docs/onnx.md must hold this table:\n"
      << table;
}

}  // namespace
}  // namespace memplan::onnx

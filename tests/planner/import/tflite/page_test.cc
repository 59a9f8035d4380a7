#include <gtest/gtest.h>

#include <fstream>
#include <sstream>
#include <string>

#include "planner/import/tflite/rules.h"

namespace memplan::tflite {
namespace {

TEST(TflitePageTest, NamesEveryOperatorThatRuns) {
  std::ostringstream page;
  page
      << std::ifstream(MEMPLAN_SOURCE_DIR "/docs/tflite-executorch.md").rdbuf();
  const std::string text = page.str();
  const std::string section = text.substr(0, text.find("\n## TFLite Micro\n"));
  for (const auto& [key, rule] : AllRules().by_name()) {
    const size_t first = key.find('.') + 1;
    const std::string name = key.substr(first, key.find(':') - first);
    EXPECT_NE(section.find('`' + name + '`'), std::string::npos) << name;
  }
}

}  // namespace
}  // namespace memplan::tflite

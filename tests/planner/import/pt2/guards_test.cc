#include <gmock/gmock.h>

#include "tests/planner/import/pt2/fixture.h"

namespace memplan {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr const char* kAccepted = "(accepted)";

// Adds `guard` to a model, with `#` standing for a dimension set to `size`.
std::string WithGuard(const std::string& guard, int64_t size = 7) {
  std::string code;
  for (const char c : guard) {
    code += c == '#' ? "L['inputs'][0].size()[1]" : std::string(1, c);
  }
  EditedFixture model("dynamic");
  model.Replace(R"("guards_code": [)", R"("guards_code": [")" + code + "\", ");
  return Refused(model.Write(),
                 {{"inputs_0.0", 2}, {"inputs_0.1", size}, {"inputs_1.0", 8}});
}

TEST(Pt2GuardsTest, FindsEveryKindOfInput) {
  // The model branches on whether all of these are even.
  for (const std::string name : {"guards", "guards_strict"}) {
    std::vector<DimBinding> even = {
        {"x.0", 2}, {"x_1.0", 4}, {"batch_token_ids_0.0", 6}, {"mask.0", 10}};
    // A strict export fixes integer inputs.
    if (name == "guards") even.push_back({"count", 8});
    EXPECT_EQ(Refused(FixturePath(name), even), kAccepted) << name;
    for (size_t i = 0; i < even.size(); ++i) {
      std::vector<DimBinding> dims = even;
      dims[i].value = 5;
      EXPECT_THAT(Refused(FixturePath(name), dims), HasSubstr("% 2) == 0`"))
          << name << " " << dims[i].name;
    }
  }
}

TEST(Pt2GuardsTest, QuotesTheGuardAndTheValues) {
  EXPECT_THAT(WithGuard("# < 7"),
              AllOf(HasSubstr("`L['inputs'][0].size()[1] < 7`"),
                    HasSubstr("--dim inputs_0.1=7")));
}

TEST(Pt2GuardsTest, OneIsRefusedOnlyByAGuardThatItFails) {
  EXPECT_EQ(WithGuard("# != 3", 1), kAccepted);
  EXPECT_THAT(WithGuard("(# % 2) == 0", 1), HasSubstr("holds only where"));
}

TEST(Pt2GuardsTest, FollowsPython) {
  const std::string truths[] = {
      "1 + 2*# == 15",
      "# - 2 - 1 == 4",
      "10 - # // 2 == 7",
      "-# // 2 == -4",
      "((-1) % #) == 6",
      "-#**2 == -49",
      "# / 2 > 3.25",
      "#*1e-01 < 1",
      "1 < # <= 7",
      "not 9 > # > 8",
      "# == 7 or # == 1 and False",
      "not (# >= 8 and True)",
      "# == 7 or 1 // (# - 7) == 0",
      "max(1, min(#, 9), 3) == torch.sym_max(#, 2)",
      "math.ceil(torch.sym_float(#) / 2) == abs(-4)",
      "(# & 1 | 8 ^ 1 << 1) == 11",
      "# >> 1 == 3",
      "math.cos(#) > 0.75",
      "L['inputs'][0].stride()[0] == #",
      "L['inputs'][0].storage_offset() == 0",
      "(2 if # != 7 else 3) == 3",
  };
  for (const std::string& truth : truths) {
    EXPECT_EQ(WithGuard(truth), kAccepted) << truth;
    EXPECT_THAT(WithGuard("not (" + truth + ")"), HasSubstr("holds only where"))
        << truth;
  }
}

TEST(Pt2GuardsTest, RefusesWhatItCannotEvaluate) {
  const std::string guards[] = {
      "L['other'].size()[0] == 0",
      "L['inputs'][0].size()[9] == 0",
      "math.gamma(#) > 2",
      "#**99 < 0",
      "# < ",
      std::string(100000, '('),
      std::string(100000, '-'),
  };
  for (const std::string& guard : guards) {
    EXPECT_THAT(WithGuard(guard), HasSubstr("cannot evaluate"))
        << guard.substr(0, 40);
  }
}

}  // namespace
}  // namespace memplan

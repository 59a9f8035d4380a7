#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <random>

#include "tests/planner/import/pt2/fixture.h"

namespace memplan {
namespace {

using testing::AllOf;
using testing::HasSubstr;

std::string RefusedWith(const std::string& fixture, const std::string& before,
                        const std::string& after) {
  return Refused(EditedFixture(fixture).Replace(before, after).Write());
}

// Overwrites bytes at `distance` from the last occurrence of `marker`.
void Patch(const std::string& path, const std::string& marker, int distance,
           const std::string& bytes) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const std::string all(std::istreambuf_iterator<char>(file), {});
  ASSERT_NE(all.rfind(marker), std::string::npos);
  file.seekp(static_cast<std::streamoff>(all.rfind(marker)) + distance);
  file << bytes;
}

TEST(Pt2BadInputTest, MissingFileOrFolder) {
  EXPECT_THAT(Refused(FixturePath("absent")), HasSubstr("cannot open"));
  EXPECT_THAT(Refused(MEMPLAN_SOURCE_DIR), HasSubstr("not a regular file"));
}

TEST(Pt2BadInputTest, CutOffFile) {
  EditedFixture file("kv_cache");
  const std::string& path = file.Write();
  for (const uintmax_t size :
       {std::filesystem::file_size(path) - 1, uintmax_t{1000}, uintmax_t{0}}) {
    std::filesystem::resize_file(path, size);
    EXPECT_THAT(Refused(path), HasSubstr("cut off"));
  }
}

TEST(Pt2BadInputTest, OtherZipFiles) {
  EditedFixture file("no_nodes");
  file.entries = {{"data.pkl", "pickle"}};
  EXPECT_THAT(Refused(file.Write()), HasSubstr("torch.export.save"));
  file.entries = {{"serialized_exported_program.json", "{}"}};
  EXPECT_THAT(Refused(file.Write("")), HasSubstr("2.7 or older"));
}

TEST(Pt2BadInputTest, NewerFormats) {
  EXPECT_THAT(RefusedWith("no_nodes", R"("major": 8)", R"("major": 9)"),
              HasSubstr("update memplan"));
  EditedFixture file("no_nodes");
  file.entries["archive_version"] = "1";
  EXPECT_THAT(Refused(file.Write()), HasSubstr("update memplan"));
}

TEST(Pt2BadInputTest, MalformedGraphs) {
  EXPECT_THAT(RefusedWith("opaque", R"("nodes")", R"("edges")"),
              HasSubstr("lacks the field 'nodes'"));
  EXPECT_THAT(RefusedWith("opaque", R"("dtype": 7)", R"("dtype": "f")"),
              HasSubstr("'dtype' is not"));
  EXPECT_THAT(RefusedWith("opaque", R"("dtype": 7)", R"("dtype": 99)"),
              HasSubstr("unknown dtype 99"));
  EXPECT_THAT(RefusedWith("opaque", R"("arg": {"as_tensor": {"name": "add"}})",
                          R"("arg": {"as_tensor": {"name": "relu"}})"),
              HasSubstr("'relu' is used before it is defined"));
}

TEST(Pt2BadInputTest, SizesThatOverflow) {
  EXPECT_THAT(
      RefusedWith("opaque", R"({"as_int": 4})", R"({"as_int": 4000000000})"),
      HasSubstr("overflows"));
  EXPECT_THAT(RefusedWith("opaque", R"({"as_int": 4})", R"({"as_int": -4})"),
              HasSubstr("negative"));
}

TEST(Pt2BadInputTest, TooManyAxes) {
  std::string sizes = R"("sizes": [)";
  for (int i = 0; i < 12; ++i) sizes += R"({"as_int": 1}, )";

  EXPECT_THAT(RefusedWith("no_nodes", R"("sizes": [)", sizes),
              HasSubstr("has 13 axes"));
}

TEST(Pt2BadInputTest, ViewsOutsideTheirStorage) {
  EXPECT_THAT(
      RefusedWith("leaked_layouts", R"("as_ints": [3])", R"("as_ints": [6])"),
      AllOf(HasSubstr("node 'as_strided'"), HasSubstr("outside")));
  EXPECT_THAT(RefusedWith("outputs", R"("index", "arg": {"as_int": 1})",
                          R"("index", "arg": {"as_int": 2})"),
              AllOf(HasSubstr("node 'select'"), HasSubstr("outside")));
}

TEST(Pt2BadInputTest, ViewThatContradictsItsDescription) {
  EXPECT_THAT(RefusedWith("outputs", R"("dim", "arg": {"as_int": 0})",
                          R"("dim", "arg": {"as_int": 1})"),
              HasSubstr("comes out as float32[2], but the file says"));
}

TEST(Pt2BadInputTest, WeightDataTooShortOrMissing) {
  EditedFixture file("shared_file");
  file.entries.at("data/weights/weight_0").resize(170);
  EXPECT_THAT(Refused(file.Write()), HasSubstr("'sparse' needs 176 bytes"));
  file.entries.erase("data/weights/weight_0");
  EXPECT_THAT(Refused(file.Write()),
              HasSubstr("lacks 'data/weights/weight_0'"));
}

TEST(Pt2BadInputTest, DamagedWeightShowsOnlyWhenItIsRead) {
  EditedFixture file("outputs");
  file.entries.at("data/weights/weight_0") = "2 floats";
  const std::string& path = file.Write();
  Patch(path, "2 floats", 0, "3");

  EXPECT_THAT(ContentsOf(StorageNamed(Accepted(path), "weight")),
              HasSubstr("damaged"));
}

TEST(Pt2BadInputTest, AbsurdNestingOrUnpackedSize) {
  EditedFixture file("no_nodes");
  file.entries["models/model.json"] =
      std::string(100000, '[') + std::string(100000, ']');
  const std::string& path = file.Write();
  EXPECT_THAT(Refused(path), HasSubstr("not valid JSON"));

  // The top byte of the unpacked size, in the central directory.
  Patch(path, "archive/models/model.json", -19, "\x7f");
  EXPECT_THAT(Refused(path), HasSubstr("over the limit"));
}

TEST(Pt2BadInputTest, ChangedNumbersNeverLeadOutOfAStorage) {
  const char* const numbers[] = {"0",
                                 "1",
                                 "2",
                                 "5",
                                 "-1",
                                 "-3",
                                 "1152921504606846976",
                                 "9223372036854775807",
                                 "-9223372036854775808"};
  std::mt19937 random(1);
  int refused = 0;
  for (const char* name :
       {"views_raw", "copies_raw", "scatters_raw", "gathers_raw", "norms_raw",
        "products_raw", "convolutions_raw", "attention_raw", "pools_raw"}) {
    EditedFixture file(name);
    std::string& json = file.entries["models/model.json"];
    const std::string original = json;
    for (int round = 0; round < 40; ++round) {
      json = original;
      const size_t field = json.find("\"as_int", random() % json.size());
      if (field == std::string::npos) continue;
      const size_t begin = json.find_first_of("-0123456789", field);
      json.replace(begin, json.find_first_of(",]}", begin) - begin,
                   numbers[random() % std::size(numbers)]);
      const std::string& path = file.Write();
      if (Refused(path) != "(accepted)") {
        ++refused;
        continue;
      }
      const Graph graph = Accepted(path);
      for (const Node& node : graph.entry_points[0].nodes) {
        for (const Operand& operand : node.operands) {
          if (!operand.present()) continue;
          const ByteRange bytes = Extent(operand.tensor.layout());
          ASSERT_GE(bytes.begin, 0);
          ASSERT_LE(bytes.end,
                    graph.storage(operand.tensor.storage).size_bytes());
        }
      }
    }
  }
  EXPECT_GT(refused, 0);
}

}  // namespace
}  // namespace memplan

#include "planner/hosts/tflite_micro/rewrite/draft.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "llvm/Support/Endian.h"
#include "planner/hosts/tflite_micro/offline_plan.h"
#include "planner/hosts/tflite_micro/rewrite/rewritable.h"
#include "tests/planner/hosts/tflite_micro/rewrite/small_model.h"

namespace memplan::tflite {
namespace {

using llvm::support::endian::read32le;
using llvm::support::endian::write32le;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Optional;

enum : DraftIndex { kUnused, kImage, kFilter, kResult, kFirstNew };

void AddConvolution(SmallModel& small, WireType type = WireType::kI8,
                    std::string filter = "abcdefghijkl") {
  small.Tensor("unused", {9}, WireType::kI8, "forgotten");
  small.Tensor("image", {1, 4, 4, 3});
  small.Tensor("filter", {4, 1, 1, 3}, type, std::move(filter));
  small.Tensor("a/long/path/to/the/last/layer/relu;fused", {1, 4, 4, 4});
  small.Quantize(kFilter, {1, 2, 3, 4});
  small.Quantize(kResult, {0.5}, -3);
  SmallModel::Options(
      small.Operator(WireBuiltin::kConv, {kImage, kFilter, -1}, {kResult}), 1,
      {{}, NumberField(4, 7)});
  small.Ports({kImage}, {kResult});
}

std::vector<std::string> TensorNames(const Model& model) {
  std::vector<std::string> names;
  for (const TensorInfo& tensor : model.tensors) names.push_back(tensor.name);
  return names;
}

TEST(DraftTest, DropsOnlyThePlanAndWhatIsUnused) {
  SmallModel small;
  AddConvolution(small);
  small.Metadata(std::string(kPlanName), "stale offsets");
  small.Metadata("notes", "kept words");
  small.root().Edit(3) = small.Text("a description");
  small.root().Edit(ModelField::kOldMetadata) =
      small.List({static_cast<int32_t>(small.Buffer("older words").number)});
  TreeTable& signature =
      SmallModel::Append(small.root(), ModelField::kSignatures);
  SmallModel::Append(signature, SignatureField::kOutputs).fields = {
      small.Text("scores"), NumberField(4, kResult)};
  SmallModel::Append(small.root(), ModelField::kSubgraphs);
  small.Tensor("other", {5}, WireType::kI8, "12345");
  small.Operator(WireBuiltin::kCustom, {0}, {}, "Mine");
  const ParsedFile before = small.Finish();

  const ParsedFile after = before.With(DraftOf(before.model));

  EXPECT_THAT(TensorNames(after.model),
              ElementsAre("image", "filter", HasSubstr("relu;fused"), "other"));
  EXPECT_THAT(after.model.subgraphs[0].operators[0].inputs,
              ElementsAre(0, 1, std::nullopt));
  EXPECT_THAT(after.model.subgraphs[0].outputs, ElementsAre(2));
  EXPECT_TRUE(after.model.subgraphs[1].operators[0].IsCustom("Mine"));
  EXPECT_EQ(after.model.tensors[3].data, "12345");
  const TreeTable root = after.Root();
  const auto data = [&](size_t buffer) {
    return root[ModelField::kBuffers].tables[buffer][BufferField::kData].bytes;
  };
  ASSERT_EQ(after.model.metadata.size(), 1);
  EXPECT_EQ(data(root[ModelField::kMetadata].tables[0][1].number),
            "kept words");
  EXPECT_EQ(data(root[ModelField::kOldMetadata].Word(0)), "older words");
  EXPECT_EQ(root[3].bytes, "a description");
  EXPECT_EQ(root[ModelField::kSignatures].tables[0][1].tables[0][1].number, 2);
  EXPECT_EQ(after.text.find("forgotten"), std::string::npos);
  EXPECT_EQ(after.text.find("stale"), std::string::npos);
  EXPECT_EQ(after.With(DraftOf(after.model)).text, after.text);
}

TEST(DraftTest, CopiesShareWeightsAndEqualConstants) {
  SmallModel small;
  AddConvolution(small);
  const ParsedFile before = small.Finish();
  const Draft draft = {
      .tensors = {{.shape = {4}, .numbers = {0, 0, 0, 0}},
                  {.shape = {4}, .numbers = {0, 0, 0, 0}},
                  {.like = kImage, .shape = {1, 2, 4, 3}},
                  {.like = kResult, .shape = {1, 2, 4, 4}},
                  {.like = kResult, .shape = {1, 2, 4, 4}}},
      .operators = {{.name = "SLICE", .inputs = {kImage, 4, 5}, .outputs = {6}},
                    {.like = 0,
                     .pads_same = false,
                     .inputs = {6, kFilter},
                     .outputs = {7}},
                    {.like = 0, .inputs = {6, kFilter}, .outputs = {8}},
                    {.name = "CONCATENATION",
                     .axis = 1,
                     .inputs = {7, 8},
                     .outputs = {kResult}}}};

  const ParsedFile after = before.With(draft);

  const auto& operators = after.model.subgraphs[0].operators;
  EXPECT_TRUE(operators[0].Is("SLICE"));
  EXPECT_EQ(operators[0].inputs[1], operators[0].inputs[2]);
  EXPECT_EQ(after.text.find("abcdef"), after.text.rfind("abcdef"));
  EXPECT_EQ(after.text.find("abcdef") % 16, 0);
  const TensorInfo& part = after.model.tensors[operators[1].outputs[0]];
  EXPECT_EQ(part.name, "h/to/the/last/layer/relu#5");
  EXPECT_EQ(part.shape, (Dims{1, 2, 4, 4}));
  EXPECT_EQ(part.ZeroPoint(0), -3);
  const TreeTable root = after.Root();
  const auto option = [&](size_t op, size_t field) {
    const TreeTable& subgraph = root[ModelField::kSubgraphs].tables[0];
    const TreeTable& table = subgraph[SubgraphField::kOperators].tables[op];
    return table[OperatorField::kOptions].tables[0][field].number;
  };
  EXPECT_EQ(option(1, 0), 1);
  EXPECT_EQ(option(1, 1), 7);
  EXPECT_EQ(option(2, 0), 0);
  EXPECT_EQ(option(3, 0), 1);
  ASSERT_EQ(root[ModelField::kCodes].tables.size(), 3);
  EXPECT_EQ(root[ModelField::kCodes].tables[0][CodeField::kVersion].number, 2);
}

ParsedFile WithFilterCut(WireType type, std::string filter, ChannelCut cut) {
  SmallModel small;
  AddConvolution(small, type, std::move(filter));
  Dims shape = {4, 1, 1, 3};
  shape[cut.axis] = cut.end - cut.begin;
  return small.Finish().With(
      {.tensors = {{.like = kFilter, .shape = shape, .cut = cut}},
       .operators = {
           {.like = 0, .inputs = {kImage, kFirstNew}, .outputs = {kResult}}}});
}

TEST(DraftTest, CutsDataAndTheScalesOfThatAxis) {
  const ParsedFile rows =
      WithFilterCut(WireType::kI8, "abcdefghijkl", {0, 1, 3});
  EXPECT_EQ(rows.model.tensors.back().data, "defghi");
  EXPECT_EQ(rows.model.tensors.back().Scales().size(), 2);
  EXPECT_EQ(rows.model.tensors.back().Scales()[0], 2);
  EXPECT_EQ(rows.text.find("abc"), std::string::npos);

  const ParsedFile columns =
      WithFilterCut(WireType::kI8, "abcdefghijkl", {3, 1, 3});
  EXPECT_EQ(columns.model.tensors.back().data, "bcefhikl");
  EXPECT_EQ(columns.model.tensors.back().Scales().size(), 4);
}

TEST(DraftTest, CutsPackedWeightsWithinAByte) {
  const ParsedFile after =
      WithFilterCut(WireType::kI4, "\x10\x32\x54\x76\x98\xBA", {0, 1, 4});
  EXPECT_EQ(after.model.tensors.back().data, "\x43\x65\x87\xA9\x0B");
}

TEST(DraftTest, MovesTheZipOfAssociatedFiles) {
  SmallModel small;
  AddConvolution(small);
  std::string file = small.Finish().text;
  const size_t member = file.size();
  file += "PK\3\4labels";
  const size_t entry = file.size();
  file += "PK\1\2" + std::string(42, '\0') + "PK\5\6" + std::string(18, '\0');
  write32le(&file[entry + 42], member);
  write32le(&file[file.size() - 10], 46);
  write32le(&file[file.size() - 6], entry);
  const ParsedFile before(file);

  const std::string after = before.With(DraftOf(before.model)).text;

  EXPECT_LT(after.size(), file.size());
  const size_t moved = read32le(&after[after.size() - 6]);
  ASSERT_EQ(moved, after.find("PK\1\2"));
  EXPECT_EQ(read32le(&after[moved + 42]), after.find("PK\3\4labels"));
}

TEST(DraftTest, NamesWhatItWouldLose) {
  const auto why = [](auto change) {
    SmallModel small;
    AddConvolution(small);
    change(small);
    const ParsedFile file = small.Finish();
    return WhyNotRewritable(file.bytes(), file.model);
  };
  EXPECT_EQ(why([](SmallModel&) {}), std::nullopt);
  EXPECT_THAT(why([](SmallModel& m) { m.tensor(0).Edit(11) = m.Text("new"); }),
              Optional(HasSubstr("field 11 of a tensor")));
  EXPECT_THAT(why([](SmallModel& m) {
                SmallModel::Append(m.tensor(kFilter), 6, FieldKind::kTable);
              }),
              Optional(HasSubstr("'filter' is sparse")));
  EXPECT_THAT(why([](SmallModel& m) {
                m.tensor(0).Edit(2) = {};
                m.tensor(0).Edit(10) = NumberField(4, 1);
              }),
              Optional(HasSubstr("another file")));
  EXPECT_THAT(
      why([](SmallModel& m) { m.Metadata("COMPRESSION_METADATA", "x"); }),
      Optional(HasSubstr("compressed")));
  EXPECT_THAT(why([](SmallModel& m) {
                m.Operator(WireBuiltin::kCustom, {}, {}, "ethos-u");
              }),
              Optional(HasSubstr("Vela")));
  EXPECT_THAT(why([](SmallModel& m) {
                SmallModel::Options(m.Operator(WireBuiltin::kRelu, {}, {}), 200,
                                    {NumberField(4, 1)});
              }),
              Optional(HasSubstr("an operator's options")));
}

TEST(DraftTest, RefusesOrCopiesDamagedFiles) {
  SmallModel small;
  AddConvolution(small);
  small.Metadata("notes", "words");
  SmallModel::Append(SmallModel::Append(small.root(), ModelField::kSignatures),
                     0)
      .fields = {small.Text("image"), NumberField(4, kImage)};
  const std::string sound = small.Finish().text;
  std::mt19937 random(1);
  for (int trial = 0; trial < 3000; ++trial) {
    std::string file = sound;
    const size_t at = random() % file.size();
    file[at] = static_cast<char>(random() % (trial % 2 == 0 ? 256 : 32));
    const auto bytes = std::as_bytes(std::span(file));
    const auto model = llvm::expectedToOptional(ParseModel(bytes));
    if (!model || WhyNotRewritable(bytes, *model)) continue;
    const ParsedFile copy(
        llvm::cantFail(WriteDraft(bytes, *model, DraftOf(*model))));
    EXPECT_EQ(copy.model.subgraphs.size(), model->subgraphs.size());
  }
}

}  // namespace
}  // namespace memplan::tflite

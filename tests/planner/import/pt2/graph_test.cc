// The structure of what ReadPt2 returns. The command-line tests check its
// numbers, by running every fixture that has expected outputs.

#include <gmock/gmock.h>

#include <cstring>
#include <filesystem>

#include "tests/planner/import/pt2/fixture.h"

namespace memplan {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

Graph Fixture(const std::string& name) { return Accepted(FixturePath(name)); }

const EntryPoint& Entry(const Graph& graph) { return graph.entry_points.at(0); }

const Tensor& Output(const Graph& graph, size_t index) {
  return Entry(graph).outputs.at(index).operand.tensor;
}

std::vector<Op> Ops(const Graph& graph) {
  std::vector<Op> ops;
  for (const Node& node : Entry(graph).nodes) ops.push_back(node.op);
  return ops;
}

const Node& Opaque(const Graph& graph, const std::string& kernel) {
  for (const Node& node : Entry(graph).nodes) {
    if (node.attributes.kernel == kernel) return node;
  }
  throw std::runtime_error("no step runs " + kernel);
}

std::vector<Access> Accesses(const Node& node) {
  std::vector<Access> accesses;
  accesses.reserve(node.operands.size());
  for (const Operand& operand : node.operands) {
    accesses.push_back(operand.access);
  }
  return accesses;
}

std::vector<float> Floats(const Storage& storage) {
  const std::string bytes = ContentsOf(storage);
  std::vector<float> values(bytes.size() / sizeof(float));
  std::memcpy(values.data(), bytes.data(), values.size() * sizeof(float));
  return values;
}

TEST(Pt2GraphTest, RunnableFixturesLowerToSafePrimitives) {
  int count = 0;
  for (const auto& folder : std::filesystem::directory_iterator(
           MEMPLAN_SOURCE_DIR "/tests/fixtures/pt2")) {
    if (!exists(folder.path() / "output_0.npy")) continue;
    ++count;
    const Graph graph = Accepted(folder.path() / "model.pt2");
    for (const Node& node : Entry(graph).nodes) {
      SCOPED_TRACE(folder.path() / graph.origins[Index(node.origin)].op);
      EXPECT_NE(node.op, Op::kOpaque);
      EXPECT_EQ(SignatureFault(node), std::nullopt);
      for (size_t i = 0; i < node.operands.size(); ++i) {
        EXPECT_FALSE(node.operands[i].access == Access::kRead &&
                     ClobbersInput(node, i));
      }
    }
  }
  EXPECT_GT(count, 40);
}

TEST(Pt2GraphTest, HiddenAliasesMakeNoStepAndNoStorage) {
  const Graph graph = Fixture("hidden_aliases");

  EXPECT_THAT(Ops(graph), ElementsAre(Op::kElementwise));
  EXPECT_EQ(graph.storages.size(), 2);
  EXPECT_EQ(Output(graph, 1), Output(graph, 0));
  EXPECT_EQ(Output(graph, 2), Output(graph, 0));
  EXPECT_EQ(Output(graph, 3), Transpose(Output(graph, 0), 0, 1));
}

TEST(Pt2GraphTest, InputsAreDenseWhateverTheExamplesWere) {
  const Graph graph = Fixture("leaked_layouts");

  ASSERT_EQ(Entry(graph).inputs.size(), 4);
  for (const Port& port : Entry(graph).inputs) {
    const Layout layout = port.operand.tensor.layout();
    EXPECT_TRUE(IsDense(layout));
    EXPECT_EQ(layout.offset, 0);
    EXPECT_EQ(Extent(layout).size(),
              graph.storage(port.operand.tensor.storage).size_bytes());
  }
}

TEST(Pt2GraphTest, OutputsMayRepeatOrBeInputsWeightsNoneAndNumbers) {
  const Graph graph = Fixture("outputs");
  const EntryPoint& entry = Entry(graph);

  // Of four inputs, a constant and a None get no port; an unused tensor does.
  ASSERT_EQ(entry.inputs.size(), 2);
  ASSERT_EQ(entry.outputs.size(), 9);
  EXPECT_EQ(Output(graph, 1), Output(graph, 0));
  EXPECT_EQ(Output(graph, 2), entry.inputs[0].operand.tensor);
  EXPECT_EQ(graph.storage(Output(graph, 3).storage).space, Space::kWeight);
  EXPECT_FALSE(entry.outputs[4].operand.present());
  EXPECT_EQ(Output(graph, 5).dtype, DType::kI64);
  EXPECT_EQ(Output(graph, 6).dtype, DType::kF64);
  EXPECT_EQ(Output(graph, 7).dtype, DType::kBool);
}

TEST(Pt2GraphTest, TrainingGraphReturnsItsLossAndGradients) {
  const Graph graph = Fixture("training");

  ASSERT_EQ(Entry(graph).outputs.size(), 3);
  EXPECT_THAT(Output(graph, 0).shape, IsEmpty());
  EXPECT_THAT(Output(graph, 1).shape, ElementsAre(2, 3));
  EXPECT_TRUE(graph.training);
  EXPECT_FALSE(Fixture("training_batch_norm").training);
}

TEST(Pt2GraphTest, AutocastInsertsCasts) {
  const Graph graph = Fixture("wrappers");

  EXPECT_THAT(Ops(graph), Contains(Op::kMatmul));
  for (const Node& node : Entry(graph).nodes) {
    if (node.op != Op::kMatmul) continue;
    EXPECT_EQ(node.operands[0].tensor.dtype, DType::kBF16);
  }
}

TEST(Pt2StateTest, InPlaceCacheUpdateCopiesNothing) {
  const Graph graph = Fixture("kv_cache_raw");

  EXPECT_THAT(StorageNames(graph, Space::kState),
              UnorderedElementsAre("keys", "values"));
  EXPECT_THAT(Ops(graph), ElementsAre(Op::kMatmul, Op::kScatter, Op::kScatter,
                                      Op::kMatmul, Op::kSoftmax, Op::kMatmul));
  EXPECT_EQ(Floats(StorageNamed(graph, "keys")).size(), 16 * 4);
}

TEST(Pt2StateTest, FunctionalUpdateEndsAsACopyIntoTheState) {
  const Graph graph = Fixture("kv_cache");
  const Node& last = Entry(graph).nodes.back();

  EXPECT_EQ(Entry(graph).outputs.size(), 1);
  EXPECT_EQ(last.op, Op::kCopy);
  EXPECT_EQ(graph.storage(last.operands[1].tensor.storage).space,
            Space::kState);
}

TEST(Pt2StateTest, WrittenInputsAreUpdatedPorts) {
  for (const char* name : {"mutations", "mutations_raw"}) {
    const Graph graph = Fixture(name);

    EXPECT_EQ(Entry(graph).inputs.at(0).operand.access, Access::kUpdate);
    EXPECT_EQ(Entry(graph).inputs.at(1).operand.access, Access::kWrite);
    EXPECT_THAT(StorageNames(graph, Space::kState), ElementsAre("total"));
  }
}

TEST(Pt2StateTest, TrainingBatchNormWritesItsStatistics) {
  for (const char* name : {"training_batch_norm", "training_batch_norm_raw"}) {
    EXPECT_THAT(StorageNames(Fixture(name), Space::kState),
                UnorderedElementsAre("norm.running_mean", "norm.running_var",
                                     "norm.num_batches_tracked"));
  }
}

TEST(Pt2StateTest, WriteBacksAndOutputsSeeTheOldState) {
  // a, b = b, a; return the old a.
  EditedFixture swap("swap");
  swap.Replace(
      R"({"as_tensor": {"name": "clone"}}, {"as_tensor": {"name": "add"}})",
      R"({"as_tensor": {"name": "b_a"}}, {"as_tensor": {"name": "b_a"}})");
  const Graph graph = Accepted(swap.Write());

  // Follow which storage's first value each one holds.
  std::vector<std::string> holds;
  holds.reserve(graph.storages.size());
  for (const Storage& storage : graph.storages) holds.push_back(storage.name);
  for (const Node& node : Entry(graph).nodes) {
    holds[Index(node.operands.back().tensor.storage)] =
        holds[Index(node.operands.front().tensor.storage)];
  }
  EXPECT_EQ(holds[&StorageNamed(graph, "a") - graph.storages.data()], "b");
  EXPECT_EQ(holds[&StorageNamed(graph, "b") - graph.storages.data()], "a");
  EXPECT_EQ(holds[Index(Output(graph, 0).storage)], "a");
}

TEST(Pt2WeightsTest, TiedWeightsCountOnceAndUnreadOnesNever) {
  for (const char* name : {"tied_weights", "meta"}) {
    const Graph graph = Fixture(name);

    EXPECT_THAT(StorageNames(graph, Space::kWeight),
                UnorderedElementsAre("head.weight", "head.bias"));
    EXPECT_THAT(StorageNamed(graph, "head.weight").shape, ElementsAre(6, 4));
  }
}

TEST(Pt2WeightsTest, SharedFileKeepsOnlyTheSpansInUse) {
  EditedFixture stored("shared_file");
  for (const std::string& path :
       {FixturePath("shared_file"), stored.Write("any name/")}) {
    const Graph graph = Accepted(path);

    EXPECT_THAT(StorageNames(graph, Space::kWeight),
                UnorderedElementsAre("turned", "sparse"));
    EXPECT_THAT(Floats(StorageNamed(graph, "turned")),
                ElementsAre(8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19));
    EXPECT_THAT(Floats(StorageNamed(graph, "sparse")),
                ElementsAre(40, 41, 42, 43));
  }
}

TEST(Pt2WeightsTest, MetaExportPlansButHasNoContents) {
  EXPECT_THAT(ContentsOf(StorageNamed(Fixture("meta"), "head.bias")),
              HasSubstr("weight 'head.bias' has no data"));
}

TEST(Pt2WeightsTest, PickledWeightPlansButHasNoContents) {
  EditedFixture file("tied_weights");
  file.entries["data/weights/model_weights_config.json"] =
      R"({"config": {"head.bias": {"path_name": "w", "use_pickle": true}}})";

  EXPECT_THAT(ContentsOf(StorageNamed(Accepted(file.Write()), "head.bias")),
              HasSubstr("never unpickles"));
}

TEST(Pt2OpaqueTest, UnknownOperatorMayReturnAView) {
  const Graph graph = Fixture("opaque");
  const Node& blur = Opaque(graph, "example.blur.default");

  EXPECT_EQ(blur.attributes.arguments, R"({"radius":2})");
  ASSERT_THAT(Accesses(blur), ElementsAre(Access::kRead, Access::kWrite));
  EXPECT_TRUE(blur.operands[0].may_alias);
  EXPECT_TRUE(blur.operands[1].may_alias);
}

TEST(Pt2OpaqueTest, KnownOperatorReturnsFreshStorage) {
  EditedFixture file("opaque_effects_raw");
  const Graph graph =
      Accepted(file.Replace("aten.sort.", "aten.cummax.").Write());

  for (const Operand& operand : Opaque(graph, "aten.cummax.default").operands) {
    EXPECT_FALSE(operand.may_alias);
  }
}

TEST(Pt2OpaqueTest, MutatingOperatorsUpdateTheirOperands) {
  const Graph graph = Fixture("opaque_effects_raw");
  const Node& in_place = Opaque(graph, "aten.lgamma_.default");

  EXPECT_THAT(Accesses(in_place), ElementsAre(Access::kUpdate));
  EXPECT_EQ(in_place.operands[0].tensor, Output(graph, 0));
  EXPECT_THAT(Accesses(Opaque(graph, "example.bump.default")),
              ElementsAre(Access::kUpdate));
  EXPECT_THAT(StorageNames(graph, Space::kState), ElementsAre("counts"));
}

TEST(Pt2OpaqueTest, FunctionalizedOperatorUpdatesACopy) {
  const Graph graph = Fixture("opaque_effects");
  const Node& bump = Opaque(graph, "example.bump.default");

  EXPECT_EQ(graph.origins[Index(bump.origin)].op, "example.bump.default");
  ASSERT_THAT(Accesses(bump), ElementsAre(Access::kUpdate));
  EXPECT_EQ(Entry(graph).nodes.back().operands[0].tensor,
            bump.operands[0].tensor);
  EXPECT_THAT(StorageNames(graph, Space::kState), ElementsAre("counts"));
}

TEST(Pt2OpaqueTest, TypeThatNoKernelTakesIsOpaque) {
  EditedFixture complex("opaque");
  complex.Replace(R"("dtype": 7)", R"("dtype": 10)");

  EXPECT_THAT(Ops(Accepted(complex.Write())),
              ElementsAre(Op::kOpaque, Op::kOpaque, Op::kOpaque));
}

TEST(Pt2OriginTest, NamesTheModuleAndTheUsersLine) {
  const Graph graph = Fixture("kv_cache_raw");
  const Origin& origin = graph.origins[Index(Entry(graph).nodes[0].origin)];

  EXPECT_EQ(origin.name, "linear");
  EXPECT_EQ(origin.op, "aten.linear.default");
  EXPECT_EQ(origin.module, "qkv");
  EXPECT_EQ(origin.file, "make.py");
  EXPECT_GT(origin.line, 0);
  EXPECT_EQ(origin.code, "return self.function(self, *inputs)");
}

TEST(Pt2FingerprintTest, IgnoresNamesLinesAndDevices) {
  EditedFixture renamed("opaque");
  renamed.Replace(R"("add")", R"("sum")")
      .Replace("line ", "line 1")
      .Replace(R"("cpu")", R"("meta")");

  EXPECT_EQ(Accepted(renamed.Write()).fingerprint,
            Fixture("opaque").fingerprint);
}

TEST(Pt2FingerprintTest, CoversTheOrderOfAnInputsAxes) {
  EditedFixture transposed("opaque");
  transposed.Replace(R"("strides": [{"as_int": 4}, {"as_int": 1}])",
                     R"("strides": [{"as_int": 1}, {"as_int": 4}])");

  EXPECT_NE(Accepted(transposed.Write()).fingerprint,
            Fixture("opaque").fingerprint);
}

TEST(Pt2FingerprintTest, CoversOperatorsArgumentsEdgesAndTypes) {
  const std::pair<const char*, const char*> edits[] = {
      {"aten.relu", "aten.tanh"},
      {R"({"as_int": 2})", R"({"as_int": 3})"},
      {R"("self", "arg": {"as_tensor": {"name": "blur"}})",
       R"("self", "arg": {"as_tensor": {"name": "add"}})"},
      {R"("dtype": 7)", R"("dtype": 8)"},
  };
  for (const auto& [before, after] : edits) {
    EXPECT_NE(Accepted(EditedFixture("opaque").Replace(before, after).Write())
                  .fingerprint,
              Fixture("opaque").fingerprint)
        << after;
  }
}

}  // namespace
}  // namespace memplan

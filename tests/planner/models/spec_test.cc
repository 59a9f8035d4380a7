// Decoders from a spec that no config gives, over weights that no file holds.

#include <gmock/gmock.h>

#include <map>
#include <memory>
#include <string>

#include "llvm/Support/Error.h"
#include "planner/models/decoder.h"

namespace memplan::models {
namespace {

// Keeps the shape of all that is read from it.
struct RecordingSource : WeightSource {
  llvm::Error Read(const std::string& name, const Dims& shape,
                   llvm::ArrayRef<AxisRange>, DType, ByteSink) override {
    shapes[name] = shape;
    return llvm::Error::success();
  }

  std::map<std::string, Dims> shapes;
};

// Its two layers differ in every option.
DecoderSpec UnevenSpec() {
  return {.vocabulary = 11,
          .hidden = 8,
          .layers = {{Attention{.heads = 4,
                                .kv_heads = 2,
                                .head_size = 4,
                                .qkv_bias = true},
                      Mlp{.intermediate = 6, .biased = true},
                      KeyValueCache{.heads = 2, .head_size = 4}},
                     {Attention{.heads = 2,
                                .kv_heads = 2,
                                .head_size = 4,
                                .output_bias = true,
                                .qk_norm = QkNorm::kEachHead,
                                .window = 3,
                                .decode_window = 3},
                      Mlp{.intermediate = 10, .activation = {Function::kRelu}},
                      KeyValueCache{.heads = 2, .head_size = 4, .window = 3}}},
          .max_positions = 16,
          .ropes = {{.features = 4, .max_positions = 16}}};
}

Job JobOf(const DecoderSpec& spec, const Settings& settings,
          std::shared_ptr<WeightSource> weights = nullptr) {
  const llvm::ExitOnError must;
  return must(BuildDecoder(spec, must(ResolveRecipe(spec, settings)),
                           std::move(weights), /*may_repeat=*/false));
}

TEST(SpecTest, EveryModeReadsExactlyTheListedParameters) {
  for (const bool tied : {false, true}) {
    for (const char* mode : {"forward", "decode", "train"}) {
      DecoderSpec spec = UnevenSpec();
      spec.tied_embeddings = tied;
      const auto source = std::make_shared<RecordingSource>();
      const Job job =
          JobOf(spec, {{"mode", mode}, {"tp", "2"}, {"pp", "2"}}, source);

      for (const Graph& graph : job.programs) {
        for (const Storage& storage : graph.storages) {
          if (!storage.shard_contents) continue;
          llvm::cantFail(storage.shard_contents(0, [](std::string_view) {}));
        }
      }

      EXPECT_EQ(source->shapes, ParameterShapes(spec)) << mode;
      EXPECT_EQ(source->shapes.contains("lm_head.weight"), !tied) << mode;
    }
  }
}

TEST(SpecTest, EachLayerHasItsOwnCache) {
  const Job job =
      JobOf(UnevenSpec(), {{"mode", "decode"}, {"prefill-chunk", "2"}});

  std::map<std::string, Dims> shapes;
  for (const Storage& storage : job.programs[0].storages)
    shapes[storage.name] = storage.shape;

  // [lanes, batch, heads, slots, head_size]. A window of 3 and a chunk of 2
  // need 4 slots.
  EXPECT_EQ(shapes["model.layers.0.self_attn.key_cache"],
            Dims({1, 1, 2, 16, 4}));
  EXPECT_EQ(shapes["model.layers.1.self_attn.value_cache"],
            Dims({1, 1, 2, 4, 4}));
}

TEST(SpecTest, FingerprintCoversLaterLayers) {
  DecoderSpec wider = UnevenSpec();
  wider.layers[1].feed_forward = Mlp{12, {Function::kRelu}};

  EXPECT_NE(JobOf(wider, {}).programs[0].fingerprint,
            JobOf(UnevenSpec(), {}).programs[0].fingerprint);
}

TEST(SpecTest, FingerprintCoversTheTypeOfARecurrentState) {
  const auto fingerprint = [](DType state) {
    DecoderSpec spec = UnevenSpec();
    spec.layers[0].mixer = DeltaNet{
        {.heads = 2, .groups = 1, .key_size = 4, .value_size = 4, .taps = 2}};
    spec.layers[0].cache = RecurrentState{state};
    return JobOf(spec, {{"mode", "decode"}, {"dtype", "bf16"}})
        .programs[0]
        .fingerprint;
  };

  EXPECT_NE(fingerprint(DType::kF32), fingerprint(DType::kBF16));
}

TEST(SpecTest, TensorParallelismMustDivideEveryLayer) {
  EXPECT_THAT(
      llvm::toString(ResolveRecipe(UnevenSpec(), {{"tp", "4"}}).takeError()),
      testing::HasSubstr("does not split 2 heads"));
}

}  // namespace
}  // namespace memplan::models

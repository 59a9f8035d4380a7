// What a decoder computes and where its weights come from, whatever file it was
// read from.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "planner/models/attention.h"
#include "planner/models/cache.h"
#include "planner/models/delta_net.h"
#include "planner/models/experts.h"
#include "planner/models/latent_attention.h"
#include "planner/models/layer_inputs.h"
#include "planner/models/mamba.h"
#include "planner/models/mlp.h"
#include "planner/models/norm.h"
#include "planner/models/quantization.h"
#include "planner/models/recurrent_state.h"
#include "planner/models/rope.h"

namespace memplan::models {

// No matrix then passes 2^47 bytes, nor all of them 2^60.
inline constexpr int64_t kMaxLayers = 1024;
inline constexpr int64_t kMaxWidth = int64_t{1} << 20;
inline constexpr int64_t kMaxVocabulary = int64_t{1} << 24;

// A mechanism is a struct in a file of its own, and an alternative below.
//
// A mixer, which lets tokens see one another, and a feed-forward block have the
// methods of NoBlock, which stands for one that a layer lacks.
struct NoBlock {
  // All that the block has in that layer.
  static std::vector<Parameter> Parameters(int64_t /*layer*/,
                                           int64_t /*hidden*/) {
    return {};
  }
  // The others also have Build(build, layer, x, residual). x has all of this
  // rank's tokens. It gives block(x) in the hidden state's shape, plus the
  // residual if there is one.

  // The most features that it has for one token.
  static int64_t Width() { return 0; }
  // Of a mixer only.
  static std::optional<HeadCounts> Heads() { return std::nullopt; }
  // All that decides what it computes, for the fingerprint.
  static std::string Facts() { return " none"; }
};

// A cache has the methods of NoCache.
struct NoCache {
  // The state that a new request clears.
  static std::vector<Tensor> Tensors(DecoderBuilder& /*build*/,
                                     int64_t /*layer*/) {
    return {};
  }
};

using Mixer =
    std::variant<NoBlock, Attention, LatentAttention, DeltaNet, Mamba>;
using FeedForward = std::variant<NoBlock, Mlp, Experts>;
using Cache = std::variant<NoCache, KeyValueCache, LatentCache, RecurrentState>;

struct LayerSpec {
  Mixer mixer;
  FeedForward feed_forward;
  Cache cache;
  NormPlacement norms;

  std::optional<HeadCounts> Heads() const {
    return std::visit([](const auto& block) { return block.Heads(); }, mixer);
  }
  // An earlier layer whose work its mixer reads.
  std::optional<int64_t> Source() const {
    if (const auto* own = std::get_if<Attention>(&mixer)) return own->source;
    const auto* const latent = std::get_if<LatentAttention>(&mixer);
    return latent != nullptr ? latent->source : std::nullopt;
  }
};

// What turns images or sound into a multimodal decoder's tokens. Only its
// weights are planned.
struct Towers {
  int64_t values = 0;
  // All that they take in a checkpoint that has them quantised; otherwise 0.
  int64_t packed_bytes = 0;
  // Whether the config leaves their sizes to transformers' defaults.
  bool by_default = false;
  // If the values cannot be counted, why not.
  std::string uncounted;
};

struct DecoderSpec {
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  std::vector<LayerSpec> layers;
  int64_t max_positions = 0;
  Norm norm;
  // Mixers name them by index.
  std::vector<Rope> ropes;
  // Whether a row's cache is computed again when its RoPE turns long.
  bool refills_long_rows = false;
  // Whether each position has an embedding, which joins the token's.
  bool learned_positions = false;
  std::optional<LayerInputs> layer_inputs;
  // They multiply the embedding, what each block adds, and the logits.
  double embedding_multiplier = 1;
  double residual_multiplier = 1;
  double logits_multiplier = 1;
  // Logits become cap * tanh(logits / cap). 0 is none.
  double logits_cap = 0;
  // Whether each layer's result is multiplied by a number in the checkpoint.
  bool layer_scalars = false;
  bool tied_embeddings = false;
  std::optional<Towers> towers;
  // Of padding tokens, whose embedding gets no gradient.
  std::optional<int64_t> padding_id;
  // What the config asks of training and --mode train lacks, for its refusal.
  std::string untrainable;

  // How the model's files store it.
  std::optional<DType> dtype;
  std::optional<QuantizedWeights> quantization;
  std::optional<Quantization> kv_quantization;

  bool HasRecurrentState() const {
    return std::ranges::any_of(layers, [](const LayerSpec& layer) {
      return std::holds_alternative<RecurrentState>(layer.cache);
    });
  }

  // Of the layer that has the fewest; 0 if none has any.
  int64_t RoutedExperts() const {
    int64_t fewest = 0;
    for (const LayerSpec& layer : layers) {
      const auto* block = std::get_if<Experts>(&layer.feed_forward);
      if (block && (fewest == 0 || block->router.experts < fewest))
        fewest = block->router.experts;
    }
    return fewest;
  }

  // The most tokens that the model is made for, with the scaling that all its
  // ropes have.
  int64_t LongestSequence() const {
    int64_t longest = ropes.empty() ? max_positions : kMaxPositions;
    for (const Rope& rope : ropes)
      longest = std::min(longest, rope.LongestSequence());
    return longest;
  }
};

// Of every parameter, by its name.
std::map<std::string, Dims> ParameterShapes(const DecoderSpec& spec);

// Where a decoder's weights come from, such as a folder of safetensors files.
// It is read only when the weights file is written.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  // Gives what `ranges` leave of a parameter, in C order and rounded to
  // `dtype`. Each is of another axis. Fails if the parameter does not have
  // `shape`.
  virtual llvm::Error Read(const std::string& name, const Dims& shape,
                           llvm::ArrayRef<AxisRange> ranges, DType dtype,
                           ByteSink sink) = 0;

  // Sets the fields that tell training to save a parameter in the form in which
  // it is read, unless that is the planner's own.
  virtual void DescribeSavedForm(const Parameter& /*parameter*/,
                                 fb::ShardingT& /*sharding*/) {}
};

// In pieces of a bounded size.
inline void WriteZeros(int64_t bytes, ByteSink sink) {
  constexpr int64_t kPiece = int64_t{1} << 18;
  for (; bytes > 0; bytes -= kPiece)
    sink(std::string(std::min(bytes, kPiece), '\0'));
}

}  // namespace memplan::models

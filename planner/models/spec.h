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
#include "planner/models/mlp.h"
#include "planner/models/quantization.h"
#include "planner/models/rope.h"

namespace memplan::models {

// No matrix then passes 2^47 bytes, nor all of them 2^60.
inline constexpr int64_t kMaxLayers = 1024;
inline constexpr int64_t kMaxWidth = int64_t{1} << 20;
inline constexpr int64_t kMaxVocabulary = int64_t{1} << 24;

// A mechanism is a struct in a file of its own, and an alternative below.
//
// A mixer, which lets tokens see one another, and a feed-forward block have:
//   Parameters(layer, hidden)  all that the block has in that layer
//   Build(build, layer, x, residual)  residual + block(x), for a normed x
//   Width()  the most features that it has for one token
// A mixer also has `heads` and `kv_heads`, which tensor parallelism divides.
//
// A cache has Tensors(build, layer), the state that a new request clears.
struct LayerSpec {
  std::variant<Attention> mixer;
  std::variant<GatedMlp> feed_forward;
  std::variant<KeyValueCache> cache;
};

struct DecoderSpec {
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  std::vector<LayerSpec> layers;
  int64_t max_positions = 0;
  double norm_epsilon = 0;
  Rope rope;
  bool tied_embeddings = false;
  double attention_dropout = 0;
  // Of padding tokens, whose embedding gets no gradient.
  std::optional<int64_t> padding_id;
  // How the model's files store it.
  std::optional<DType> dtype;
  std::optional<Quantization> quantization;
  std::optional<Quantization> kv_quantization;
};

// Of every parameter, by its name.
std::map<std::string, Dims> ParameterShapes(const DecoderSpec& spec);

// Where a decoder's weights come from, such as a folder of safetensors files.
// It is read only when the weights file is written.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  // Gives a parameter, or a range of it, in C order and rounded to `dtype`.
  // `name` is transformers'. Fails if the parameter does not have `shape`.
  virtual llvm::Error Read(const std::string& name, const Dims& shape,
                           std::optional<AxisRange> range, DType dtype,
                           ByteSink sink) = 0;
};

// In pieces of a bounded size.
inline void WriteZeros(int64_t bytes, ByteSink sink) {
  constexpr int64_t kPiece = int64_t{1} << 18;
  for (; bytes > 0; bytes -= kPiece)
    sink(std::string(std::min(bytes, kPiece), '\0'));
}

}  // namespace memplan::models

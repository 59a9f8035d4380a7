// A Hugging Face config.json of the decoder families that memplan builds.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "llvm/Support/Error.h"
#include "schema/ops/primitives.h"

namespace memplan::hf {

// How a matrix, or a cache, is stored in fewer bits than it is computed with.
struct Quantization {
  // For messages and kernels' names: "gptq", "int4".
  std::string method;
  int64_t bits = 0;
  // A block of this many rows and columns shares a scale. 0 is all of them.
  int64_t block_rows = 1;
  int64_t block_columns = 0;
  // For each block: its scale, with any scales of scales, and its zero point.
  double scale_bits = 16;
  double zero_bits = 0;
  // For each column, such as GPTQ's index of its group.
  int64_t column_bits = 0;
  // Of those like "model.layers.0.mlp.up_proj" and "lm_head", the matrices that
  // stay as they were. Embeddings always do.
  std::vector<std::string> skipped;

  bool Skips(std::string_view module) const;
};

struct Rope {
  // One for each pair of a head's features, with the scaling applied.
  std::vector<float> inverse_frequencies;
  // Multiplies cosines and sines.
  double magnitude = 1;
};

struct Config {
  // "llama", "mistral", "qwen2" or "qwen3".
  std::string family;
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t max_positions = 0;
  double norm_epsilon = 0;
  // kSilu, kGelu, kGeluTanh or kRelu.
  Function activation = Function::kSilu;
  bool tied_embeddings = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  // An RMS norm over each head of the queries and of the keys.
  bool head_norms = false;
  // For each layer: how many keys a query sees, its own included. 0 is all.
  std::vector<int64_t> windows;
  // The same for a decoded token. A Llama's masks know no window, but its cache
  // in transformers does, so there the two differ.
  std::vector<int64_t> decode_windows;
  double attention_dropout = 0;
  // Of padding tokens, whose embedding gets no gradient.
  std::optional<int64_t> padding_id;
  std::optional<DType> dtype;
  std::optional<Quantization> quantization;
  std::optional<Quantization> kv_quantization;
  // The checkpoint's file or index in the folder; empty for the usual names.
  std::string weights_name;
  // What the user should know of how it was read.
  std::vector<std::string> notes;

  struct RopeScaling {
    // "default", "linear", "dynamic", "llama3", "yarn" or "longrope".
    std::string type = "default";
    double theta = 10000;
    double factor = 1;
    int64_t original_positions = 0;
    double low_frequency_factor = 1;
    double high_frequency_factor = 4;
    double beta_fast = 32;
    double beta_slow = 1;
    bool truncate = true;
    double magnitude = 1;
    std::vector<double> short_factors;
    std::vector<double> long_factors;
  } rope;
};

// Errors name the key, not the file.
llvm::Expected<Config> ReadConfig(std::string_view json);

// As transformers has it for a sequence of `length` tokens.
Rope RopeFor(const Config& config, int64_t length);

// The most tokens for which RopeFor is as for one; nothing if it always is.
std::optional<int64_t> RopeChangesAfter(const Config& config);

// The most tokens that the model is made for, with its RoPE scaling.
int64_t LongestSequence(const Config& config);

}  // namespace memplan::hf

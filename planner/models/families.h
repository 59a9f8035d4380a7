// The families of decoders that are built from a config.
#pragma once

#include <cstdint>

namespace memplan::models {

// A family's code in transformers ignores the keys of other families.
enum class Bias : uint8_t { kNever, kAlways, kIfConfigured };

// What the key sliding_window limits.
enum class WindowRule : uint8_t {
  // Every layer that layer_types does not exempt. It is 4096 by default.
  kAlways,
  // The same if use_sliding_window is set, and from max_window_layers on.
  kIfEnabled,
  // Only decoded tokens: the masks know no window, but transformers' cache
  // does.
  kDecodeOnly,
};

struct Family {
  // For messages. Rows of one name follow one another.
  const char* name;
  const char* model_type;
  const char* architecture;
  // transformers' defaults for the sizes that a config lacks. 0 is derived from
  // the other sizes.
  struct {
    int64_t vocabulary, intermediate, max_positions, kv_heads, head_size;
  } defaults;
  WindowRule window = WindowRule::kAlways;
  Bias qkv_bias = Bias::kNever;
  Bias output_bias = Bias::kNever;
  Bias mlp_bias = Bias::kNever;
  bool qk_norm = false;
  // Whether a null head_dim is hidden_size over the heads, or an error.
  bool nullable_head_size = true;
};

inline constexpr Family kFamilies[] = {
    {.name = "Llama",
     .model_type = "llama",
     .architecture = "LlamaForCausalLM",
     .defaults = {32000, 11008, 2048, 0, 0},
     .window = WindowRule::kDecodeOnly,
     .qkv_bias = Bias::kIfConfigured,
     .output_bias = Bias::kIfConfigured,
     .mlp_bias = Bias::kIfConfigured},
    {.name = "Mistral",
     .model_type = "mistral",
     .architecture = "MistralForCausalLM",
     .defaults = {32000, 14336, 131072, 8, 0}},
    // What transformers saves a Mistral with layer_types as.
    {.name = "Mistral",
     .model_type = "ministral",
     .architecture = "MinistralForCausalLM",
     .defaults = {32000, 14336, 131072, 8, 0}},
    {.name = "Qwen2",
     .model_type = "qwen2",
     .architecture = "Qwen2ForCausalLM",
     .defaults = {151936, 22016, 32768, 32, 0},
     .window = WindowRule::kIfEnabled,
     .qkv_bias = Bias::kAlways,
     .nullable_head_size = false},
    {.name = "Qwen3",
     .model_type = "qwen3",
     .architecture = "Qwen3ForCausalLM",
     .defaults = {151936, 22016, 32768, 32, 128},
     .window = WindowRule::kIfEnabled,
     .qkv_bias = Bias::kIfConfigured,
     .output_bias = Bias::kIfConfigured,
     .qk_norm = true,
     .nullable_head_size = false},
};

}  // namespace memplan::models

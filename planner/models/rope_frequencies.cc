// RoPE's frequencies. Where transformers computes with f32 tensors, so does
// this: at long positions the last bit of a frequency is a visible angle.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "planner/import/hf/config_parts.h"

namespace memplan::hf {
namespace {

using RopeScaling = Config::RopeScaling;

constexpr double kFullTurn = 2 * std::numbers::pi;

double YarnMagnitude(const JsonField& keys, double factor) {
  const auto grown = [factor](double rate) {
    return factor <= 1 ? 1 : 0.1 * rate * std::log(factor) + 1;
  };
  const auto rate = keys.FindSet("mscale");
  const auto all = keys.FindSet("mscale_all_dim");
  return rate && all ? grown(rate->Positive()) / grown(all->Positive())
                     : grown(1);
}

std::vector<double> ReadPairFactors(const JsonField& list, int64_t head_size) {
  std::vector<double> factors;
  for (const JsonField& item : list.Items()) factors.push_back(item.Positive());
  if (std::ssize(factors) != head_size / 2) {
    Refuse("'{0}' has {1} numbers, but a head has {2} pairs of features",
           list.path(), factors.size(), head_size / 2);
  }
  return factors;
}

// The scalings that stretch the context that a model was first trained for.
void ReadStretchedRope(const JsonField& root, const JsonField& keys,
                       const Config& config, RopeScaling& rope) {
  constexpr const char* kOriginal = "original_max_position_embeddings";
  rope.original_positions = root.IntOr(
      kOriginal,
      keys.IntOr(kOriginal, config.max_positions, 2, kMaxConfigPositions), 2,
      kMaxConfigPositions);
  if (rope.type == "llama3") {
    rope.factor = keys["factor"].Positive();
    rope.low_frequency_factor = keys["low_freq_factor"].Positive();
    rope.high_frequency_factor = keys["high_freq_factor"].Positive();
    return;
  }
  const auto original = static_cast<double>(rope.original_positions);
  rope.factor = keys.PositiveOr(
      "factor", static_cast<double>(config.max_positions) / original);
  if (rope.type == "yarn") {
    if (const auto beta = keys.FindSet("beta_fast")) {
      rope.beta_fast = beta->Positive();
    }
    if (const auto beta = keys.FindSet("beta_slow")) {
      rope.beta_slow = beta->Positive();
    }
    rope.truncate = keys.BoolOr("truncate", !keys.Has("truncate"));
    rope.magnitude = YarnMagnitude(keys, rope.factor);
  } else {
    rope.short_factors =
        ReadPairFactors(keys["short_factor"], config.head_size);
    rope.long_factors = ReadPairFactors(keys["long_factor"], config.head_size);
    if (rope.factor > 1) {
      rope.magnitude =
          std::sqrt(1 + std::log(rope.factor) / std::log(original));
    }
  }
  rope.magnitude = keys.PositiveOr("attention_factor", rope.magnitude);
}

void RefusePartialRope(const JsonField& keys) {
  if (keys.PositiveOr("partial_rotary_factor", 1) != 1) {
    keys["partial_rotary_factor"].Reject(
        "but only RoPE over a whole head is built from a config; export a "
        ".pt2");
  }
}

float Llama3Frequency(const RopeScaling& rope, float frequency) {
  const auto original = static_cast<double>(rope.original_positions);
  const auto factor = static_cast<float>(rope.factor);
  const float wavelength = 1 / frequency * static_cast<float>(kFullTurn);
  if (wavelength > static_cast<float>(original / rope.low_frequency_factor)) {
    return frequency / factor;
  }
  if (wavelength < static_cast<float>(original / rope.high_frequency_factor)) {
    return frequency;
  }
  const float kept = (1 / wavelength * static_cast<float>(original) -
                      static_cast<float>(rope.low_frequency_factor)) /
                     static_cast<float>(rope.high_frequency_factor -
                                        rope.low_frequency_factor);
  return (1 - kept) * frequency / factor + kept * frequency;
}

float YarnFrequency(const RopeScaling& rope, double features, int64_t pair,
                    float period) {
  // The pair that turns so many times over the original context.
  const auto pair_of = [&](double turns) {
    return features *
           std::log(static_cast<double>(rope.original_positions) /
                    (turns * kFullTurn)) /
           (2 * std::log(rope.theta));
  };
  double low = pair_of(rope.beta_fast);
  double high = pair_of(rope.beta_slow);
  low = std::max(rope.truncate ? std::floor(low) : low, 0.0);
  high = std::min(rope.truncate ? std::ceil(high) : high, features - 1);
  if (low == high) high += 0.001;
  const float kept =
      1 - std::clamp((static_cast<float>(pair) - static_cast<float>(low)) /
                         static_cast<float>(high - low),
                     0.0F, 1.0F);
  return 1 / (static_cast<float>(rope.factor) * period) * (1 - kept) +
         1 / period * kept;
}

}  // namespace

RopeScaling ReadRopeScaling(const JsonField& root, const Config& config) {
  RopeScaling rope;
  RefusePartialRope(root);
  rope.theta = root.PositiveOr("rope_theta", rope.theta);
  std::optional<JsonField> found = root.FindSet("rope_scaling");
  if (!found) found = root.FindSet("rope_parameters");
  if (!found) return rope;
  const JsonField& keys = *found;
  RefusePartialRope(keys);
  for (const char* key :
       {"full_attention", "sliding_attention", "llama_4_scaling_beta"}) {
    if (const auto field = keys.FindSet(key)) {
      field->Reject("which is not built from a config; export a .pt2");
    }
  }
  rope.theta = keys.PositiveOr("rope_theta", rope.theta);
  const char* const type_key = keys.Find("rope_type") ? "rope_type" : "type";
  rope.type = keys.TextOr(type_key, "default");
  if (rope.type == "linear" || rope.type == "dynamic") {
    rope.factor = keys["factor"].Positive();
  } else if (rope.type == "llama3" || rope.type == "yarn" ||
             rope.type == "longrope") {
    ReadStretchedRope(root, keys, config, rope);
  } else if (rope.type != "default") {
    keys[type_key].Reject(
        "not default, linear, dynamic, llama3, yarn or longrope; export a "
        ".pt2");
  }
  return rope;
}

std::optional<int64_t> RopeChangesAfter(const Config& config) {
  if (config.rope.type == "longrope") return config.rope.original_positions;
  if (config.rope.type == "dynamic" && config.head_size > 2) {
    return config.max_positions;
  }
  return std::nullopt;
}

int64_t LongestSequence(const Config& config) {
  const RopeScaling& rope = config.rope;
  // For llama3 and longrope, max_position_embeddings is the stretched length.
  int64_t unscaled = 0;
  if (rope.type == "yarn") unscaled = rope.original_positions;
  if (rope.type == "linear" || rope.type == "dynamic") {
    unscaled = config.max_positions;
  }
  const double scaled = std::min(rope.factor * static_cast<double>(unscaled),
                                 double{kMaxConfigPositions});
  return std::max(config.max_positions, static_cast<int64_t>(scaled));
}

Rope RopeFor(const Config& config, int64_t length) {
  const RopeScaling& rope = config.rope;
  const auto features = static_cast<double>(config.head_size);
  double theta = rope.theta;
  if (rope.type == "dynamic" && length > config.max_positions &&
      config.head_size > 2) {
    const double stretch =
        static_cast<double>(length) / static_cast<double>(config.max_positions);
    theta *= std::pow(rope.factor * stretch - (rope.factor - 1),
                      features / (features - 2));
  }
  Rope result{.magnitude = rope.magnitude};
  for (int64_t pair = 0; pair < config.head_size / 2; ++pair) {
    const float exponent =
        static_cast<float>(2 * pair) / static_cast<float>(features);
    // In f64 and then rounded, so that no C library's powf shows in a plan.
    const auto period = static_cast<float>(
        std::pow(double{static_cast<float>(theta)}, double{exponent}));
    float frequency = 1 / period;
    if (rope.type == "linear") {
      frequency /= static_cast<float>(rope.factor);
    } else if (rope.type == "llama3") {
      frequency = Llama3Frequency(rope, frequency);
    } else if (rope.type == "yarn") {
      frequency = YarnFrequency(rope, features, pair, period);
    } else if (rope.type == "longrope") {
      const std::vector<double>& factors = length > rope.original_positions
                                               ? rope.long_factors
                                               : rope.short_factors;
      frequency = 1 / (static_cast<float>(factors[pair]) * period);
    }
    result.inverse_frequencies.push_back(frequency);
  }
  return result;
}

}  // namespace memplan::hf

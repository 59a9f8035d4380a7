// A config's rope_scaling or rope_parameters.

#include <cmath>

#include "planner/import/hf/readers.h"

namespace memplan::hf {
namespace {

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
                       models::Rope& rope) {
  constexpr const char* kOriginal = "original_max_position_embeddings";
  rope.original_positions = root.IntOr(
      kOriginal,
      keys.IntOr(kOriginal, rope.max_positions, 2, models::kMaxPositions), 2,
      models::kMaxPositions);
  if (rope.type == "llama3") {
    rope.factor = keys["factor"].Positive();
    rope.low_frequency_factor = keys["low_freq_factor"].Positive();
    rope.high_frequency_factor = keys["high_freq_factor"].Positive();
    return;
  }
  const auto original = static_cast<double>(rope.original_positions);
  rope.factor = keys.PositiveOr(
      "factor", static_cast<double>(rope.max_positions) / original);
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
    rope.short_factors = ReadPairFactors(keys["short_factor"], rope.features);
    rope.long_factors = ReadPairFactors(keys["long_factor"], rope.features);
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

}  // namespace

void ReadRope(const JsonField& root, models::Rope& rope) {
  RefusePartialRope(root);
  rope.theta = root.PositiveOr("rope_theta", rope.theta);
  std::optional<JsonField> found = root.FindSet("rope_scaling");
  if (!found) found = root.FindSet("rope_parameters");
  if (!found) return;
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
    ReadStretchedRope(root, keys, rope);
  } else if (rope.type != "default") {
    keys[type_key].Reject(
        "not default, linear, dynamic, llama3, yarn or longrope; export a "
        ".pt2");
  }
}

}  // namespace memplan::hf

// A config's rope_scaling or rope_parameters.

#include <cmath>
#include <map>
#include <utility>

#include "planner/import/hf/family_reader.h"

namespace memplan::hf {
namespace {

constexpr const char* kOriginalPositions = "original_max_position_embeddings";

double YarnMagnitude(const JsonField& keys, double factor) {
  const auto rate = keys.FindSet("mscale");
  const auto all = keys.FindSet("mscale_all_dim");
  return rate && all ? YarnGrowth(factor, rate->Positive()) /
                           YarnGrowth(factor, all->Positive())
                     : YarnGrowth(factor, 1);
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
// `outer` is an original_max_position_embeddings beside the keys, which wins.
void ReadStretchedRope(const std::optional<JsonField>& outer,
                       const JsonField& keys, models::Rope& rope) {
  rope.original_positions =
      outer ? outer->Int(2, models::kMaxPositions)
            : keys.IntOr(kOriginalPositions, rope.max_positions, 2,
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

// The objects that may hold a rope's keys, the first of which has its type.
std::vector<JsonField> RopeObjects(FamilyReader& in, const char* layer_type) {
  const auto find_set = [&](const char* key, const char* other) {
    // With the other at hand, a key much like this one is no slip.
    std::optional<JsonField> field =
        in.root.Has(other) ? in.root.Find(key) : in.Find(key);
    return field && field->Truthy() ? field : std::nullopt;
  };
  const auto scaling = find_set("rope_scaling", "rope_parameters");
  auto parameters = find_set("rope_parameters", "rope_scaling");
  // A null leaves the default.
  if (!scaling && !parameters) parameters = in.Default("rope_parameters");
  std::vector<JsonField> found;
  if (layer_type == nullptr) {
    if (scaling || parameters)
      found.push_back(scaling ? *scaling : *parameters);
    return found;
  }
  if (scaling && std::string_view(layer_type) == "full_attention")
    found.push_back(*scaling);
  if (!parameters) return found;
  for (const std::string& key : parameters->Keys()) {
    if (!key.ends_with("_attention")) {
      (*parameters)[key].Reject(
          "but this family has its RoPE under each type of layer");
    }
  }
  if (const auto own = parameters->Find(layer_type)) found.push_back(*own);
  return found;
}

// Leaves the features that partial_rotary_factor does not cover.
void Narrow(const JsonField& factor, const RopeRule& rule, models::Rope& rope) {
  const double share = factor.Positive();
  if (share == 1) return;
  if (share > 1) factor.Reject("which is more than 1");
  const auto turned =
      static_cast<int64_t>(share * static_cast<double>(rope.features));
  if (rope.type == "proportional") {
    rope.still_pairs = rope.features / 2 - turned / 2;
  } else if (rule.partial) {
    rope.features = turned;
  } else {
    factor.Reject(
        "but only RoPE over a whole head is built from a config of this "
        "family; export a .pt2");
  }
}

}  // namespace

double YarnGrowth(double factor, double rate) {
  return factor <= 1 ? 1 : 0.1 * rate * std::log(factor) + 1;
}

size_t FamilyReader::ReadRope(int64_t head_size, const RopeRule& rule) {
  const std::vector<JsonField> objects = RopeObjects(*this, rule.layer_type);
  const auto find = [&](const char* key, const char* outer_key) {
    for (const JsonField& keys : objects) {
      if (auto field = keys.Find(key)) return field;
    }
    if (outer_key == nullptr) return Default(key);
    std::optional<JsonField> outer = Find(outer_key);
    return outer ? outer : Default(outer_key);
  };
  models::Rope rope{.features = head_size,
                    .max_positions = config.max_positions,
                    .interleaved = rule.interleaved};
  if (const auto theta = find("rope_theta", rule.theta_key))
    rope.theta = theta->Positive();
  const llvm::json::Value none = llvm::json::Object();
  const JsonField keys = objects.empty() ? JsonField(none) : objects[0];
  for (const char* key :
       {"full_attention", "sliding_attention", "llama_4_scaling_beta"}) {
    if (const auto field = keys.FindSet(key)) {
      field->Reject("which is not built from a config; export a .pt2");
    }
  }
  const char* const type_key = keys.Find("rope_type") ? "rope_type" : "type";
  rope.type = keys.TextOr(type_key, "default");
  if (rule.early_longrope && (rope.type == "su" || rope.type == "yarn"))
    rope.type = "longrope";
  if (const auto share = find("partial_rotary_factor", "partial_rotary_factor"))
    Narrow(*share, rule, rope);
  if (rope.features == 0 || rope.features % 2 != 0) {
    Refuse(
        "a head has {0} features to turn ('head_dim', or else 'hidden_size' "
        "over 'num_attention_heads'), but RoPE needs a positive even number",
        rope.features);
  }
  if (rope.type == "linear" || rope.type == "dynamic") {
    rope.factor = keys["factor"].Positive();
  } else if (rope.type == "proportional") {
    rope.factor = keys.PositiveOr("factor", 1);
  } else if (rope.type == "llama3" || rope.type == "yarn" ||
             rope.type == "longrope") {
    ReadStretchedRope(
        rule.layer_type == nullptr ? Find(kOriginalPositions) : std::nullopt,
        keys, rope);
  } else if (rope.type != "default") {
    keys[type_key].Reject(
        "not default, linear, dynamic, llama3, yarn, longrope or proportional; "
        "export a .pt2");
  }
  if (rule.layer_type != nullptr && !std::exchange(rope.truncate, true)) {
    config.notes.emplace_back(
        "As in transformers, YaRN's truncate is not read for a type of layer");
  }
  config.ropes.push_back(std::move(rope));
  return config.ropes.size() - 1;
}

void FamilyReader::ReadRopeByLayerType(std::vector<models::Attention>& mixers,
                                       const char* sliding_theta_key) {
  std::map<bool, const models::Attention*> first_of_type;
  for (models::Attention& own : mixers) {
    const bool slides = own.window != 0;
    const auto [first, is_new] = first_of_type.try_emplace(slides, &own);
    if (is_new) {
      own.rope = ReadRope(
          own.head_size,
          {.layer_type = slides ? "sliding_attention" : "full_attention",
           .theta_key = slides ? sliding_theta_key : "rope_theta"});
    }
    if (own.head_size != first->second->head_size)
      Refuse("'head_dim' differs among layers of one type, which share a RoPE");
    own.rope = first->second->rope;
  }
}

std::vector<bool> FamilyReader::ReadRopeLayers() {
  std::vector<bool> turns(Layers());
  // Despite its name, the list has 1 for a layer with RoPE. It may be longer
  // than the model.
  const std::optional<JsonField> list = Find("no_rope_layers");
  if (!list || !list->Truthy()) {
    const auto interval = (*this)["no_rope_layer_interval"].Int(1, INT64_MAX);
    for (int64_t i = 0; i < std::ssize(turns); ++i)
      turns[i] = (i + 1) % interval != 0;
    return turns;
  }
  const std::vector<JsonField> items = list->Items();
  if (items.size() < turns.size())
    list->Reject(Format("but 'num_hidden_layers' is {0}", turns.size()));
  for (size_t i = 0; i < turns.size(); ++i) turns[i] = items[i].Truthy();
  return turns;
}

}  // namespace memplan::hf

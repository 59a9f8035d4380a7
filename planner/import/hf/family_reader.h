// What a family's row is, and what it reads its config with. All of this throws
// a Refusal.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "planner/import/hf/config.h"
#include "planner/import/hf/json_fields.h"

namespace memplan::hf {

inline constexpr const char* kExportAdvice =
    "export the model with torch.export.save and plan the .pt2";

class FamilyReader;

struct Family {
  // For messages.
  const char* name;
  const char* model_type;
  const char* architecture;
  // Adds the layers, and sets whatever else differs from a Llama.
  void (*read)(FamilyReader&);
  // A JSON object of transformers' defaults, where they are not Llama's. A key
  // with no default anywhere is null.
  const char* defaults = "{}";
  // A JSON object that gives the family's own names for keys.
  const char* aliases = "{}";
};

// One for each file of families/.
std::span<const Family> DenseFamilies();
std::span<const Family> GemmaFamilies();
std::span<const Family> ExpertFamilies();
std::span<const Family> LatentFamilies();
std::span<const Family> HybridFamilies();
std::vector<Family> AllFamilies();

// For a model that has no row. Refuses it if its config shows mechanisms that
// no family has.
void RefuseLackedMechanisms(const JsonField& root);
// The same, and otherwise names the nearest family.
[[noreturn]] void RefuseUnknownFamily(const JsonField& root);

// What the key sliding_window limits.
enum class WindowRule : uint8_t {
  // Every layer that layer_types does not exempt.
  kAlways,
  // The same if use_sliding_window is set, and from max_window_layers on.
  kIfEnabled,
  // Only decoded tokens: the masks know no window, but transformers' cache
  // does.
  kDecodeOnly,
};

struct RopeRule {
  // Whether the family honours partial_rotary_factor.
  bool partial = false;
  bool interleaved = false;
  // For a family whose rope_parameters has an entry for each type of layer.
  const char* layer_type = nullptr;
  // The older key for the base, if there is one.
  const char* theta_key = "rope_theta";
  // Whether the types "su" and "yarn" are early names of "longrope".
  bool early_longrope = false;
};

// A family's code in transformers ignores the keys of other families, so a row
// reads only its own. The constructor reads those that all have.
class FamilyReader {
 public:
  FamilyReader(const JsonField& file, const Family& family, Config& result);

  // The file's value, or else the default. Nothing if that is null. Refuses a
  // file that lacks the key but has one much like it.
  std::optional<JsonField> Find(const char* key);
  std::optional<JsonField> Default(const char* key) const {
    return JsonField(defaults_).Find(key);
  }
  // As Find, of a key that must not be null.
  JsonField operator[](const char* key);
  // False if it is null.
  bool Flag(const char* key);
  // 0 if it is null, and otherwise not negative.
  double RealOrZero(const char* key);
  // Sizes that fall to a default are listed in a note.
  int64_t Size(const char* key, int64_t most = models::kMaxWidth,
               int64_t least = 1);
  int64_t SizeOr(const char* key, int64_t if_null,
                 int64_t most = models::kMaxWidth, int64_t least = 1);
  int64_t Layers();
  // A list with an entry for each layer, if the key is not null.
  std::optional<std::vector<JsonField>> ForEachLayer(const char* key);
  // layer_types, of which each must be among `known`.
  std::vector<std::string> LayerTypes(
      llvm::ArrayRef<const char*> known,
      llvm::function_ref<const char*(int64_t layer)> by_default);
  // Makes --mode train refuse the model if the key is set.
  void LacksInTraining(const char* key, const char* what);
  // For a key that published configs have and that transformers has no use for.
  // `instead` may say what happens.
  void NoteUnapplied(const char* key, const std::string& instead = "");
  // The same, if the file has the key and the model does not act as it says.
  void NoteUnappliedSwitch(const char* key, bool acts_as,
                           const std::string& instead = "");
  bool WasRead(const std::string& key) const { return read_.contains(key); }

  models::Activation ReadActivation(const char* key = "hidden_act");
  // intermediate_size and the activation.
  models::Mlp ReadMlp(const char* activation_key = "hidden_act");
  // The heads and their size. It has no RoPE yet.
  models::Attention ReadHeads(bool nullable_head_size = true);
  // Adds it to the config and gives its index.
  size_t ReadRope(int64_t head_size, const RopeRule& rule = {});
  // Gives windowed layers and full ones each their type's. The older key for
  // the former's base is `sliding_theta_key`.
  void ReadRopeByLayerType(std::vector<models::Attention>& mixers,
                           const char* sliding_theta_key);
  // Whether each layer has RoPE, by no_rope_layers or its interval.
  std::vector<bool> ReadRopeLayers();
  // The heads and one RoPE.
  models::Attention ReadAttention(const RopeRule& rule = {},
                                  bool nullable_head_size = true);
  // With attention_bias on all four of its projections.
  models::Attention Biased(models::Attention attention);
  // 0 if it is null.
  int64_t ReadWindow(const char* key = "sliding_window");
  // These give one copy for each layer, with its window.
  std::vector<models::Attention> Windowed(const models::Attention& attention,
                                          WindowRule rule);
  std::vector<models::Attention> Windowed(
      const models::Attention& attention, int64_t window,
      llvm::function_ref<bool(int64_t layer)> slides_by_default);

  // With the attention's cache, and `norms`.
  void AddLayer(const models::Attention& attention,
                models::FeedForward feed_forward);
  void AddLayers(const std::vector<models::Attention>& mixers,
                 const models::FeedForward& feed_forward);
  // After the row has read.
  void Finish();

  const JsonField& root;
  Config& config;
  models::NormPlacement norms;

 private:
  // The name under which the file has the key, or would have it.
  std::string NameOf(const char* key) const;
  void RefuseMisspelling(llvm::StringRef key) const;

  const Family& family_;
  llvm::json::Value defaults_;
  llvm::json::Value aliases_;
  std::set<std::string> read_;
  // Such as "vocab_size 32000".
  std::vector<std::string> defaulted_;
};

// Sets the config's, and gives the scale of attention's scores.
double ReadGraniteMultipliers(FamilyReader& in);

// How much YaRN enlarges features for a context that is `factor` times as long.
double YarnGrowth(double factor, double rate);

// Refuses heads that attention cannot have.
void CheckHeads(const models::Attention& attention);

}  // namespace memplan::hf

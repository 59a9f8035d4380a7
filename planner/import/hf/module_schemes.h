// Which of a model's matrices a method quantises, and how. All of this throws a
// Refusal.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "llvm/ADT/StringMap.h"
#include "llvm/Support/Regex.h"
#include "planner/import/hf/config.h"
#include "planner/import/hf/json_fields.h"

namespace memplan::hf {

[[noreturn]] void RefuseToSize(const JsonField& field);

// How a rule names modules.
enum class NameSyntax : uint8_t {
  // The whole name, or after "re:" a regular expression for its start.
  kWhole,
  // Some whole parts of it, such as "mlp" or "layers.0", or a regular
  // expression: after "re:" for its start, and otherwise for its first parts.
  kParts,
  // Some whole parts of it, or all of it with `*` for any text.
  kWildcards,
};

// Rules name the checkpoint's own modules. Where several match a matrix, or
// differ among the experts of a stack, it takes the largest of their schemes.
class ModuleSchemes {
 public:
  // Nothing leaves a matrix as it is.
  using Scheme = std::optional<models::Quantization>;

  // `source` is for refusals.
  void Add(const JsonField& source, const std::string& pattern,
           NameSyntax syntax, const Scheme& scheme);
  // Returns whether there was a list.
  bool AddList(const std::optional<JsonField>& list, NameSyntax syntax,
               const Scheme& scheme = std::nullopt);

  models::QuantizedWeights Resolve(const Config& config,
                                   const std::string& method) const;

  // Where no rule matches.
  Scheme of_linear_layers;
  Scheme of_experts;
  Scheme of_embeddings;
  // Whether lm_head is like the other linear layers. Otherwise it is quantised
  // only by a rule that has its very name, as embeddings are.
  bool takes_head = false;
  // Whether the modules have MLX's names, and stay as they are unless their
  // rows are whole groups.
  bool is_mlx = false;

 private:
  class Matches;

  struct Pattern {
    // With `*` and `?`, if the expression is absent.
    std::string wildcards;
    std::optional<llvm::Regex> expression;
    Scheme scheme;
  };

  void AddExpression(const JsonField& source, llvm::StringRef python,
                     bool ends_at_part, const Scheme& scheme);
  std::vector<std::string> Spellings(const std::vector<SavedPlace>& places,
                                     int64_t expert) const;
  void MatchNames(const std::vector<std::string>& modules,
                  Matches& matches) const;
  void MatchPatterns(const std::vector<std::string>& modules, Matches& matches,
                     int64_t& work) const;

  // By ShortName.
  llvm::StringMap<std::vector<Scheme>> wholes_;
  llvm::StringMap<std::vector<Scheme>> runs_;
  std::vector<Pattern> patterns_;
  // Whether any rule names a multimodal wrapper, and whether a name or a
  // pattern may tell experts apart.
  bool names_wrapper_ = false;
  bool names_differ_ = false;
  bool patterns_differ_ = false;
};

}  // namespace memplan::hf

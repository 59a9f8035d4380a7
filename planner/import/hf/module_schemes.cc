#include "planner/import/hf/module_schemes.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "planner/models/linear.h"

namespace memplan::hf {
namespace {

bool MatchesWildcards(llvm::StringRef pattern, llvm::StringRef text) {
  size_t p = 0;
  // Where to go on if the last `*` must take one more character.
  size_t after_star = llvm::StringRef::npos;
  size_t retry = 0;
  for (size_t t = 0; t < text.size();) {
    if (p < pattern.size() && pattern[p] == '*') {
      after_star = ++p;
      retry = t;
    } else if (p < pattern.size() &&
               (pattern[p] == '?' || pattern[p] == text[t])) {
      ++p;
      ++t;
    } else if (after_star != llvm::StringRef::npos) {
      p = after_star;
      t = ++retry;
    } else {
      return false;
    }
  }
  return pattern.drop_front(p).ltrim('*').empty();
}

// Most expressions are this simple, and wildcards match far faster.
std::optional<std::string> AsWildcards(llvm::StringRef python) {
  std::string wildcards;
  python.consume_front("^");
  while (!python.empty()) {
    if (python.consume_front(".*")) {
      wildcards += '*';
    } else if (python.consume_front("\\.")) {
      wildcards += '.';
    } else if (python.consume_front(".")) {
      wildcards += '?';
    } else if (llvm::isAlnum(python[0]) || python[0] == '_') {
      wildcards += python[0];
      python = python.drop_front();
    } else {
      return std::nullopt;
    }
  }
  return wildcards;
}

// Takes the part of Python's syntax that POSIX's can express.
std::optional<std::string> AsPosix(llvm::StringRef python) {
  constexpr size_t kLongest = 2048;
  if (python.size() > kLongest || python.contains('{')) return std::nullopt;
  std::string posix;
  bool in_set = false;
  while (!python.empty()) {
    const auto members = [&](const char* set) {
      posix += in_set ? set : Format("[{0}]", set);
    };
    if (python.consume_front("\\d")) {
      members("0-9");
    } else if (python.consume_front("\\w")) {
      members("A-Za-z0-9_");
    } else if (python.consume_front("\\")) {
      // POSIX has no escapes in a set.
      if (python.empty() || llvm::isAlnum(python[0]) ||
          (in_set && python[0] != '.')) {
        return std::nullopt;
      }
      if (!in_set) posix += '\\';
      posix += python[0];
      python = python.drop_front();
    } else if (!in_set && python.consume_front("(?:")) {
      posix += '(';
    } else if (!in_set && python.consume_front(".*?")) {
      posix += ".*";
    } else {
      in_set = python[0] == '[' || (in_set && python[0] != ']');
      posix += python[0];
      python = python.drop_front();
    }
  }
  return posix;
}

// Whether it has a number after "experts", as in "experts.(3|17).up_proj".
bool MayTellExpertsApart(llvm::StringRef pattern) {
  for (llvm::StringRef rest = pattern.split("experts").second; !rest.empty();) {
    if (rest.consume_front("[0-9]") || rest.consume_front("w1") ||
        rest.consume_front("w2") || rest.consume_front("w3")) {
      continue;
    }
    if (llvm::isDigit(rest[0])) return true;
    rest = rest.drop_front();
  }
  return false;
}

}  // namespace

void RefuseToSize(const JsonField& field) {
  field.Reject(
      "which memplan cannot size; remove the quantisation from a copy of the "
      "config under another name, and give --weight-dtype");
}

// The largest of some schemes for one matrix.
class ModuleSchemes::Matches {
 public:
  explicit Matches(const Dims& shape) : shape_(&shape) {}

  void Add(const Scheme& scheme) {
    const int64_t bytes = scheme ? QuantizedBytes(*scheme, *shape_) : INT64_MAX;
    if (bytes <= bytes_) return;
    bytes_ = bytes;
    largest_ = scheme;
  }

  Scheme LargestOr(const Scheme& fallback) const {
    return bytes_ == 0 ? fallback : largest_;
  }

 private:
  const Dims* shape_;
  int64_t bytes_ = 0;
  Scheme largest_;
};

void ModuleSchemes::AddExpression(const JsonField& source,
                                  llvm::StringRef python, bool ends_at_part,
                                  const Scheme& scheme) {
  llvm::StringRef body = python;
  const bool is_closed = body.consume_back("$");
  if (const auto simple = AsWildcards(body)) {
    if (is_closed || ends_at_part) patterns_.push_back({*simple, {}, scheme});
    if (!is_closed)
      patterns_.push_back({*simple + (ends_at_part ? ".*" : "*"), {}, scheme});
    return;
  }
  const std::optional<std::string> posix = AsPosix(python);
  if (!posix) RefuseToSize(source);
  llvm::Regex expression("^(" + *posix + (ends_at_part ? ")(\\.|$)" : ")"));
  if (!expression.isValid()) RefuseToSize(source);
  patterns_.push_back({"", std::move(expression), scheme});
}

void ModuleSchemes::Add(const JsonField& source, const std::string& pattern,
                        NameSyntax syntax, const Scheme& scheme) {
  llvm::StringRef text = pattern;
  const size_t before = patterns_.size();
  if (text.consume_front("re:")) {
    AddExpression(source, text, /*ends_at_part=*/false, scheme);
  } else if (syntax == NameSyntax::kWhole) {
    wholes_[ShortName(text)].push_back(scheme);
  } else if (text.find_first_of("*+?[(|\\$^") == llvm::StringRef::npos) {
    runs_[ShortName(text.trim('.'))].push_back(scheme);
  } else if (syntax == NameSyntax::kParts && text[0] != '*') {
    AddExpression(source, text.rtrim("\\."), /*ends_at_part=*/true, scheme);
  } else {
    if (text.find_first_of("+[(|\\$^") != llvm::StringRef::npos)
      RefuseToSize(source);
    patterns_.push_back({pattern, {}, scheme});
  }
  const bool is_pattern = patterns_.size() > before;
  names_wrapper_ |=
      (is_pattern ? text : ShortName(text)).contains("language_model");
  (is_pattern ? patterns_differ_ : names_differ_) |= MayTellExpertsApart(text);
}

bool ModuleSchemes::AddList(const std::optional<JsonField>& list,
                            NameSyntax syntax, const Scheme& scheme) {
  if (!list) return false;
  for (const JsonField& item : list->Items())
    Add(item, item.Text(), syntax, scheme);
  return true;
}

std::vector<std::string> ModuleSchemes::Spellings(
    const std::vector<SavedPlace>& places, int64_t expert) const {
  std::vector<std::string> modules;
  const auto add = [&](const std::string& module) {
    if (!llvm::is_contained(modules, module)) modules.push_back(module);
  };
  // Where a family fuses modules, they have no names of their own.
  const bool is_fused = llvm::any_of(places, [](const SavedPlace& place) {
    return !place.stacked && place.saved_rows() != place.rows;
  });
  for (const SavedPlace& place : places) {
    if ((place.only_sized && !is_mlx) ||
        (is_fused && place.saved_rows() == place.rows)) {
      continue;
    }
    const std::string module = place.Module(expert);
    add(module);
    if (names_wrapper_) {
      add("language_model." + module);
      add("model.language_model." + ShortName(module).str());
    }
    if (is_mlx) llvm::for_each(MlxLatentHalves(module), add);
  }
  return modules;
}

void ModuleSchemes::MatchNames(const std::vector<std::string>& modules,
                               Matches& matches) const {
  const auto look_up = [&](const auto& rules, llvm::StringRef name) {
    const auto found = rules.find(name);
    if (found == rules.end()) return;
    for (const Scheme& scheme : found->second) matches.Add(scheme);
  };
  for (const std::string& module : modules) {
    look_up(wholes_, ShortName(module));
    if (runs_.empty()) continue;
    for (llvm::StringRef tail = module; !tail.empty();
         tail = tail.split('.').second) {
      for (llvm::StringRef run = tail;; run = run.rsplit('.').first) {
        look_up(runs_, run);
        if (!run.contains('.')) break;
      }
    }
  }
}

void ModuleSchemes::MatchPatterns(const std::vector<std::string>& modules,
                                  Matches& matches, int64_t& work) const {
  // Some ten seconds, in matches of wildcards.
  constexpr int64_t kMaxWork = 400'000'000;
  constexpr int64_t kWorkOfExpression = 200;
  for (const Pattern& pattern : patterns_) {
    work += std::ssize(modules) * (pattern.expression ? kWorkOfExpression : 1);
    if (work > kMaxWork) {
      Refuse(
          "its quantisation has too many patterns for a model of this size; "
          "list the modules' names");
    }
    const auto is_match = [&](const std::string& module) {
      return pattern.expression ? pattern.expression->match(module)
                                : MatchesWildcards(pattern.wildcards, module);
    };
    if (llvm::any_of(modules, is_match)) matches.Add(pattern.scheme);
  }
}

models::QuantizedWeights ModuleSchemes::Resolve(
    const Config& config, const std::string& method) const {
  models::QuantizedWeights result{.method = method};
  const Shapes shapes = ParameterShapes(config);
  int64_t work = 0;
  for (const auto& [name, shape] : shapes) {
    if (!models::IsMatrix(name, shape)) continue;
    const std::string module = models::ParentOf(name);
    std::vector<SavedPlace> places = config.saved.PlacesOf(name, shape, shapes);
    // Rules for a tied head are not the embedding's.
    if (name != kHeadName && places.back().name == kHeadName) places.pop_back();
    const bool is_embedding = models::IsEmbedding(module);
    const bool needs_name =
        is_embedding ? !of_embeddings : name == kHeadName && !takes_head;
    Scheme usual = places[0].stacked ? of_experts : of_linear_layers;
    if (needs_name || models::IsGate(module)) usual.reset();
    if (is_embedding) usual = of_embeddings;
    if (is_mlx && usual && shape.back() % usual->block_columns != 0)
      usual.reset();

    Matches of_all(shape);
    Matches by_patterns(shape);
    const int64_t experts =
        names_differ_ || patterns_differ_ ? places[0].experts : 1;
    for (int64_t expert = 0; expert < experts; ++expert) {
      const std::vector<std::string> modules = Spellings(places, expert);
      Matches own = patterns_differ_ ? Matches(shape) : by_patterns;
      if (expert == 0 || patterns_differ_) {
        MatchPatterns(modules, own, work);
        // For these a pattern can only leave out.
        if (needs_name && own.LargestOr(std::nullopt)) own = Matches(shape);
        by_patterns = own;
      }
      MatchNames(modules, own);
      of_all.Add(own.LargestOr(usual));
    }
    if (Scheme scheme = of_all.LargestOr(std::nullopt)) {
      scheme->method = method;
      result.modules[module] = std::move(*scheme);
    }
  }
  return result;
}

}  // namespace memplan::hf

// The operators that a reader knows, each with the rule that lowers it.
#pragma once

#include <cassert>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "llvm/ADT/StringExtras.h"

namespace memplan {

enum class Support : uint8_t {
  kView,     // Runs, and as a rule makes no step and no bytes.
  kRuns,     // Lowers to primitives; some types or attributes may stay opaque.
  kPlanned,  // Only its results are sized: an opaque step.
};

// `Operation` is one call of an operator, as the reader shows it to a rule.
// Wherever a method takes `names`, they are separated by spaces.
template <typename Operation>
class RuleTable {
 public:
  using Lowering = std::function<void(Operation&)>;
  struct Rule {
    Support support = Support::kRuns;
    Lowering lower;
  };

  // Each function adds the rules of one family of operators.
  RuleTable(std::initializer_list<void (*)(RuleTable&)> families) {
    for (const auto add : families) add(*this);
  }

  // `lower` takes the call, and then `args`.
  template <typename Lower, typename... Args>
  void Add(llvm::StringRef names, Lower lower, const Args&... args) {
    Insert(names, {Support::kRuns, Bind(lower, args...)});
  }
  template <typename Lower, typename... Args>
  void AddView(llvm::StringRef names, Lower lower, const Args&... args) {
    Insert(names, {Support::kView, Bind(lower, args...)});
  }
  template <typename Lower, typename... Args>
  void AddPlanned(llvm::StringRef names, Lower lower, const Args&... args) {
    Insert(names, {Support::kPlanned, Bind(lower, args...)});
  }
  // Each row is names and one such argument.
  template <typename Rows, typename Lower>
  void AddRows(const Rows& rows, Lower lower,
               Support support = Support::kRuns) {
    for (const auto& [names, value] : rows)
      Insert(names, {support, Bind(lower, value)});
  }

  void Insert(llvm::StringRef names, const Rule& rule) {
    for (const llvm::StringRef name : llvm::split(names, ' ')) {
      [[maybe_unused]] const bool added = rules_.emplace(name, rule).second;
      assert(added && "an operator has two rules");
    }
  }

  // Null if there is none.
  const Rule* Find(std::string_view name) const {
    const auto found = rules_.find(name);
    return found == rules_.end() ? nullptr : &found->second;
  }
  const auto& by_name() const { return rules_; }

 private:
  static Lowering Bind(auto lower, const auto&... args) {
    return [=](Operation& call) { lower(call, args...); };
  }

  std::map<std::string, Rule, std::less<>> rules_;
};

}  // namespace memplan

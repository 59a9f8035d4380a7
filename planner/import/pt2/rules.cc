#include "planner/import/pt2/rules.h"

#include <cassert>

#include "llvm/ADT/StringExtras.h"

namespace memplan::pt2 {

void Rules::Add(llvm::StringRef names,
                const std::function<void(Call&)>& lower) {
  Insert(names, {lower, false});
}

void Rules::AddView(llvm::StringRef names,
                    const std::function<void(Call&)>& lower) {
  Insert(names, {lower, true});
}

void Rules::Insert(llvm::StringRef names, const Rule& rule) {
  for (const llvm::StringRef name : llvm::split(names, ' ')) {
    assert(rules_.count(name) == 0);
    rules_[name] = rule;
  }
}

const Rule* Rules::Find(llvm::StringRef name) {
  static const Rules all = [] {
    Rules rules;
    for (const auto add :
         {AddViewRules, AddCopyRules, AddFactoryRules, AddElementwiseRules,
          AddReductionRules, AddNormRules, AddMatmulRules, AddEinsumRules,
          AddWindowRules, AddIndexRules, AddLossRules, AddDerivativeRules,
          AddNormBackwardRules}) {
      add(rules);
    }
    return rules;
  }();
  const auto found = all.rules_.find(name);
  return found == all.rules_.end() ? nullptr : &found->second;
}

}  // namespace memplan::pt2

#include "planner/import/onnx/rules.h"

#include <cassert>

#include "llvm/ADT/StringExtras.h"

namespace memplan::onnx {

void Rules::Insert(llvm::StringRef names, const Rule& rule) {
  for (const llvm::StringRef name : llvm::split(names, ' ')) {
    [[maybe_unused]] const bool added = rules_.emplace(name, rule).second;
    assert(added && "an operator has two rules");
  }
}

void Rules::Add(llvm::StringRef names, const Lowering& lower) {
  Insert(names, {Support::kRuns, lower});
}

void Rules::AddView(llvm::StringRef names, const Lowering& lower) {
  Insert(names, {Support::kView, lower});
}

void Rules::AddPlanned(llvm::StringRef names, const Lowering& lower) {
  Insert(names, {Support::kPlanned, lower});
}

const std::map<std::string, Rule>& Rules::All() {
  static const Rules all = [] {
    Rules rules;
    rules.Add("If Loop Scan SequenceMap", {});
    AddViewRules(rules);
    AddCopyRules(rules);
    AddIndexRules(rules);
    AddFactoryRules(rules);
    AddSequenceRules(rules);
    AddComputeRules(rules);
    return rules;
  }();
  return all.rules_;
}

}  // namespace memplan::onnx

// The ATen operators that lower to primitives, a file a family.
#pragma once

#include <functional>

#include "llvm/ADT/StringMap.h"
#include "planner/import/pt2/call.h"

namespace memplan::pt2 {

struct Rule {
  std::function<void(Call&)> lower;
  // Whether the operator can return a view. Then `op_` changes only the
  // layout, and `op_copy` is the same rule with its views copied.
  bool views = false;
};

// By name without overload: a rule declines overloads that it does not know.
class Rules {
 public:
  // `names` are separated by spaces.
  void Add(llvm::StringRef names, const std::function<void(Call&)>& lower);
  void AddView(llvm::StringRef names, const std::function<void(Call&)>& lower);

  // Null if there is none.
  static const Rule* Find(llvm::StringRef name);

 private:
  void Insert(llvm::StringRef names, const Rule& rule);

  llvm::StringMap<Rule> rules_;
};

void AddViewRules(Rules& rules);
void AddCopyRules(Rules& rules);
void AddFactoryRules(Rules& rules);
void AddElementwiseRules(Rules& rules);
void AddReductionRules(Rules& rules);
void AddNormRules(Rules& rules);
void AddMatmulRules(Rules& rules);
void AddEinsumRules(Rules& rules);
void AddWindowRules(Rules& rules);
void AddIndexRules(Rules& rules);
void AddLossRules(Rules& rules);
void AddDerivativeRules(Rules& rules);
void AddNormBackwardRules(Rules& rules);

}  // namespace memplan::pt2

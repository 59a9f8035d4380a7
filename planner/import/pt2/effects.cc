#include "planner/import/pt2/effects.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "planner/import/pt2/collectives.h"

namespace memplan::pt2 {
namespace {

using llvm::StringRef;

#include "planner/import/pt2/aten_facts.inc"

// Words of the form `key` or `key:value`.
llvm::StringMap<StringRef> ParseTable(StringRef text) {
  llvm::SmallVector<StringRef, 0> words;
  llvm::SplitString(text, words);
  llvm::StringMap<StringRef> table;
  for (const StringRef word : words) table.insert(word.split(':'));
  return table;
}

// Batch and instance norms write their statistics, though few schemas say so.
bool UpdatesStatistics(const SourceNode& node) {
  for (const char* word :
       {"functional", "no_training", "no_update", "backward"}) {
    if (node.name.contains(word)) return false;
  }
  return llvm::none_of(node.arguments, [](const NamedArgument& named) {
    return (named.name == "training" || named.name == "use_input_stats") &&
           named.argument.kind == Argument::Kind::kNumber &&
           named.argument.number.real == 0;
  });
}

}  // namespace

std::string FunctionalName(const SourceNode& node) {
  StringRef name = node.name;
  for (const char* python : {"and", "or", "xor", "lshift", "rshift"}) {
    if (name == "__i" + std::string(python) + "__") {
      return "__" + std::string(python) + "__";
    }
  }
  if (!std::string_view(name).ends_with("__")) name.consume_back("_");
  return name.str();
}

Effects EffectsOf(const SourceNode& node) {
  static const auto fresh_operators = ParseTable(kFreshOperators);
  static const auto written_arguments = ParseTable(kWrittenArguments);
  const bool aten = node.space == "aten";
  const bool collective = IsCollectiveSpace(node.space);
  const bool known = aten || collective;
  const StringRef overload = aten ? node.target.split('.').second : "";
  const auto listed = llvm::split(written_arguments.lookup(overload), ',');
  // Elsewhere in ATen, `out` is a forward result that a backward operator
  // reads.
  const bool writes_out = !aten || (node.overload.contains("out") &&
                                    written_arguments.count(overload) == 0);

  Effects effects;
  // Whatever its schema says, a receive fills and returns its argument.
  effects.fresh = aten ? fresh_operators.count(node.name) != 0
                       : collective && node.name != "batch_p2p_ops";
  bool self =
      FunctionalName(node) != node.name || (collective && node.name == "irecv");
  for (size_t i = 0; i < node.arguments.size(); ++i) {
    const auto& [name, argument] = node.arguments[i];
    if (!argument.HasTensors()) continue;
    const bool returned = std::exchange(self, false) ||
                          (writes_out && name.rtrim("0123456789") == "out") ||
                          llvm::is_contained(listed, (name + "=").str());
    if (returned && known) effects.returned.push_back(i);
    if (returned || (aten && llvm::is_contained(listed, name)) ||
        (!known && node.returns_nothing) ||
        ((name == "running_mean" || name == "running_var") &&
         UpdatesStatistics(node))) {
      effects.written.push_back(i);
    }
  }
  return effects;
}

}  // namespace memplan::pt2

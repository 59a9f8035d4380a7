// Module paths and source lines, from a node's metadata.

#include "planner/import/common/origins.h"
#include "planner/import/pt2/program.h"

namespace memplan::pt2 {
namespace {

using llvm::StringRef;

// The stack is "key,path,class;...", outermost first. A path such as
// "layers.slice(1, 3, None).0" has commas of its own, and its key as many.
StringRef InnermostModule(StringRef stack) {
  StringRef path = stack.substr(stack.rfind(';') + 1).rsplit(',').first;
  for (size_t skip = (path.count(',') + 1) / 2; skip > 0; --skip) {
    path = path.split(',').second;
  }
  return path;
}

// Decomposition wraps a custom operator that mutates, passing it first.
StringRef OperatorName(const SourceNode& node) {
  if (node.target != "higher_order.auto_functionalized_v2" ||
      node.arguments.empty()) {
    return node.target;
  }
  StringRef wrapped = node.arguments.front().argument.text;
  return wrapped.consume_front("torch.ops.") ? wrapped : node.target;
}

}  // namespace

StringRef NodeName(const Program& program, const SourceNode& node) {
  if (node.computes_number) {
    return program.numbers[Index(*node.outputs[0].run_number)].name;
  }
  return node.results.empty() ? node.name
                              : program.value(node.results.front()).name;
}

Origin OriginOf(const Program& program, const SourceNode& node) {
  Origin origin{.name = NodeName(program, node).str(),
                .op = OperatorName(node).str(),
                .module = InnermostModule(node.module_stack).str()};
  SetSource(node.stack_trace, origin);
  return origin;
}

}  // namespace memplan::pt2

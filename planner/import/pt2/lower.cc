#include "planner/import/pt2/lower.h"

#include <algorithm>

#include "planner/import/pt2/effects.h"
#include "planner/import/pt2/opaque.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

// False, with the graph unchanged, if `lower` declines.
bool Attempt(const SourceNode& node, Builder& builder,
             llvm::function_ref<void(Call&)> lower) {
  try {
    Call call(builder, node);
    lower(call);
    call.Commit();
    return true;
  } catch (const Unsupported&) {
    return false;
  }
}

void ApplyRule(const Rule& rule, const Effects& effects, Call& call) {
  const bool in_place = FunctionalName(call.node()) != call.node().name;
  if (!effects.returned.empty() && !(rule.views && in_place)) {
    Require(effects.returned.size() == 1);
    const Tensor destination = call.In(static_cast<int>(effects.returned[0]));
    // PyTorch gives an `out=` of the wrong shape new storage.
    if (destination.shape == call.Expected().shape) {
      call.SetDestination(destination);
    }
  }
  rule.lower(call);
}

bool LowerByRule(const SourceNode& node, const Effects& effects,
                 Builder& builder) {
  if (node.space == "higher_order" && node.name == "auto_functionalized_v2") {
    return Attempt(node, builder, LowerFunctionalized);
  }
  if (node.space != "aten" && node.space != "prims") return false;
  const std::string functional = FunctionalName(node);
  const std::string prefixed = "prims." + functional;
  llvm::StringRef name = node.space == "aten" ? functional : prefixed;
  const Rule* rule = Rules::Find(name);
  const bool copies = rule == nullptr && name.consume_back("_copy");
  if (copies) rule = Rules::Find(name);
  if (rule == nullptr || (copies && !rule->views)) return false;
  return Attempt(node, builder, [&](Call& call) {
    if (copies) call.SetCopiesViews();
    ApplyRule(*rule, effects, call);
  });
}

// Grad mode does not change what is computed, and autocast shows in the types
// of the results. The arguments after the subgraph are its inputs.
void Inline(const SourceNode& node, Builder& builder) {
  const auto body = std::ranges::find_if(node.arguments, [](const auto& named) {
    return named.argument.graph != nullptr;
  });
  if (body == node.arguments.end())
    Refuse("'{0}' has no subgraph", node.target);
  const SourceGraph& graph = *body->argument.graph;
  std::vector<ValueId> given;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  for (auto named = body + 1; named != node.arguments.end(); ++named) {
    named->argument.CollectTensors(given);
  }
  for (const Argument& input : graph.inputs) input.CollectTensors(inputs);
  for (const Argument& output : graph.outputs) output.CollectTensors(outputs);
  if (given.size() != inputs.size() || node.results.size() > outputs.size()) {
    Refuse("'{0}' does not match its subgraph; export the model again",
           node.target);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    builder.Bind(inputs[i], builder.TensorOf(given[i]));
  }
  LowerNodes(graph, builder);
  for (size_t i = 0; i < node.results.size(); ++i) {
    builder.Bind(node.results[i], builder.TensorOf(outputs[i]));
  }
}

void LowerNode(const SourceNode& node, Builder& builder) {
  const Effects effects = EffectsOf(node);
  if (LowerByRule(node, effects, builder)) return;
  Call call(builder, node);
  LowerOpaque(call, effects);
  call.Commit();
}

}  // namespace

void LowerNodes(const SourceGraph& graph, Builder& builder) {
  for (const SourceNode& node : graph.nodes) {
    if (node.target == "higher_order.wrap_with_set_grad_enabled" ||
        node.target == "higher_order.wrap_with_autocast") {
      Inline(node, builder);
      continue;
    }
    try {
      LowerNode(node, builder);
    } catch (const Refusal& refusal) {
      const Origin origin = OriginOf(builder.program(), node);
      Refuse("node '{0}' ({1}{2}): {3}", origin.name, origin.op,
             origin.file.empty()
                 ? ""
                 : Format(" at {0}:{1}", origin.file, origin.line),
             refusal.what());
    }
  }
}

}  // namespace memplan::pt2

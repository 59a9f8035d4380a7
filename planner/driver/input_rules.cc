#include "planner/driver/input_rules.h"

#include <limits>
#include <map>
#include <string>

#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"
#include "planner/analysis/use_lists.h"
#include "runtime/session/names.h"
#include "schema/error.h"

namespace memplan {
namespace {

using Policies = std::map<std::string, InputPolicy>;

// A buffer's number among them is 16 bits in the plan.
constexpr int64_t kMostExternalInputs = std::numeric_limits<uint16_t>::max();

llvm::Error CheckInputNames(const Job& job, const Policies& policies) {
  llvm::SetVector<llvm::StringRef> names;
  for (const Graph& graph : job.programs) {
    for (const EntryPoint& entry : graph.entry_points) {
      for (const Port& input : entry.inputs) names.insert(input.name);
    }
  }
  for (const auto& [name, policy] : policies) {
    if (name.empty() || names.contains(name)) continue;
    return BadInput("--input-policy names '{0}', but the inputs are: {1}",
                    Printable(name), Printable(llvm::join(names, ", ")));
  }
  return llvm::Error::success();
}

llvm::Error SetPolicies(const Policies& policies, EntryPoint& entry,
                        Graph& graph) {
  const UseLists uses(graph, entry);
  for (Port& input : entry.inputs) {
    const bool named = policies.contains(input.name);
    const auto rule = policies.find(named ? input.name : "");
    if (rule == policies.end() || rule->second == InputPolicy::kOverwrite) {
      continue;
    }
    const StorageId id = input.operand.tensor.storage;
    // The caller sees the model's own changes, whatever the policy.
    const bool updated = input.operand.access == Access::kUpdate;
    if (uses.IsWrittenIn(id, 0, entry.nodes.size()) &&
        (!updated || (named && rule->second == InputPolicy::kPreserve))) {
      return BadInput(
          "the model itself changes input '{0}', so that cannot keep its "
          "value; give it another --input-policy",
          Printable(input.name));
    }
    input.policy = rule->second;
    if (input.policy == InputPolicy::kExternal) {
      graph.storage(id).space = Space::kCaller;
    }
  }
  return llvm::Error::success();
}

}  // namespace

llvm::Expected<Job> ApplyInputRules(Job job, std::span<const InputRule> rules) {
  if (rules.empty()) return job;
  Policies policies;
  for (const InputRule& rule : rules) policies[rule.name] = rule.policy;
  MEMPLAN_RETURN_IF_ERROR(CheckInputNames(job, policies));
  for (Graph& graph : job.programs) {
    for (EntryPoint& entry : graph.entry_points) {
      MEMPLAN_RETURN_IF_ERROR(SetPolicies(policies, entry, graph));
    }
    if (std::ranges::count(graph.storages, Space::kCaller, &Storage::space) >
        kMostExternalInputs) {
      return BadInput("at most {0:N} inputs can be external",
                      kMostExternalInputs);
    }
  }
  return job;
}

}  // namespace memplan

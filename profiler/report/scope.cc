#include "profiler/report/scope.h"

#include <algorithm>

#include "llvm/ADT/StringExtras.h"
#include "runtime/session/names.h"
#include "schema/error.h"
#include "schema/targets.h"
#include "schema/table.h"

namespace memplan {
namespace {

Scope ScopeOfHost(fb::Host host, const RankSummary& rank) {
  Scope scope{.holds_for = "another runtime",
              .not_counted = {"the host's scratch buffers",
                              "the host's persistent bytes"}};
  for (const HostTraits& traits : kHosts) {
    if (traits.host != host) continue;
    scope.runtime = traits.name;
    scope.holds_for = traits.holds_for;
    for (const char* item : traits.not_counted) {
      if (item != nullptr) scope.not_counted.emplace_back(item);
    }
  }
  const int64_t counted_bytes = rank.arena_bytes + rank.state_bytes;
  const int64_t applied_bytes = rank.applied_bytes.value_or(0);
  if (rank.applied_bytes && rank.host_bytes > applied_bytes) {
    scope.holds_for += Format(
        ", and only after `memplan apply`: the file as it is takes {0:N} bytes "
        "more",
        *rank.host_bytes - applied_bytes);
  }
  if (applied_bytes > counted_bytes) {
    scope.not_counted.push_back(
        Format("{0:N} bytes that the host adds to this placement",
               applied_bytes - counted_bytes));
  }
  return scope;
}

Scope ScopeOfOurs(const Plan& plan, const Summary& summary,
                  const std::string& measured_on) {
  const TargetTraits& target = TraitsOf(plan.root().options()->target());
  const bool on_gpu = !measured_on.empty() && measured_on != "cpu";
  Scope scope{"memplan", target.name, "memplan's runtime"};
  if (!measured_on.empty()) {
    scope.target = Printable(measured_on);
    scope.holds_for +=
        " as measured on " + (on_gpu ? scope.target : "this CPU");
  } else {
    scope.holds_for += target.holds_for;
    if (!target.knows_workspace)
      scope.not_counted.emplace_back("kernel workspace");
  }
  const auto add = [&](const char* item, auto applies) {
    if (std::ranges::none_of(summary.ranks, applies)) return false;
    scope.not_counted.emplace_back(item);
    return true;
  };
  scope.not_counted.emplace_back(on_gpu ? "the GPU's context"
                                        : "library memory");
  scope.not_counted.emplace_back("code, stacks and the plan itself");
  if (add("opaque operators' temporaries", [](const RankSummary& rank) {
        return !rank.opaque_operators.empty();
      })) {
    scope.holds_for +=
        ", and only with your own kernels for its opaque operators, which "
        "memplan cannot run";
  }
  add("external inputs",
      [](const RankSummary& rank) { return rank.external_bytes > 0; });
  add("NCCL's and MPI's buffers",
      [](const RankSummary& rank) { return rank.sent_bytes > 0; });
  add("any optimizer that the training graph does not contain",
      [&](const RankSummary& rank) {
        return plan.program(rank.program).table->gradient_bytes() &&
               !rank.sharded;
      });
  add("gradient clipping, which `early_update` rules out",
      [](const RankSummary& rank) { return rank.updates_early(); });
  if (measured_on.empty() && target.not_counted != nullptr) {
    scope.not_counted.emplace_back(target.not_counted);
  }
  return scope;
}

}  // namespace

Scope FindScope(const Plan& plan, const Summary& summary,
                const std::string& measured_on) {
  const fb::Host host = plan.root().options()->host();
  if (host != fb::Host::kMemplan) return ScopeOfHost(host, summary.peak());
  if (plan.ProgramOfRank(summary.peak_rank).is_buffer_list()) {
    return {.holds_for =
                "the listed buffers alone, in any runtime that applies these "
                "offsets"};
  }
  return ScopeOfOurs(plan, summary, measured_on);
}

std::string DescribeScope(const Scope& scope) {
  std::string text = "This holds for " + scope.holds_for + '.';
  if (scope.not_counted.empty()) return text;
  return text + " Not counted: " + llvm::join(scope.not_counted, "; ") + '.';
}

}  // namespace memplan

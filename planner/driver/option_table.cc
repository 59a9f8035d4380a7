#include "planner/driver/option_table.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "llvm/ADT/StringExtras.h"
#include "schema/limits.h"
#include "schema/support/error.h"
#include "schema/targets.h"

namespace memplan {
namespace {

OptionSyntax CountSyntax(int64_t min, int64_t max) {
  return {.kind = OptionSyntax::kCount,
          .hint = "N",
          .expected = Format("a number from {0} to {1}", min, max),
          .min = min,
          .max = max};
}

OptionSyntax ChoiceSyntax(std::vector<std::string> words) {
  std::vector<std::string> offered = words;
  std::erase(offered, "");
  return {OptionSyntax::kChoice, llvm::join(offered, "|"),
          "one of " + llvm::join(offered, ", "), std::move(words)};
}

OptionSyntax TargetSyntax() {
  std::vector<std::string> names;
  for (const TargetTraits& target : kTargets) names.emplace_back(target.name);
  return ChoiceSyntax(std::move(names));
}

// An empty hint makes it a switch.
Option ConfigSetting(const char* flag, const char* hint, const char* help) {
  return {.flag = flag,
          .syntax = {OptionSyntax::kText, hint},
          .help = help,
          .traits = Option::kInVerify | Option::kNotInApply};
}

std::optional<OptionItems> AlignmentOfPlan(const Plan& plan) {
  return OptionItems{{"", plan.root().alignment()}};
}

std::optional<OptionItems> RuntimeOfPlan(const Plan& plan) {
  const bool ours = plan.root().options()->host() == fb::Host::kMemplan;
  return OptionItems{
      {"", static_cast<int64_t>(ours ? Runtime::kMemplan : Runtime::kHost)}};
}

// For exported ranks that communicate: the groups that are not all the ranks.
std::optional<OptionItems> GroupsOfPlan(const Plan& plan) {
  const auto* settings = plan.root().options()->settings();
  if (settings != nullptr && settings->size() > 0) return std::nullopt;
  const auto groups = NamedGroups(plan);
  if (groups.empty()) return std::nullopt;
  OptionItems items;
  for (const auto& [name, sets] : groups) {
    if (plan.rank_count() > 1 && sets[0].size() == plan.rank_count()) continue;
    items.push_back({name, sets});
  }
  return items;
}

std::vector<Option> OptionRows() {
  using enum Option::Trait;
  using Syntax = OptionSyntax;
  using Recorded = fb::OptionsT;
  const Syntax on_off;
  const Syntax size{Syntax::kSize, "SIZE"};
  const Syntax dims{.kind = Syntax::kCount,
                    .hint = "NAME=N",
                    .expected = "NAME=N, such as batch=8 or x.0=8",
                    .form = Syntax::kNameAndValue};
  const Syntax groups{
      .kind = Syntax::kRanks,
      .hint = "NAME=0,1/2,3",
      .expected = Format("NAME=RANKS, such as 1=0,1/2,3 or 0=0-7, "
                         "with ranks below {0}",
                         kMaxWorldSize),
      .form = Syntax::kNameAndValue,
      .value_key = "ranks"};
  const Syntax policies{
      .kind = Syntax::kChoice,
      .hint = "[NAME=]POLICY",
      .expected = "overwrite, preserve or external, alone or after NAME=",
      .words = {"overwrite", "preserve", "external"},
      .form = Syntax::kOptionalName,
      .value_key = "policy"};
  const Syntax pools{.kind = Syntax::kSize,
                     .hint = "NAME[=SIZE]",
                     .form = Syntax::kOptionalValue,
                     .value_key = "size"};
  const Syntax size_or_min{Syntax::kSize, "SIZE|min", "", {"min"}};
  const Syntax only_min{.words = {"min"}};
  const Syntax seconds{Syntax::kReal, "SECONDS", "seconds, such as 30 or 0.5"};
  const Syntax alignment{Syntax::kSize, "N"};
  return {
      {"as-given", on_off, "Keep the exported order and operators",
       &PlanOptions::as_given, &Recorded::as_given, kInVerify},
      {"dim", dims, "Bind a dynamic dimension: symbol or input.axis",
       &PlanOptions::dims, &Recorded::dims,
       kInVerify | kMergedByName | kNamesModelParts, "dims"},
      {"alignment", alignment,
       "Default 64; 16 for .tflite and .pte; 1 for a list",
       &PlanOptions::alignment, AlignmentOfPlan, kInVerify},
      {"group", groups, "A process group's members; default all the files",
       &PlanOptions::groups, GroupsOfPlan,
       kInVerify | kNotInApply | kNamesModelParts, "groups"},
      {"algorithm", ChoiceSyntax({"auto", "greedy", "none"}),
       "Auto searches; greedy is by size; none shares nothing",
       &PlanOptions::algorithm, &Recorded::algorithm},
      {"arena-budget", size_or_min,
       "Fuse, tile and recompute until the arena fits",
       &PlanOptions::arena_budget, &Recorded::arena_budget},
      {"arena-budget", only_min, nullptr, &PlanOptions::smallest,
       &Recorded::smallest, 0, "arena_budget_min"},
      {"input-policy", policies, "overwrite (default), preserve or external",
       &PlanOptions::input_rules, &Recorded::input_rules, kMergedByName},
      {"capacity", size, "Arena, weights, state and reserve must fit",
       &PlanOptions::capacity, &Recorded::capacity, kOnlyJudges},
      {"reserve", size, "Set aside for what a plan cannot count",
       &PlanOptions::reserve, &Recorded::reserve, kNeedsCapacity},
      {"weights-in", ChoiceSyntax({"ram", "rom"}),
       "Weights in ROM need none of the capacity", &PlanOptions::weights_in_rom,
       &Recorded::weights_in_rom, kNeedsCapacity},
      {"target", TargetSyntax(), "Whose kernels' memory counts",
       &PlanOptions::target, &Recorded::target,
       kInVerify | kNeedsCapacity | kOmittedIfUnset},
      {"target-threads", CountSyntax(1, 1024),
       "Threads that the CPU's workspace is for (16)",
       &PlanOptions::target_threads, &Recorded::target_threads,
       kNeedsCapacity | kOmittedIfUnset},
      {"pool", pools, "A kind of memory; repeat it, the fastest first",
       &PlanOptions::pools, &Recorded::tiers, 0, "pools"},
      {"max-allocation", size, "Split arenas so that none is larger",
       &PlanOptions::max_allocation, &Recorded::max_allocation},
      {"time-limit", seconds, "Limit the search by time, not by counted work",
       &PlanOptions::time_limit_seconds, &Recorded::time_limit_seconds,
       kNotReplayed},
      {"threads", CountSyntax(1, 1024), "For the search; default one a core",
       &PlanOptions::threads, std::monostate(), kNotRecorded},
      {"runtime", ChoiceSyntax({"memplan", "host"}),
       "Default host for .tflite and .pte", &PlanOptions::runtime,
       RuntimeOfPlan},
      {"in-place", on_off, "Let a host's reference kernels overwrite inputs",
       &PlanOptions::in_place, &Recorded::in_place},

      ConfigSetting("mode", "forward|decode|train",
                    "One pass (default), serving, or a training step"),
      ConfigSetting("batch", "N",
                    "Rows for each micro-batch, lane and data-parallel rank"),
      ConfigSetting("seq", "N", "Tokens in a row; in decode, in its cache"),
      ConfigSetting("dtype", "TYPE",
                    "bf16, f16, f32 or f64; default the config's"),
      ConfigSetting("logits", "all|last", "Default all; last in decode"),
      ConfigSetting("prefill-chunk", "N",
                    "Tokens in one call of prefill; default 512"),
      ConfigSetting(
          "weight-dtype", "TYPE",
          "Store weights as a --dtype, int8, int4, fp8, nf4, mxfp4 or nvfp4"),
      ConfigSetting("kv-dtype", "TYPE",
                    "Store caches as a --dtype, int8, int4 or fp8"),
      ConfigSetting("text-only", "", "Leave out a multimodal model's towers"),
      ConfigSetting("tp", "N", "Split each layer's matrices over N ranks"),
      ConfigSetting("sequence-parallel", "",
                    "Split norms and residuals over --tp too"),
      ConfigSetting("cp", "N", "Split the sequence over a ring of N ranks"),
      ConfigSetting("pp", "N", "Split the layers into N stages"),
      ConfigSetting("stage-layers", "N,N,...",
                    "Each stage's layers; default even"),
      ConfigSetting("dp", "N", "Copies of the layout, each with its own rows"),
      ConfigSetting("ep", "N",
                    "Divide experts among N of the tp, dp and fsdp ranks"),
      ConfigSetting("lanes", "N", "Caches, one for each batch in flight"),
      ConfigSetting("fsdp", "N",
                    "Shard parameters over N ranks, each with its own rows"),
      ConfigSetting("microbatches", "N",
                    "Micro-batches in a step; default --pp"),
      ConfigSetting("schedule", "1f1b|gpipe", "Their order; default 1f1b"),
      ConfigSetting("checkpoint", "none|selective|full",
                    "What each layer computes again; default none"),
      ConfigSetting("reshard", "on|off",
                    "Gather parameters again for each pass; default on"),
      ConfigSetting("grad-sync", "every|last",
                    "After which micro-batches to reduce; default every"),
      ConfigSetting("prefetch", "N", "Layers gathered ahead; default 1"),
      ConfigSetting("lora-rank", "R",
                    "Freeze the weights, and train adapters of this rank"),
      ConfigSetting("lora-alpha", "X", "Scale them by X / R; default 8"),
      ConfigSetting("lora-targets", "NAME,...",
                    "Modules, or all-linear; default the projections"),
      ConfigSetting("clip-grad-norm", "X",
                    "Clip gradients to this global norm; default none"),
      ConfigSetting("optimizer-dtype", "f32|bf16|int8",
                    "Of AdamW's moments; default f32"),
  };
}

}  // namespace

std::span<const Option> OptionTable() {
  static const std::vector<Option> table = [] {
    std::vector<Option> rows = OptionRows();
    for (Option& row : rows) {
      if (row.key.empty()) row.key = KeyOfFlag(row.flag);
    }
    return rows;
  }();
  return table;
}

const Option* FindOption(llvm::StringRef key) {
  const auto row = std::ranges::find(OptionTable(), key.str(), &Option::key);
  return row == OptionTable().end() ? nullptr : &*row;
}

std::string KeyOfFlag(std::string flag) {
  std::ranges::replace(flag, '-', '_');
  return flag;
}

}  // namespace memplan

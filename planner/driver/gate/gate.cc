#include "planner/driver/gate/gate.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "profiler/gate/baseline.h"
#include "profiler/gate/host_comparison.h"
#include "profiler/report/host_text.h"
#include "profiler/report/summary.h"
#include "profiler/report/text.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

PlanOptions MergeOptions(OptionValues merged, const GateRequest& request) {
  const OptionValues& given = request.options;
  const std::optional<Runtime> stored_runtime = ToPlanOptions(merged).runtime;
  for (const Option& row : OptionTable()) {
    if (row.Has(Option::kNotReplayed)) merged.erase(row.key);
    if (!given.contains(row.key) || row.Has(Option::kOnlyJudges)) {
      continue;
    }
    const OptionItems& items = given.at(row.key);
    std::erase_if(merged[row.key], [&](const OptionItem& stored) {
      return !row.Has(Option::kMergedByName) ||
             std::ranges::count(items, stored.name, &OptionItem::name) > 0;
    });
    llvm::append_range(merged[row.key], items);
  }
  PlanOptions options = ToPlanOptions(merged);
  // Each runtime has its own targets, and only the CPU has threads.
  if (stored_runtime && options.runtime != stored_runtime &&
      !given.contains("target")) {
    options.target.reset();
  }
  if (options.target != fb::Target::kCpu && !given.contains("target_threads")) {
    options.target_threads.reset();
  }
  return options;
}

// The stored options, and then what to try if the model refuses them: an
// updated model may have lost a dimension or a group, and a flag may call a
// stored dimension by its symbol.
std::vector<OptionValues> OptionsToTry(const OptionValues& stored,
                                       const GateRequest& request) {
  std::vector<OptionValues> attempts = {stored};
  for (const auto& [key, items] : stored) {
    if (!FindOption(key)->Has(Option::kNamesModelParts) || items.empty() ||
        !(request.update || request.options.contains(key))) {
      continue;
    }
    for (OptionValues attempt : std::vector(attempts)) {
      attempt.erase(key);
      attempts.push_back(std::move(attempt));
    }
  }
  return attempts;
}

bool SameOption(const Option& row, const llvm::json::Value& a,
                const llvm::json::Value& b) {
  if (row.Has(Option::kMergedByName) && a.getAsArray() != nullptr &&
      b.getAsArray() != nullptr) {
    return std::ranges::is_permutation(*a.getAsArray(), *b.getAsArray());
  }
  return a == b;
}

llvm::Error CompareOptions(const GateRequest& request,
                           llvm::json::Object stored,
                           const llvm::json::Object& used,
                           std::vector<std::string>& notes) {
  const auto flag_binds = [&](const Option& row, bool under_capacity) {
    return request.options.contains(row.key) &&
           !row.Has(Option::kOnlyJudges | Option::kNotRecorded) &&
           (under_capacity || !row.Has(Option::kNeedsCapacity));
  };
  // A flag may also contradict a baseline that lacks its key.
  for (const Option& row : OptionTable()) {
    if (flag_binds(row, false)) stored.try_emplace(row.key, nullptr);
  }
  // A flag that repeats a setting's default changes nothing.
  stored.erase("given");
  std::vector<std::string> keys;
  for (const auto& option : stored) keys.push_back(option.first.str());
  std::ranges::sort(keys);
  for (const std::string& key : keys) {
    const Option* const row = FindOption(key);
    if (row == nullptr || row->Has(Option::kNotRecorded)) {
      notes.push_back(Format(
          "The baseline's option '{0}' is unknown, and is ignored.", key));
      continue;
    }
    // Some apply only to some models, as groups do.
    if (used.get(key) == nullptr ||
        SameOption(*row, *stored.get(key), *used.get(key))) {
      continue;
    }
    const std::string change =
        Format("'{0}' is {1} in the baseline and {2} here", key,
               *stored.get(key), *used.get(key));
    if (!request.update &&
        flag_binds(*row, static_cast<bool>(stored.getInteger("capacity")))) {
      return BadInput(
          "{0}: the option {1}; leave the flag out, or add --update to change "
          "the baseline",
          request.baseline_path, change);
    }
    notes.push_back("The option " + change + '.');
  }
  return llvm::Error::success();
}

// `stored` are a baseline's options, or empty. Sets `options` to those used.
llvm::Expected<Planned> PlanLikeBaseline(std::span<const InputFile> inputs,
                                         const GateRequest& request,
                                         const llvm::json::Object& stored,
                                         PlanOptions& options,
                                         std::vector<std::string>& notes) {
  llvm::Expected<OptionValues> values = ReadOptionsJson(stored);
  if (!values) {
    return WithContext(request.baseline_path,
                       DamagedBaseline(llvm::toString(values.takeError())));
  }
  llvm::Error first_error = llvm::Error::success();
  for (OptionValues& attempt : OptionsToTry(*values, request)) {
    options = MergeOptions(std::move(attempt), request);
    // A capacity that 0.3.0 stored, without a target, left out the workspace.
    const bool uncounted = options.capacity && !options.target &&
                           !options.target_threads && !request.update &&
                           options.runtime != Runtime::kHost &&
                           !request.options.contains("capacity");
    if (uncounted) options.target = fb::Target::kCustom;
    llvm::Expected<Planned> planned = PlanFiles(inputs, options);
    if (!planned) {
      if (!first_error) first_error = planned.takeError();
      llvm::consumeError(planned.takeError());
      continue;
    }
    llvm::consumeError(std::move(first_error));
    if (uncounted &&
        planned->plan.root().options()->target() == fb::Target::kCustom) {
      notes.emplace_back(
          "The baseline's capacity did not count the kernels' workspace, so "
          "neither does this check; --update counts it from now on.");
    }
    if (!stored.empty()) {
      MEMPLAN_RETURN_IF_ERROR(
          CompareOptions(request, stored, OptionsJson(planned->plan), notes));
    }
    return planned;
  }
  if (stored.empty()) return first_error;
  return WithContext("with the options of " + request.baseline_path,
                     std::move(first_error));
}

// With the exported peak, which not every plan shows.
Baseline CapturePlanned(const Planned& planned) {
  const Plan& plan = planned.plan;
  Baseline baseline = CaptureBaseline(plan, OptionsJson(plan));
  uint32_t rank = 0;
  for (RankBaseline& run : baseline.runs) {
    const uint32_t program = plan.root().ranks()->Get(rank)->program();
    const std::optional<int64_t> held =
        planned.layouts[program].held_input_bytes;
    if (held && run.as_given_bytes) {
      run.exported_peak_bytes = *run.as_given_bytes + *held;
    }
    rank += run.rank_count;
  }
  return baseline;
}

llvm::Expected<Baseline> CaptureUnlimited(std::span<const InputFile> inputs,
                                          PlanOptions options) {
  options.arena_budget = options.capacity = std::nullopt;
  options.max_allocation.reset();
  // Only the live ranges matter, so no search is needed.
  options.algorithm = Algorithm::kGreedy;
  MEMPLAN_ASSIGN_OR_RETURN(const Planned planned, PlanFiles(inputs, options));
  return CaptureBaseline(planned.plan, {});
}

// Rewrites may have removed the very buffers to blame. The model is then
// explained as given or, if only the new plan needed a budget's rewrites,
// without its limits.
llvm::Error ExplainGrowth(std::span<const InputFile> inputs,
                          const PlanOptions& options, const Baseline& before,
                          const Baseline& now, GateResult& result) {
  const auto rewritten = [](const Baseline& baseline) {
    return llvm::any_of(baseline.runs, [](const RankBaseline& rank) {
      return rank.rewritten_bytes > 0;
    });
  };
  if (llvm::none_of(result.figures, std::mem_fn(&FigureChange::regressed))) {
    return llvm::Error::success();
  }
  std::optional<Baseline> exported;
  if (RewritesHideRegression(result)) {
    PlanOptions as_given = options;
    as_given.as_given = true;
    as_given.smallest = false;
    MEMPLAN_ASSIGN_OR_RETURN(exported, CaptureUnlimited(inputs, as_given));
  }
  std::optional<Baseline> plain;
  if (!rewritten(before) && rewritten(now)) {
    MEMPLAN_ASSIGN_OR_RETURN(plain, CaptureUnlimited(inputs, options));
  }
  ExplainRegressions(before, plain ? *plain : now, exported ? *exported : now,
                     result);
  return llvm::Error::success();
}

// A check that compared no need at all would pass whatever the model needs.
llvm::Error CheckTargetsRecorded(const GateRequest& request,
                                 const Baseline& before, const Baseline& now,
                                 std::vector<std::string>& notes) {
  const std::vector<std::string> missing =
      TargetsNotRecorded(before.runs.front(), now.runs.front());
  if (missing.empty() || request.update) return llvm::Error::success();
  const std::string list = llvm::join(missing, ", ");
  if (missing.size() == now.runs.front().needs.size()) {
    return BadInput(
        "{0}: it records no need for {1}; add --update to change the baseline",
        request.baseline_path, list);
  }
  notes.push_back(Format(
      "Not compared, since the baseline lacks them: {0}. --update adds them.",
      list));
  return llvm::Error::success();
}

// A host's model is judged as its file is. The limits in an older baseline were
// chosen for memplan's placement alone, and keep that meaning.
Judging JudgingFor(const GateRequest& request,
                   const std::optional<Baseline>& before, const Plan& plan,
                   std::vector<std::string>& notes) {
  Judging judging{ToPlanOptions(request.options).capacity, HostFigure::kAsItIs,
                  HostFigure::kAsItIs};
  const fb::Options& options = *plan.root().options();
  if (!before || request.update || !before->runs.front().needs.empty() ||
      options.host() == fb::Host::kMemplan) {
    return judging;
  }
  const bool budget = options.arena_budget().has_value();
  const bool capacity = options.capacity() && !judging.capacity;
  if (budget) judging.for_budget = HostFigure::kPlacement;
  if (capacity) judging.for_capacity = HostFigure::kPlacement;
  if (budget || capacity) {
    notes.emplace_back(
        "The baseline's limit bounds only the model's tensors, once applied, "
        "so the host may need more; --update counts all from now on.");
  }
  return judging;
}

// Without a change to blame, lists what is largest.
void ExplainMiss(const Summary& summary, const Baseline& now,
                 GateResult& result) {
  const auto missed =
      std::ranges::find_if(summary.verdicts, &Verdict::is_too_large);
  if (missed == summary.verdicts.end()) return;
  const RankBaseline& rank = now.OfRank(missed->rank);
  if (result.parts.empty()) result.parts = ListParts(rank);
  if (!result.causes.empty()) return;
  result.causes = ListHeldValues(rank);
  for (GrowthCause& cause : result.causes) cause.ranks = {missed->rank};
}

}  // namespace

llvm::Expected<GateRun> RunGate(std::span<const InputFile> inputs,
                                const std::optional<Baseline>& before,
                                const GateRequest& request) {
  GateResult result{request.model_name, request.baseline_path};
  PlanOptions options;
  MEMPLAN_ASSIGN_OR_RETURN(
      Planned planned,
      PlanLikeBaseline(inputs, request,
                       before ? before->options : llvm::json::Object(), options,
                       result.notes));
  const Plan& plan = planned.plan;
  if (const auto& findings = planned.findings; !findings.empty()) {
    result.conditions.push_back(
        {"valid plan", false, inputs[0].path() + ": invalid: " + findings[0]});
  }
  for (const std::string& note : planned.notes) {
    result.notes.push_back(llvm::StringRef(note).rtrim('.').str() + '.');
  }

  Baseline now = CapturePlanned(planned);
  if (before) {
    MEMPLAN_RETURN_IF_ERROR(
        CheckTargetsRecorded(request, *before, now, result.notes));
  }
  Summary summary =
      Summarize(plan, JudgingFor(request, before, plan, result.notes));
  result.rank_count = now.CountRanks();
  result.scope = DescribeScope(summary.scope);
  for (const Verdict& verdict : summary.verdicts) {
    constexpr const char* kNames[] = {"arena budget", "capacity", "pool "};
    result.conditions.push_back(
        {kNames[static_cast<size_t>(verdict.limit)] + verdict.pool,
         verdict.fits(), DescribeVerdict(plan, summary, verdict)});
    if (verdict.obstacle == Verdict::Obstacle::kUnknown &&
        verdict.shortfall_bytes == 0) {
      result.conditions.back().headline = "the model is not known to fit";
    }
  }
  result.updated = request.update && result.passed();
  if (request.update && !result.updated) {
    result.notes.emplace_back("The baseline was not written.");
  }
  if (before) {
    CompareFigures(*before, now, request.tolerance, result);
    MEMPLAN_RETURN_IF_ERROR(
        ExplainGrowth(inputs, options, *before, now, result));
  }
  ExplainMiss(summary, now, result);
  const RankSummary& peak = summary.peak();
  // A condition that failed has said it.
  if (!peak.needs.empty() && (result.conditions.empty() || result.passed())) {
    for (const std::string& sentence : DescribeObstacles(plan, peak)) {
      result.notes.push_back(sentence + '.');
    }
  }
  if (!before && result.updated && !peak.needs.empty()) {
    result.notes.push_back("It records that " + DescribeNeed(plan, peak) + '.');
  } else if (!before && result.updated) {
    result.notes.push_back(Format(
        "It records an arena of {0}, weights of {1} and state of {2}{3}.",
        FormatBytes(peak.arena_bytes), FormatBytes(peak.weight_bytes),
        FormatBytes(peak.state_bytes),
        result.rank_count > 1 ? " on the largest rank" : ""));
  }
  return GateRun{std::move(planned), std::move(summary), std::move(now),
                 std::move(result)};
}

}  // namespace memplan

#include "planner/driver/planner.h"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"
#include "planner/analysis/use_lists.h"
#include "planner/driver/assembly.h"
#include "planner/driver/exported_ranks.h"
#include "planner/driver/formats.h"
#include "planner/driver/host_input.h"
#include "planner/driver/host_needs.h"
#include "planner/driver/schedules.h"
#include "planner/driver/target.h"
#include "planner/transform/state_updates.h"
#include "planner/transform/unused_storages.h"
#include "planner/transform/versions.h"
#include "runtime/session/names.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

using Policies = std::map<std::string, InputPolicy>;

// A buffer's number among them is 16 bits in the plan.
constexpr int64_t kMaxExternalInputs = std::numeric_limits<uint16_t>::max();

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

// Gives each input its policy, and takes the external ones out of the arena.
// Of two rules for one name, the later holds.
llvm::Expected<Job> ApplyInputRules(Job job, std::span<const InputRule> rules,
                                    std::span<ParkedNodes> parked = {}) {
  if (rules.empty()) return job;
  Policies policies;
  for (const InputRule& rule : rules) policies[rule.name] = rule.policy;
  MEMPLAN_RETURN_IF_ERROR(CheckInputNames(job, policies));
  for (size_t i = 0; i < job.programs.size(); ++i) {
    Graph& graph = job.programs[i];
    if (!parked.empty()) parked[i].Restore(graph);
    for (EntryPoint& entry : graph.entry_points) {
      MEMPLAN_RETURN_IF_ERROR(SetPolicies(policies, entry, graph));
    }
    if (!parked.empty()) parked[i] = ParkedNodes(graph);
    if (std::ranges::count(graph.storages, Space::kCaller, &Storage::space) >
        kMaxExternalInputs) {
      return BadInput("at most {0:N} inputs can be external",
                      kMaxExternalInputs);
    }
  }
  return job;
}

llvm::Error CheckOneFormat(std::span<const InputFile> files,
                           const InputFile& first, const InputFormat& format) {
  for (const InputFile& file : files) {
    MEMPLAN_ASSIGN_OR_RETURN(const InputFormat* other, FormatOf(file));
    if (other == &format) continue;
    return BadInput("{0}: only {1} files can share an arena with {2}",
                    file.path(), format.extension, first.path());
  }
  return llvm::Error::success();
}

// Rewrites and places each of the job's programs, and parks it again.
llvm::Expected<std::vector<ArenaLayout>> ScheduleJob(
    Job& job, std::vector<ParkedNodes>& parked,
    std::span<const JobVariant> variants, int64_t alignment,
    const PlanOptions& options) {
  MEMPLAN_RETURN_IF_ERROR(CheckLayoutOptions(options));
  parked.resize(job.programs.size());
  MEMPLAN_ASSIGN_OR_RETURN(
      job, ApplyInputRules(std::move(job), options.input_rules, parked));
  std::vector<ArenaLayout> layouts;
  // A layout has many long programs, and is planned many times over.
  LayoutSearch search(options, job.programs.size(),
                      /*frugal=*/!job.axes.empty());
  std::vector<std::optional<Job>> made(variants.size());
  std::vector<GraphVariant> of_program;
  for (size_t i = 0; i < variants.size(); ++i) {
    of_program.emplace_back([&, i]() -> llvm::Expected<Graph> {
      if (!made[i]) {
        MEMPLAN_ASSIGN_OR_RETURN(Job variant, variants[i]());
        MEMPLAN_ASSIGN_OR_RETURN(
            made[i], ApplyInputRules(std::move(variant), options.input_rules));
      }
      return made[i]->programs[layouts.size()];
    });
  }
  for (Graph& graph : job.programs) {
    ParkedNodes& nodes = parked[layouts.size()];
    std::exchange(nodes, {}).Restore(graph);
    MEMPLAN_RETURN_IF_ERROR(CheckTarget(graph, options));
    search.NextProgram();
    MEMPLAN_ASSIGN_OR_RETURN(
        Scheduled best,
        Schedule(graph, of_program, alignment,
                 SpeedupsFor(graph, job.settings, options), options, search));
    RecordGivenFacts(graph, best);
    graph = std::move(best.graph);
    nodes = ParkedNodes(graph);
    layouts.push_back(std::move(best.layout));
  }
  return layouts;
}

}  // namespace

Graph Normalize(Graph graph) {
  graph = FoldStateUpdates(SplitOneHotSelects(std::move(graph)));
  return NumberVersions(DropUnusedStorages(std::move(graph)));
}

llvm::Expected<Planned> PlanJob(Job job, const PlanOptions& options,
                                std::span<const JobVariant> variants,
                                std::vector<ParkedNodes> parked,
                                std::span<const int64_t> balanced) {
  MEMPLAN_ASSIGN_OR_RETURN(const int64_t alignment,
                           ResolveAlignment(options, kModelAlignment));
  fb::OptionsT recorded = Record(options, job.programs.front().dims);
  RecordTarget(options, recorded);
  std::vector<std::string> notes;
  for (const Graph& graph : job.programs) {
    for (const std::string& note : graph.notes) {
      if (!llvm::is_contained(notes, note)) notes.push_back(note);
    }
  }
  MEMPLAN_ASSIGN_OR_RETURN(
      std::vector<ArenaLayout> layouts,
      ScheduleJob(job, parked, variants, alignment, options));
  for (size_t i = 0; i < balanced.size(); ++i) {
    // The plan itself serves that routing too.
    layouts[i].balanced_arena_bytes =
        std::min(balanced[i], layouts[i].placement.total_bytes);
  }
  WeightsFile weights(job);
  if (options.with_weights) MEMPLAN_RETURN_IF_ERROR(weights.DigestContents());
  MEMPLAN_ASSIGN_OR_RETURN(
      Planned planned,
      Assemble(job, alignment, std::move(recorded), std::move(weights),
               std::move(layouts), parked));
  planned.notes = std::move(notes);
  return planned;
}

llvm::Expected<std::vector<int64_t>> SizeArenas(
    Job job, const PlanOptions& options, std::span<const JobVariant> variants,
    std::vector<ParkedNodes> parked) {
  MEMPLAN_ASSIGN_OR_RETURN(const int64_t alignment,
                           ResolveAlignment(options, kModelAlignment));
  MEMPLAN_ASSIGN_OR_RETURN(
      const std::vector<ArenaLayout> layouts,
      ScheduleJob(job, parked, variants, alignment, options));
  std::vector<int64_t> sizes;
  for (const ArenaLayout& layout : layouts)
    sizes.push_back(layout.placement.total_bytes);
  return sizes;
}

llvm::Expected<Planned> PlanFiles(std::span<const InputFile> files,
                                  const PlanOptions& options) {
  MEMPLAN_RETURN_IF_ERROR(ResolveAlignment(options, 1).takeError());
  MEMPLAN_RETURN_IF_ERROR(CheckLayoutOptions(options));
  Job job;
  PlanOptions resolved;
  for (const InputFile& file : files) {
    MEMPLAN_ASSIGN_OR_RETURN(const InputFormat* format, FormatOf(file));
    MEMPLAN_RETURN_IF_ERROR(WithContext(
        file.path(), CheckOptionsFor(*format, files.size(), options)));
    resolved = WithDefaults(*format, options);
    if (resolved.runtime == Runtime::kHost) {
      MEMPLAN_RETURN_IF_ERROR(CheckOneFormat(files, file, *format));
      return PlanOnHost(*format, files, resolved);
    }
    if (format->host != nullptr) {
      return WithContext(file.path(),
                         PlanHostFile(*format, file.bytes(), resolved));
    }
    if (format->plan != nullptr)
      return WithContext(file.path(), format->plan(file, resolved));
    const bool own_kernels =
        resolved.as_given &&
        (options.for_header || options.target == fb::Target::kCustom) &&
        format->read_for_own_kernels != nullptr;
    const auto read =
        own_kernels ? format->read_for_own_kernels : format->read_graph;
    MEMPLAN_ASSIGN_OR_RETURN(
        Graph graph, WithContext(file.path(), read(file.path(), options.dims)));
    job.ranks.push_back({static_cast<uint32_t>(job.programs.size())});
    job.programs.push_back(Normalize(std::move(graph)));
  }
  llvm::Expected<Planned> planned =
      PlanExportedRanks(std::move(job), files, resolved);
  if (files.size() > 1) return planned;
  return WithContext(files[0].path(), std::move(planned));
}

llvm::Expected<Audit> AuditFile(const InputFile& file,
                                std::optional<int64_t> alignment) {
  MEMPLAN_ASSIGN_OR_RETURN(const InputFormat* format, FormatOf(file));
  return WithContext(file.path(), format->host != nullptr
                                      ? AuditHostFile(*format, file.bytes(),
                                                      {.alignment = alignment})
                                      : format->audit(file, alignment));
}

}  // namespace memplan

#include "profiler/report/json.h"

#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "profiler/report/settings.h"
#include "profiler/verify/verify.h"
#include "runtime/session/names.h"
#include "schema/rewrites.h"
#include "schema/targets.h"

namespace memplan {
namespace {

using llvm::json::Object;
using llvm::json::Value;
using List = llvm::json::Array;

Value EndingJson(fb::Ending ending) {
  constexpr const char* kEndings[] = {"", "answered", "work_limit",
                                      "time_limit", "interrupted"};
  return TextOrNull(kEndings[static_cast<size_t>(ending)]);
}

Value PeakSplitJson(const std::optional<PeakSplit>& split) {
  if (!split) return nullptr;
  return Object{{"parameters", split->parameters},
                {"gradients", split->gradients},
                {"optimizer", split->optimizer},
                {"activations", split->activations},
                {"communication", split->communication},
                {"unused", split->unused}};
}

Value ShardedJson(const std::optional<ShardedSizes>& sharded) {
  if (!sharded) return nullptr;
  return Object{{"parameters", sharded->parameters},
                {"gradients", sharded->gradients},
                {"optimizer", sharded->optimizer}};
}

Object NeedJson(const TargetNeed& need) {
  return Object{
      {"target", TextOrNull(need.target)},
      {"bytes", need.bytes},
      {"applied_bytes", OrNull(need.applied_bytes)},
      {"parts", JsonList(need.parts,
                         [](const NeedPart& part) {
                           return Object{{"name", part.name},
                                         {"bytes", part.bytes},
                                         {"about", part.about}};
                         })},
      {"refusals", List(need.refusals)},
      {"unknowns", JsonList(need.unknowns, [](const NeedUnknown& each) {
         return each.what;
       })}};
}

void AddFigures(const RankSummary& rank, bool with_sites, Object& object) {
  object["as_given_bytes"] = rank.as_given_bytes;
  object["lower_bound_bytes"] = rank.lower_bound_bytes;
  object["arena_bytes"] = rank.arena_bytes;
  object["optimal"] = rank.optimal;
  object["floor_bytes"] = rank.floor_bytes;
  object["search_ended"] = EndingJson(rank.ending);
  object["work_limit"] =
      rank.work_limit > 0 ? Value(rank.work_limit) : Value(nullptr);
  object["tensor_arena_bytes"] = OrNull(rank.tensor_arena_bytes);
  object["host_needs"] = JsonList(rank.needs, NeedJson);
  object["host_bytes"] = OrNull(rank.host_bytes);
  object["applied_bytes"] = OrNull(rank.applied_bytes);
  object["weight_bytes"] = rank.weight_bytes;
  object["state_bytes"] = rank.state_bytes;
  object["cache_bytes"] = rank.cache_bytes;
  object["sent_bytes"] = OrNull(rank.sent_bytes);
  object["peak_split"] = PeakSplitJson(rank.peak_split);
  object["sharded"] = ShardedJson(rank.sharded);
  object["external_bytes"] = rank.external_bytes;
  object["total_bytes"] = rank.total_bytes;
  object["workspace_bytes"] = rank.workspace_bytes;
  object["stored_weight_bytes"] = OrNull(rank.stored_weight_bytes);
  object["required_bytes"] = rank.required_bytes;
  object["flash_bytes"] = OrNull(rank.flash_bytes);
  object["ram_bytes"] = OrNull(rank.ram_bytes);
  object["extra_flops_ratio"] = rank.extra_flops_ratio;
  object["rewrites"] = JsonList(rank.rewrites, [&](const auto& rewrite) {
    return Object{{"kind", TraitsOf(rewrite.kind).key},
                  {"count", std::ssize(*rewrite.sites)},
                  {"sites", with_sites ? Value(List(*rewrite.sites)) : nullptr},
                  {"saved_bytes", rewrite.saved_bytes},
                  {"extra_flops_ratio", rewrite.extra_flops_ratio}};
  });
  object["smallest_bytes"] = OrNull(rank.smallest_bytes);
  object["balanced_arena_bytes"] = OrNull(rank.balanced_arena_bytes);
  object["balanced_total_bytes"] = OrNull(rank.IfBalanced(rank.total_bytes));
  object["opaque_operators"] = JsonList(rank.opaque_operators, [](auto& entry) {
    return Object{{"name", entry.first}, {"count", entry.second}};
  });
}

List PoolsJson(const Plan& plan, const Program& program) {
  const std::vector<TierUse> uses = TierUses(plan, program);
  List pools;
  for (const fb::Pool* pool : *program.table->pools()) {
    Object object{{"name", Printable(pool->name()->string_view())},
                  {"arena_bytes", pool->size()},
                  {"tier", nullptr},
                  {"capacity_bytes", nullptr}};
    if (!uses.empty()) {
      const fb::Tier& tier = *uses[pool->tier()].tier;
      object["tier"] = Printable(tier.name()->string_view());
      object["capacity_bytes"] = OrNull(tier.capacity());
    }
    pools.push_back(std::move(object));
  }
  return pools;
}

Object CoordinatesJson(const Plan& plan, uint32_t rank) {
  const fb::Rank& table = *plan.root().ranks()->Get(rank);
  Object coordinates;
  const std::vector<std::string> axes = AxisNames(plan);
  for (uint32_t i = 0; i < axes.size(); ++i) {
    coordinates[axes[i]] = table.coordinates()->Get(i);
  }
  if (!axes.empty()) return coordinates;
  auto binding = AsSpan(table.bindings()).begin();
  for (const fb::Variable& variable : plan.ProgramOfRank(rank).variables) {
    if (variable.kind() == fb::VariableKind::kRankBinding) {
      coordinates[Printable(plan.string(variable.name()))] = *binding++;
    }
  }
  return coordinates;
}

Object RankJson(const Plan& plan, const RankSummary& rank, bool with_sites) {
  const auto& entries = *plan.ProgramOfRank(rank.rank).table->entry_points();
  Object sent;
  for (uint32_t i = 0; i < entries.size(); ++i) {
    sent[Printable(entries[i]->name()->string_view())] =
        OrNull(rank.sent_by_entry[i]);
  }
  Object object{{"rank", rank.rank},
                {"program", rank.program},
                {"coordinates", CoordinatesJson(plan, rank.rank)},
                {"sent_bytes_by_entry_point", std::move(sent)}};
  AddFigures(rank, with_sites, object);
  object["pools"] = PoolsJson(plan, plan.ProgramOfRank(rank.rank));
  return object;
}

// In a layout, a program's ranks differ only in their numbers and coordinates.
JsonRows RanksJson(const Plan& plan, const Summary& summary) {
  struct Row {
    size_t object = 0;
    // A profile measures them for each rank.
    int64_t workspace_bytes = 0;
    int64_t required_bytes = 0;
    llvm::SmallVector<uint32_t, 6> coordinates;
  };
  const std::vector<std::string> axes = AxisNames(plan);
  std::vector<Object> objects;
  std::vector<Row> rows;
  // A thousand ranks would repeat each of a program's thousands of sites, so
  // only its first object lists them.
  std::vector<std::vector<size_t>> of_program(plan.program_count());
  for (const RankSummary& rank : summary.ranks) {
    std::vector<size_t>& made = of_program[rank.program];
    if (axes.empty() || made.size() < 2) {
      objects.push_back(RankJson(plan, rank, axes.empty() || made.empty()));
      made.push_back(objects.size() - 1);
    }
    rows.push_back({made.back(), rank.workspace_bytes, rank.required_bytes});
    llvm::append_range(
        rows.back().coordinates,
        AsSpan(plan.root().ranks()->Get(rank.rank)->coordinates()));
  }
  return {summary.ranks.size(), [axes, objects = std::move(objects),
                                 rows = std::move(rows)](size_t rank) {
            Object object = objects[rows[rank].object];
            object["rank"] = static_cast<int64_t>(rank);
            object["workspace_bytes"] = rows[rank].workspace_bytes;
            object["required_bytes"] = rows[rank].required_bytes;
            for (size_t i = 0; i < axes.size(); ++i) {
              (*object.getObject("coordinates"))[axes[i]] =
                  rows[rank].coordinates[i];
            }
            return object;
          }};
}

List PortsJson(const Plan& plan, const Program& program,
               std::span<const fb::Port> ports) {
  return JsonList(ports, [&](const fb::Port& port) -> Value {
    const OperandLayout layout = program.LayoutOf(port.operand());
    if (!layout.present()) return nullptr;
    return Object{{"name", Printable(plan.string(port.name()))},
                  {"dtype", std::string(DTypeName(layout.dtype))},
                  {"shape", List(layout.shape)}};
  });
}

Object VerdictJson(const Verdict& verdict) {
  constexpr const char* kLimits[] = {"arena_budget", "capacity", "pool"};
  constexpr const char* kObstacles[] = {"", "refused", "unknown"};
  return Object{{"limit", kLimits[static_cast<size_t>(verdict.limit)]},
                {"pool", TextOrNull(verdict.pool)},
                {"rank", verdict.rank},
                {"allowed_bytes", verdict.allowed_bytes},
                {"needed_bytes", verdict.needed_bytes},
                {"obstacle",
                 TextOrNull(kObstacles[static_cast<size_t>(verdict.obstacle)])},
                {"fits", verdict.fits()}};
}

// `info` is a pointer or an optional.
Value StepJson(const auto& info) {
  if (!info) return nullptr;
  return Object{{"step", info->step},
                {"operator", info->op},
                {"name", TextOrNull(info->name)},
                {"module", TextOrNull(info->module)},
                {"source", TextOrNull(info->source)},
                {"code", TextOrNull(info->code)}};
}

Object PeakBufferJson(const PeakBuffer& buffer) {
  Object object{{"name", buffer.name},
                {"bytes", buffer.bytes},
                {"pool", buffer.pool_name},
                {"offset", buffer.offset},
                {"lower", buffer.begin},
                {"upper", buffer.end},
                {"input", buffer.is_input},
                {"output", buffer.is_output},
                {"producer", StepJson(buffer.producer)},
                {"last_use", StepJson(buffer.last_use)}};
  // A list knows none of the rest, and may have a million buffers.
  if (buffer.shape.empty()) return object;
  constexpr const char* kRoles[] = {
      "",           "input",         "output",
      "kept_input", "mutated_input", "input_then_output"};
  List values;
  for (const HeldValue& value : buffer.values) {
    values.push_back(
        Object{{"name", value.name},
               {"step", OrNull(value.step)},
               {"at_peak", values.size() == buffer.value_at_peak}});
  }
  object["kind"] = MemoryKindName(buffer.kind);
  object["shape"] = buffer.shape;
  object["role"] = TextOrNull(kRoles[static_cast<size_t>(buffer.role)]);
  object["values"] = std::move(values);
  object["views"] = JsonList(buffer.views, [](const BufferView& view) {
    return Object{
        {"shape", view.shape}, {"how", view.how}, {"step", view.step}};
  });
  object["idle_steps"] = buffer.idle_steps;
  object["next_use"] = StepJson(buffer.next_use);
  object["kept_by"] = StepJson(buffer.kept_by);
  return object;
}

Object KindsJson(const Inspection& inspection) {
  const KindShares& kinds = inspection.kinds;
  Object object{{"inputs", kinds.input_bytes},
                {"outputs", kinds.output_bytes},
                {"unused", inspection.unused_bytes()}};
  for (size_t i = 0; i < kMemoryKinds; ++i) {
    object[MemoryKindName(static_cast<MemoryKind>(i))] = kinds.bytes[i];
  }
  return object;
}

Object StateJson(const StateGroup& group) {
  return Object{{"name", group.name},
                {"kind", MemoryKindName(group.kind)},
                {"shape", TextOrNull(group.shape)},
                {"buffers", group.count},
                {"bytes", group.bytes}};
}

Object ModuleJson(const ModuleShare& module) {
  return Object{{"module", TextOrNull(module.path)},
                {"depth", module.depth},
                {"instances", module.instances},
                {"live_bytes", module.live_bytes},
                {"weight_bytes", module.weight_bytes},
                {"state_bytes", module.state_bytes}};
}

// `common` gives the keys that say what a group's buffers have in common.
List GroupsJson(const Peak& peak, const std::vector<BufferGroup>& groups,
                Object (*common)(const PeakBuffer&)) {
  return JsonList(groups, [&](const BufferGroup& group) {
    Object object = common(peak.buffers[group.first]);
    object["bytes"] = group.bytes;
    object["buffers"] = group.count;
    return object;
  });
}

}  // namespace

JsonRows AddSummaryJson(const Plan& plan, const Summary& summary,
                        Object& report) {
  AddFigures(summary.peak(), /*with_sites=*/true, report);
  report["producer"] = Printable(plan.root().producer()->string_view());
  report["format_version"] = plan.root().format_version();
  report["peak_rank"] = summary.peak_rank;
  report["runtime"] = TextOrNull(summary.scope.runtime);
  report["target"] = TextOrNull(summary.scope.target);
  report["holds_for"] = summary.scope.holds_for;
  report["not_counted"] = List(summary.scope.not_counted);

  const Program program = plan.ProgramOfRank(summary.peak_rank);
  report["pools"] = PoolsJson(plan, program);

  List entries;
  for (const fb::EntryPoint* entry : *program.table->entry_points()) {
    entries.push_back(Object{
        {"name", Printable(entry->name()->string_view())},
        {"steps", entry->steps()->count()},
        {"sent_bytes", OrNull(summary.peak().sent_by_entry[entries.size()])},
        {"inputs", PortsJson(plan, program, AsSpan(entry->inputs()))},
        {"outputs", PortsJson(plan, program, AsSpan(entry->outputs()))}});
  }
  report["entry_points"] = std::move(entries);

  int64_t shortfall_bytes = 0;
  bool proved = false;
  for (const Verdict& verdict : summary.verdicts) {
    shortfall_bytes = std::max(shortfall_bytes, verdict.shortfall_bytes);
    proved |= verdict.proved;
  }
  report["verdicts"] = JsonList(summary.verdicts, VerdictJson);
  report["shortfall_bytes"] = shortfall_bytes;
  report["proved"] = summary.fits() ? Value(nullptr) : Value(proved);
  return RanksJson(plan, summary);
}

void AddPeakJson(const Peak& peak, Object& report) {
  report["peak"] = Object{{"time", peak.peak.time},
                          {"live_bytes", peak.peak.bytes},
                          {"at", StepJson(peak.step)},
                          {"buffers", JsonList(peak.buffers, PeakBufferJson)}};
}

void AddInspectionJson(const Inspection& inspection, Object& report) {
  const Peak& peak = inspection.peak;
  AddPeakJson(peak, report);
  Object& object = *report.getObject("peak");
  object["rank"] = inspection.rank.rank;
  object["by_kind"] = KindsJson(inspection);
  object["state"] = JsonList(inspection.state, StateJson);
  object["by_module"] = JsonList(inspection.modules, ModuleJson);
  object["by_line"] =
      GroupsJson(peak, inspection.lines, [](const PeakBuffer& buffer) {
        return Object{{"source", buffer.producer->source},
                      {"code", TextOrNull(buffer.producer->code)}};
      });
  object["by_operator"] =
      GroupsJson(peak, inspection.operators, [](const PeakBuffer& buffer) {
        return Object{{"operator", buffer.producer->op}};
      });
  std::vector<BufferGroup> repeated = inspection.alike;
  std::erase_if(repeated,
                [](const BufferGroup& group) { return group.count == 1; });
  object["alike"] = GroupsJson(peak, repeated, [](const PeakBuffer& buffer) {
    return Object{{"name", buffer.name}};
  });
  report["peaks"] = JsonList(inspection.local_peaks, [&](const LocalPeak& top) {
    return Object{{"time", top.level.time},
                  {"live_bytes", top.level.bytes},
                  {"below_peak_bytes", peak.peak.bytes - top.level.bytes},
                  {"count", top.count},
                  {"at", StepJson(top.step)}};
  });
  report["advice"] = JsonList(inspection.advice, [](const Advice& item) {
    return Object{
        {"kind", item.key}, {"bytes", item.bytes}, {"text", item.text}};
  });
}

void AddProfileJson(const Profile& profile, Object& report) {
  const auto heap = [&](int64_t HeapCounts::* count) {
    return profile.heap ? Value(*profile.heap.*count) : Value(nullptr);
  };
  report["measured_bytes"] = profile.measured_bytes;
  report["measured_live_bytes"] = profile.measured_live_bytes;
  report["workspace_bytes"] = profile.workspace_bytes;
  report["heap_allocations"] = heap(&HeapCounts::own_allocations);
  report["library_allocations"] = heap(&HeapCounts::library_allocations);
  report["library_allocated_bytes"] = heap(&HeapCounts::library_bytes);
  report["steps_run"] = profile.steps_run;
  report["run_seconds"] = profile.run_seconds;
  report["graph_seconds"] = OrNull(profile.graph_seconds);
  report["graphs"] = profile.graphs;
  report["graph_launches"] = profile.graph_launches;
  report["fallback_launches"] = profile.fallback_launches;
  report["outputs_match"] = profile.not_compared.empty()
                                ? Value(profile.outputs_match)
                                : Value(nullptr);
  report["step_times"] = JsonList(profile.step_times, [](const StepTime& time) {
    return Object{
        {"step", time.step}, {"operator", time.op}, {"seconds", time.seconds}};
  });
  report["device"] = nullptr;
  if (const auto& device = profile.device) {
    report["device"] = Object{{"name", Printable(device->name)},
                              {"used_before_bytes", device->used_before_bytes},
                              {"used_after_bytes", device->used_after_bytes},
                              {"context_bytes", device->used_before_bytes},
                              {"allocated_bytes", device->allocated_bytes},
                              {"library_bytes", device->library_bytes()}};
  }
}

}  // namespace memplan

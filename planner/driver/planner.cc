#include "planner/driver/planner.h"

#include <numeric>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "planner/driver/assembly.h"
#include "planner/driver/config_input.h"
#include "planner/driver/exported_ranks.h"
#include "planner/driver/given_facts.h"
#include "planner/driver/host.h"
#include "planner/driver/input_rules.h"
#include "planner/driver/read_model.h"
#include "planner/driver/schedules.h"
#include "planner/driver/target.h"
#include "planner/transform/one_hot_selects.h"
#include "planner/transform/state_updates.h"
#include "planner/transform/unused_storages.h"
#include "planner/transform/versions.h"
#include "profiler/verify/names.h"
#include "schema/digest.h"
#include "schema/error.h"
#include "schema/limits.h"

namespace memplan {
namespace {

constexpr int64_t kModelAlignment = 64;

llvm::Error AlignAll(std::vector<Buffer>& buffers, int64_t alignment) {
  __int128 total = 0;
  for (Buffer& buffer : buffers) {
    const __int128 both =
        __int128{buffer.alignment / std::gcd(buffer.alignment, alignment)} *
        alignment;
    buffer.size_bytes = RoundUp(buffer.size_bytes, alignment);
    total += both + buffer.size_bytes;
    if (total > kMaxBytes + std::ssize(buffers)) {
      return BadInput("the sizes overflow at '{0}': together they pass 2^60",
                      buffer.name);
    }
    buffer.alignment = static_cast<int64_t>(both);
    for (Piece& gap : buffer.gaps) {
      if (gap.low == gap.high) continue;
      gap.low -= gap.low % alignment;
      gap.high = RoundUp(gap.high, alignment);
    }
  }
  return llvm::Error::success();
}

// The tier of each buffer that asks for one. If there are no `tiers`, the
// list's pools become them, and an empty cell means the default pool.
llvm::Expected<std::vector<std::optional<uint32_t>>> BindToTiers(
    const PooledList& list, std::vector<Tier>& tiers) {
  std::vector<std::optional<uint32_t>> bound = list.pools.of_buffer;
  const auto find = [&](const std::string& name) -> uint32_t {
    return std::ranges::find(tiers, name, &Tier::name) - tiers.begin();
  };
  if (tiers.empty()) {
    for (const std::string& name : list.pools.names) tiers.push_back({name});
    const uint32_t fallback = find(kDefaultPool);
    for (std::optional<uint32_t>& tier : bound) {
      if (!tier) tier = fallback;
      if (tier == tiers.size()) tiers.push_back({kDefaultPool});
    }
    return bound;
  }
  for (size_t i = 0; i < bound.size(); ++i) {
    if (!bound[i]) continue;
    const std::string& name = list.pools.names[*bound[i]];
    bound[i] = find(name);
    if (bound[i] == tiers.size()) {
      return BadInput(
          "buffer '{0}' asks for pool '{1}', which no --pool names; add it, or "
          "empty the cell",
          Printable(list.buffers[i].name), Printable(name));
    }
  }
  return bound;
}

llvm::Expected<Planned> PlanListFile(const InputFile& file,
                                     const PlanOptions& options) {
  MEMPLAN_RETURN_IF_ERROR(
      RefuseTarget(options, "a buffer list has no kernels"));
  if (!options.dims.empty())
    return BadInput("a buffer list has no dimensions to bind");
  if (options.with_weights)
    return BadInput("a buffer list has no weights to write");
  if (!options.input_rules.empty())
    return BadInput("a buffer list has no inputs for --input-policy");
  MEMPLAN_ASSIGN_OR_RETURN(
      PooledList list,
      ReadPooledList(file.text(), /*with_uses=*/options.tiers.size() > 1));
  const std::string ignored = llvm::join(list.ignored, ", ");
  MEMPLAN_ASSIGN_OR_RETURN(Planned planned,
                           PlanBufferList(std::move(list), options));
  if (!ignored.empty()) {
    planned.notes.push_back("These columns are not read: " + ignored);
  }
  return planned;
}

template <typename T>
llvm::Expected<T> About(const InputFile& file, llvm::Expected<T> result) {
  if (!result) return WithContext(file.path(), result.takeError());
  return result;
}

}  // namespace

Graph Normalize(Graph graph) {
  graph = FoldStateUpdates(SplitOneHotSelects(std::move(graph)));
  return NumberVersions(DropUnusedStorages(std::move(graph)));
}

uint64_t Fingerprint(std::span<const Buffer> buffers) {
  uint64_t sum = 0;
  for (const Buffer& buffer : buffers) {
    llvm::SmallVector<int64_t, 8> numbers = {buffer.size_bytes};
    ForEachPiece(buffer, [&](const Piece& piece) {
      numbers.append({piece.live.begin, piece.live.end, piece.low, piece.high});
    });
    sum += XXH3_64bits_withSeed(
        numbers.data(), numbers.size_in_bytes(),
        XXH3_64bits(buffer.name.data(), buffer.name.size()));
  }
  return sum;
}

llvm::Expected<Planned> PlanJob(const Job& job, const PlanOptions& options,
                                std::span<const JobVariant> variants) {
  MEMPLAN_ASSIGN_OR_RETURN(const int64_t alignment,
                           ResolveAlignment(options, kModelAlignment));
  MEMPLAN_RETURN_IF_ERROR(CheckLayoutOptions(options));
  MEMPLAN_ASSIGN_OR_RETURN(Job scheduled,
                           ApplyInputRules(job, options.input_rules));
  std::vector<ArenaLayout> layouts;
  {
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
              made[i],
              ApplyInputRules(std::move(variant), options.input_rules));
        }
        return made[i]->programs[layouts.size()];
      });
    }
    for (Graph& graph : scheduled.programs) {
      MEMPLAN_RETURN_IF_ERROR(CheckTarget(graph, options));
      search.NextProgram();
      MEMPLAN_ASSIGN_OR_RETURN(
          Scheduled best,
          Schedule(graph, of_program, alignment, options, search));
      RecordGivenFacts(graph, best);
      graph = std::move(best.graph);
      layouts.push_back(std::move(best.layout));
    }
  }
  WeightsFile weights(scheduled);
  if (options.with_weights) MEMPLAN_RETURN_IF_ERROR(weights.DigestContents());
  fb::OptionsT recorded = Record(options, job.programs.front().dims);
  RecordTarget(options, recorded);
  MEMPLAN_ASSIGN_OR_RETURN(Planned planned,
                           Assemble(scheduled, alignment, std::move(recorded),
                                    std::move(weights), std::move(layouts)));
  for (const Graph& graph : job.programs) {
    for (const std::string& note : graph.notes) {
      if (!llvm::is_contained(planned.notes, note))
        planned.notes.push_back(note);
    }
  }
  return planned;
}

llvm::Expected<Planned> PlanBufferList(PooledList list, PlanOptions options) {
  MEMPLAN_ASSIGN_OR_RETURN(const int64_t alignment,
                           ResolveAlignment(options, 1));
  MEMPLAN_RETURN_IF_ERROR(CheckLayoutOptions(options));
  MEMPLAN_RETURN_IF_ERROR(AlignAll(list.buffers, alignment));
  const uint64_t fingerprint = Fingerprint(list.buffers);
  std::vector<LayoutTask> tasks(1);
  MEMPLAN_ASSIGN_OR_RETURN(tasks[0].tiers, BindToTiers(list, options.tiers));
  tasks[0].problem.buffers = std::move(list.buffers);
  tasks[0].uses = std::move(list.uses);
  MEMPLAN_ASSIGN_OR_RETURN(std::vector<ArenaLayout> layouts,
                           LayOut(std::move(tasks), options));
  WeightsFile weights({});
  std::vector<std::byte> bytes;
  {
    PlanWriter writer(alignment, Record(options, {}), weights);
    writer.AddBufferList(layouts[0], fingerprint);
    bytes = writer.Finish({.ranks = {Rank{}}});
  }
  MEMPLAN_ASSIGN_OR_RETURN(
      Planned planned,
      Check(std::move(bytes), std::move(weights), std::move(layouts)));
  planned.listed_pools = std::move(list.pools);
  return planned;
}

llvm::Expected<Planned> PlanFiles(std::span<const InputFile> files,
                                  const PlanOptions& options) {
  MEMPLAN_RETURN_IF_ERROR(ResolveAlignment(options, 1).takeError());
  MEMPLAN_RETURN_IF_ERROR(CheckLayoutOptions(options));
  Job job;
  for (const InputFile& file : files) {
    MEMPLAN_ASSIGN_OR_RETURN(const InputFile::Kind kind, file.Classify());
    if (kind == InputFile::Kind::kPlan) {
      return BadInput("{0}: this is a plan, not a model; see `memplan inspect`",
                      file.path());
    }
    const HostFormat* const host = HostFormatOf(kind);
    if (host == nullptr &&
        (options.runtime == Runtime::kHost || options.in_place)) {
      return BadInput(
          "{0}: --runtime host and --in-place are for .tflite and .pte files",
          file.path());
    }
    const bool config = kind == InputFile::Kind::kConfig;
    if (!config) MEMPLAN_RETURN_IF_ERROR(RefuseSettings(file, options));
    if (host != nullptr || config || kind == InputFile::Kind::kBufferList) {
      if (files.size() > 1) {
        return BadInput(
            "{0}: only .pt2 and .onnx files can be planned together, as ranks",
            file.path());
      }
      if (!options.groups.empty()) {
        return BadInput("{0}: --group is for .pt2 files, one for each rank",
                        file.path());
      }
      if (config) return About(file, PlanConfigFile(file, options));
      return About(file, host != nullptr
                             ? PlanHostFile(*host, file.bytes(), options)
                             : PlanListFile(file, options));
    }
    MEMPLAN_ASSIGN_OR_RETURN(Graph graph,
                             About(file, ReadModel(file, options.dims)));
    job.ranks.push_back({static_cast<uint32_t>(job.programs.size())});
    job.programs.push_back(Normalize(std::move(graph)));
  }
  llvm::Expected<Planned> planned =
      PlanExportedRanks(std::move(job), files, options);
  if (files.size() > 1) return planned;
  return About(files[0], std::move(planned));
}

}  // namespace memplan

#include "planner/driver/planner.h"

#include <bit>
#include <numeric>
#include <utility>

#include "planner/analysis/lifetimes.h"
#include "planner/import/list/buffer_list.h"
#include "planner/import/pt2/reader.h"
#include "planner/transform/one_hot_selects.h"
#include "planner/transform/state_updates.h"
#include "planner/transform/unused_storages.h"
#include "planner/transform/versions.h"
#include "profiler/verify/names.h"
#include "profiler/verify/verify.h"
#include "schema/digest.h"
#include "schema/error.h"
#include "schema/limits.h"

namespace memplan {
namespace {

constexpr int64_t kModelAlignment = 64;

llvm::Expected<int64_t> ResolveAlignment(const PlanOptions& options,
                                         int64_t by_default) {
  const int64_t alignment = options.alignment.value_or(by_default);
  if (alignment < 1 || alignment > kMaxAlignment ||
      !std::has_single_bit(static_cast<uint64_t>(alignment))) {
    return BadInput("the alignment must be a power of two up to 2^30, not {0}",
                    alignment);
  }
  return alignment;
}

fb::OptionsT Record(const PlanOptions& options,
                    std::span<const DimBinding> dims) {
  fb::OptionsT recorded;
  recorded.as_given = options.as_given;
  recorded.algorithm = options.algorithm;
  recorded.reserve = options.reserve;
  recorded.weights_in_rom = options.weights_in_rom;
  if (options.arena_budget) recorded.arena_budget = *options.arena_budget;
  if (options.capacity) recorded.capacity = *options.capacity;
  for (const DimBinding& dim : dims) {
    recorded.dims.push_back(std::make_unique<fb::DimensionT>(
        fb::DimensionT{.name = dim.name, .value = dim.value}));
  }
  return recorded;
}

ArenaLayout LayOut(Problem problem, std::vector<StorageId> storages,
                   const PlanOptions& options) {
  Placement placement;
  switch (options.algorithm) {
    case Algorithm::kAuto:
      placement = PlaceBest(problem);
      break;
    case Algorithm::kGreedy:
      placement = PlaceGreedyBySize(problem);
      break;
    case Algorithm::kNone:
      placement = PlaceApart(problem);
      break;
  }
  const int64_t peak_bytes = LivePeak(problem);
  return {std::move(problem), std::move(placement), std::move(storages),
          peak_bytes, peak_bytes};
}

llvm::Expected<Planned> Check(std::vector<std::byte> bytes, WeightsFile weights,
                              std::vector<ArenaLayout> layouts) {
  auto owned = std::make_unique<const std::vector<std::byte>>(std::move(bytes));
  Plan plan;
  MEMPLAN_RETURN_IF_ERROR(ToError(Plan::Load(*owned, plan)));
  return Planned{std::move(owned), plan, Verify(plan), std::move(weights),
                 std::move(layouts)};
}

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

llvm::Expected<Planned> PlanListFile(const InputFile& file,
                                     const PlanOptions& options) {
  if (!options.dims.empty())
    return BadInput("a buffer list has no dimensions to bind");
  if (options.with_weights)
    return BadInput("a buffer list has no weights to write");
  MEMPLAN_ASSIGN_OR_RETURN(std::vector<Buffer> buffers,
                           ReadBufferList(file.text()));
  return PlanBufferList(std::move(buffers), options);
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

llvm::Expected<Planned> PlanJob(const Job& job, const PlanOptions& options) {
  MEMPLAN_ASSIGN_OR_RETURN(const int64_t alignment,
                           ResolveAlignment(options, kModelAlignment));
  std::vector<ArenaLayout> layouts;
  for (const Graph& graph : job.programs) {
    MEMPLAN_ASSIGN_OR_RETURN(ArenaProblem found,
                             FindLifetimes(graph, alignment));
    layouts.push_back(
        LayOut(std::move(found.problem), std::move(found.storages), options));
  }
  WeightsFile weights(job);
  if (options.with_weights) MEMPLAN_RETURN_IF_ERROR(weights.DigestContents());
  PlanWriter writer(alignment, Record(options, job.programs.front().dims),
                    weights);
  for (size_t i = 0; i < layouts.size(); ++i) {
    writer.AddGraph(job.programs[i], layouts[i]);
  }
  std::vector<std::byte> bytes = writer.Finish(job.ranks);
  return Check(std::move(bytes), std::move(weights), std::move(layouts));
}

llvm::Expected<Planned> PlanBufferList(std::vector<Buffer> buffers,
                                       const PlanOptions& options) {
  MEMPLAN_ASSIGN_OR_RETURN(const int64_t alignment,
                           ResolveAlignment(options, 1));
  MEMPLAN_RETURN_IF_ERROR(AlignAll(buffers, alignment));
  const uint64_t fingerprint = Fingerprint(buffers);
  std::vector<ArenaLayout> layouts;
  layouts.push_back(LayOut({std::move(buffers)}, {}, options));
  WeightsFile weights({});
  std::vector<std::byte> bytes;
  {
    PlanWriter writer(alignment, Record(options, {}), weights);
    writer.AddBufferList(layouts[0], fingerprint);
    bytes = writer.Finish(std::vector<Rank>(1));
  }
  return Check(std::move(bytes), std::move(weights), std::move(layouts));
}

llvm::Expected<Planned> PlanFiles(std::span<const InputFile> files,
                                  const PlanOptions& options) {
  MEMPLAN_RETURN_IF_ERROR(ResolveAlignment(options, 1).takeError());
  Job job;
  for (const InputFile& file : files) {
    MEMPLAN_ASSIGN_OR_RETURN(const InputFile::Kind kind, file.Classify());
    if (kind == InputFile::Kind::kPlan) {
      return BadInput("{0}: this is a plan, not a model; see `memplan inspect`",
                      file.path());
    }
    if (kind == InputFile::Kind::kBufferList) {
      if (files.size() == 1) return About(file, PlanListFile(file, options));
      return BadInput("{0}: only .pt2 files can be planned together, as ranks",
                      file.path());
    }
    MEMPLAN_ASSIGN_OR_RETURN(Graph graph,
                             About(file, ReadPt2(file.path(), options.dims)));
    job.ranks.push_back({static_cast<uint32_t>(job.programs.size())});
    job.programs.push_back(Normalize(std::move(graph)));
  }
  if (files.size() > 1) return PlanJob(job, options);
  return About(files[0], PlanJob(job, options));
}

}  // namespace memplan

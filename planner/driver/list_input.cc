#include "planner/driver/list_input.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "planner/driver/assembly.h"
#include "planner/driver/target.h"
#include "runtime/session/names.h"
#include "schema/limits.h"
#include "schema/support/digest.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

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

// Buffers of one memory that were placed as two would overlap.
llvm::Error RefuseCaseTwins(const std::vector<Pool>& pools) {
  llvm::StringMap<llvm::StringRef> spellings;
  for (const Pool& pool : pools) {
    const auto [first, is_new] =
        spellings.try_emplace(llvm::StringRef(pool.name).lower(), pool.name);
    if (is_new) continue;
    return BadInput(
        "the pools '{0}' and '{1}' differ only in letter case; spell them "
        "alike, or give two pools distinct names",
        Printable(first->second), Printable(pool.name));
  }
  return llvm::Error::success();
}

// The pool of each buffer that asks for one. If there are no `pools`, the
// list's pools become them, and an empty cell means the default pool.
llvm::Expected<std::vector<std::optional<uint32_t>>> BindToPools(
    const PooledList& list, std::vector<Pool>& pools) {
  std::vector<std::optional<uint32_t>> bound = list.pools.of_buffer;
  const auto find = [&](const std::string& name) -> uint32_t {
    return std::ranges::find(pools, name, &Pool::name) - pools.begin();
  };
  if (pools.empty()) {
    for (const std::string& name : list.pools.names) pools.push_back({name});
    const uint32_t fallback = find(kDefaultPool);
    for (std::optional<uint32_t>& pool : bound) {
      if (!pool) pool = fallback;
      if (pool == pools.size()) pools.push_back({kDefaultPool});
    }
    MEMPLAN_RETURN_IF_ERROR(RefuseCaseTwins(pools));
    return bound;
  }
  for (size_t i = 0; i < bound.size(); ++i) {
    if (!bound[i]) continue;
    const std::string& name = list.pools.names[*bound[i]];
    bound[i] = find(name);
    if (bound[i] == pools.size()) {
      return BadInput(
          "buffer '{0}' asks for pool '{1}', which no --pool names; add it, or "
          "empty the cell",
          Printable(list.buffers[i].name), Printable(name));
    }
  }
  return bound;
}

}  // namespace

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

llvm::Expected<Planned> PlanBufferList(PooledList list, PlanOptions options) {
  MEMPLAN_ASSIGN_OR_RETURN(const int64_t alignment,
                           ResolveAlignment(options, 1));
  MEMPLAN_RETURN_IF_ERROR(CheckLayoutOptions(options));
  MEMPLAN_RETURN_IF_ERROR(AlignAll(list.buffers, alignment));
  const uint64_t fingerprint = Fingerprint(list.buffers);
  std::vector<LayoutTask> tasks(1);
  MEMPLAN_ASSIGN_OR_RETURN(tasks[0].pools, BindToPools(list, options.pools));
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

llvm::Expected<Planned> PlanListFile(const InputFile& file,
                                     const PlanOptions& options) {
  MEMPLAN_RETURN_IF_ERROR(
      RefuseTarget(options, "a buffer list has no kernels"));
  MEMPLAN_ASSIGN_OR_RETURN(
      PooledList list,
      ReadPooledList(file.text(), /*with_uses=*/options.pools.size() > 1));
  const std::string ignored = llvm::join(list.ignored, ", ");
  MEMPLAN_ASSIGN_OR_RETURN(Planned planned,
                           PlanBufferList(std::move(list), options));
  if (!ignored.empty()) {
    planned.notes.push_back("These columns are not read: " + ignored);
  }
  return planned;
}

// With every buffer pinned, planning only writes the placement down.
llvm::Expected<Audit> AuditListFile(const InputFile& file,
                                    std::optional<int64_t> alignment) {
  MEMPLAN_ASSIGN_OR_RETURN(PooledList list,
                           ReadPooledList(file.text(), /*with_uses=*/false));
  for (const Buffer& buffer : list.buffers) {
    if (!buffer.pinned_offset) {
      return BadInput(
          "'{0}' has no offset, so there is no placement to verify; make one "
          "with `memplan plan LIST --buffers PLACED`",
          buffer.name);
    }
  }
  Audit audit;
  MEMPLAN_ASSIGN_OR_RETURN(
      audit.planned,
      PlanBufferList(std::move(list),
                     {.algorithm = Algorithm::kNone, .alignment = alignment}));
  audit.findings = audit.planned->findings;
  return audit;
}

}  // namespace memplan

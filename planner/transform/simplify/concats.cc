#include "planner/transform/simplify/concats.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/transform/simplify/merger.h"

namespace memplan {
namespace {

// Outer concatenations first, so that each value moves once.
void MergePartsIntoWholes(Merger& merger) {
  std::vector<std::vector<uint32_t>> wholes = GroupCopies(merger, CopyOp::kY);
  std::ranges::sort(wholes, std::greater<>(),
                    [](const auto& copies) { return copies.back(); });
  for (std::vector<uint32_t>& copies : wholes) {
    std::erase_if(copies, [&](uint32_t copy) {
      return CoversStorage(merger.graph(),
                           merger.nodes()[copy].tensor(CopyOp::kY));
    });
    // The youngest part brings the whole's birth forward least.
    std::ranges::stable_sort(copies, std::greater<>(), [&](uint32_t copy) {
      return merger.LifeOf(copy, CopyOp::kX).begin;
    });
    merger.Try(Merge::kIntoDestination, copies);
  }
}

}  // namespace

Rewritten ElideConcats(Graph graph, int64_t alignment) {
  return MergeStorages(std::move(graph), alignment, MergePartsIntoWholes);
}

}  // namespace memplan

#include <limits>
#include <optional>
#include <vector>

#include "planner/hosts/tflite_micro/blocks.h"
#include "planner/hosts/tflite_micro/splice.h"
#include "planner/hosts/tflite_micro/tflite_micro.h"
#include "schema/error.h"

namespace memplan::tflite {
namespace {

// By tensor.
using Offsets = std::vector<int32_t>;

bool IsTheHosts(const HeadLayout& layout, const HostPlan& plan) {
  for (size_t i = 0; i < layout.blocks.size(); ++i) {
    if (plan.offsets[i] != layout.blocks[i].place.offset) return false;
  }
  return plan.arena_bytes[0] == layout.host_bytes;
}

Offsets Proposed(const Analysis& analysis, const HeadLayout& layout,
                 const HostPlan& plan) {
  // The host may keep the tensors of a block apart.
  std::optional<Head> host;
  if (IsTheHosts(layout, plan)) host = PlaceLikeHost(analysis.tensors);
  const std::vector<bool> online = EntriesOfVariables(analysis.model);
  Offsets offsets(analysis.tensors.size(), kOnline);
  for (size_t i = 0; i < layout.blocks.size(); ++i) {
    for (const TensorIndex tensor : layout.blocks[i].tensors) {
      if (online[tensor]) continue;
      offsets[tensor] = static_cast<int32_t>(host ? host->placed[tensor].offset
                                                  : plan.offsets[i]);
    }
  }
  return offsets;
}

int64_t RealHeadBytes(const Analysis& analysis, const Offsets& offsets) {
  return PlaceLikeHost(
             TensorRequests(analysis.model, analysis.timeline, offsets),
             analysis.scratch)
      .bytes;
}

llvm::Expected<Offsets> ChooseOffsets(const Analysis& analysis, Sharing sharing,
                                      const HostPlan& plan) {
  const HeadLayout layout = FormBlocks(analysis, sharing);
  const Offsets& before = analysis.plan.offsets;
  const bool kept = IsTheHosts(layout, plan);
  if (layout.untouchable || (kept && analysis.unknown_scratch)) return before;
  if (plan.arena_bytes[0] > std::numeric_limits<int32_t>::max()) {
    return BadInput(
        "the arena needs {0} bytes, and TFLite Micro's offsets end at 2 GiB",
        plan.arena_bytes[0]);
  }
  const Offsets after = Proposed(analysis, layout, plan);
  if (plan.at_any_size) return after;
  return RealHeadBytes(analysis, after) <= RealHeadBytes(analysis, before)
             ? after
             : before;
}

}  // namespace

llvm::Expected<std::string> WriteHostPlan(std::span<const std::byte> file,
                                          Sharing sharing,
                                          const HostPlan& plan) {
  MEMPLAN_ASSIGN_OR_RETURN(const Analysis analysis, Analyse(file));
  MEMPLAN_ASSIGN_OR_RETURN(const Offsets offsets,
                           ChooseOffsets(analysis, sharing, plan));
  MEMPLAN_ASSIGN_OR_RETURN(
      std::string written,
      WithOffsets(file, analysis.model, analysis.plan, offsets));
  // In a damaged file, the bytes that we change may serve a second purpose.
  auto again = ParseModel(std::as_bytes(std::span(written)));
  if (!again) {
    return WithContext("the model cannot take a plan", again.takeError());
  }
  if (ReadOfflinePlan(*again).offsets != offsets) {
    return BadInput("the model cannot take a plan: its tables overlap");
  }
  return written;
}

}  // namespace memplan::tflite

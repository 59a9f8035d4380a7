#include "planner/emit/tflite/writer.h"

#include <algorithm>
#include <limits>

#include "planner/emit/tflite/splice.h"
#include "planner/import/tflite/blocks.h"
#include "schema/error.h"

namespace memplan::tflite {
namespace {

// By tensor.
using Offsets = std::vector<int32_t>;

// Without a gain, the host's own: they need no tensors to share.
Offsets Proposed(const Analysis& analysis, const HeadLayout& layout,
                 const HostPlan& plan, bool gains) {
  const Head host = PlaceLikeHost(analysis.tensors);
  const std::vector<bool> online = EntriesOfVariables(analysis.model);
  Offsets offsets(analysis.tensors.size(), kOnline);
  for (size_t i = 0; i < layout.blocks.size(); ++i) {
    for (const TensorIndex tensor : layout.blocks[i].tensors) {
      if (online[tensor]) continue;
      offsets[tensor] = static_cast<int32_t>(
          gains ? plan.offsets[i] : host.placed[tensor].offset);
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
  const bool gains = plan.arena_bytes[0] < layout.host_bytes;
  if (layout.untouchable || (!gains && analysis.unknown_scratch)) return before;
  if (plan.arena_bytes[0] > std::numeric_limits<int32_t>::max()) {
    return BadInput(
        "the arena needs {0} bytes, and TFLite Micro's offsets end at 2 GiB",
        plan.arena_bytes[0]);
  }
  const Offsets after = Proposed(analysis, layout, plan, gains);
  return RealHeadBytes(analysis, after) <= RealHeadBytes(analysis, before)
             ? after
             : before;
}

}  // namespace
}  // namespace memplan::tflite

namespace memplan {

llvm::Expected<std::string> WriteTflite(std::span<const std::byte> file,
                                        Sharing sharing, const HostPlan& plan) {
  MEMPLAN_ASSIGN_OR_RETURN(const tflite::Analysis analysis,
                           tflite::Analyse(file));
  MEMPLAN_ASSIGN_OR_RETURN(const tflite::Offsets offsets,
                           tflite::ChooseOffsets(analysis, sharing, plan));
  MEMPLAN_ASSIGN_OR_RETURN(
      std::string written,
      tflite::WithOffsets(file, analysis.model, analysis.plan, offsets));
  // In a damaged file, the bytes that we change may serve a second purpose.
  auto again = tflite::ParseModel(std::as_bytes(std::span(written)));
  if (!again) {
    return WithContext("the model cannot take a plan", again.takeError());
  }
  if (tflite::ReadOfflinePlan(*again).offsets != offsets) {
    return BadInput("the model cannot take a plan: its tables overlap");
  }
  return written;
}

}  // namespace memplan

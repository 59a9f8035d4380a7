// The passes of a training step on one pipeline stage, in a schedule's order.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "planner/parallel/fsdp.h"

namespace memplan {

// Each is a copy of both passes' nodes.
inline constexpr int64_t kMaxMicrobatches = 4096;

enum class PipelineSchedule : uint8_t { k1F1B, kGPipe };

// The passes of one micro-batch. A step holds a copy of both for each.
struct Microbatch {
  // The arena's storages from this one on are a micro-batch's own, or
  // placeholders.
  StorageId first_storage{};
  std::vector<Node> forward;
  std::vector<Node> backward;
  std::vector<FsdpUnit> units;
  // By a parameter's placeholder.
  std::map<StorageId, StorageId> gradients;
  // The step's inputs, by the placeholders for one micro-batch's rows of them.
  std::map<StorageId, Tensor> rows;
  // What comes from, and goes to, the stages before and after.
  std::optional<Tensor> input;
  std::optional<Tensor> input_gradient;
  std::optional<Tensor> output;
  std::optional<Tensor> output_gradient;
};

struct PipelineOptions {
  PipelineSchedule schedule = PipelineSchedule::k1F1B;
  int64_t microbatches = 1;
  // Whether each pass gathers the units again.
  bool reshard = true;
  // Whether gradients are summed over ranks only after the last micro-batch.
  bool sync_last = false;
  // How many units are gathered ahead of the one in use.
  int64_t prefetch = 1;
  // For a graph that is sized and never run: whether to leave out the
  // micro-batches that would only repeat its peak.
  bool abridged = false;
};

// `units` are the micro-batch's, and have the step's gradients afterwards. If
// `repeats`, the steady part of 1F1B is a repeated stretch
// (planner/ir/repeats.h).
void WritePipeline(RankBuilder& build, const Microbatch& microbatch,
                   ShardedUnits& units, const PipelineOptions& options,
                   int64_t stage, bool repeats);

}  // namespace memplan

#include "profiler/report/training_advice.h"

#include <algorithm>
#include <functional>
#include <string>

#include "profiler/report/settings.h"
#include "profiler/report/text.h"
#include "schema/error.h"

namespace memplan {
namespace {

// Less than one part in this many of the total is not worth another layout.
constexpr int64_t kWorthwhileParts = 10;

// The activations at the peak.
struct PeakActivations {
  // What layers have made, and a later step waits for.
  int64_t saved_bytes = 0;
  // Of the head and the loss, which no checkpointing policy covers.
  int64_t logit_bytes = 0;
};

PeakActivations SortActivations(const Peak& peak) {
  PeakActivations sorted;
  for (const PeakBuffer& buffer : peak.buffers) {
    if (buffer.kind != MemoryKind::kActivations || !buffer.producer) continue;
    const std::string& module = buffer.producer->module;
    if (module == "lm_head" || module == "loss") {
      sorted.logit_bytes += buffer.bytes;
    } else if (module.starts_with("model.layers.") && buffer.idle_steps > 0) {
      sorted.saved_bytes += buffer.bytes;
    }
  }
  return sorted;
}

// What divides the tokens of a pass, and keeps those of a step.
std::string FewerTokensAtOnce(const Plan& plan) {
  return SettingCount(plan, "batch") > 1
             ? "trade --batch for --microbatches, or raise --tp or --cp"
             : "raise --tp or --cp";
}

std::string SaveLess(const Plan& plan) {
  const std::string policy = SettingText(plan, "checkpoint");
  if (policy == "none") {
    return "--checkpoint selective or full computes them again";
  }
  if (policy == "selective") return "--checkpoint full keeps fewer";
  if (SettingCount(plan, "tp") > 1 &&
      SettingText(plan, "sequence-parallel") != "true") {
    return "--sequence-parallel divides them over --tp";
  }
  return FewerTokensAtOnce(plan);
}

}  // namespace

std::vector<Advice> AdviseOnTraining(const Plan& plan, const RankSummary& rank,
                                     const Peak& peak) {
  if (SettingText(plan, "mode") != "train" || !rank.peak_split ||
      !rank.sharded) {
    return {};
  }
  std::vector<Advice> advice;
  const auto add = [&](const char* key, int64_t bytes, const char* subject,
                       const std::string& remedy) {
    if (bytes <= rank.total_bytes / kWorthwhileParts) return;
    advice.push_back(
        {key, bytes,
         Format("{0} take {1}; {2}.", subject, FormatBytes(bytes), remedy)});
  };
  const PeakSplit& split = *rank.peak_split;
  const PeakActivations activations = SortActivations(peak);
  const int64_t microbatches = SettingCount(plan, "microbatches");
  const int64_t stages = SettingCount(plan, "pp");
  if (SettingText(plan, "schedule") == "gpipe" && microbatches > stages) {
    add("schedule", activations.saved_bytes, "Micro-batches in flight",
        Format("--schedule 1f1b holds at most {0:N} of the {1:N}", stages,
               microbatches));
  }
  add("checkpoint", activations.saved_bytes, "Activations saved for backward",
      SaveLess(plan));
  add("logits", activations.logit_bytes, "The logits and the loss",
      FewerTokensAtOnce(plan));

  const int64_t own_gradients =
      std::min(split.gradients, rank.sharded->gradients);
  add("fsdp", rank.state_bytes + own_gradients,
      own_gradients > 0 ? "Master parameters, gradients and moments"
                        : "Master parameters and moments",
      SettingCount(plan, "dp") > 1
          ? "--dp copies them, so give its ranks to --fsdp"
          : "a larger --fsdp divides them");
  if (SettingText(plan, "reshard") == "off") {
    add("reshard", split.parameters - rank.sharded->parameters,
        "Whole parameters", "--reshard on keeps only a few layers'");
  }
  if (SettingText(plan, "grad-sync") == "last" && microbatches > 1) {
    add("grad_sync", split.gradients - own_gradients, "Whole gradients",
        "--grad-sync every keeps only their shards");
  }
  std::ranges::stable_sort(advice, std::greater<>(), &Advice::bytes);
  return advice;
}

}  // namespace memplan

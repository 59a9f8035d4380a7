#include "profiler/report/inspection.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "profiler/report/columns.h"
#include "profiler/report/host_text.h"
#include "profiler/report/settings.h"
#include "profiler/report/text.h"
#include "schema/hosts.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

constexpr int kAdvisedNameColumns = 32;

int64_t Float32WeightBytes(const Program& program) {
  std::vector<bool> counted(program.buffers.size());
  int64_t bytes = 0;
  for (const fb::View& view : program.views) {
    const fb::Buffer& buffer = program.buffers[view.buffer()];
    if (buffer.space() == Space::kWeight && view.dtype() == DType::kF32 &&
        !counted[view.buffer()]) {
      counted[view.buffer()] = true;
      // Weights may overlap in their file.
      bytes = std::min(bytes + buffer.size(), program.table->weight_bytes());
    }
  }
  return bytes;
}

class Adviser {
 public:
  Adviser(const Plan& plan, const Inspection& inspection)
      : options_(*plan.root().options()),
        program_(plan.ProgramOfRank(inspection.rank.rank)),
        from_config_(IsFromConfig(plan)),
        apply_command_(ApplyCommandOf(plan)),
        inspection_(inspection),
        rank_(inspection.rank),
        live_bytes_(inspection.peak.peak.bytes),
        advice_(AdviseOnSettings(plan, rank_, inspection.peak)) {}

  std::vector<Advice> Advise() {
    OnRewrites();
    OnHost();
    OnPlacement();
    OnResidents();
    OnState();
    // A model that we built has no source for its user to change.
    if (!from_config_) OnBuffers();
    OnInputs();
    std::ranges::stable_sort(advice_, std::greater<>(), &Advice::bytes);
    return std::move(advice_);
  }

 private:
  void Add(const char* key, int64_t bytes, std::string text) {
    if (bytes > 0) advice_.push_back({key, bytes, std::move(text)});
  }

  bool IsOurModel() const {
    return options_.host() == fb::Host::kMemplan && !program_.is_buffer_list();
  }

  void OnRewrites() {
    if (rank_.smallest_bytes) {
      Add("arena_budget", rank_.lower_bound_bytes - *rank_.smallest_bytes,
          DescribeSmallest(rank_));
    } else if (options_.as_given() && IsOurModel()) {
      Add("rewrites", live_bytes_,
          "Leave out --as-given, so that rewrites can lower the peak.");
    }
  }

  void OnHost() {
    const char* const memory = TraitsOf(options_.host()).memory;
    const int64_t bytes = rank_.NeedBytes(HostFigure::kAsItIs);
    const int64_t saved = bytes - rank_.NeedBytes(HostFigure::kApplied);
    Add("apply", saved,
        Format("{0} would save {1} of the {2}'s {3}.", apply_command_,
               FormatBytes(saved), memory, FormatBytes(bytes)));
    if (!rank_.tensor_arena_bytes) return;
    if (!options_.arena_budget() && !options_.smallest() &&
        live_bytes_ > bytes / 2) {
      Add("rewrite", live_bytes_,
          Format(
              "Activations are {0} of the {1}. `memplan apply "
              "--arena-budget min` rewrites the model to hold fewer at once.",
              FormatPercent(std::min(live_bytes_, bytes), bytes), memory));
    }
    const int64_t own_bytes =
        bytes - std::max(rank_.host_bytes.value_or(0), rank_.arena_bytes) -
        rank_.state_bytes;
    if (own_bytes > bytes / 4) {
      Add("runtime", own_bytes,
          Format(
              "The host's own data is {0} of the {1}. With --runtime memplan, "
              "tables and multipliers stay in flash.",
              FormatPercent(own_bytes, bytes), memory));
    }
  }

  void OnPlacement() {
    const int64_t slack = rank_.arena_bytes - rank_.floor_bytes;
    if (slack < rank_.arena_bytes / 100) return;
    const char* remedy = "A longer search, with --time-limit,";
    if (options_.algorithm() != fb::Algorithm::kAuto) {
      remedy = "--algorithm auto";
    } else if (rank_.ending == fb::Ending::kAnswered) {
      // The search stopped because it had met its limit.
      if (!options_.arena_budget() && !options_.capacity()) return;
      remedy = "A lower limit";
    }
    Add("placement", slack,
        Format("{0} could close up to {1} of gaps in the arena.", remedy,
               FormatBytes(slack)));
  }

  // Rewrites and placement do nothing for these.
  void OnResidents() {
    if (!options_.weights_in_rom() &&
        rank_.weight_bytes > rank_.total_bytes / 2) {
      const int64_t wide = Float32WeightBytes(program_);
      const bool halves = wide > rank_.weight_bytes / 2;
      const char* remedy =
          IsOurModel() ? "quantise them, or shard them over more ranks."
                       : "if they stay in flash, pass --weights-in rom.";
      if (from_config_) {
        remedy = rank_.balanced_arena_bytes
                     ? "narrow them with --weight-dtype, or shard them with "
                       "--ep, --tp or --pp."
                     : "narrow them with --weight-dtype, or shard them with "
                       "--tp or --pp.";
      }
      Add("weights", halves ? wide / 2 : rank_.weight_bytes,
          Format("Weights are {0} of the total; {1}",
                 FormatPercent(rank_.weight_bytes, rank_.total_bytes),
                 halves ? Format("16 bits for float32 would save {0}.",
                                 FormatBytes(wide / 2))
                        : remedy));
    }
  }

  void OnState() {
    if (rank_.cache_bytes > rank_.total_bytes / 4) {
      // Every tensor-parallel rank has all of a latent cache.
      const bool latent =
          std::ranges::any_of(inspection_.state, [](const StateGroup& group) {
            return group.name.find("latent_cache") != std::string::npos;
          });
      Add("cache", rank_.cache_bytes,
          Format("Caches are {0} of the total; narrow them with --kv-dtype, "
                 "lower --batch, --lanes or --seq, or {1}.",
                 FormatPercent(rank_.cache_bytes, rank_.total_bytes),
                 latent ? "divide them with --dp, --pp or --cp"
                        : "raise --tp or --pp"));
    } else if (rank_.state_bytes > rank_.total_bytes / 4 && !from_config_) {
      Add("state", rank_.state_bytes,
          Format("State is {0} of the total. If it is a cache, export a "
                 "shorter or narrower one.",
                 FormatPercent(rank_.state_bytes, rank_.total_bytes)));
    }
  }

  static std::string NameGroup(const PeakBuffer& buffer,
                               const BufferGroup& group) {
    const std::string name = ClipEnd(buffer.name, kAdvisedNameColumns);
    return group.count == 1
               ? name
               : Format("{0} and {1:N} like it", name, group.count - 1);
  }

  static std::string NameUse(const StepInfo& info) {
    return ShortOperator(info.op) + (info.source.empty()
                                         ? Format(" at step {0}", info.step)
                                         : " at " + info.source);
  }

  // The largest buffers that wait for a late use, and the largest of all.
  void OnBuffers() {
    const std::vector<BufferGroup>& groups = inspection_.alike;
    for (const BufferGroup& group : groups) {
      if (group.bytes < live_bytes_ / 10) break;
      const PeakBuffer& buffer = inspection_.peak.buffers[group.first];
      if (!buffer.next_use ||
          4 * buffer.idle_steps < buffer.end - buffer.begin) {
        continue;
      }
      Add("idle", group.bytes,
          Format("{0} ({1}) wait{2} {3} for {4}. Move that use earlier{5}.",
                 NameGroup(buffer, group), FormatBytes(group.bytes),
                 group.count == 1 ? "s" : " about",
                 FormatCount(buffer.idle_steps, "step"),
                 NameUse(*buffer.next_use),
                 buffer.producer ? ", or compute the value again there" : ""));
      if (&group == &groups.front()) return;
      break;
    }
    if (groups.empty() || groups[0].bytes < live_bytes_ / 4) return;
    const PeakBuffer& buffer = inspection_.peak.buffers[groups[0].first];
    if (!buffer.producer) return;
    int64_t bytes = groups[0].bytes;
    if (inspection_.local_peaks.size() > 1) {
      bytes =
          std::min(bytes, live_bytes_ - inspection_.local_peaks[1].level.bytes);
    }
    Add("largest", bytes,
        Format("{0} {1} {2} of the peak; shrink {3}.",
               NameGroup(buffer, groups[0]),
               groups[0].count == 1 ? "is" : "are",
               FormatPercent(groups[0].bytes, live_bytes_),
               buffer.producer->source.empty()
                   ? "the result of " + NameUse(*buffer.producer)
                   : "what " + buffer.producer->source + " makes"));
  }

  void OnInputs() {
    int64_t bytes = 0;
    for (const PeakBuffer& buffer : inspection_.peak.buffers) {
      if (buffer.role == CallerRole::kKeptInput) bytes += buffer.bytes;
    }
    if (!IsOurModel() || bytes < live_bytes_ / 10) return;
    Add("inputs", bytes,
        Format("--input-policy external would leave {0} of preserved inputs in "
               "the caller's memory.",
               FormatBytes(bytes)));
  }

  const fb::Options& options_;
  Program program_;
  bool from_config_;
  std::string apply_command_;
  const Inspection& inspection_;
  const RankSummary& rank_;
  int64_t live_bytes_;
  std::vector<Advice> advice_;
};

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

Inspection InspectRank(const Plan& plan, const RankSummary& rank) {
  Inspection inspection{rank, ExplainPeak(plan, rank.rank)};
  const Peak& peak = inspection.peak;
  inspection.kinds = RollUpKinds(plan, rank.rank, peak);
  inspection.state = GroupState(plan, rank.rank);
  inspection.modules = RollUpModules(plan, rank.rank, peak);
  inspection.lines = GroupByLine(peak);
  inspection.operators = GroupByOperator(peak);
  inspection.alike = GroupAlike(peak);
  inspection.local_peaks = FindLocalPeaks(plan, rank.rank, peak);
  inspection.advice = Adviser(plan, inspection).Advise();
  return inspection;
}

std::vector<Advice> AdviseOnSettings(const Plan& plan, const RankSummary& rank,
                                     const Peak& peak) {
  std::vector<Advice> advice;
  const auto add = [&](const char* key, int64_t bytes, const char* subject,
                       const std::string& remedy) {
    if (bytes <= rank.total_bytes / kWorthwhileParts) return;
    advice.push_back(
        {key, bytes,
         Format("{0} take {1}; {2}.", subject, FormatBytes(bytes), remedy)});
  };
  if (SettingText(plan, "mode") == "decode" &&
      SettingCount(plan, "prefill-chunk") > 1) {
    add("prefill_chunk", rank.arena_bytes, "Prefill's activations",
        "a smaller --prefill-chunk shrinks them, for more calls");
  }
  if (SettingText(plan, "mode") != "train" || !rank.peak_split ||
      !rank.sharded) {
    return advice;
  }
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

#include "planner/driver/tensor_arena_fit.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "planner/driver/host_input.h"
#include "planner/driver/host_needs.h"
#include "planner/driver/layout.h"
#include "schema/hosts.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// For all the layouts of a file that may be written, and of each model that a
// rewrite considers.
constexpr int64_t kFileWork = kDefaultWork / 4;
constexpr int64_t kCandidateWork = kDefaultWork / 32;

// A model's file, and what its host needs for it.
struct FileVersion {
  // Holds the bytes, unless they are the caller's.
  std::optional<std::string> written;
  std::span<const std::byte> given;
  // By target.
  std::vector<int64_t> needs;
  // Those that cannot run it.
  std::vector<fb::Target> refusing;
  size_t refusals = 0;
  bool has_unknowns = false;

  std::span<const std::byte> bytes() const { return NewOrOld(written, given); }
  int64_t largest() const { return std::ranges::max(needs); }
  std::pair<int64_t, int64_t> rank() const {
    return {largest(), std::reduce(needs.begin(), needs.end())};
  }
  bool Within(std::span<const int64_t> ceilings) const {
    return std::ranges::equal(needs, ceilings, std::less_equal());
  }
};

PlanOptions WithoutLimits(PlanOptions options) {
  options.arena_budget = options.capacity = std::nullopt;
  return options;
}

class ArenaFitter {
 public:
  ArenaFitter(const InputFormat& format, const PlanOptions& options,
              int64_t alignment)
      : format_(format),
        options_(options),
        alignment_(alignment),
        targets_(HostTargets(format, options)),
        unlimited_(WithoutLimits(options)),
        search_(unlimited_, 1) {}

  llvm::Expected<FittedFile> Fit(std::span<const std::byte> file,
                                 bool at_any_size) {
    MEMPLAN_ASSIGN_OR_RETURN(FileVersion best, Count({.given = file}));
    ceilings_ = best.needs;
    MEMPLAN_RETURN_IF_ERROR(Replan(best, ceilings_, kFileWork, at_any_size));
    // A repair may have needed more.
    for (size_t i = 0; i < ceilings_.size(); ++i) {
      ceilings_[i] = std::max(ceilings_[i], best.needs[i]);
    }
    if (best.refusing.size() == targets_.size() ||
        format_.host->rewrite == nullptr) {
      return FittedFile{std::move(best.written)};
    }
    LeaveOutRefusing(best);
    const std::optional<int64_t> room = RoomFor(best);
    if (!options_.smallest &&
        !(options_.arena_budget && best.largest() > *room)) {
      return FittedFile{std::move(best.written)};
    }

    if (options_.as_given) {
      return FittedFile{std::move(best.written),
                        {.held_by = "--as-given forbids rewriting the model"}};
    }

    const auto measure = [&](std::span<const std::byte> candidate)
        -> llvm::Expected<std::optional<int64_t>> {
      MEMPLAN_ASSIGN_OR_RETURN(const auto version, PlanCandidate(candidate));
      if (!version) return std::nullopt;
      // A file in RAM takes its own growth out of the room.
      return version->largest() + (room ? *room - *RoomFor(*version) : 0);
    };
    MEMPLAN_ASSIGN_OR_RETURN(
        RewrittenModel rewritten,
        format_.host->rewrite(file, {options_.smallest ? std::nullopt : room,
                                     targets_, SharingOf(options_), measure}));
    std::string model = std::exchange(rewritten.file, {});
    std::optional<FileVersion> chosen;
    if (!model.empty()) {
      MEMPLAN_ASSIGN_OR_RETURN(chosen,
                               PlanCandidate(std::as_bytes(std::span(model))));
    }
    if (chosen) {
      // As a second `apply` would, which then finds nothing to change.
      const std::vector<int64_t> measured = chosen->needs;
      MEMPLAN_RETURN_IF_ERROR(Replan(*chosen, measured, kFileWork, false));
    }
    if (!chosen || chosen->largest() >= best.largest()) {
      return FittedFile{std::move(best.written),
                        {.held_by = std::move(rewritten.held_by)}};
    }
    return FittedFile{std::move(chosen->written).value_or(std::move(model)),
                      std::move(rewritten)};
  }

 private:
  // The model is rewritten for the targets that can run it.
  void LeaveOutRefusing(FileVersion& version) {
    for (const fb::Target target : version.refusing) {
      const auto at = std::ranges::find(targets_, target) - targets_.begin();
      targets_.erase(targets_.begin() + at);
      ceilings_.erase(ceilings_.begin() + at);
      version.needs.erase(version.needs.begin() + at);
    }
  }

  llvm::Expected<FileVersion> Count(FileVersion version) const {
    const std::array files = {version.bytes()};
    for (const fb::Target target : targets_) {
      MEMPLAN_ASSIGN_OR_RETURN(const fb::HostNeedT need,
                               format_.host->need(files, target));
      if (!need.refusals.empty()) version.refusing.push_back(target);
      version.needs.push_back(need.bytes);
      version.refusals += need.refusals.size();
      version.has_unknowns |= !need.unknowns.empty();
    }
    return version;
  }

  // The most that the host may need for every verdict to be yes.
  std::optional<int64_t> RoomFor(const FileVersion& version) const {
    PlanOptions limits = options_;
    if (limits.arena_budget && version.has_unknowns) {
      *limits.arena_budget -= limits.reserve;
    }
    return ArenaRoom({.weight_bytes = std::ssize(version.bytes())}, limits);
  }

  // Gives `version` new offsets if they serve better.
  llvm::Error Replan(FileVersion& version, std::span<const int64_t> ceilings,
                     int64_t work, bool at_any_size) {
    const auto place =
        [&](const Problem& problem,
            int64_t divisor) -> llvm::Expected<std::vector<int64_t>> {
      MEMPLAN_ASSIGN_OR_RETURN(
          ArenaLayout layout,
          search_.PlaceWithin({problem}, work / divisor, work == kFileWork));
      return std::move(layout.placement.offsets);
    };
    ReplanGoal goal{.sharing = SharingOf(options_),
                    .alignment = alignment_,
                    .at_any_size = at_any_size,
                    .place = place};
    for (size_t i = 0; i < targets_.size(); ++i) {
      goal.targets.push_back({targets_[i], version.needs[i], ceilings[i]});
    }
    MEMPLAN_ASSIGN_OR_RETURN(std::optional<std::string> written,
                             format_.host->replan(version.bytes(), goal));
    if (!written) return llvm::Error::success();
    MEMPLAN_ASSIGN_OR_RETURN(FileVersion next, Count({std::move(written)}));
    // Smaller tensors gain nothing where loading the model takes more.
    const bool gains =
        next.refusals <= version.refusals && next.Within(ceilings) &&
        (!version.Within(ceilings) || next.rank() < version.rank());
    if (gains || at_any_size || next.refusals < version.refusals) {
      version = std::move(next);
    }
    return llvm::Error::success();
  }

  // The same for the same file. Nothing if it must not be chosen.
  llvm::Expected<std::optional<FileVersion>> PlanCandidate(
      std::span<const std::byte> file) {
    MEMPLAN_ASSIGN_OR_RETURN(FileVersion version, Count({.given = file}));
    const bool needs_offsets =
        options_.algorithm == Algorithm::kNone ||
        alignment_ > TraitsOf(format_.host->id).tensor_arena_alignment;
    MEMPLAN_RETURN_IF_ERROR(
        Replan(version, ceilings_, kCandidateWork, needs_offsets));
    if (version.refusals > 0 || !version.Within(ceilings_)) return std::nullopt;
    return version;
  }

  const InputFormat& format_;
  const PlanOptions& options_;
  int64_t alignment_;
  std::vector<fb::Target> targets_;
  // By target: the most that the host may need.
  std::vector<int64_t> ceilings_;
  // The limits are on the whole need, and so no guide to a search for offsets.
  PlanOptions unlimited_;
  LayoutSearch search_;
};

}  // namespace

llvm::Expected<FittedFile> FitTensorArena(const InputFormat& format,
                                          std::span<const std::byte> file,
                                          const PlanOptions& options,
                                          int64_t alignment, bool at_any_size) {
  return ArenaFitter(format, options, alignment).Fit(file, at_any_size);
}

}  // namespace memplan

#include "planner/hosts/tflite_micro/rewrite/rewrite.h"

#include <algorithm>
#include <deque>
#include <set>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/hosts/tflite_micro/cmsis_nn.h"
#include "planner/hosts/tflite_micro/rewrite/fold_pads.h"
#include "planner/hosts/tflite_micro/rewrite/fold_reshapes.h"
#include "planner/hosts/tflite_micro/rewrite/order.h"
#include "planner/hosts/tflite_micro/rewrite/rewritable.h"
#include "planner/hosts/tflite_micro/rewrite/subsample.h"
#include "planner/hosts/tflite_micro/rewrite/tilings.h"
#include "schema/support/error.h"

namespace memplan::tflite {
namespace {

// Of the model's arithmetic: what `min` may add, and what a size may.
constexpr double kMostRatioForSmallest = 0.1;
constexpr double kMostRatioForBudget = 1;
// What one more operator is worth, as such a share.
constexpr double kOperatorRatio = 0.001;
// Estimates leave out placement and set-up, so several files are measured.
constexpr size_t kMeasuredForSmallest = 6;
constexpr size_t kMeasuredForBudget = 8;

// Each removes operators, and so always gains.
constexpr std::pair<std::optional<Draft> (*)(const Model&), const char*>
    kFolds[] = {
        {KeepSequencesAsImages,
         "Reshapes between 1-D convolutions are removed"},
        {FoldPads, "Pads are folded into convolutions"},
        {FoldReshapes, "Reshapes are folded into fully connected layers"}};

std::span<const std::byte> BytesOf(const std::string& file) {
  return std::as_bytes(std::span(file));
}

// The model in one order, before any stripes. It must not move.
struct Variant {
  // Empty if it is the user's file.
  std::string own_file;
  std::span<const std::byte> file;
  std::vector<std::string> changes;
  Model model;
  Survey survey;
  std::optional<TilingSearch> search;
};

struct Candidate {
  Variant* variant = nullptr;
  Tiling tiling;
  double ratio = 0;

  int64_t estimate_bytes() const {
    return tiling.estimate_bytes() + variant->survey.tail_bytes;
  }
  // How much it changes the model.
  std::pair<double, size_t> change() const {
    const int64_t operators =
        std::ssize(variant->survey.facts) + tiling.toll.operators;
    return {ratio + kOperatorRatio * static_cast<double>(operators),
            variant->changes.size()};
  }
};

struct Measured {
  const Candidate* candidate = nullptr;
  std::string file;
  int64_t bytes = 0;
};

std::set<std::string> OperatorNames(const Model& model) {
  std::set<std::string> names;
  for (const SubgraphInfo& subgraph : model.subgraphs) {
    for (const OperatorInfo& op : subgraph.operators) names.insert(op.name);
  }
  return names;
}

class Rewriter {
 public:
  Rewriter(const RewriteGoal& goal, double most_ratio)
      : goal_(goal), most_ratio_(most_ratio) {}

  // Of the smallest file that Run has measured, if any.
  std::optional<int64_t> least_bytes() const { return least_bytes_; }

  llvm::Expected<RewrittenModel> Run(std::span<const std::byte> file) {
    Variant& given = variants_.emplace_back(Variant{.file = file});
    MEMPLAN_ASSIGN_OR_RETURN(given.model, ParseModel(file));
    if (const auto why = WhyNotRewritable(file, given.model)) {
      return RewrittenModel{.held_by = "It cannot be rewritten: " + *why};
    }
    MEMPLAN_RETURN_IF_ERROR(AddVariants());
    MEMPLAN_ASSIGN_OR_RETURN(std::optional<Measured> best, Smallest());
    if (!best) return RewrittenModel{.held_by = "No rewrite gains anything"};
    least_bytes_ = best->bytes;
    const Candidate& smallest = *best->candidate;
    if (goal_.budget_bytes && best->bytes <= *goal_.budget_bytes) {
      MEMPLAN_ASSIGN_OR_RETURN(best, LeastChanged(std::move(*best)));
    }
    MEMPLAN_ASSIGN_OR_RETURN(RewrittenModel result, Finish(std::move(*best)));
    result.held_by = smallest.variant->search->Obstacle(smallest.tiling);
    return result;
  }

 private:
  llvm::Expected<Variant*> Derive(const Variant& from, const Draft& draft,
                                  std::string change) {
    Variant& variant = variants_.emplace_back(Variant{.changes = from.changes});
    variant.changes.push_back(std::move(change));
    MEMPLAN_ASSIGN_OR_RETURN(variant.own_file,
                             WriteDraft(from.file, from.model, draft));
    variant.file = BytesOf(variant.own_file);
    MEMPLAN_ASSIGN_OR_RETURN(variant.model, ParseModel(variant.file));
    return &variant;
  }

  llvm::Error Search(Variant& variant) {
    MEMPLAN_ASSIGN_OR_RETURN(variant.survey,
                             SurveyModel(variant.model, goal_.targets,
                                         goal_.sharing == Sharing::kInPlace));
    variant.search.emplace(variant.survey, most_ratio_);
    for (Tiling& tiling : variant.search->Run()) {
      const double ratio = std::max(tiling.toll.multiply_adds, 0.0) /
                           std::max(variant.survey.multiply_adds, 1.0);
      candidates_.push_back({&variant, std::move(tiling), ratio});
    }
    return llvm::Error::success();
  }

  llvm::Error SearchEachOrder(Variant& base) {
    MEMPLAN_RETURN_IF_ERROR(Search(base));
    for (const Draft& order : OtherOrders(base.model)) {
      MEMPLAN_ASSIGN_OR_RETURN(Variant * other,
                               Derive(base, order, "Operators are reordered"));
      // Only this fault depends on the order.
      const auto halts = [](const Variant& variant) {
        return FindCmsisNnFaults(variant.model)
            .contains(CmsisNnFault::kAssertion);
      };
      if (llvm::any_of(goal_.targets, UsesCmsisNn) && halts(*other) &&
          !halts(base)) {
        continue;
      }
      MEMPLAN_RETURN_IF_ERROR(Search(*other));
    }
    return llvm::Error::success();
  }

  llvm::Error AddVariants() {
    Variant* base = &variants_.front();
    for (const auto& [fold, change] : kFolds) {
      if (const std::optional<Draft> folded = fold(base->model)) {
        MEMPLAN_ASSIGN_OR_RETURN(base, Derive(*base, *folded, change));
      }
    }
    MEMPLAN_RETURN_IF_ERROR(SearchEachOrder(*base));
    if (const std::optional<Draft> draft = SubsampleFirst(base->model)) {
      MEMPLAN_ASSIGN_OR_RETURN(
          base, Derive(*base, *draft,
                       "Pools pick the pixels for strided 1x1 convolutions"));
      MEMPLAN_RETURN_IF_ERROR(SearchEachOrder(*base));
    }
    // Many limits give the same tiling.
    const auto key = [](const Candidate& candidate) {
      return std::pair(candidate.estimate_bytes(), candidate.change());
    };
    std::ranges::stable_sort(candidates_, {}, key);
    candidates_.erase(std::ranges::unique(candidates_, {}, key).begin(),
                      candidates_.end());
    return llvm::Error::success();
  }

  // Nothing if it must not be chosen.
  llvm::Expected<std::optional<Measured>> Measure(const Candidate& candidate) {
    const Variant& variant = *candidate.variant;
    const Draft draft = variant.search->DraftFor(candidate.tiling);
    MEMPLAN_ASSIGN_OR_RETURN(std::string file,
                             WriteDraft(variant.file, variant.model, draft));
    MEMPLAN_ASSIGN_OR_RETURN(const Model model, ParseModel(BytesOf(file)));
    if (RatioOf(model) > most_ratio_) return std::nullopt;
    MEMPLAN_ASSIGN_OR_RETURN(const std::optional<int64_t> bytes,
                             goal_.measure(BytesOf(file)));
    if (!bytes) return std::nullopt;
    return Measured{&candidate, std::move(file), *bytes};
  }

  double RatioOf(const Model& model) const {
    const double given = CountMultiplyAdds(variants_.front().model);
    return std::max(CountMultiplyAdds(model) - given, 0.0) /
           std::max(given, 1.0);
  }

  llvm::Expected<std::optional<Measured>> Smallest() {
    std::optional<Measured> best;
    for (size_t i = 0; i < candidates_.size(); ++i) {
      if (i >= (best ? 1 : 4) * kMeasuredForSmallest) break;
      MEMPLAN_ASSIGN_OR_RETURN(std::optional<Measured> measured,
                               Measure(candidates_[i]));
      if (measured && (!best || measured->bytes < best->bytes)) {
        best = std::move(measured);
      }
    }
    return best;
  }

  // Of those that meet the budget, as `fitting` does.
  llvm::Expected<Measured> LeastChanged(Measured fitting) {
    const int64_t budget_bytes = goal_.budget_bytes.value();
    std::vector<const Candidate*> lesser;
    for (const Candidate& candidate : candidates_) {
      if (candidate.change() < fitting.candidate->change()) {
        lesser.push_back(&candidate);
      }
    }
    std::ranges::stable_sort(lesser, {}, &Candidate::change);
    int64_t beyond_estimate_bytes =
        fitting.bytes - fitting.candidate->estimate_bytes();
    size_t tried = 0;
    for (const Candidate* candidate : lesser) {
      if (candidate->estimate_bytes() + beyond_estimate_bytes > budget_bytes) {
        continue;
      }
      if (tried++ == kMeasuredForBudget) break;
      MEMPLAN_ASSIGN_OR_RETURN(std::optional<Measured> measured,
                               Measure(*candidate));
      if (!measured) continue;
      if (measured->bytes <= budget_bytes) return std::move(*measured);
      beyond_estimate_bytes = measured->bytes - candidate->estimate_bytes();
    }
    return fitting;
  }

  llvm::Expected<RewrittenModel> Finish(Measured chosen) const {
    const Variant& variant = *chosen.candidate->variant;
    MEMPLAN_ASSIGN_OR_RETURN(const Model model,
                             ParseModel(BytesOf(chosen.file)));
    RewrittenModel result{.extra_flops_ratio = RatioOf(model),
                          .changes = variant.changes};
    llvm::append_range(result.changes,
                       variant.search->Describe(chosen.candidate->tiling));
    std::ranges::set_difference(OperatorNames(model),
                                OperatorNames(variants_.front().model),
                                std::back_inserter(result.new_operators));
    if (!result.changes.empty()) result.file = std::move(chosen.file);
    return result;
  }

  const RewriteGoal& goal_;
  double most_ratio_;
  std::optional<int64_t> least_bytes_;
  // The first is the user's.
  std::deque<Variant> variants_;
  // The smallest estimate first.
  std::vector<Candidate> candidates_;
};

}  // namespace

llvm::Expected<RewrittenModel> RewriteModel(std::span<const std::byte> file,
                                            const RewriteGoal& goal) {
  // A search that allows more arithmetic is coarser, and may miss a size that
  // `min` reaches. So it comes second.
  Rewriter thrifty(goal, kMostRatioForSmallest);
  MEMPLAN_ASSIGN_OR_RETURN(RewrittenModel first, thrifty.Run(file));
  const std::optional<int64_t> least_bytes = thrifty.least_bytes();
  if (!goal.budget_bytes || !least_bytes || least_bytes <= goal.budget_bytes) {
    return first;
  }
  Rewriter lavish(goal, kMostRatioForBudget);
  MEMPLAN_ASSIGN_OR_RETURN(RewrittenModel second, lavish.Run(file));
  return lavish.least_bytes().value_or(*least_bytes) < *least_bytes
             ? std::move(second)
             : std::move(first);
}

}  // namespace memplan::tflite

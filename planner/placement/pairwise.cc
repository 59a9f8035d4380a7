#include "planner/placement/pairwise.h"

#include <utility>

namespace memplan {

PairwiseSearch::PairwiseSearch(const Problem& problem, int64_t capacity_bytes)
    : problem_(problem), capacity_bytes_(capacity_bytes) {
  const std::vector<Buffer>& buffers = problem.buffers;
  for (uint32_t a = 0; a < buffers.size(); ++a) {
    offsets_.push_back(buffers[a].pinned_offset.value_or(0));
    for (uint32_t b = 0; b < a; ++b) {
      ForEachPiece(buffers[a], [&](const Piece& p) {
        ForEachPiece(buffers[b], [&](const Piece& q) {
          ++work_;
          if (!p.live.Overlaps(q.live)) return;
          pairs_.push_back({{b, a, q.high - p.low}, {a, b, p.high - q.low}});
        });
      });
    }
  }
  for (const auto& [a, b] : problem.conflicts) {
    pairs_.push_back(
        {{a, b, buffers[a].size_bytes}, {b, a, buffers[b].size_bytes}});
  }
}

bool PairwiseSearch::Holds(const Order& order) const {
  return offsets_[order.upper] >= offsets_[order.lower] + order.bytes;
}

// One pass over the orders. True if an offset rose.
bool PairwiseSearch::Raise(bool aligned) {
  bool rose = false;
  for (const Choice& choice : path_) {
    if (Holds(choice.order)) continue;
    const auto [lower, upper, bytes] = choice.order;
    const int64_t alignment = aligned ? problem_.buffers[upper].alignment : 1;
    offsets_[upper] = AlignUp(offsets_[lower] + bytes, alignment);
    rose = true;
    // Which also keeps sums from overflowing.
    if (offsets_[upper] > capacity_bytes_) break;
  }
  work_ += 2 * std::ssize(path_);
  return rose;
}

bool PairwiseSearch::Feasible() {
  work_ += 2 * std::ssize(offsets_);
  for (size_t i = 0; i < offsets_.size(); ++i) {
    const Buffer& buffer = problem_.buffers[i];
    if (offsets_[i] + buffer.size_bytes > capacity_bytes_ ||
        offsets_[i] != buffer.pinned_offset.value_or(offsets_[i])) {
      return false;
    }
  }
  return true;
}

// Also true if the offsets pass their limits first. Without this, a cycle would
// climb to the capacity in small steps.
bool PairwiseSearch::HasCycle() {
  const std::vector<int64_t> before = offsets_;
  for (size_t pass = 0; Raise(/*aligned=*/false); ++pass) {
    if (pass == offsets_.size() || !Feasible()) return true;
  }
  offsets_ = before;
  return false;
}

bool PairwiseSearch::Backtrack() {
  while (!path_.empty() && !path_.back().alternative) path_.pop_back();
  if (path_.empty()) return false;
  Choice& choice = path_.back();
  choice.order = *std::exchange(choice.alternative, std::nullopt);
  offsets_ = choice.offsets_before;
  new_order_ = true;
  return true;
}

Answer PairwiseSearch::Continue(int64_t work_limit) {
  while (work_ < work_limit) {
    work_ += 20;
    if (!Feasible() || (std::exchange(new_order_, false) && HasCycle())) {
      if (!Backtrack()) return Answer::kImpossible;
      continue;
    }
    if (Raise(/*aligned=*/true)) continue;
    // The collision whose cheaper remedy reaches highest fails soonest.
    const auto top = [&](const Order& order) {
      return offsets_[order.lower] + order.bytes +
             problem_.buffers[order.upper].size_bytes;
    };
    std::optional<Pair> worst;
    for (Pair pair : pairs_) {
      if (Holds(pair.one) || Holds(pair.other)) continue;
      if (top(pair.other) < top(pair.one)) std::swap(pair.one, pair.other);
      if (!worst || top(pair.one) > top(worst->one)) worst = pair;
    }
    work_ += 4 * std::ssize(pairs_);
    if (!worst) return Answer::kFits;
    path_.push_back({worst->one, worst->other, offsets_});
    new_order_ = true;
  }
  return Answer::kOpen;
}

}  // namespace memplan

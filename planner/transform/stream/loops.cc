#include "planner/transform/stream/loops.h"

#include "llvm/ADT/STLExtras.h"
#include "schema/limits.h"
#include "schema/rewrites.h"

namespace memplan::stream {
namespace {

// Bounds the search.
constexpr size_t kLongestBody = 1024;
// A loop's markers, and what it carries, take about as much as so many nodes.
constexpr size_t kLoopNodes = 3;

// A phrase, as far as loops care.
struct Outline {
  // Phrases of one kind differ only in their offsets.
  size_t kind = 0;
  Dims offsets;
  // Views that moved apart could not be shown not to overlap. These index the
  // offsets of those that one node has of one storage.
  llvm::SmallVector<std::pair<size_t, size_t>, 2> tied;
  // In the phrases before it.
  size_t nodes_before = 0;
};

// One more than there are phrases.
std::vector<Outline> OutlinesOf(const std::vector<Phrase>& phrases) {
  std::map<std::vector<int64_t>, size_t> kinds;
  std::vector<Outline> outlines(1);
  for (const Phrase& phrase : phrases) {
    Outline& outline = outlines.back();
    std::vector<int64_t> key;
    for (const Node& node : phrase) {
      key.insert(key.end(),
                 {Index(node.origin), static_cast<int64_t>(node.op)});
      llvm::append_range(key, node.attributes.pads_before);
      llvm::append_range(key, node.attributes.pads_after);
      const size_t first = outline.offsets.size();
      for (const Operand& operand : node.operands) {
        const Tensor& x = operand.tensor;
        for (size_t i = 0; first + i < outline.offsets.size(); ++i) {
          const Operand& other = node.operands[i];
          if (other.tensor.storage == x.storage && other.present() &&
              operand.present() &&
              (Writes(other.access) || Writes(operand.access))) {
            outline.tied.emplace_back(first + i, outline.offsets.size());
          }
        }
        outline.offsets.push_back(x.offset);
        key.insert(key.end(), {Index(x.storage), static_cast<int64_t>(x.dtype),
                               std::ssize(x.shape), std::ssize(x.terms)});
        llvm::append_range(key, x.shape);
        llvm::append_range(key, x.strides);
        for (const Term& term : x.terms)
          key.insert(key.end(), {Index(term.variable), term.stride});
      }
    }
    outline.kind = kinds.try_emplace(key, kinds.size()).first->second;
    outlines.push_back({.nodes_before = outline.nodes_before + phrase.size()});
  }
  return outlines;
}

bool CanFollow(const Outline& a, const Outline& b) {
  return a.kind == b.kind && llvm::all_of(a.tied, [&](const auto& pair) {
           return b.offsets[pair.first] - a.offsets[pair.first] ==
                  b.offsets[pair.second] - a.offsets[pair.second];
         });
}

bool MoveEvenly(const Outline& a, const Outline& b, const Outline& c) {
  for (size_t i = 0; i < a.offsets.size(); ++i) {
    if (b.offsets[i] - a.offsets[i] != c.offsets[i] - b.offsets[i])
      return false;
  }
  return true;
}

// `count` times `length` phrases, from `first` on.
struct Recurrence {
  size_t first = 0;
  size_t length = 0;
  size_t count = 0;
};

// The one that spares the most nodes.
std::optional<Recurrence> BestRecurrence(const std::vector<Outline>& all) {
  const size_t size = all.size() - 1;
  std::optional<Recurrence> best;
  size_t most = kLoopNodes;
  for (size_t length = 1; length <= std::min(size / 2, kLongestBody);
       ++length) {
    size_t first = 0;
    for (size_t i = 0; i + length < size; ++i) {
      if (!CanFollow(all[i], all[i + length])) {
        first = i + 1;
        continue;
      }
      if (i >= first + length &&
          !MoveEvenly(all[i - length], all[i], all[i + length])) {
        first = i + 1 - length;
      }
      if ((i + 1 - first) % length != 0) continue;
      const size_t spared = all[i + 1].nodes_before - all[first].nodes_before;
      if (spared <= most) continue;
      most = spared;
      best = {first, length, (i + 1 - first) / length + 1};
    }
  }
  return best;
}

}  // namespace

Node LoopBegin(VariableId index, const Node& like) {
  return {Op::kLoop, {.variable = Index(index)}, {}, like.origin, like.stream};
}

Node LoopEnd(const Node& like) {
  return {Op::kEnd, {}, {}, like.origin, like.stream};
}

std::optional<VariableId> LoopRoller::IndexOver(size_t depth, int64_t count) {
  const std::pair key(depth, count);
  if (!indices_.contains(key)) {
    if (graph_.variables.size() >= kMaxVariables) return std::nullopt;
    indices_[key] =
        graph_.AddVariable({std::string(depth == 0 ? "sample" : kRowLoopName),
                            VariableKind::kLoopIndex, count});
  }
  return indices_[key];
}

std::vector<Phrase> LoopRoller::Roll(std::vector<Phrase> phrases,
                                     size_t depth) {
  if (depth > kDeepestRowLoops) return phrases;
  const std::vector<Outline> outlines = OutlinesOf(phrases);
  const std::optional<Recurrence> found = BestRecurrence(outlines);
  if (!found) return phrases;
  const auto [first, length, count] = *found;
  const auto index = IndexOver(depth, static_cast<int64_t>(count));
  if (!index) return phrases;
  for (size_t i = first; i < first + length; ++i) {
    const int64_t* next = outlines[i + length].offsets.begin();
    for (Node& node : phrases[i]) {
      for (Operand& operand : node.operands) {
        if (const int64_t shift = *next++ - operand.tensor.offset; shift != 0)
          operand.tensor.terms.push_back({*index, shift});
      }
    }
  }
  const Node like = phrases[first + length - 1].back();
  std::vector<Phrase> rolled;
  const auto add = [&](size_t begin, size_t end, size_t at_depth) {
    const auto all = std::make_move_iterator(phrases.begin());
    for (Phrase& phrase : Roll({all + begin, all + end}, at_depth))
      rolled.push_back(std::move(phrase));
  };
  add(0, first, depth);
  rolled.push_back({LoopBegin(*index, like)});
  add(first, first + length, depth + 1);
  rolled.push_back({LoopEnd(like)});
  add(first + length * count, phrases.size(), depth);
  return rolled;
}

}  // namespace memplan::stream

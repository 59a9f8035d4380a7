#include "planner/hosts/executorch/blocks.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "profiler/verify/findings.h"
#include "schema/support/error.h"

namespace memplan::pte {
namespace {

// Times [first, last].
struct Span {
  int64_t first = 0;
  int64_t last = 0;
};

void Cover(std::optional<Span>& span, Span more) {
  if (!span) span = more;
  span = {std::min(span->first, more.first), std::max(span->last, more.last)};
}

class Grouping {
 public:
  Grouping(const Method& method, const Dataflow& flow, Budget& budget)
      : method_(method),
        flow_(flow),
        budget_(budget),
        exit_(std::ssize(method.instructions) + 1),
        parents_(method.data.size()),
        uses_(method.data.size()),
        is_state_(method.data.size()) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }

  llvm::Expected<Blocks> Run(Sharing sharing) {
    for (const auto& [a, b] : flow_.ties) Tie(a, b);
    FindUses();
    FindState();
    Blocks result = Collect();
    while (sharing == Sharing::kAsInFile && !budget_.spent() &&
           TieOverlaps(result.blocks)) {
      result = Collect();
    }
    MEMPLAN_RETURN_IF_ERROR(budget_.Check());
    result.findings = findings_.messages();
    return result;
  }

 private:
  uint32_t Root(uint32_t data) {
    while (parents_[data] != data) {
      data = parents_[data] = parents_[parents_[data]];
    }
    return data;
  }

  void Tie(uint32_t a, uint32_t b) {
    const uint32_t root_a = Root(a);
    const uint32_t root_b = Root(b);
    parents_[std::max(root_a, root_b)] = std::min(root_a, root_b);
  }

  void FindUses() {
    for (const uint32_t input : method_.inputs) {
      if (IsPlanned(method_.data[input])) Cover(uses_[input], {0, 0});
    }
    for (int64_t time = 1; time < exit_; ++time) {
      for (const Touch& touch : flow_.touches[time - 1]) {
        Cover(uses_[touch.data], {time, time});
      }
      const Instruction& instruction = method_.instructions[time - 1];
      if (instruction.kind == Instruction::Kind::kJump &&
          instruction.destination < time) {
        loops_.push_back({instruction.destination + 1, time});
      }
    }
    for (const Touch& touch : flow_.results) {
      Cover(uses_[touch.data], {exit_, exit_});
    }
    for (uint32_t i = 0; i < uses_.size(); ++i) {
      if (flow_.carried[i] == Carried::kYes) Cover(uses_[i], {0, exit_});
    }
  }

  // A tensor in use that overlaps `place` and is tied to none of `members`.
  std::optional<uint32_t> FindStranger(const Place& place,
                                       const std::vector<uint32_t>& members) {
    std::set<uint32_t> roots;
    for (const uint32_t member : members) roots.insert(Root(member));
    for (uint32_t i = 0; i < uses_.size(); ++i) {
      budget_.Spend(1);
      if (uses_[i] && method_.data[i].place->Overlaps(place) &&
          !roots.contains(Root(i))) {
        return i;
      }
    }
    return std::nullopt;
  }

  // State has no flag, but no plan lets anything else into its bytes.
  void FindState() {
    std::map<Place, std::vector<uint32_t>> candidates;
    for (uint32_t i = 0; i < uses_.size(); ++i) {
      if (flow_.carried[i] == Carried::kNo) continue;
      candidates[*method_.data[i].place].push_back(i);
    }
    for (const auto& [place, members] : candidates) {
      if (budget_.spent()) return;
      const auto certain = std::ranges::find_if(members, [&](uint32_t member) {
        return flow_.carried[member] == Carried::kYes;
      });
      const std::optional<uint32_t> stranger = FindStranger(place, members);
      if (stranger && certain == members.end()) continue;
      if (stranger) ReportSharedState(*certain, *stranger);
      std::optional<uint32_t> named;
      for (const uint32_t member : members) {
        Tie(member, members[0]);
        is_state_[member] = true;
        const std::string& name = method_.data[member].name;
        if (name.empty()) continue;
        if (named && method_.data[*named].name != name) {
          ReportSharedState(*named, member);
        }
        named = member;
      }
    }
  }

  void ReportSharedState(uint32_t state, uint32_t other) {
    findings_.Add(
        "'{0}' is read before any write, so it must keep its value "
        "between calls, but '{1}' shares its bytes",
        method_.NameOf(state), method_.NameOf(other));
  }

  // What is used both inside and outside a loop must survive all of it.
  Span OverLoops(Span span) {
    for (bool grew = true; grew && !budget_.spent();) {
      grew = false;
      budget_.Spend(loops_.size());
      for (const Span& loop : loops_) {
        if (span.first < loop.first && loop.first <= span.last &&
            span.last < loop.last) {
          span.last = loop.last;
          grew = true;
        }
        if (loop.first < span.first && span.first <= loop.last &&
            loop.last < span.last) {
          span.first = loop.first;
          grew = true;
        }
      }
    }
    return span;
  }

  Blocks Collect() {
    const size_t count = method_.data.size();
    budget_.Spend(16 * count);
    std::vector<std::optional<Span>> spans(count);
    for (uint32_t i = 0; i < count; ++i) {
      if (uses_[i]) Cover(spans[Root(i)], *uses_[i]);
      if (is_state_[i]) Cover(spans[Root(i)], {0, exit_});
    }
    Blocks result{.block_of = std::vector<std::optional<uint32_t>>(count)};
    for (uint32_t i = 0; i < count; ++i) {
      const uint32_t root = Root(i);
      if (!spans[root]) continue;
      const Data& data = method_.data[i];
      if (root == i) {
        const Span span = OverLoops(*spans[i]);
        result.block_of[i] = result.blocks.size();
        result.blocks.push_back({*data.place, i, false, span.first, span.last});
      }
      result.block_of[i] = result.block_of[root];
      Block& block = result.blocks[*result.block_of[i]];
      block.place.begin = std::min(block.place.begin, data.place->begin);
      block.place.end = std::max(block.place.end, data.place->end);
      block.is_state |= is_state_[i];
      if (data.size_bytes > method_.data[block.leader].size_bytes) {
        block.leader = i;
      }
    }
    return result;
  }

  // As the graph has it, where the caller's times are the first and last steps.
  int64_t StepOf(int64_t time) const {
    return std::clamp<int64_t>(time, 1, std::max<int64_t>(exit_ - 1, 1));
  }

  bool TieOverlaps(std::vector<Block> blocks) {
    std::ranges::stable_sort(blocks, {}, &Block::first);
    bool tied = false;
    std::vector<const Block*> live;
    for (const Block& block : blocks) {
      budget_.Spend(live.size());
      if (budget_.spent()) break;
      std::erase_if(live, [&](const Block* other) {
        return StepOf(other->last) < StepOf(block.first);
      });
      for (const Block* other : live) {
        if (!other->place.Overlaps(block.place)) continue;
        Tie(other->leader, block.leader);
        tied = true;
      }
      live.push_back(&block);
    }
    return tied;
  }

  const Method& method_;
  const Dataflow& flow_;
  Budget& budget_;
  int64_t exit_;
  std::vector<Span> loops_;
  // These three are by tensor. A group's root is its first member.
  std::vector<uint32_t> parents_;
  std::vector<std::optional<Span>> uses_;
  std::vector<bool> is_state_;
  Findings findings_;
};

}  // namespace

llvm::Expected<Blocks> FindBlocks(const Method& method, const Dataflow& flow,
                                  Sharing sharing, Budget& budget) {
  return Grouping(method, flow, budget).Run(sharing);
}

}  // namespace memplan::pte

#include <set>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/pt2/collectives.h"
#include "planner/import/pt2/lower.h"

namespace memplan::pt2 {
namespace {

Attributes WaitAttributes() {
  return {.kernel = kWaitKernel, .arguments = "{}"};
}

// One result of a collective that has not been waited for.
struct Unfinished {
  Tensor result;
  std::vector<Operand> inputs;
  OriginId origin{};
  // Of regions around the collective.
  int depth = 0;
};

class WaitMatcher {
 public:
  std::vector<Node> Run(std::vector<Node> nodes) && {
    for (Node& node : nodes) {
      if (node.op == Op::kElse || node.op == Op::kEnd) WaitForRegion();
      if (OpensRegion(node.op)) ++depth_;
      if (node.op == Op::kEnd) --depth_;
      if (IsWait(node)) {
        if (!Match(node)) continue;
      } else if (IsFunctionalCollective(node)) {
        Start(node);
      } else if (node.op == Op::kOpaque) {
        for (const Operand& x : node.operands) {
          if (Writes(x.access)) from_unknown_.insert(x.tensor.storage);
        }
      }
      kept_.push_back(std::move(node));
    }
    WaitForRegion();
    return std::move(kept_);
  }

 private:
  void Start(const Node& node) {
    std::vector<Operand> inputs;
    std::vector<Tensor> results;
    for (const Operand& x : node.operands) {
      if (x.access == Access::kRead) inputs.push_back(Read(x.tensor));
      if (Writes(x.access)) results.push_back(x.tensor);
    }
    // A coalesced collective has a result for each input.
    const bool paired = inputs.size() == results.size();
    for (size_t i = 0; i < results.size(); ++i) {
      open_.push_back({results[i], paired ? std::vector{inputs[i]} : inputs,
                       node.origin, depth_});
    }
  }

  // As in PyTorch, any view of a result stands for it. False if the wait is not
  // needed.
  bool Match(Node& wait) {
    const StorageId id = wait.operands[0].tensor.storage;
    for (const Unfinished& work : open_) {
      if (work.result.storage != id) continue;
      wait.operands[0] = Update(work.result);
      llvm::append_range(wait.operands, work.inputs);
    }
    // A wait in a region that the collective is outside may not run.
    std::erase_if(open_, [&](const Unfinished& work) {
      return work.result.storage == id && work.depth == depth_;
    });
    return Writes(wait.operands[0].access) || from_unknown_.contains(id);
  }

  void WaitForRegion() {
    while (!open_.empty() && open_.back().depth == depth_) {
      Node wait{Op::kOpaque,
                WaitAttributes(),
                {Read(open_.back().result)},
                open_.back().origin};
      Match(wait);
      kept_.push_back(std::move(wait));
    }
  }

  std::vector<Node> kept_;
  std::vector<Unfinished> open_;
  // A custom operator may have started a collective of its own on these.
  std::set<StorageId> from_unknown_;
  int depth_ = 0;
};

}  // namespace

void LowerWait(AtenCall& call) {
  const std::vector<Tensor> tensors = call.node().name == "wait_tensors"
                                          ? call.List(0)
                                          : std::vector{call.In(0)};
  for (size_t i = 0; i < tensors.size(); ++i) {
    call.Emit(Op::kOpaque, WaitAttributes(), {Read(tensors[i])});
    if (call.result_count() > 0) call.Return(tensors[i], i);
  }
}

void HoldUntilWaits(EntryPoint& entry) {
  entry.nodes = WaitMatcher().Run(std::move(entry.nodes));
}

}  // namespace memplan::pt2

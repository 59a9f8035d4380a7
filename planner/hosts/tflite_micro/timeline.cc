#include "planner/hosts/tflite_micro/timeline.h"

#include <algorithm>
#include <utility>

#include "schema/error.h"

namespace memplan::tflite {
namespace {

constexpr size_t kMaxDepth = 200;
// Ticks and operands together. Nested calls multiply them.
constexpr size_t kMaxWork = size_t{1} << 20;

class Walker {
 public:
  explicit Walker(const Model& model)
      : model_(model), first_reads_(model.tensors.size()) {
    timeline_.ticks.resize(1);
    timeline_.tensors.resize(model.tensors.size(), kBeforeStart);
    timeline_.operators.resize(model.subgraphs.size());
  }

  llvm::Expected<Timeline> Walk() {
    MEMPLAN_RETURN_IF_ERROR(Enter(0));
    for (size_t i = 0; i < model_.tensors.size(); ++i) {
      const TensorInfo& tensor = model_.tensors[i];
      // The host would hand its bytes to others until it is written.
      if (tensor.home == Home::kHead && tensor.bytes > 0 && first_reads_[i] &&
          *first_reads_[i] < timeline_.tensors[i].begin) {
        return BadInput("tensor '{0}' is read before it is written",
                        tensor.name);
      }
    }
    return std::move(timeline_);
  }

 private:
  int64_t now() const { return std::ssize(timeline_.ticks) - 1; }

  void Begin(Lifetime& life) const {
    if (life.begin == 0) life.begin = now();
  }
  void Extend(Lifetime& life) const { life.end = now() + 1; }

  void Hold(const std::vector<TensorIndex>& tensors) {
    for (const TensorIndex index : tensors) {
      Begin(timeline_.tensors[index]);
      Extend(timeline_.tensors[index]);
    }
  }

  void Read(const OperatorInfo& op) {
    for (const std::optional<TensorIndex>& index : op.inputs) {
      if (!index) continue;
      if (!first_reads_[*index]) first_reads_[*index] = now();
      Extend(timeline_.tensors[*index]);
    }
  }

  llvm::Error Advance(Tick tick, size_t operands) {
    timeline_.ticks.push_back(tick);
    work_ += 1 + operands;
    if (work_ <= kMaxWork) return llvm::Error::success();
    return BadInput(
        "the model has more than {0} operators and operands, counting a "
        "subgraph at each call",
        kMaxWork);
  }

  llvm::Error Enter(uint32_t number) {
    if (std::ranges::count(open_, number) > 0) {
      return BadInput("subgraph {0} enters itself; recursion cannot be planned",
                      number);
    }
    if (open_.size() == kMaxDepth) {
      return BadInput("subgraphs nest more than {0} deep", kMaxDepth);
    }
    open_.push_back(number);
    const SubgraphInfo& subgraph = model_.subgraphs[number];
    MEMPLAN_RETURN_IF_ERROR(
        Advance({number}, subgraph.inputs.size() + subgraph.outputs.size()));
    Hold(subgraph.inputs);
    std::vector<Lifetime>& visits = timeline_.operators[number];
    visits.resize(subgraph.operators.size(), kBeforeStart);
    for (uint32_t i = 0; i < visits.size(); ++i) {
      const OperatorInfo& op = subgraph.operators[i];
      MEMPLAN_RETURN_IF_ERROR(
          Advance({number, i}, op.inputs.size() + op.outputs.size()));
      Begin(visits[i]);
      Read(op);
      Hold(op.outputs);
      for (const uint32_t callee : op.callees) {
        MEMPLAN_RETURN_IF_ERROR(Enter(callee));
      }
      // The operands span the subgraphs.
      Extend(visits[i]);
      Read(op);
      Hold(op.outputs);
    }
    Hold(subgraph.outputs);
    open_.pop_back();
    return llvm::Error::success();
  }

  const Model& model_;
  Timeline timeline_;
  std::vector<std::optional<int64_t>> first_reads_;
  std::vector<uint32_t> open_;
  size_t work_ = 0;
};

}  // namespace

llvm::Expected<Timeline> WalkModel(const Model& model) {
  return Walker(model).Walk();
}

}  // namespace memplan::tflite

#include "planner/transform/tile/loop_writer.h"

#include <map>
#include <optional>
#include <utility>

#include "planner/ops/ops.h"

namespace memplan {
namespace {

class LoopWriter {
 public:
  LoopWriter(const Stretch& stretch, Graph& graph)
      : stretch_(stretch),
        source_(stretch.facts().entry.nodes),
        graph_(graph) {}

  std::vector<Node> Emit(int64_t count, VariableId index) && {
    const int64_t units = stretch_.units();
    const Node& last = source_[stretch_.end() - 1];
    CopyAll(Role::kBefore);
    ForEach(Role::kInside, [&](const Node& node, Slicing slicing) {
      if (slicing.axis->summed) StartSum(node);
    });
    Add(Op::kLoop, last, {}).attributes.variable = Index(index);
    AddSlice({units, 0, count, index}, ".slice");
    Add(Op::kEnd, last, {});
    if (const int64_t rest = units % count; rest > 0) {
      AddSlice({units, units - rest, rest}, ".rest");
    }
    CopyAll(Role::kAfter);
    return std::move(nodes_);
  }

 private:
  using Role = Stretch::Role;

  void ForEach(Role role,
               llvm::function_ref<void(const Node&, Slicing)> visit) const {
    for (uint32_t i = stretch_.begin(); i < stretch_.end(); ++i) {
      const Stretch::Member& member = stretch_.member(i);
      if (member.role == role) visit(source_[i], member.slicing);
    }
  }

  void CopyAll(Role role) {
    ForEach(role, [&](const Node& node, Slicing) { nodes_.push_back(node); });
  }

  Node& Add(Op op, const Node& like, std::vector<Operand> operands) {
    return nodes_.emplace_back(
        Node{op, {}, std::move(operands), like.origin, like.stream});
  }

  Attributes& Apply(Function function, const Node& like,
                    std::vector<Operand> operands) {
    Node& node = Add(Op::kElementwise, like, std::move(operands));
    node.attributes.function = function;
    node.attributes.compute = node.operands.back().tensor.dtype;
    return node.attributes;
  }

  static std::optional<ScaledBias> TakeBias(Node& node) {
    const auto take = RulesOf(node.op).take_bias;
    return take != nullptr ? take(node) : std::nullopt;
  }

  // A sum starts as the node's bias.
  void StartSum(Node node) {
    const Tensor& sum = node.operands.back().tensor;
    if (const std::optional<ScaledBias> bias = TakeBias(node)) {
      Apply(Function::kMul, node, {Read(bias->x), Write(sum)}).literals = {
          {0, bias->scale, 1}};
    } else {
      Add(Op::kFill, node, {Write(sum)}).attributes.literals = {{}};
    }
  }

  void AddToSum(Node node) {
    const Tensor sum = node.operands.back().tensor;
    TakeBias(node);
    if (const auto accumulate = RulesOf(node.op).accumulate) {
      accumulate(node);
      return nodes_.push_back(std::move(node));
    }
    const Tensor part = graph_.AddTensor(
        graph_.storage(sum.storage).name + ".part", sum.dtype, sum.shape);
    graph_.storage(part.storage).role = graph_.storage(sum.storage).role;
    node.operands.back().tensor = part;
    nodes_.push_back(node);
    Apply(Function::kAdd, node, {Read(sum), Read(part), Write(sum)});
  }

  void AddSlice(const Portion& portion, const char* suffix) {
    std::map<StorageId, StorageId> sliced;
    for (const Stretch::Touched& x : stretch_.touched()) {
      if (!stretch_.IsSliceOnly(x)) continue;
      const Storage& whole = stretch_.facts().graph.storage(x.storage);
      sliced[x.storage] =
          graph_
              .AddTensor(whole.name + suffix, whole.dtype,
                         {portion.Of(ElementCount(whole.shape))})
              .storage;
      graph_.storage(sliced[x.storage]).role = graph_.storage(x.storage).role;
    }
    ForEach(Role::kInside, [&](const Node& node, Slicing slicing) {
      Node slice = SliceNode(node, slicing, portion,
                             [&](StorageId id) -> std::optional<StorageId> {
                               const auto found = sliced.find(id);
                               if (found == sliced.end()) return std::nullopt;
                               return found->second;
                             });
      if (slicing.axis->summed) return AddToSum(std::move(slice));
      nodes_.push_back(std::move(slice));
    });
  }

  const Stretch& stretch_;
  const std::vector<Node>& source_;
  Graph& graph_;
  std::vector<Node> nodes_;
};

}  // namespace

std::vector<Node> WriteLoop(const Stretch& stretch, int64_t count,
                            VariableId index, Graph& graph) {
  return LoopWriter(stretch, graph).Emit(count, index);
}

}  // namespace memplan

#include "planner/transform/one_hot_selects.h"

#include <algorithm>
#include <utility>

#include "planner/analysis/use_lists.h"

namespace memplan {
namespace {

// The operands of a kWhere without literals.
enum WhereOperand : int { kCondition, kIfTrue, kIfFalse, kSelected };

// A mask that is true at one place along one axis, and the same along others.
struct OneHot {
  size_t axis = 0;
  int64_t index = 0;
};

bool Applies(const Node& node, Function function, size_t literals) {
  return node.op == Op::kElementwise && node.attributes.function == function &&
         node.attributes.literals.size() == literals;
}

class MaskReader {
 public:
  MaskReader(const Graph& graph, const EntryPoint& entry)
      : graph_(graph), nodes_(entry.nodes), uses_(graph, entry) {}

  std::optional<OneHot> Read(const Tensor& mask) const {
    const Node* test = SoleWriter(mask);
    if (test == nullptr || !Applies(*test, Function::kEq, 1) ||
        test->attributes.compute != DType::kI64) {
      return std::nullopt;
    }
    const Tensor& places = test->operands.front().tensor;
    const int64_t count = ElementCount(places.shape);
    const int64_t index = test->attributes.literals[0].integer();
    if (!IsArange(places) || index < 0 || index >= count) return std::nullopt;
    std::optional<OneHot> found;
    for (size_t axis = 0; axis < mask.rank(); ++axis) {
      if (mask.shape[axis] == 1 || mask.strides[axis] == 0) continue;
      if (mask.shape[axis] != count || mask.strides[axis] != 1) {
        return std::nullopt;
      }
      found = OneHot{axis, index};
    }
    return found;
  }

 private:
  bool IsWhole(const Tensor& x) const {
    return IsContiguous(x.layout()) && CoversStorage(graph_, x);
  }

  // The node that alone writes the tensor's storage, all of it, in C order.
  const Node* SoleWriter(const Tensor& x) const {
    const std::optional<Use> definition = uses_.Definition(x.storage);
    if (!definition) return nullptr;
    const Node& writer = nodes_[definition->node];
    const Tensor& result = writer.tensor(definition->operand);
    return result.dtype == x.dtype && IsWhole(result) ? &writer : nullptr;
  }

  bool IsArange(const Tensor& x) const {
    const Node* fill = SoleWriter(x);
    if (fill == nullptr || fill->op != Op::kFill || !IsWhole(x) ||
        (x.dtype != DType::kI64 && x.dtype != DType::kI32)) {
      return false;
    }
    const auto& literals = fill->attributes.literals;
    return literals.size() == 2 && literals[0].integer() == 0 &&
           literals[1].integer() == 1;
  }

  const Graph& graph_;
  const std::vector<Node>& nodes_;
  const UseLists uses_;
};

// Whether the node is a where() whose last three operands have one type, and
// whose result is a storage apart from the others.
bool IsPlainWhere(const Node& node) {
  if (!Applies(node, Function::kWhere, 0)) return false;
  const Tensor& result = node.tensor(kSelected);
  return std::all_of(node.operands.begin() + kIfTrue, node.operands.end() - 1,
                     [&](const Operand& x) {
                       return x.tensor.dtype == result.dtype &&
                              x.tensor.storage != result.storage;
                     });
}

}  // namespace

Graph SplitOneHotSelects(Graph graph) {
  for (EntryPoint& entry : graph.entry_points) {
    std::vector<std::optional<OneHot>> found;
    found.reserve(entry.nodes.size());
    const MaskReader masks(graph, entry);
    for (const Node& node : entry.nodes) {
      found.push_back(IsPlainWhere(node) ? masks.Read(node.tensor(kCondition))
                                         : std::nullopt);
    }
    std::vector<Node> nodes;
    for (size_t i = 0; i < found.size(); ++i) {
      Node& node = entry.nodes[i];
      if (!found[i]) {
        nodes.push_back(std::move(node));
        continue;
      }
      const auto copy = [&](const Tensor& from, const Tensor& to) {
        nodes.push_back(
            {Op::kCopy, {}, {Read(from), Write(to)}, node.origin, node.stream});
      };
      const auto row = [&](size_t operand) {
        return Select(node.operands[operand].tensor, found[i]->axis,
                      found[i]->index);
      };
      copy(node.tensor(kIfFalse), node.tensor(kSelected));
      copy(row(kIfTrue), row(kSelected));
    }
    entry.nodes = std::move(nodes);
  }
  return graph;
}

}  // namespace memplan

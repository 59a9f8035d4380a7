#include "planner/import/common/arms.h"

#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/ir/relocation.h"

namespace memplan {

Arm::Arm(Graph& graph)
    : graph_(graph),
      first_node_(graph.entry_points.back().nodes.size()),
      first_storage_(graph.storages.size()) {}

void Arm::Yield(std::vector<Tensor> values, llvm::ArrayRef<Tensor> results,
                OriginId origin) {
  std::vector<size_t> copied;
  for (size_t i = 0; i < values.size(); ++i) {
    const Tensor value = values[i];
    if (!Owns(value) || !Move(value, results[i], values)) copied.push_back(i);
  }
  for (const size_t i : copied) {
    graph_.entry_points.back().nodes.push_back(
        {.op = Op::kCopy,
         .operands = {Read(values[i]), Write(results[i])},
         .origin = origin});
  }
}

bool Arm::Owns(const Tensor& value) const {
  const Storage& storage = graph_.storage(value.storage);
  return Index(value.storage) >= first_storage_ &&
         storage.space == Space::kArena && storage.size_bytes() > 0 &&
         value.terms.empty() && value.offset == 0 && IsDense(value.layout()) &&
         Extent(value.layout()).size() == storage.size_bytes();
}

bool Arm::Move(const Tensor& from, const Tensor& to,
               std::vector<Tensor>& values) {
  Tensor unmoved = from;
  unmoved.storage = to.storage;
  const bool same_layout = SameElements(unmoved, to);
  const Relocation relocation(from, to);
  std::vector<std::pair<Tensor*, Tensor>> moves;
  const auto can_move = [&](Tensor& view) {
    if (view.storage != from.storage) return true;
    std::optional<Tensor> place = same_layout ? view : relocation.Apply(view);
    if (!place) return false;
    place->storage = to.storage;
    moves.emplace_back(&view, *std::move(place));
    return true;
  };
  for (Node& node :
       llvm::drop_begin(graph_.entry_points.back().nodes, first_node_)) {
    const size_t before = moves.size();
    for (Operand& operand : node.operands) {
      if (operand.present() && !can_move(operand.tensor)) return false;
    }
    // An embedder's kernel expects the layout that the model gave it.
    if (node.op == Op::kOpaque && !same_layout && moves.size() > before) {
      return false;
    }
  }
  if (!llvm::all_of(values, can_move)) return false;
  for (auto& [view, place] : moves) *view = std::move(place);
  return true;
}

}  // namespace memplan

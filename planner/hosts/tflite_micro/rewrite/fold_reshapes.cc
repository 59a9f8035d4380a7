#include "planner/hosts/tflite_micro/rewrite/fold_reshapes.h"

#include <algorithm>
#include <vector>

#include "planner/import/tflite/model_generated.h"

namespace memplan::tflite {
namespace {

bool TakesAnyShape(const OperatorInfo& op) {
  const wire::FullyConnected* options = op.table->options_as_FullyConnected();
  return op.Is("FULLY_CONNECTED") &&
         (options == nullptr || !options->keep_rank());
}

bool HoldSameValues(const TensorInfo& x, const TensorInfo& y) {
  return x.home == Home::kHead && y.home == Home::kHead && x.dtype == y.dtype &&
         x.bytes == y.bytes && !x.shape.empty() && x.shape.size() <= 4 &&
         std::ranges::equal(x.Scales(), y.Scales()) &&
         x.ZeroPoint(0) == y.ZeroPoint(0);
}

}  // namespace

std::optional<Draft> FoldReshapes(const Model& model) {
  const SubgraphInfo& main = model.subgraphs[0];
  std::vector<bool> shape_matters(main.end);
  for (const TensorIndex port : main.outputs) shape_matters[port] = true;
  std::vector<int> writers(main.end);
  for (const TensorIndex port : main.inputs) ++writers[port];
  for (const OperatorInfo& op : main.operators) {
    for (const TensorIndex output : op.outputs) {
      if (writers[output]++ > 0) return std::nullopt;
    }
    for (size_t k = TakesAnyShape(op) ? 1 : 0; k < op.inputs.size(); ++k) {
      if (op.inputs[k]) shape_matters[*op.inputs[k]] = true;
    }
  }
  // By tensor: the one that is read in its place.
  std::vector<std::optional<DraftIndex>> sources(main.end);
  Draft draft;
  for (DraftOperator& op : DraftOf(model).operators) {
    const OperatorInfo& info = main.operators[op.like.value()];
    const TensorInfo* x = model.Input(info, 0);
    if (info.Is("RESHAPE") && x != nullptr && op.outputs.size() == 1 &&
        !shape_matters[op.outputs[0]] &&
        HoldSameValues(*x, model.tensors[op.outputs[0]])) {
      sources[op.outputs[0]] = op.inputs[0];
      continue;
    }
    if (x != nullptr && sources[*op.inputs[0]]) {
      op.inputs[0] = sources[*op.inputs[0]];
    }
    draft.operators.push_back(std::move(op));
  }
  if (draft.operators.size() == main.operators.size()) return std::nullopt;
  return draft;
}

}  // namespace memplan::tflite

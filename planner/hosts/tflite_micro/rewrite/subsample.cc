#include "planner/hosts/tflite_micro/rewrite/subsample.h"

#include "planner/hosts/tflite_micro/rewrite/cuts.h"

namespace memplan::tflite {

std::optional<Draft> SubsampleFirst(const Model& model) {
  const SubgraphInfo& main = model.subgraphs[0];
  Draft draft;
  for (DraftOperator& op : DraftOf(model).operators) {
    const OperatorInfo& info = main.operators[op.like.value()];
    const std::optional<RowRule> down = RowRuleOf(model, info, 1);
    const std::optional<RowRule> across = RowRuleOf(model, info, 2);
    if (info.Is("CONV_2D") && down && across && down->window.span == 1 &&
        across->window.span == 1 &&
        down->window.stride * across->window.stride > 1) {
      const TensorInfo& x = *model.Input(info, 0);
      Dims shape = model.tensors[info.outputs[0]].shape;
      // A pool of floats would change those that are not finite.
      if (!IsFloat(x.dtype) && x.shape[kChannelAxis] < shape[kChannelAxis]) {
        shape[kChannelAxis] = x.shape[kChannelAxis];
        const DraftIndex pixels = main.end + draft.tensors.size();
        draft.tensors.push_back({op.inputs[0], std::move(shape)});
        draft.operators.push_back(
            {.name = "MAX_POOL_2D",
             .strides = {{down->window.stride, across->window.stride}},
             .inputs = {op.inputs[0]},
             .outputs = {pixels}});
        op.inputs[0] = pixels;
        op.strides = {1, 1};
      }
    }
    draft.operators.push_back(std::move(op));
  }
  if (draft.tensors.empty()) return std::nullopt;
  return draft;
}

}  // namespace memplan::tflite

#include "planner/hosts/tflite_micro/rewrite/fold_reshapes.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "planner/hosts/tflite_micro/kernels.h"
#include "planner/hosts/tflite_micro/rewrite/cuts.h"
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

Dims AsImage(Dims sequence) {
  sequence.insert(sequence.begin() + 1, 1);
  return sequence;
}

bool IsImageOf(const TensorInfo& image, const TensorInfo& sequence) {
  return sequence.shape.size() == 3 && image.shape == AsImage(sequence.shape) &&
         HoldSameValues(image, sequence);
}

class SequenceLifter {
 public:
  explicit SequenceLifter(const Model& model)
      : model_(model), main_(model.subgraphs[0]), forms_(main_.end) {
    for (const TensorIndex port : main_.outputs) forms_[port].is_port = true;
  }

  Draft Run() {
    for (DraftOperator& op : DraftOf(model_).operators) {
      const OperatorInfo& info = main_.operators[op.like.value()];
      if (!Skip(info) && !Lift(info, op)) {
        for (std::optional<DraftIndex>& input : op.inputs) {
          if (input) input = AsItWas(*input);
        }
        draft_.operators.push_back(std::move(op));
      }
      for (const TensorIndex y : info.outputs) {
        if (forms_[y].is_port) AsItWas(y);
      }
    }
    return std::move(draft_);
  }

 private:
  // Of one of the model's tensors.
  struct Forms {
    // One that holds its values in four axes.
    std::optional<DraftIndex> image;
    // Nothing has written the tensor itself yet.
    bool missing = false;
    bool is_port = false;
  };

  DraftIndex Add(DraftTensor tensor) {
    draft_.tensors.push_back(std::move(tensor));
    return main_.end + draft_.tensors.size() - 1;
  }
  DraftIndex Numbers(Dims shape, const Dims& numbers) {
    return Add({.shape = std::move(shape),
                .numbers = {numbers.begin(), numbers.end()}});
  }

  // A tensor with its values in its shape.
  DraftIndex AsItWas(TensorIndex x) {
    Forms& forms = forms_[x];
    const Dims& shape = model_.tensors[x].shape;
    if (!forms.missing) return x;
    if (shape.size() == 4) return forms.image.value();
    forms.missing = false;
    draft_.operators.push_back({.name = "RESHAPE",
                                .inputs = {forms.image, Numbers({3}, shape)},
                                .outputs = {x}});
    return x;
  }

  // Whether it only changes a sequence's form, and is not needed yet.
  bool Skip(const OperatorInfo& op) {
    const TensorInfo* x = model_.Input(op, 0);
    const TensorInfo* shape = model_.Input(op, 1);
    if (!(op.Is("RESHAPE") || op.Is("EXPAND_DIMS") || op.Is("SQUEEZE")) ||
        x == nullptr || op.outputs.size() != 1 ||
        (shape != nullptr && shape->home != Home::kConstant) ||
        forms_[op.outputs[0]].is_port) {
      return false;
    }
    const TensorIndex input = op.inputs[0].value();
    const TensorInfo& y = model_.tensors[op.outputs[0]];
    Forms& result = forms_[op.outputs[0]];
    if (IsImageOf(*x, y)) result.image = AsItWas(input);
    if (IsImageOf(y, *x)) result.image = forms_[input].image;
    return result.missing = result.image.has_value();
  }

  // Whether it now works on images.
  bool Lift(const OperatorInfo& info, DraftOperator op) {
    const Dims pads = info.Is("PAD") || info.Is("PADV2")
                          ? IntegersOf(model_.Input(info, 1))
                          : Dims();
    if ((pads.size() != 6 && !IsElementwise(info)) || op.outputs.size() != 1) {
      return false;
    }
    const TensorIndex y = op.outputs[0];
    const TensorInfo& result = model_.tensors[y];
    if (result.shape.size() != 3 || result.home != Home::kHead ||
        result.Scales().size() > 1) {
      return false;
    }
    bool has_image = false;
    for (std::optional<DraftIndex>& input : op.inputs) {
      if (!input) return false;
      const TensorInfo& x = model_.tensors[*input];
      if (x.shape.size() == 3 && forms_[*input].image &&
          x.Scales().size() <= 1) {
        input = forms_[*input].image;
        has_image = true;
      } else if (forms_[*input].missing ||
                 (x.shape.size() > 2 &&
                  (x.shape[0] != 1 || info.Is("ADD_N")))) {
        // Its first axis would line up with the new one, if it broadcasts at
        // all.
        return false;
      }
    }
    if (!has_image) return false;
    if (!pads.empty()) {
      op.inputs[1] = Numbers(
          {4, 2}, {pads[0], pads[1], 0, 0, pads[2], pads[3], pads[4], pads[5]});
    }
    op.outputs[0] = Add({y, AsImage(result.shape)});
    forms_[y].image = op.outputs[0];
    forms_[y].missing = true;
    draft_.operators.push_back(std::move(op));
    return true;
  }

  const Model& model_;
  const SubgraphInfo& main_;
  // By tensor.
  std::vector<Forms> forms_;
  Draft draft_;
};

}  // namespace

std::optional<Draft> KeepSequencesAsImages(const Model& model) {
  if (WritesATensorTwice(model)) return std::nullopt;
  Draft draft = SequenceLifter(model).Run();
  if (draft.operators.size() >= model.subgraphs[0].operators.size()) {
    return std::nullopt;
  }
  return draft;
}

std::optional<Draft> FoldReshapes(const Model& model) {
  if (WritesATensorTwice(model)) return std::nullopt;
  const SubgraphInfo& main = model.subgraphs[0];
  std::vector<bool> shape_matters(main.end);
  for (const TensorIndex port : main.outputs) shape_matters[port] = true;
  for (const OperatorInfo& op : main.operators) {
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

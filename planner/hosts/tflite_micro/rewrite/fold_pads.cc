#include "planner/hosts/tflite_micro/rewrite/fold_pads.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#include "llvm/ADT/STLExtras.h"
#include "planner/hosts/tflite_micro/cmsis_nn.h"
#include "planner/hosts/tflite_micro/kernels.h"
#include "planner/import/tflite/windows.h"

namespace memplan::tflite {
namespace {

template <typename T>
T ElementOf(const TensorInfo& constant, size_t i) {
  T element;
  std::memcpy(&element, constant.data.data() + i * sizeof element,
              sizeof element);
  return element;
}

template <typename T>
std::optional<double> ScalarOf(const TensorInfo& constant) {
  if (constant.data.size() != sizeof(T)) return std::nullopt;
  return ElementOf<T>(constant, 0);
}

// A border around the rows and columns of an image.
struct ImageBorder {
  const TensorInfo* image = nullptr;
  // By spatial axis.
  std::array<int64_t, 2> before;
  std::array<int64_t, 2> after;
  // As it is stored.
  double value = 0;
};

std::optional<double> BorderValue(const TensorInfo& image,
                                  const TensorInfo* given) {
  if (given != nullptr && given->dtype != image.dtype) return std::nullopt;
  switch (image.dtype) {
    case DType::kF32:
      return given ? ScalarOf<float>(*given) : 0;
    case DType::kI8:
      return given ? ScalarOf<int8_t>(*given) : image.ZeroPoint(0);
    case DType::kI16:
      return given ? ScalarOf<int16_t>(*given) : 0;
    default:
      return std::nullopt;
  }
}

std::optional<ImageBorder> BorderOf(const Model& model,
                                    const OperatorInfo& pad) {
  const TensorInfo* image = model.Input(pad, 0);
  const Dims widths = IntegersOf(model.Input(pad, 1));
  if (!(pad.Is("PAD") || pad.Is("PADV2")) || pad.outputs.size() != 1 ||
      image == nullptr || image->home != Home::kHead ||
      image->shape.size() != 4 || widths.size() != 8) {
    return std::nullopt;
  }
  const TensorInfo& result = model.tensors[pad.outputs[0]];
  const auto value = BorderValue(*image, model.Input(pad, 2));
  if (!value || widths[0] || widths[1] || widths[6] || widths[7] ||
      std::ranges::min(widths) < 0 || result.home != Home::kHead ||
      result.dtype != image->dtype ||
      !std::ranges::equal(result.Scales(), image->Scales()) ||
      result.ZeroPoint(0) != image->ZeroPoint(0)) {
    return std::nullopt;
  }
  return ImageBorder{
      image, {widths[2], widths[4]}, {widths[3], widths[5]}, *value};
}

// Whether a border's value adds nothing to a sum of products. A float's zero
// does unless a weight is infinite.
bool AddsNothing(const ImageBorder& border, const TensorInfo& filter) {
  if (border.image->dtype != DType::kF32) {
    return border.value == border.image->ZeroPoint(0);
  }
  if (filter.dtype != DType::kF32 || filter.data.empty()) return false;
  for (size_t i = 0; i < filter.data.size() / sizeof(float); ++i) {
    if (!std::isfinite(ElementOf<float>(filter, i))) return false;
  }
  return border.value == 0;
}

bool IsNeverTheMaximum(const ImageBorder& border) {
  const DType dtype = border.image->dtype;
  return border.value <= (dtype == DType::kI8 ? INT8_MIN
                          : dtype == DType::kI16
                              ? INT16_MIN
                              : std::numeric_limits<float>::lowest());
}

// Whether SAME puts as many windows on the image as VALID does on the image
// with its border, and the first of them in the same place.
bool SlidesAlike(const Model& model, const OperatorInfo& op,
                 const ImageBorder& border, size_t axis) {
  const std::optional<Window> valid = WindowOf(model, op, axis);
  if (!valid || valid->same) return false;
  const Window same{valid->span, valid->stride, /*same=*/true};
  const int64_t extent = border.image->shape[axis];
  const int64_t before = border.before[axis - 1];
  return same.PadsOn(extent).before == before &&
         same.ResultsOn(extent) ==
             valid->ResultsOn(before + extent + border.after[axis - 1]);
}

bool AbsorbsBorder(const Model& model, const OperatorInfo& op,
                   const ImageBorder& border) {
  if (op.Is("AVERAGE_POOL_2D") || !SlidesAlike(model, op, border, 1) ||
      !SlidesAlike(model, op, border, 2) ||
      (border.image->shape[1] == 1 && ErrsOnOneRow(model, op))) {
    return false;
  }
  return op.Is("MAX_POOL_2D") ? IsNeverTheMaximum(border)
                              : AddsNothing(border, *model.Input(op, 1));
}

}  // namespace

std::optional<Draft> FoldPads(const Model& model) {
  const SubgraphInfo& main = model.subgraphs[0];
  struct Uses {
    // Those that have it as their first operand.
    std::vector<uint32_t> readers;
    // It is a port or some other operand.
    bool needed = false;
    int writes = 0;
  };
  std::vector<Uses> uses(main.end);
  for (const TensorIndex port : main.inputs) ++uses[port].writes;
  for (const TensorIndex port : main.outputs) uses[port].needed = true;
  for (uint32_t i = 0; i < main.operators.size(); ++i) {
    const OperatorInfo& op = main.operators[i];
    for (size_t k = 0; k < op.inputs.size(); ++k) {
      if (op.inputs[k] && k == 0) uses[*op.inputs[k]].readers.push_back(i);
      if (op.inputs[k] && k > 0) uses[*op.inputs[k]].needed = true;
    }
    for (const TensorIndex output : op.outputs) ++uses[output].writes;
  }

  Draft draft = DraftOf(model);
  std::vector<bool> folded(main.operators.size());
  for (uint32_t i = 0; i < main.operators.size(); ++i) {
    const OperatorInfo& pad = main.operators[i];
    const std::optional<ImageBorder> border = BorderOf(model, pad);
    if (!border) continue;
    const Uses& result = uses[pad.outputs[0]];
    folded[i] = !result.needed && result.writes == 1 &&
                uses[*pad.inputs[0]].writes == 1 &&
                llvm::all_of(result.readers, [&](uint32_t reader) {
                  return reader > i &&
                         AbsorbsBorder(model, main.operators[reader], *border);
                });
    if (!folded[i]) continue;
    for (const uint32_t reader : result.readers) {
      draft.operators[reader].inputs[0] = pad.inputs[0];
      draft.operators[reader].pads_same = true;
    }
  }
  const size_t count =
      std::erase_if(draft.operators,
                    [&](const DraftOperator& op) { return folded[*op.like]; });
  if (count == 0) return std::nullopt;
  return draft;
}

}  // namespace memplan::tflite

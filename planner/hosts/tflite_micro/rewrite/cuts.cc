#include "planner/hosts/tflite_micro/rewrite/cuts.h"

#include <algorithm>
#include <bit>
#include <string_view>
#include <vector>

#include "llvm/ADT/STLExtras.h"
#include "planner/hosts/tflite_micro/cmsis_nn.h"
#include "planner/hosts/tflite_micro/kernels.h"
#include "planner/import/tflite/model_generated.h"
#include "schema/limits.h"

namespace memplan::tflite {
namespace {

using Kind = RowRule::Kind;

// Finding rows on which SAME pads as before takes time by the stride.
constexpr int64_t kMaxStride = 16;
// It keeps the size of a padded image in range.
constexpr int64_t kMaxSpan = 1 << 12;

constexpr std::string_view kElementwise[] = {
    "ABS",   "ADD",        "ADD_N",    "CAST",     "DEQUANTIZE",
    "DIV",   "ELU",        "EXP",      "FLOOR",    "HARD_SWISH",
    "LOG",   "LEAKY_RELU", "LOGISTIC", "MAXIMUM",  "MINIMUM",
    "MUL",   "NEG",        "PRELU",    "QUANTIZE", "RELU",
    "RELU6", "RSQRT",      "SQRT",     "SQUARE",   "SQUARED_DIFFERENCE",
    "SUB",   "TANH"};

// They work along one axis. If the rows of inputs and results are equally many,
// that is another axis than theirs.
constexpr std::string_view kAlongOneAxis[] = {
    "CONCATENATION", "L2_NORMALIZATION", "SOFTMAX", "SPLIT", "SPLIT_V"};

// SLICE, PAD and CONCATENATION all take it.
bool IsImage(const TensorInfo* tensor) {
  return tensor != nullptr && tensor->home == Home::kHead &&
         tensor->shape.size() == 4 && tensor->bytes > 0 &&
         tensor->packed_bits == 0 && tensor->Scales().size() <= 1 &&
         (tensor->dtype == DType::kF32 || tensor->dtype == DType::kI8 ||
          tensor->dtype == DType::kI16);
}

std::optional<RowRule> AlikeRule(const Model& model, const OperatorInfo& op,
                                 size_t axis, int64_t rows) {
  const bool broadcasts = IsElementwise(op);
  RowRule rule{.reach = SlidingReach(1, 1, 0, rows)};
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    const TensorInfo* x = model.Input(op, i);
    if (IsImage(x) && x->shape[axis] == rows) {
      rule.cut.push_back(i);
      continue;
    }
    if (x == nullptr || x->home == Home::kVariable) return std::nullopt;
    // Shapes line up at their last axes.
    const size_t rank = x->shape.size();
    if (rank + axis >= 4 && (!broadcasts || x->shape[rank + axis - 4] != 1)) {
      return std::nullopt;
    }
  }
  if (rule.cut.empty()) return std::nullopt;
  return rule;
}

std::optional<RowRule> WindowRule(const Model& model, const OperatorInfo& op,
                                  size_t axis, const Dims& x, const Dims& y) {
  RowRule rule{.kind = Kind::kWindow, .pads = {{}, {}, {}, {}}};
  for (const size_t i : {1, 2}) {
    const std::optional<Window> window = WindowOf(model, op, i);
    if (!window || window->stride > kMaxStride || window->span > kMaxSpan)
      return std::nullopt;
    rule.pads[i] = window->PadsOn(x[i]);
    if (i == axis) rule.window = *window;
  }
  rule.reach = SlidingReach(rule.window.span, rule.window.stride,
                            rule.pads[axis].before, x[axis]);
  // The kernels for 16 bits take the zero point to be 0.
  const TensorInfo& image = *model.Input(op, 0);
  rule.takes_pad = op.inputs.size() > 1 &&
                   (image.dtype == DType::kI8 || image.ZeroPoint(0) == 0);
  if (!rule.reach.AlwaysInside(y[axis])) return std::nullopt;
  if (ErrsOnOneRow(model, op)) {
    const Window across = WindowOf(model, op, 2).value();
    const bool covers = (y[2] - 1) * across.stride + across.span == x[2];
    if (axis == 1 && x[1] > 1 && !covers) return std::nullopt;
    rule.exact = axis == 2 && x[1] == 1;
  }
  return rule;
}

std::optional<RowRule> PadRule(const Model& model, const OperatorInfo& op,
                               size_t axis, const Dims& x, const Dims& y) {
  const Dims numbers = IntegersOf(model.Input(op, 1));
  if (numbers.size() != 8) return std::nullopt;
  RowRule rule{.kind = Kind::kPad};
  for (size_t i = 0; i < 4; ++i) {
    const Pads pads{numbers[2 * i], numbers[2 * i + 1]};
    if (std::min(pads.before, pads.after) < 0 ||
        pads.before + x[i] + pads.after != y[i]) {
      return std::nullopt;
    }
    rule.pads.push_back(pads);
  }
  rule.reach = SlidingReach(1, 1, rule.pads[axis].before, x[axis]);
  return rule;
}

std::optional<RowRule> SliceRule(const Model& model, const OperatorInfo& op,
                                 size_t axis, const Dims& x, const Dims& y) {
  const Dims starts = IntegersOf(model.Input(op, 1));
  int32_t from_zero = 0;
  if (op.Is("STRIDED_SLICE")) {
    const wire::StridedSlice* options = op.table->options_as_StridedSlice();
    if (options == nullptr || options->ellipsis_mask() != 0 ||
        options->new_axis_mask() != 0 || options->shrink_mask() != 0 ||
        IntegersOf(model.Input(op, 3)) != Dims(4, 1)) {
      return std::nullopt;
    }
    from_zero = options->begin_mask();
  }
  if (starts.size() != 4) return std::nullopt;
  RowRule rule{.kind = Kind::kSlice};
  for (size_t i = 0; i < 4; ++i) {
    const int64_t start = (from_zero >> i & 1) != 0 ? 0 : starts[i];
    if (start < 0 || start + y[i] > x[i]) return std::nullopt;
    rule.pads.push_back({start});
  }
  rule.reach = SlidingReach(1, 1, -rule.pads[axis].before, x[axis]);
  return rule;
}

// The kernel finds a row's source in floats, which hold only powers of two
// exactly.
std::optional<RowRule> RepeatRule(const OperatorInfo& op, size_t axis,
                                  const Dims& x, const Dims& y) {
  const wire::ResizeNearest* options = op.table->options_as_ResizeNearest();
  const int64_t repeats = y[axis] / x[axis];
  if (options == nullptr || options->align_corners() || op.inputs.size() != 2 ||
      repeats * x[axis] != y[axis] ||
      !std::has_single_bit(static_cast<uint64_t>(repeats))) {
    return std::nullopt;
  }
  return RowRule{.kind = Kind::kRepeat, .repeats = repeats};
}

// For an operator of one image and constants.
std::optional<RowRule> SingleImageRule(const Model& model,
                                       const OperatorInfo& op, size_t axis) {
  const Dims& x = model.Input(op, 0)->shape;
  const Dims& y = model.tensors[op.outputs[0]].shape;
  if (op.Is("PAD") || op.Is("PADV2")) return PadRule(model, op, axis, x, y);
  if (op.Is("SLICE") || op.Is("STRIDED_SLICE")) {
    return SliceRule(model, op, axis, x, y);
  }
  if (op.Is("RESIZE_NEAREST_NEIGHBOR")) return RepeatRule(op, axis, x, y);
  return WindowRule(model, op, axis, x, y);
}

// Whether parts of it along `axis` can replace it, as whole bytes.
bool HasChannels(const TensorInfo* weight, size_t axis, int64_t channels) {
  if (weight == nullptr) return true;
  const size_t scales = weight->Scales().size();
  return weight->packed_bits == 0 && axis < weight->shape.size() &&
         weight->shape[axis] == channels &&
         (scales <= 1 || std::cmp_equal(scales, channels));
}

}  // namespace

bool WritesATensorTwice(const Model& model) {
  const SubgraphInfo& main = model.subgraphs[0];
  std::vector<int> writers(main.end);
  for (const TensorIndex port : main.inputs) writers[port] = 1;
  for (const OperatorInfo& op : main.operators) {
    for (const TensorIndex output : op.outputs) {
      if (writers[output]++ > 0) return true;
    }
  }
  return false;
}

bool IsElementwise(const OperatorInfo& op) {
  return !op.custom && llvm::is_contained(kElementwise, op.name);
}

RowRange RowRule::Needs(RowRange rows) const {
  if (kind == Kind::kRepeat) {
    return {rows.begin / repeats, DivideUp(rows.end, repeats)};
  }
  // Even rows that are all padding must be made from some input.
  const RowRange inside = reach.Of(rows);
  const int64_t begin = std::min(inside.begin, reach.bounds.end - 1);
  return {begin, std::max(inside.end, begin + 1)};
}

std::optional<RowRule> RowRuleOf(const Model& model, const OperatorInfo& op,
                                 size_t axis) {
  if (op.custom || op.outputs.empty()) return std::nullopt;
  const Dims& y = model.tensors[op.outputs[0]].shape;
  for (const TensorIndex output : op.outputs) {
    const TensorInfo& tensor = model.tensors[output];
    if (!IsImage(&tensor) || tensor.shape[axis] != y[axis]) return std::nullopt;
  }
  // With integers, these halt on some values, which a stripe's wrong rows may
  // hold.
  if ((op.Is("RSQRT") || op.Is("DIV")) &&
      !IsFloat(model.tensors[op.outputs[0]].dtype)) {
    return std::nullopt;
  }
  // A single part could be a split along the rows, whose count it would give.
  if (op.Is("SPLIT_V") && op.outputs.size() == 1) return std::nullopt;
  if (IsElementwise(op) || llvm::is_contained(kAlongOneAxis, op.name)) {
    return AlikeRule(model, op, axis, y[axis]);
  }
  if (op.outputs.size() > 1 || !IsImage(model.Input(op, 0))) {
    return std::nullopt;
  }
  for (size_t i = 1; i < op.inputs.size(); ++i) {
    const TensorInfo* other = model.Input(op, i);
    if (other != nullptr && other->home != Home::kConstant) return std::nullopt;
  }
  std::optional<RowRule> rule = SingleImageRule(model, op, axis);
  if (rule) rule->cut = {0};
  return rule;
}

ChannelRule ChannelRuleOf(const Model& model, const OperatorInfo& op) {
  const int64_t channels = model.tensors[op.outputs[0]].shape[kChannelAxis];
  const auto keeps = [&](const TensorInfo* x) {
    return IsImage(x) && x->shape[kChannelAxis] == channels;
  };
  const TensorInfo* x = model.Input(op, 0);
  const TensorInfo* filter = model.Input(op, 1);
  const bool has_bias = HasChannels(model.Input(op, 2), 0, channels);
  if (op.Is("CONV_2D")) {
    return filter->shape[kChannelAxis] == x->shape[kChannelAxis] &&
                   HasChannels(filter, 0, channels) && has_bias
               ? ChannelRule::kMakes
               : ChannelRule::kNone;
  }
  bool kept = false;
  if (op.Is("DEPTHWISE_CONV_2D")) {
    kept = keeps(x) && HasChannels(filter, kChannelAxis, channels) && has_bias;
  } else if (IsElementwise(op)) {
    kept = llvm::all_of(op.inputs, [&](std::optional<TensorIndex> input) {
      const TensorInfo& tensor = model.tensors[input.value()];
      return keeps(&tensor) || ElementCount(tensor.shape) == 1;
    });
  } else if (op.Is("PAD") || op.Is("PADV2") || op.Is("AVERAGE_POOL_2D") ||
             op.Is("MAX_POOL_2D")) {
    kept = keeps(x);
  }
  return kept ? ChannelRule::kKeeps : ChannelRule::kNone;
}

double TapsOf(const Model& model, const OperatorInfo& op) {
  if (op.Is("AVERAGE_POOL_2D") || op.Is("MAX_POOL_2D")) {
    const std::optional<Window> down = WindowOf(model, op, 1);
    const std::optional<Window> across = WindowOf(model, op, 2);
    return down && across ? static_cast<double>(down->span) *
                                static_cast<double>(across->span)
                          : 0;
  }
  const TensorInfo* filter = model.Input(op, 1);
  if (filter == nullptr || filter->shape.empty() || op.outputs.empty())
    return 0;
  const auto taps_for_each = [&](int64_t channels) {
    return static_cast<double>(ElementCount(filter->shape)) /
           static_cast<double>(std::max<int64_t>(channels, 1));
  };
  if (op.Is("CONV_2D") || op.Is("FULLY_CONNECTED")) {
    return taps_for_each(filter->shape[0]);
  }
  if (op.Is("DEPTHWISE_CONV_2D")) return taps_for_each(filter->shape.back());
  const wire::TransposeConv* transposed = op.table->options_as_TransposeConv();
  if (!op.Is("TRANSPOSE_CONV") || transposed == nullptr) return 0;
  // One tap in each stride reaches a result.
  return taps_for_each(filter->shape[0]) /
         std::max(transposed->stride_height(), 1) /
         std::max(transposed->stride_width(), 1);
}

}  // namespace memplan::tflite

#include "planner/hosts/tflite_micro/in_place.h"

#include <algorithm>
#include <array>
#include <limits>
#include <string_view>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/tflite/model_generated.h"
#include "schema/limits.h"

namespace memplan::tflite {
namespace {

// Each reads an element before it writes that element, in the reference kernels
// and in CMSIS-NN. SQUEEZE is missing because it calls memcpy whatever the
// addresses.
constexpr std::string_view kOverwritesAnyInput[] = {
    "ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "ADD_N"};
constexpr std::string_view kOverwritesFirstInput[] = {
    "RESHAPE",  "EXPAND_DIMS", "RELU",       "RELU6", "LEAKY_RELU", "ELU",
    "LOGISTIC", "TANH",        "HARD_SWISH", "ABS",   "NEG",        "EXP",
    "SQRT",     "RSQRT",       "FLOOR",      "CEIL",  "ROUND"};

// It bounds the loop along an axis, and keeps the products in range.
constexpr int64_t kLongestAxis = 1 << 14;

bool MayTakeAddress(const OperatorInfo& op, size_t input, const TensorInfo& x,
                    const TensorInfo& y) {
  if (x.bytes != y.bytes) return false;
  if (op.Is("QUANTIZE")) {
    return input == 0 && ElementBytes(x.dtype) == ElementBytes(y.dtype);
  }
  if (x.dtype != y.dtype) return false;
  if (llvm::is_contained(kOverwritesAnyInput, op.name))
    return x.shape == y.shape;
  if (input != 0) return false;
  if (op.Is("SOFTMAX")) return y.dtype == DType::kF32 || y.dtype == DType::kI8;
  return llvm::is_contained(kOverwritesFirstInput, op.name);
}

// A convolution or a pool. The arrays are for height and width.
struct SlidingWindow {
  bool pads_same = false;
  std::array<int64_t, 2> sizes;
  std::array<int64_t, 2> strides;
  std::array<int64_t, 2> dilations = {1, 1};
  // The input's channels that one channel of the result reads.
  int64_t group_channels = 1;
};

template <typename Options>
SlidingWindow SlidingWindowOf(const Options& options, int64_t height,
                              int64_t width) {
  SlidingWindow window{options.padding() == wire::Padding::kSame,
                       {height, width},
                       {options.stride_height(), options.stride_width()}};
  if constexpr (requires { options.dilation_height(); }) {
    window.dilations = {options.dilation_height(), options.dilation_width()};
  }
  return window;
}

std::optional<SlidingWindow> FindSlidingWindow(const Model& model,
                                               const OperatorInfo& op,
                                               int64_t result_channels) {
  if (const auto* pool = op.table->options_as_Pool();
      pool != nullptr && (op.Is("AVERAGE_POOL_2D") || op.Is("MAX_POOL_2D"))) {
    if (model.Input(op, 0)->shape[3] != result_channels) return std::nullopt;
    return SlidingWindowOf(*pool, pool->window_height(), pool->window_width());
  }
  const TensorInfo* filter = model.Input(op, 1);
  if (filter == nullptr || filter->shape.size() != 4) return std::nullopt;
  const Dims& shape = filter->shape;
  if (const auto* conv = op.table->options_as_DepthwiseConv();
      conv != nullptr && op.Is("DEPTHWISE_CONV_2D") &&
      shape[3] == result_channels) {
    return SlidingWindowOf(*conv, shape[1], shape[2]);
  }
  const auto* conv = op.table->options_as_Conv();
  if (conv == nullptr || !op.Is("CONV_2D") || shape[0] != result_channels) {
    return std::nullopt;
  }
  SlidingWindow window = SlidingWindowOf(*conv, shape[1], shape[2]);
  window.group_channels = shape[3];
  return window;
}

// The reference kernels compute one element after another, in the order of
// memory. All that they have written must lie below the first element that the
// next one reads, so the lead is the most by which an element's position in the
// result exceeds that position in the input. Each axis adds its own share.
std::optional<int64_t> LeadBytes(const Model& model, const OperatorInfo& op,
                                 const TensorInfo& x, const TensorInfo& y) {
  const auto in_range = [](const auto& numbers) {
    return std::ranges::all_of(
        numbers, [](int64_t n) { return n > 0 && n <= kLongestAxis; });
  };
  if (x.dtype != y.dtype || x.shape.size() != 4 || y.shape.size() != 4 ||
      x.shape[0] != y.shape[0] || !in_range(x.shape) || !in_range(y.shape) ||
      std::ranges::count(op.inputs, op.inputs[0]) > 1) {
    return std::nullopt;
  }
  const auto window = FindSlidingWindow(model, op, y.shape[3]);
  if (!window || !in_range(window->sizes) || !in_range(window->strides) ||
      !in_range(window->dilations) || window->group_channels < 1 ||
      x.shape[3] % window->group_channels != 0) {
    return std::nullopt;
  }
  const int64_t groups = x.shape[3] / window->group_channels;
  if (y.shape[3] % groups != 0) return std::nullopt;
  // At the last channel of the first group or of the last.
  int64_t lead = std::max(y.shape[3] / groups,
                          y.shape[3] - x.shape[3] + window->group_channels) -
                 1;
  int64_t x_step = x.shape[3];
  int64_t y_step = y.shape[3];
  for (const size_t axis : {1, 0}) {
    const int64_t extent = x.shape[axis + 1];
    const int64_t stride = window->strides[axis];
    const int64_t dilation = window->dilations[axis];
    const int64_t excess = (DivideUp(extent, stride) - 1) * stride +
                           (window->sizes[axis] - 1) * dilation + 1 - extent;
    const int64_t pad = window->pads_same && excess > 0 ? excess / 2 : 0;
    int64_t most = std::numeric_limits<int64_t>::min();
    for (int64_t i = 0; i < y.shape[axis + 1]; ++i) {
      int64_t first = i * stride - pad;
      if (first < 0) first += RoundUp(-first, dilation);
      most = std::max(most, i * y_step - first * x_step);
    }
    lead += most;
    x_step *= extent;
    y_step *= y.shape[axis + 1];
  }
  lead += (x.shape[0] - 1) * std::max<int64_t>(y_step - x_step, 0);
  return std::max<int64_t>(lead, 0) * ElementBytes(x.dtype);
}

// Positions are within the subgraph, since each visit starts it afresh.
void AddHandovers(const Model& model, const Timeline& timeline,
                  const SubgraphInfo& subgraph, std::vector<Handover>& found) {
  const size_t count = subgraph.end - subgraph.begin;
  const int64_t end = std::ssize(subgraph.operators);
  std::vector<int64_t> first(count, end);
  std::vector<int64_t> last(count, -1);
  const auto mention = [&](TensorIndex tensor, int64_t position) {
    const size_t local = tensor - subgraph.begin;
    first[local] = std::min(first[local], position);
    last[local] = std::max(last[local], position);
  };
  for (const TensorIndex input : subgraph.inputs) mention(input, -1);
  for (const TensorIndex output : subgraph.outputs) mention(output, end);
  for (int64_t i = 0; i < end; ++i) {
    for (const auto& input : subgraph.operators[i].inputs) {
      if (input) mention(*input, i);
    }
    for (const TensorIndex output : subgraph.operators[i].outputs) {
      mention(output, i);
    }
  }
  const auto plain = [&](TensorIndex index) {
    const TensorInfo& tensor = model.tensors[index];
    return tensor.home == Home::kHead && tensor.bytes > 0 &&
           tensor.packed_bits == 0 && timeline.tensors[index].begin > 0;
  };
  for (int64_t i = 0; i < end; ++i) {
    const OperatorInfo& op = subgraph.operators[i];
    if (op.custom || op.outputs.size() != 1) continue;
    const TensorIndex y = op.outputs[0];
    if (!plain(y) || first[y - subgraph.begin] != i) continue;
    for (size_t k = 0; k < op.inputs.size(); ++k) {
      if (!op.inputs[k]) continue;
      const TensorIndex x = *op.inputs[k];
      if (!plain(x) || first[x - subgraph.begin] == i ||
          last[x - subgraph.begin] != i) {
        continue;
      }
      if (MayTakeAddress(op, k, model.tensors[x], model.tensors[y])) {
        found.push_back({x, y});
      } else if (k == 0 &&
                 timeline.tensors[x].end - 1 == timeline.tensors[y].begin) {
        const auto lead =
            LeadBytes(model, op, model.tensors[x], model.tensors[y]);
        if (lead) found.push_back({x, y, lead});
      }
    }
  }
}

}  // namespace

std::vector<Handover> FindHandovers(const Model& model,
                                    const Timeline& timeline) {
  std::vector<Handover> found;
  for (const SubgraphInfo& subgraph : model.subgraphs) {
    AddHandovers(model, timeline, subgraph, found);
  }
  return found;
}

std::vector<Handover> OverlapsIn(const Model& model,
                                 std::span<const Handover> handovers,
                                 std::span<const int32_t> offsets) {
  std::vector<Handover> used;
  for (const Handover& handover : handovers) {
    const int64_t input = offsets[handover.input];
    const int64_t result = offsets[handover.result];
    if (handover.lead_bytes && input != kOnline && result != kOnline &&
        input - result >= *handover.lead_bytes &&
        input - result < model.tensors[handover.result].bytes) {
      used.push_back(handover);
    }
  }
  return used;
}

}  // namespace memplan::tflite

#include "planner/hosts/tflite_micro/in_place.h"

#include <algorithm>
#include <string_view>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/tflite/windows.h"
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

// How many of the input's channels one channel of a window's result reads, or
// 0 if its operands disagree.
int64_t ChannelsRead(const Model& model, const OperatorInfo& op,
                     int64_t result_channels) {
  if (op.Is("CONV_2D")) {
    const Dims& filter = model.Input(op, 1)->shape;
    return filter[0] == result_channels ? filter[3] : 0;
  }
  const size_t wide_as_result = op.Is("DEPTHWISE_CONV_2D") ? 1 : 0;
  return model.Input(op, wide_as_result)->shape[3] == result_channels ? 1 : 0;
}

// The reference kernels compute one element after another, in the order of
// memory. All that they have written must lie below the first element that the
// next one reads, so the lead is the most by which an element's position in the
// result exceeds that position in the input. Each axis adds its own share.
std::optional<int64_t> LeadBytes(const Model& model, const OperatorInfo& op,
                                 const TensorInfo& x, const TensorInfo& y) {
  const std::optional<Window> windows[] = {WindowOf(model, op, 1),
                                           WindowOf(model, op, 2)};
  const auto in_range = [](int64_t n) { return n > 0 && n <= kLongestAxis; };
  if (!windows[0] || !windows[1] || x.dtype != y.dtype ||
      x.shape[0] != y.shape[0] || !llvm::all_of(x.shape, in_range) ||
      !llvm::all_of(y.shape, in_range) || !in_range(windows[0]->span) ||
      !in_range(windows[1]->span) ||
      std::ranges::count(op.inputs, op.inputs[0]) > 1) {
    return std::nullopt;
  }
  const int64_t group_channels = ChannelsRead(model, op, y.shape[3]);
  if (group_channels < 1 || x.shape[3] % group_channels != 0) {
    return std::nullopt;
  }
  const int64_t groups = x.shape[3] / group_channels;
  if (y.shape[3] % groups != 0) return std::nullopt;
  // At the last channel of the first group or of the last.
  int64_t lead =
      std::max(y.shape[3] / groups, y.shape[3] - x.shape[3] + group_channels) -
      1;
  int64_t x_step = x.shape[3];
  int64_t y_step = y.shape[3];
  for (const size_t axis : {2, 1}) {
    const Window& window = windows[axis - 1].value();
    const int64_t pad = window.PadsOn(x.shape[axis]).before;
    const auto lead_at = [&](int64_t i) {
      int64_t first = i * window.stride - pad;
      if (first < 0) first += RoundUp(-first, window.dilation);
      return i * y_step - first * x_step;
    };
    // Past the padding it changes evenly, and so is largest at an end.
    const int64_t last = y.shape[axis] - 1;
    int64_t most = lead_at(last);
    for (int64_t i = std::min(last, DivideUp(pad, window.stride)); i >= 0;
         --i) {
      most = std::max(most, lead_at(i));
    }
    lead += most;
    x_step *= x.shape[axis];
    y_step *= y.shape[axis];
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

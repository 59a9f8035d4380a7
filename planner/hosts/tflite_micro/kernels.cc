#include "planner/hosts/tflite_micro/kernels.h"

#include <algorithm>

#include "flatbuffers/flexbuffers.h"
#include "llvm/ADT/STLExtras.h"
#include "planner/import/tflite/model_generated.h"

namespace memplan::tflite {
namespace {

using Sizes = std::vector<int64_t>;

constexpr std::string_view kDetection = "TFLite_Detection_PostProcess";
constexpr std::string_view kRfft = "SignalRfft";
// Kernels hold sizes in an int. It also keeps a product of two in range.
constexpr int64_t kMaxCount = int64_t{1} << 28;
constexpr int64_t kMaxScratchBytes = int64_t{1} << 40;

bool IsAny(const OperatorInfo& op,
           std::initializer_list<std::string_view> builtins) {
  return !op.custom && llvm::is_contained(builtins, op.name);
}

int64_t Elements(const TensorInfo* tensor) {
  return tensor != nullptr ? ElementCount(tensor->shape) : 0;
}

int64_t Extent(const TensorInfo* tensor, size_t axis) {
  return tensor != nullptr && axis < tensor->shape.size()
             ? std::min(tensor->shape[axis], kMaxCount)
             : 0;
}

// Custom options are a FlexBuffer map.
int64_t CustomCount(const OperatorInfo& op, const char* key) {
  constexpr size_t kMaxOptionBytes = 1024;
  const auto* stored = op.table->custom_options();
  if (stored == nullptr || stored->size() > kMaxOptionBytes) return 0;
  // The copy is aligned, and its zero ends a key that the file leaves open.
  std::vector<uint8_t> bytes(stored->begin(), stored->end());
  bytes.push_back(0);
  std::vector<uint8_t> visited;
  if (!flexbuffers::VerifyBuffer(bytes.data(), stored->size(), &visited)) {
    return 0;
  }
  const flexbuffers::Reference root =
      flexbuffers::GetRoot(bytes.data(), stored->size());
  return std::clamp<int64_t>(root.AsMap()[key].AsInt64(), 0, kMaxCount);
}

Sizes DetectionScratch(const Model& model, const OperatorInfo& op) {
  const int64_t boxes = Extent(model.Input(op, 0), 1);
  const TensorInfo* scores = model.Input(op, 1);
  const int64_t kept = CustomCount(op, "max_detections");
  const int64_t classes = CustomCount(op, "num_classes");
  const int64_t row = 4 * boxes;
  return {boxes,
          4 * row,
          4 * Extent(scores, 1) * Extent(scores, 2),
          row,
          row,
          kept * row,
          kept * row,
          row,
          kept * row,
          std::max(classes, kept) * row,
          std::min(boxes, kept) * row};
}

Sizes TransposeConvScratch(const Model& model, const OperatorInfo& op,
                           const TensorInfo& result) {
  const TensorInfo* image = model.Input(op, 2);
  if (image == nullptr) return {};
  if (image->dtype == DType::kI8) return {4 * Elements(&result)};
  if (image->dtype != DType::kI16) return {};
  const TensorInfo* bias = model.Input(op, 3);
  const bool widened = bias != nullptr && bias->dtype == DType::kI16;
  return {widened ? 8 * Elements(bias) : 0, 8 * Elements(&result)};
}

Sizes Requested(const Model& model, const OperatorInfo& op,
                const TensorInfo& first, const TensorInfo& result) {
  const TensorInfo* second = model.Input(op, 1);
  const int64_t per_axis = 4 * std::ssize(first.shape);
  const bool quantised = !IsFloat(first.dtype);
  if (IsAny(op, {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"})) {
    // The filter, unpacked.
    return {second != nullptr && second->packed_bits > 0 ? Elements(second)
                                                         : 0};
  }
  if (IsAny(op, {"MEAN", "SUM"})) {
    const bool sums = first.dtype == DType::kI8 || first.dtype == DType::kI16;
    return {sums ? 4 * Elements(&result) : 0, per_axis, 4 * Elements(second)};
  }
  if (IsAny(op, {"REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL"})) {
    return {per_axis, 4 * Elements(second)};
  }
  if (op.Is("SVDF")) {
    return {4 * Extent(&first, 0) * Extent(second, 0),
            quantised ? 4 * Elements(&result) : 0};
  }
  if (op.Is("UNIDIRECTIONAL_SEQUENCE_LSTM")) {
    const TensorInfo* cell_state = model.Input(op, 19);
    return Sizes(4, cell_state != nullptr ? cell_state->bytes : 0);
  }
  if (op.Is("TRANSPOSE_CONV")) return TransposeConvScratch(model, op, result);
  if (op.Is("MIRROR_PAD")) return {per_axis, per_axis};
  // A pointer for each input, at its widest.
  if (op.Is("ADD_N")) return {8 * std::ssize(op.inputs)};
  if (op.IsCustom(kDetection)) return DetectionScratch(model, op);
  if (op.IsCustom(kRfft)) {
    return {CustomCount(op, "fft_length") * ElementBytes(first.dtype)};
  }
  return {};
}

}  // namespace

bool MayOverwrite(const Model& model, const OperatorInfo& op, size_t input) {
  const TensorInfo* x = model.Input(op, input);
  if (x == nullptr || op.outputs.size() != 1) return false;
  const TensorInfo& y = model.tensors[op.outputs[0]];
  if (x->bytes != y.bytes || x->packed_bits > 0 || y.packed_bits > 0)
    return false;
  if (op.Is("QUANTIZE")) {
    return input == 0 && ElementBytes(x->dtype) == ElementBytes(y.dtype);
  }
  if (x->dtype != y.dtype) return false;
  if (IsAny(op, {"ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "ADD_N"})) {
    return x->shape == y.shape;
  }
  if (input != 0) return false;
  if (op.Is("SOFTMAX")) return y.dtype == DType::kF32 || y.dtype == DType::kI8;
  // SQUEEZE is missing because it calls memcpy whatever the addresses.
  return IsAny(op, {"RESHAPE", "EXPAND_DIMS", "RELU", "RELU6", "LEAKY_RELU",
                    "ELU", "LOGISTIC", "TANH", "HARD_SWISH", "ABS", "NEG",
                    "EXP", "SQRT", "RSQRT", "FLOOR", "CEIL", "ROUND"});
}

std::vector<int64_t> ScratchBytes(const Model& model, const OperatorInfo& op) {
  const TensorInfo* first = model.Input(op, 0);
  if (first == nullptr || op.outputs.empty()) return {};
  Sizes sizes = Requested(model, op, *first, model.tensors[op.outputs[0]]);
  std::erase(sizes, 0);
  for (int64_t& size : sizes) size = std::min(size, kMaxScratchBytes);
  return sizes;
}

bool KnowsScratch(const OperatorInfo& op) {
  return !op.custom || op.IsCustom(kDetection) || op.IsCustom(kRfft);
}

}  // namespace memplan::tflite

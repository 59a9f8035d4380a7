#include "planner/hosts/tflite_micro/kernels.h"

#include <algorithm>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "flatbuffers/flexbuffers.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/Endian.h"
#include "planner/hosts/tflite_micro/cmsis_nn.h"
#include "planner/hosts/tflite_micro/kernel_table.h"
#include "planner/import/tflite/model_generated.h"
#include "schema/limits.h"
#include "schema/ops/primitives.h"

namespace memplan::tflite {
namespace {

// Kernels hold sizes in an int. It also keeps a product of two in range.
constexpr int64_t kMaxCount = int64_t{1} << 28;
constexpr int64_t kMaxKernelBytes = int64_t{1} << 38;

int64_t Elements(const TensorInfo* tensor) {
  return tensor != nullptr ? ElementCount(tensor->shape) : 0;
}

int64_t Extent(const TensorInfo* tensor, size_t axis) {
  return tensor != nullptr && axis < tensor->shape.size()
             ? std::min(tensor->shape[axis], kMaxCount)
             : 0;
}

// A custom operator's FlexBuffer and a zero, which ends a key that the file
// leaves open. Empty if it has none, and nothing if it cannot be read.
std::optional<std::vector<uint8_t>> CheckedOptions(const OperatorInfo& op) {
  constexpr size_t kMaxOptionBytes = 1024;
  const auto stored = AsSpan(op.table->custom_options());
  if (stored.size() > kMaxOptionBytes) return std::nullopt;
  // The copy is aligned.
  std::vector<uint8_t> bytes(stored.begin(), stored.end());
  if (bytes.empty()) return bytes;
  bytes.push_back(0);
  std::vector<uint8_t> visited;
  if (!flexbuffers::VerifyBuffer(bytes.data(), stored.size(), &visited)) {
    return std::nullopt;
  }
  return bytes;
}

// Adds what a reference kernel allocates beyond its row of the table.
class ReferenceKernel {
 public:
  // The operator has a first input and a result.
  ReferenceKernel(const Model& model, const OperatorInfo& op, fb::Target target,
                  KernelMemory& memory)
      : model_(model),
        op_(op),
        target_(target),
        x_(*model.Input(op, 0)),
        y_(model.tensors[op.outputs[0]]),
        memory_(memory) {}

  void Allocate() {
    using Rule = std::pair<std::string_view, void (ReferenceKernel::*)()>;
    static constexpr Rule kRules[] = {
        {"ADD_N", &ReferenceKernel::AddN},
        {"BATCH_MATMUL", &ReferenceKernel::BatchMatmul},
        {"CONV_2D", &ReferenceKernel::Conv},
        {"CUMSUM", &ReferenceKernel::Cumsum},
        {"DEPTHWISE_CONV_2D", &ReferenceKernel::Conv},
        {"DEPTH_TO_SPACE", &ReferenceKernel::CopyShape},
        {"EMBEDDING_LOOKUP", &ReferenceKernel::EmbeddingLookup},
        {"FULLY_CONNECTED", &ReferenceKernel::FullyConnected},
        {"GATHER", &ReferenceKernel::CopyShape},
        {"GATHER_ND", &ReferenceKernel::CopyShape},
        {"L2_POOL_2D", &ReferenceKernel::CopyShape},
        {"LOG_SOFTMAX", &ReferenceKernel::LogSoftmax},
        {"MEAN", &ReferenceKernel::Sum},
        {"MIRROR_PAD", &ReferenceKernel::MirrorPad},
        {"REDUCE_ALL", &ReferenceKernel::Reduce},
        {"REDUCE_MAX", &ReferenceKernel::Reduce},
        {"REDUCE_MIN", &ReferenceKernel::Reduce},
        {"RESHAPE", &ReferenceKernel::Reshape},
        {"SOFTMAX", &ReferenceKernel::Softmax},
        {"SPACE_TO_DEPTH", &ReferenceKernel::CopyShape},
        {"SUM", &ReferenceKernel::Sum},
        {"SVDF", &ReferenceKernel::Svdf},
        {"SignalDelay", &ReferenceKernel::Delay},
        {"SignalFilterBank", &ReferenceKernel::FilterBank},
        {"SignalFilterBankSpectralSubtraction", &ReferenceKernel::Subtraction},
        {"SignalFramer", &ReferenceKernel::Framer},
        {"SignalIrfft", &ReferenceKernel::Fourier},
        {"SignalOverlapAdd", &ReferenceKernel::OverlapAdd},
        {"SignalRfft", &ReferenceKernel::Fourier},
        {"SignalStacker", &ReferenceKernel::Stacker},
        {"TFLM_DECODE", &ReferenceKernel::Decode},
        {"TFLite_Detection_PostProcess", &ReferenceKernel::Detection},
        {"TRANSPOSE_CONV", &ReferenceKernel::TransposeConv},
        {"UNIDIRECTIONAL_SEQUENCE_LSTM", &ReferenceKernel::Lstm},
        {"ethos-u", &ReferenceKernel::EthosU},
    };
    for (const auto& [name, rule] : kRules) {
      if (name == op_.name) (this->*rule)();
    }
  }

 private:
  const TensorInfo* Input(size_t i) const { return model_.Input(op_, i); }
  int64_t Option(const char* key) const { return CustomCount(op_, key); }
  int64_t pointer() const { return kPointerBytes.On(target_); }
  int64_t per_axis() const { return 4 * std::ssize(x_.shape); }
  bool quantised() const { return IsNarrowInteger(x_.dtype); }

  void Keep(int64_t bytes, int64_t count = 1) {
    memory_.prepare_bytes += TailBuffers(bytes, count);
  }
  void KeepInInit(int64_t bytes) { memory_.init_bytes += TailBuffers(bytes); }
  // A multiplier and a shift for each.
  void KeepChannels(int64_t count) {
    memory_.channel_bytes += TailBuffers(4 * count, 2);
  }
  void Request(std::initializer_list<int64_t> sizes) {
    llvm::append_range(memory_.scratch, sizes);
  }

  std::span<const int32_t> StoredResultShape() const {
    return AsSpan(StoredTensor(model_, op_.outputs[0]).shape());
  }

  // The file is read-only, so a kernel that sets its result's shape copies it.
  void CopyShape() { Keep(4 + 4 * std::ssize(StoredResultShape())); }

  void UnpackFilter() {
    if (Input(1) != nullptr && Input(1)->packed_bits > 0) {
      Request({Elements(Input(1))});
    }
  }

  // Floats pay for the channels too.
  void Conv() {
    KeepChannels(Extent(Input(1), op_.Is("CONV_2D") ? 0 : 3));
    UnpackFilter();
  }

  void FullyConnected() {
    const TensorInfo* filter = Input(1);
    if (quantised() && filter != nullptr && filter->Scales().size() > 1) {
      KeepChannels(std::ssize(filter->Scales()));
    }
    UnpackFilter();
  }

  void TransposeConv() {
    KeepChannels(Extent(Input(1), 0));
    if (!IsNarrowInteger(y_.dtype)) return;
    for (size_t i = 1; i < op_.inputs.size(); ++i) {
      if (op_.inputs[i]) memory_.opened.push_back(*op_.inputs[i]);
    }
    memory_.opened.push_back(op_.outputs[0]);
    Request({4 * y_.bytes});
    if (Input(3) != nullptr && Input(3)->dtype == DType::kI16) {
      Request({8 * Elements(Input(3))});
    }
  }

  // It keeps a transposed copy of each operand that is not as it wants it.
  void BatchMatmul() {
    const auto transpose = [&](const TensorInfo* operand) {
      if (operand == nullptr) return;
      Keep(kEvalTensorBytes.On(target_));
      Keep(4 + 4 * std::ssize(operand->shape));
      Keep(Elements(operand) * ElementBytes(operand->dtype));
    };
    const wire::BatchMatmul* options = op_.table->options_as_BatchMatmul();
    if (quantised()) Keep(28);
    if (options != nullptr && options->transpose_left()) transpose(&x_);
    if (options == nullptr || !options->transpose_right()) transpose(Input(1));
    CopyShape();
  }

  void AddN() {
    if (quantised()) Keep(40);
    Request({pointer() * std::ssize(op_.inputs)});
  }

  void Cumsum() {
    if (quantised()) Keep(36);
  }

  void LogSoftmax() {
    if (quantised()) Keep(StructBytes{40, 28}.On(target_));
  }

  // Two tables of 513 entries.
  void Softmax() {
    if (x_.dtype == DType::kI16) Keep(2 * 513, 2);
  }

  void EmbeddingLookup() {
    CopyShape();
    Keep(2 * pointer());
  }

  void Reshape() {
    if (llvm::is_contained(StoredResultShape(), -1)) CopyShape();
  }

  void Reduce() { Request({per_axis(), 4 * Elements(Input(1))}); }

  void Sum() {
    if (quantised()) Request({4 * Elements(&y_)});
    Reduce();
  }

  void MirrorPad() { Request({per_axis(), per_axis()}); }

  void Svdf() {
    Request({4 * Extent(&x_, 0) * Extent(Input(1), 0)});
    if (quantised()) Request({4 * Elements(&y_)});
  }

  void Lstm() {
    const TensorInfo* cell_state = Input(19);
    memory_.scratch.assign(4, cell_state != nullptr ? cell_state->bytes : 0);
    if (!quantised()) return;
    // It prepares each gate as two FULLY_CONNECTEDs.
    for (size_t i = 1; i <= 8; ++i) {
      if (Input(i) != nullptr && Input(i)->Scales().size() > 1) {
        KeepChannels(std::ssize(Input(i)->Scales()));
      }
    }
  }

  void Detection() {
    const int64_t boxes = Extent(&x_, 1);
    const int64_t kept = Option("max_detections");
    const int64_t row = 4 * boxes;
    Request({boxes, 4 * row, 4 * Extent(Input(1), 1) * Extent(Input(1), 2), row,
             row, kept * row, kept * row, row, kept * row,
             std::max(Option("num_classes"), kept) * row,
             std::min(boxes, kept) * row});
  }

  // The address and the size of each operand.
  void EthosU() {
    const int64_t operands = std::ssize(op_.inputs) + std::ssize(op_.outputs);
    Request({8 * operands, pointer() * operands});
  }

  // A decoder for each result. The first byte of every second input picks a
  // table, Huffman codes or pruning.
  void Decode() {
    static constexpr StructBytes kDecoders[] = {{72, 36}, {56, 28}, {80, 40}};
    Keep(pointer() * std::ssize(op_.outputs));
    for (size_t i = 1; i < op_.inputs.size(); i += 2) {
      if (Input(i) == nullptr || Input(i)->data.empty()) continue;
      const auto kind = static_cast<uint8_t>(Input(i)->data[0]);
      Keep(kDecoders[std::min<size_t>(kind, 2)].On(target_));
    }
  }

  // A circular buffer holds each 16-bit sample twice.
  int64_t RingBytes(int64_t samples) const {
    return StructBytes{40, 24}.On(target_) + 4 * samples;
  }

  int64_t ExtentFromEnd(size_t axes) const {
    return std::max<int64_t>(Extent(&x_, x_.shape.size() - axes), 1);
  }

  void KeepRingForEachRow(int64_t samples) {
    const int64_t rows = Elements(&x_) / ExtentFromEnd(1);
    Keep(pointer() * rows, 2);
    Keep(RingBytes(samples), rows);
  }

  void Delay() {
    KeepRingForEachRow(ExtentFromEnd(1) + Option("delay_length"));
  }

  void Framer() {
    KeepRingForEachRow(RoundUp(Option("frame_size"),
                               std::max<int64_t>(Option("frame_step"), 1)));
  }

  void Stacker() {
    KeepInInit(
        RingBytes(Option("num_channels") * (Option("stacker_left_context") + 1 +
                                            Option("stacker_right_context"))));
  }

  void OverlapAdd() {
    const int64_t rows = Elements(&x_) / ExtentFromEnd(1) / ExtentFromEnd(2);
    Keep(pointer() * rows);
    Keep(ExtentFromEnd(1) * ElementBytes(x_.dtype), rows);
  }

  void FilterBank() { KeepInInit(8 * (Option("num_channels") + 1)); }
  void Subtraction() { KeepInInit(4 * Option("num_channels")); }

  // KISS FFT's state: three pointers, its factors, and complex twiddles and
  // work space for a transform of half the length.
  void Fourier() {
    constexpr int64_t kFactorBytes = 264;
    const int64_t length = Option("fft_length");
    const int64_t width = ElementBytes(x_.dtype);
    const bool forward = op_.name == "SignalRfft";
    const int64_t pointers = !forward && IsFloat(x_.dtype) ? 5 : 3;
    KeepInInit(pointers * pointer() + kFactorBytes +
               2 * width * (length / 2 + length / 2 * 3 / 2));
    if (forward) Request({length * width});
  }

  const Model& model_;
  const OperatorInfo& op_;
  fb::Target target_;
  const TensorInfo& x_;
  const TensorInfo& y_;
  KernelMemory& memory_;
};

std::vector<TensorIndex> OpenedTensors(const OperatorInfo& op,
                                       std::string_view letters) {
  std::vector<TensorIndex> opened;
  for (const char letter : letters) {
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      if (op.inputs[i] &&
          (letter == '*' ||
           (letter != 'y' && std::cmp_equal(i, letter - '0')))) {
        opened.push_back(*op.inputs[i]);
      }
    }
    if (letter == '*') llvm::append_range(opened, op.outputs);
    if (letter == 'y' && !op.outputs.empty()) opened.push_back(op.outputs[0]);
  }
  return opened;
}

}  // namespace

int64_t TailBuffers(int64_t bytes, int64_t count) {
  const int64_t each =
      RoundUp(std::min(bytes, kMaxKernelBytes), kHostAlignment);
  return each > 0 && count > kMaxKernelBytes / each ? kMaxKernelBytes
                                                    : each * count;
}

KernelMemory MemoryOf(const Model& model, const OperatorInfo& op,
                      fb::Target target) {
  const Kernel* kernel = FindKernel(op);
  if (kernel == nullptr) return {};
  KernelMemory memory{.init_bytes = TailBuffers(kernel->data.On(target)),
                      .opened = OpenedTensors(op, kernel->opened)};
  if (model.Input(op, 0) != nullptr && !op.outputs.empty()) {
    ReferenceKernel(model, op, target, memory).Allocate();
    AdaptToCmsisNn(model, op, target, memory);
  }
  for (int64_t& size : memory.scratch) size = std::min(size, kMaxKernelBytes);
  return memory;
}

std::vector<int64_t> ScratchBytes(const Model& model, const OperatorInfo& op,
                                  fb::Target target) {
  std::vector<int64_t> sizes = MemoryOf(model, op, target).scratch;
  std::erase(sizes, 0);
  return sizes;
}

bool KnowsScratch(const OperatorInfo& op) {
  return !op.custom || (FindKernel(op) != nullptr && CheckedOptions(op));
}

int64_t CustomCount(const OperatorInfo& op, const char* key) {
  const std::optional<std::vector<uint8_t>> bytes = CheckedOptions(op);
  if (!bytes || bytes->empty()) return 0;
  const flexbuffers::Reference root =
      flexbuffers::GetRoot(bytes->data(), bytes->size() - 1);
  return std::clamp<int64_t>(root.AsMap()[key].AsInt64(), 0, kMaxCount);
}

const wire::Tensor& StoredTensor(const Model& model, TensorIndex index) {
  const auto subgraph =
      std::ranges::upper_bound(model.subgraphs, index, {}, &SubgraphInfo::end);
  return *model.root->subgraphs()
              ->Get(subgraph - model.subgraphs.begin())
              ->tensors()
              ->Get(index - subgraph->begin);
}

Dims IntegersOf(const TensorInfo* tensor) {
  constexpr size_t kMaxNumbers = 16;
  Dims numbers;
  if (tensor == nullptr || tensor->dtype != DType::kI32) return numbers;
  for (size_t i = 0; i < std::min(tensor->data.size() / 4, kMaxNumbers); ++i) {
    numbers.push_back(static_cast<int32_t>(
        llvm::support::endian::read32le(tensor->data.data() + 4 * i)));
  }
  return numbers;
}

bool IsQuantised(const TensorInfo& tensor) {
  return !tensor.Scales().empty() &&
         flatbuffers::VectorLength(tensor.quantization->zero_points()) > 0;
}

}  // namespace memplan::tflite

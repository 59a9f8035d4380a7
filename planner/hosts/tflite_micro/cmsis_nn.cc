#include "planner/hosts/tflite_micro/cmsis_nn.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <utility>

#include "llvm/Support/MathExtras.h"
#include "planner/import/tflite/model_generated.h"
#include "planner/import/tflite/windows.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan::tflite {
namespace {

// It stops growing far above any arena.
int64_t BoundedProduct(std::initializer_list<int64_t> factors) {
  constexpr uint64_t kBound = uint64_t{1} << 40;
  uint64_t product = 1;
  for (const int64_t factor : factors) {
    product = llvm::SaturatingMultiply<uint64_t>(product,
                                                 std::max<int64_t>(factor, 0));
  }
  return static_cast<int64_t>(std::min(product, kBound));
}

// An image, or a filter with its output channels as `n`. It is all zeros for a
// tensor that is missing or of another rank, which the host refuses.
struct Nhwc {
  explicit Nhwc(const TensorInfo* tensor) {
    if (tensor == nullptr || tensor->shape.size() != 4) return;
    n = tensor->shape[0];
    h = tensor->shape[1];
    w = tensor->shape[2];
    c = tensor->shape[3];
  }

  int64_t n = 0;
  int64_t h = 0;
  int64_t w = 0;
  int64_t c = 0;
};

// What CMSIS-NN's wrappers look at to choose a kernel for a convolution.
struct ConvGeometry {
  template <typename Options>
  ConvGeometry(const TensorInfo* x, const TensorInfo* weights,
               const TensorInfo* y, const Options* options)
      : image(x), filter(weights), result(y) {
    if (options == nullptr) return;
    padded = options->padding() == wire::Padding::kSame;
    stride_h = std::max(options->stride_height(), 1);
    stride_w = std::max(options->stride_width(), 1);
    if constexpr (requires { options->dilation_width(); }) {
      dilated_w = options->dilation_width() != 1;
      dilated = dilated_w || options->dilation_height() != 1;
    }
  }

  int64_t window() const { return BoundedProduct({filter.h, filter.w}); }
  bool grouped() const { return image.c != filter.c; }
  bool pointwise() const { return window() == 1 && !dilated && !grouped(); }
  // The kernel that CMSIS-NN calls 1xN takes these.
  bool along_one_row() const {
    return !pointwise() && image.h == 1 && filter.h == 1 && !dilated_w &&
           !grouped() && stride_w * image.c % 4 == 0;
  }
  // How far the windows reach beyond the row. Negative if they fall short.
  int64_t overhang() const {
    return (result.w - 1) * stride_w + filter.w - image.w;
  }
  int64_t left_pad() const {
    return padded ? std::max<int64_t>(overhang(), 0) / 2 : 0;
  }
  int64_t right_pad() const { return left_pad() + overhang() % 2; }
  int64_t WindowsOver(int64_t pad) const {
    return pad == 0 ? 0 : std::max<int64_t>(DivideUp(pad, stride_w), 1);
  }
  // Whether some window counts as padded at both ends.
  bool ends_meet() const {
    return WindowsOver(left_pad()) + WindowsOver(right_pad()) > result.w;
  }
  // The zeros that the int8 1xN kernel puts after the row.
  int64_t right_zeros() const {
    return overhang() % 2 != 0 ? WindowsOver(right_pad()) : left_pad();
  }
  // It takes the first window that it pads on the right to lack one column.
  bool pads_right_wrongly() const {
    const int64_t windows = WindowsOver(right_pad());
    return windows > 0 && !ends_meet() &&
           (right_pad() - (windows - 1) * stride_w != 1 ||
            right_zeros() < right_pad());
  }

  // Of a transposed convolution. A deep image with short strides becomes a
  // plain convolution. Any other is summed in a few rows of the result.
  bool sums_rows() const {
    return image.c <= 16 || std::max(stride_h, stride_w) > 2;
  }
  int64_t rows_cut_off() const {
    return Window{filter.h, stride_h, padded}.PadsOn(result.h).before;
  }
  // That kernel cuts them off only by whole strides, and after the last stride
  // at the bottom.
  int64_t rows_written() const {
    const int64_t top = rows_cut_off();
    const int64_t end = BoundedProduct({image.h, stride_h});
    const int64_t last = std::min(end + filter.h - stride_h, top + result.h);
    return std::max<int64_t>(end - RoundUp(top, stride_h), 0) +
           std::max<int64_t>(last - std::max(end, top), 0);
  }

  Nhwc image;
  Nhwc filter;
  Nhwc result;
  bool padded = false;
  int64_t stride_h = 1;
  int64_t stride_w = 1;
  bool dilated_w = false;
  bool dilated = false;
};

class CmsisNnKernel {
 public:
  struct Row {
    std::string_view name;
    // Of the structure that its Init allocates, if not the reference's.
    int64_t data_bytes = 0;
    void (CmsisNnKernel::*adapt)(KernelMemory&) const = nullptr;
    // Null if it runs the operator.
    const char* (CmsisNnKernel::*limit)() const = nullptr;
  };

  // Null if the target's kernel is in all respects like the reference one.
  static const Row* Find(const OperatorInfo& op, fb::Target target) {
    using K = CmsisNnKernel;
    static constexpr Row kRows[] = {
        {"ADD", 0, nullptr, &K::ZeroPointLimit},
        {"AVERAGE_POOL_2D", 36, &K::AveragePool},
        {"BATCH_MATMUL", 36, &K::BatchMatmul, &K::RankLimit},
        {"CONV_2D", 60, &K::Conv, &K::ConvLimit},
        {"DEPTHWISE_CONV_2D", 60, &K::Depthwise, &K::ConvLimit},
        {"FULLY_CONNECTED", 72, &K::FullyConnected, &K::FullyConnectedLimit},
        {"MAXIMUM", 0, nullptr, &K::RankLimit},
        {"MAX_POOL_2D", 36},
        {"MINIMUM", 0, nullptr, &K::RankLimit},
        {"PAD", 0, nullptr, &K::PadLimit},
        {"PADV2", 0, nullptr, &K::PadLimit},
        {"SOFTMAX", 64},
        {"SVDF", 40, &K::Svdf, &K::SvdfLimit},
        {"TRANSPOSE", 0, nullptr, &K::TransposeLimit},
        {"TRANSPOSE_CONV", 76, &K::TransposeConv, &K::TransposeConvLimit},
        {"UNIDIRECTIONAL_SEQUENCE_LSTM", 912, &K::Lstm, &K::LstmLimit},
    };
    if (!UsesCmsisNn(target)) return nullptr;
    const Row* row = std::ranges::find_if(
        kRows, [&](const Row& candidate) { return op.Is(candidate.name); });
    return row != std::end(kRows) ? row : nullptr;
  }

  CmsisNnKernel(const Model& model, const OperatorInfo& op, fb::Target target)
      : model_(model),
        op_(op),
        helium_(target == fb::Target::kCortexM55),
        y_(model.tensors[op.outputs[0]]) {}

  bool MiscomputesRow() const {
    const std::optional<ConvGeometry> conv = HeliumRow();
    return conv && !int4_filter() && conv->pads_right_wrongly();
  }

  // Only the int8 kernel with a stride of 1 is always right.
  bool ErrsOnOneRow() const {
    const std::optional<ConvGeometry> conv = HeliumRow(/*rows=*/1);
    return conv && (conv->stride_w > 1 || int4_filter());
  }

  bool SkipsRows() const {
    if (!op_.Is("TRANSPOSE_CONV") || !int8()) return false;
    const ConvGeometry conv = TransposedShapes();
    return conv.sums_rows() && (conv.rows_written() < conv.result.h ||
                                conv.rows_cut_off() % conv.stride_h != 0);
  }

  // It then asserts that its scratch is not among the model's first four.
  bool SpreadsOneScale() const {
    return op_.Is("FULLY_CONNECTED") && RunsAsConv() && !per_channel();
  }

 private:
  const TensorInfo* Input(size_t i) const { return model_.Input(op_, i); }
  bool int8() const { return y_.dtype == DType::kI8; }
  bool int16() const { return y_.dtype == DType::kI16; }
  bool int4_filter() const {
    return Input(1) != nullptr && Input(1)->packed_bits > 0;
  }
  bool per_channel() const {
    return Input(1) != nullptr && Input(1)->Scales().size() > 1;
  }
  bool IsComputed(size_t i) const {
    return Input(i) != nullptr && Input(i)->home != Home::kConstant;
  }

  static int64_t LastExtent(const TensorInfo* tensor) {
    return tensor != nullptr && !tensor->shape.empty() ? tensor->shape.back()
                                                       : 0;
  }

  static void RequestOnly(int64_t bytes, KernelMemory& memory) {
    memory.scratch.clear();
    if (bytes > 0) memory.scratch.push_back(bytes);
  }

  ConvGeometry ConvShapes() const {
    return {Input(0), Input(1), &y_, op_.table->options_as_Conv()};
  }

  ConvGeometry DepthwiseShapes() const {
    return {Input(0), Input(1), &y_, op_.table->options_as_DepthwiseConv()};
  }

  ConvGeometry TransposedShapes() const {
    return {Input(2), Input(1), &y_, op_.table->options_as_TransposeConv()};
  }

  // Of a fully connected layer: as a 1x1 convolution, which wants a scale for
  // each channel.
  bool RunsAsConv() const {
    return int8() && !int4_filter() && y_.shape.size() > 2 &&
           LastExtent(Input(1)) % 4 == 0;
  }

  // Helium runs a depthwise convolution of one channel as a plain one.
  std::optional<ConvGeometry> AsPlainConv(ConvGeometry depthwise) const {
    if (!helium_ || int4_filter() || depthwise.image.c != 1 ||
        depthwise.result.c <= 1) {
      return std::nullopt;
    }
    std::swap(depthwise.filter.n, depthwise.filter.c);
    return depthwise;
  }

  // Nothing unless the operator reaches one of Helium's 1xN kernels, or would
  // if its image had so many `rows`.
  std::optional<ConvGeometry> HeliumRow(
      std::optional<int64_t> rows = {}) const {
    if (!helium_ || !int8()) return std::nullopt;
    std::optional<ConvGeometry> conv;
    if (op_.Is("CONV_2D")) conv = ConvShapes();
    if (op_.Is("DEPTHWISE_CONV_2D")) conv = AsPlainConv(DepthwiseShapes());
    if (conv && rows) conv->image.h = *rows;
    return conv && conv->along_one_row() ? conv : std::nullopt;
  }

  // The general int8 convolution gathers windows: four at once as they are on
  // Helium, and otherwise two, widened to 16 bits.
  int64_t GatheredBytes(const ConvGeometry& conv) const {
    const int64_t column = BoundedProduct({conv.window(), conv.image.c});
    return 4 * RoundUp(column, helium_ ? 16 : 4);
  }

  // Helium's 1xN kernel copies only the padded ends of the row, one at a time.
  int64_t RowEndBytes(const ConvGeometry& conv) const {
    if (conv.ends_meet()) return GatheredBytes(conv);
    const int64_t zeros = std::max(conv.left_pad(), conv.right_zeros() - 1);
    return BoundedProduct({conv.filter.w + zeros, conv.image.c});
  }

  // An int4 filter is read as it is stored, with the scratch of an int8 one.
  void Conv(KernelMemory& memory) const {
    const ConvGeometry conv = ConvShapes();
    int64_t bytes = 0;
    if (int16()) {
      const int64_t column = BoundedProduct({conv.window(), conv.image.c});
      bytes = helium_ ? 8 * RoundUp(column, 8) : 4 * column;
    } else if (!int8()) {
      memory.channel_bytes = 0;
    } else if (HeliumRow()) {
      bytes = RowEndBytes(conv);
    } else if (!conv.pointwise()) {
      bytes = GatheredBytes(conv);
    }
    RequestOnly(bytes, memory);
  }

  int64_t DepthwiseBytes() const {
    constexpr int64_t kHeliumChannelsAtOnce = 124;
    const ConvGeometry conv = DepthwiseShapes();
    if (const std::optional<ConvGeometry> plain = AsPlainConv(conv)) {
      // A transposed copy of the filter follows the windows. The host sizes
      // those with a stride that it has not set, and so may take the smaller
      // size of the 1xN kernel.
      return (plain->pointwise() ? 0 : GatheredBytes(*plain)) +
             BoundedProduct({conv.window(), conv.result.c});
    }
    if (conv.image.c != conv.result.c || conv.image.n != 1 || conv.dilated) {
      return 0;
    }
    if (helium_) return 4 * kHeliumChannelsAtOnce * conv.window();
    if (conv.filter.h == 3 && conv.filter.w == 3 && !int4_filter()) return 0;
    return BoundedProduct({2, conv.window(), conv.image.c});
  }

  void Depthwise(KernelMemory& memory) const {
    if (!int8() && !int16()) memory.channel_bytes = 0;
    RequestOnly(int8() ? DepthwiseBytes() : 0, memory);
  }

  // A plain convolution takes a reversed copy of the filter.
  void TransposeConv(KernelMemory& memory) const {
    if (!int8()) return;
    const ConvGeometry conv = TransposedShapes();
    if (!conv.sums_rows()) {
      memory.scratch = {
          GatheredBytes(conv),
          BoundedProduct({conv.window(), conv.image.c, conv.result.c})};
      return;
    }
    // CMSIS-NN compares the filter's width, too, with the vertical stride.
    const int64_t width = (conv.image.w - 1) * conv.stride_w +
                          std::max(conv.filter.w, conv.stride_h);
    const int64_t rows = std::max(conv.filter.h, conv.stride_h);
    memory.scratch = {BoundedProduct({4, rows, width, conv.result.c}), 0};
  }

  void FullyConnected(KernelMemory& memory) const {
    memory.scratch.clear();
    if (!int8() || int4_filter()) return;
    const int64_t units = LastExtent(&y_);
    if (RunsAsConv()) {
      if (!per_channel()) memory.scratch = {8 * units};
    } else if (helium_) {
      // The sum of each row of the filter, taken once if it cannot change.
      if (IsComputed(1) || IsComputed(2)) {
        memory.scratch = {4 * units};
      } else {
        memory.prepare_bytes += TailBuffers(4 * units);
      }
    }
  }

  void BatchMatmul(KernelMemory& memory) const {
    if (helium_ && int8()) RequestOnly(4 * LastExtent(&y_), memory);
  }

  void AveragePool(KernelMemory& memory) const {
    memory.opened.insert(memory.opened.end(), {*op_.inputs[0], op_.outputs[0]});
    if (!helium_ && (int8() || int16())) {
      RequestOnly(4 * LastExtent(&y_), memory);
    }
  }

  // The sum of each row of the feature weights.
  void Svdf(KernelMemory& memory) const {
    if (!helium_ || !int8() || Input(1) == nullptr || Input(1)->shape.empty()) {
      return;
    }
    memory.prepare_bytes += TailBuffers(4 * Input(1)->shape[0]);
  }

  // The sums of the rows of its eight matrices are as wide as a bias. It needs
  // three of the reference's four buffers.
  void Lstm(KernelMemory& memory) const {
    if (!int8() && !int16()) return;
    memory.prepare_bytes +=
        TailBuffers((int8() ? 4 : 8) * LastExtent(Input(18)), 8);
    memory.scratch.resize(3);
  }

  const char* ZeroPointLimit() const {
    const auto shifted = [](const TensorInfo* x) {
      return x->dtype == DType::kI16 && IsQuantised(*x) && x->ZeroPoint(0) != 0;
    };
    return shifted(Input(0)) || shifted(Input(1)) || shifted(&y_)
               ? "for int16 with a zero point"
               : nullptr;
  }

  const char* RankLimit() const {
    return y_.shape.size() > 4 ? "for more than 4 axes" : nullptr;
  }

  const char* TransposeLimit() const { return int8() ? RankLimit() : nullptr; }

  // It takes the last four axes for the whole.
  const char* PadLimit() const {
    return int8() && y_.shape.size() > 4 && y_.shape[0] > 1 ? RankLimit()
                                                            : nullptr;
  }

  const char* ConvLimit() const {
    if (op_.Is("CONV_2D") && ConvShapes().grouped() &&
        (int16() || int4_filter())) {
      return "with groups for int16 or int4";
    }
    if (const std::optional<ConvGeometry> conv = HeliumRow()) {
      if (conv->overhang() < -1) {
        return "over one row whose last two columns no window reaches";
      }
      if (int4_filter() && conv->ends_meet()) {
        return "for int4 over one row that is so short";
      }
    }
    return ZeroPointLimit();
  }

  const char* TransposeConvLimit() const {
    if (int16() && Input(3) == nullptr) return "for int16 without a bias";
    const ConvGeometry conv = TransposedShapes();
    if (!int8() || !conv.sums_rows()) return nullptr;
    if (conv.stride_w > std::max(conv.filter.w, conv.stride_h)) {
      return "with so wide a stride, which overruns its scratch";
    }
    return conv.rows_written() > conv.result.h
               ? "whose result ends within a stride, which it overruns"
               : nullptr;
  }

  const char* FullyConnectedLimit() const {
    if (y_.shape.size() < 2) return "for fewer than 2 axes";
    if (const char* limit = RankLimit()) return limit;
    if (!int16()) return nullptr;
    if (per_channel()) return "for int16 with a scale for each channel";
    if (Input(2) != nullptr && Input(2)->dtype != DType::kI64) {
      return "for int16 with an int32 bias";
    }
    return ZeroPointLimit();
  }

  const char* SvdfLimit() const {
    return helium_ && int8() && IsComputed(1)
               ? "whose weights are not constants"
               : nullptr;
  }

  // Inputs 1 to 15 are its weights and biases.
  const char* LstmLimit() const {
    for (size_t i = 1; i <= 15; ++i) {
      if (IsComputed(i)) return "whose weights are not constants";
    }
    return nullptr;
  }

  const Model& model_;
  const OperatorInfo& op_;
  bool helium_;
  const TensorInfo& y_;
};

}  // namespace

void AdaptToCmsisNn(const Model& model, const OperatorInfo& op,
                    fb::Target target, KernelMemory& memory) {
  const CmsisNnKernel::Row* row = CmsisNnKernel::Find(op, target);
  if (row == nullptr) return;
  if (row->data_bytes > 0) memory.init_bytes = TailBuffers(row->data_bytes);
  if (row->adapt != nullptr) {
    (CmsisNnKernel(model, op, target).*row->adapt)(memory);
  }
}

std::optional<std::string> CmsisNnLimit(const Model& model,
                                        const OperatorInfo& op,
                                        fb::Target target) {
  const CmsisNnKernel::Row* row = CmsisNnKernel::Find(op, target);
  if (row == nullptr || row->limit == nullptr) return std::nullopt;
  const char* limit = (CmsisNnKernel(model, op, target).*row->limit)();
  if (limit == nullptr) return std::nullopt;
  return std::string("in CMSIS-NN ") + limit;
}

bool ErrsOnOneRow(const Model& model, const OperatorInfo& op) {
  return CmsisNnKernel(model, op, fb::Target::kCortexM55).ErrsOnOneRow();
}

std::map<CmsisNnFault, std::string> FindCmsisNnFaults(const Model& model) {
  std::map<CmsisNnFault, std::string> faults;
  // For scratch, so far: without Helium and with it.
  size_t requests[2] = {};
  for (const SubgraphInfo& subgraph : model.subgraphs) {
    for (const OperatorInfo& op : subgraph.operators) {
      if (op.outputs.empty()) continue;
      const auto add = [&](CmsisNnFault fault, const char* format) {
        faults.try_emplace(fault,
                           Format(format, model.tensors[op.outputs[0]].name));
      };
      const CmsisNnKernel kernel(model, op, fb::Target::kCortexM55);
      if (kernel.MiscomputesRow()) {
        add(CmsisNnFault::kRowEnd,
            "On cortex-m55, CMSIS-NN miscomputes the end of '{0}', a strided "
            "convolution along one row; compare outputs on the device");
      }
      if (kernel.SkipsRows()) {
        add(CmsisNnFault::kSkippedRows,
            "On cortex-m4 and cortex-m55, CMSIS-NN miscomputes '{0}', a "
            "transposed convolution, and leaves stale bytes in it; compare "
            "outputs on the device");
      }
      if (kernel.SpreadsOneScale() && std::ranges::min(requests) < 4) {
        add(CmsisNnFault::kAssertion,
            "With CMSIS-NN, a mistaken assertion can halt at '{0}', a fully "
            "connected layer; define NDEBUG");
      }
      requests[0] += MemoryOf(model, op, fb::Target::kCortexM4).scratch.size();
      requests[1] += MemoryOf(model, op, fb::Target::kCortexM55).scratch.size();
    }
  }
  return faults;
}

}  // namespace memplan::tflite

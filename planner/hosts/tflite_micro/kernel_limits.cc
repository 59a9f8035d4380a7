#include "planner/hosts/tflite_micro/kernel_limits.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "planner/hosts/tflite_micro/kernels.h"
#include "planner/import/tflite/model_generated.h"

namespace memplan::tflite {
namespace {

// A tensor's first scale and zero point, or zeros.
struct FirstScheme {
  explicit FirstScheme(const TensorInfo& tensor)
      : scale(IsQuantised(tensor) ? tensor.Scales()[0] : 0),
        zero(IsQuantised(tensor) ? tensor.ZeroPoint(0) : 0) {}

  bool operator==(const FirstScheme&) const = default;

  double scale;
  int64_t zero;
};

class LimitCheck {
 public:
  LimitCheck(const Model& model, const OperatorInfo& op)
      : model_(model), op_(op) {}

  std::optional<std::string> Run() {
    using Rule = std::pair<std::string_view, void (LimitCheck::*)()>;
    // An operator may have several rows.
    static constexpr Rule kRules[] = {
        {"ABS", &LimitCheck::ScaledIfInt8},
        {"ABS", &LimitCheck::Symmetric},
        {"ADD", &LimitCheck::Add},
        {"ADD_N", &LimitCheck::AddN},
        {"AVERAGE_POOL_2D", &LimitCheck::Pool},
        {"BATCH_MATMUL", &LimitCheck::Symmetric},
        {"CONCATENATION", &LimitCheck::Concatenation},
        {"CONCATENATION", &LimitCheck::Symmetric},
        {"CONV_2D", &LimitCheck::Conv},
        {"CUMSUM", &LimitCheck::ScaledIfInt8},
        {"DEPTHWISE_CONV_2D", &LimitCheck::Conv},
        {"DIV", &LimitCheck::PlainIfInt32},
        {"EMBEDDING_LOOKUP", &LimitCheck::EmbeddingLookup},
        {"EQUAL", &LimitCheck::Compare},
        {"FULLY_CONNECTED", &LimitCheck::FullyConnected},
        {"GREATER", &LimitCheck::Compare},
        {"GREATER_EQUAL", &LimitCheck::Compare},
        {"HARD_SWISH", &LimitCheck::HardSwish},
        {"IF", &LimitCheck::Call},
        {"L2_NORMALIZATION", &LimitCheck::L2Norm},
        {"LESS", &LimitCheck::Compare},
        {"LESS_EQUAL", &LimitCheck::Compare},
        {"LOGISTIC", &LimitCheck::Sigmoid},
        {"LOG_SOFTMAX", &LimitCheck::LogSoftmax},
        {"MAX_POOL_2D", &LimitCheck::Pool},
        {"MUL", &LimitCheck::Scaled},
        {"MUL", &LimitCheck::Symmetric},
        {"NOT_EQUAL", &LimitCheck::Compare},
        {"PAD", &LimitCheck::Pad},
        {"PADV2", &LimitCheck::Pad},
        {"PRELU", &LimitCheck::Prelu},
        {"QUANTIZE", &LimitCheck::Quantize},
        {"REDUCE_MAX", &LimitCheck::KeepsScheme},
        {"REDUCE_MIN", &LimitCheck::KeepsScheme},
        {"RELU", &LimitCheck::Symmetric},
        {"RESHAPE", &LimitCheck::Reshape},
        {"RESIZE_BILINEAR", &LimitCheck::ResizeBilinear},
        {"REVERSE_V2", &LimitCheck::Reverse},
        {"RSQRT", &LimitCheck::ScaledIfInt8},
        {"RSQRT", &LimitCheck::Symmetric},
        {"SOFTMAX", &LimitCheck::Softmax},
        {"SQUARED_DIFFERENCE", &LimitCheck::Scaled},
        {"SQUARED_DIFFERENCE", &LimitCheck::Symmetric},
        {"STRIDED_SLICE", &LimitCheck::StridedSlice},
        {"SUB", &LimitCheck::Add},
        {"SVDF", &LimitCheck::Svdf},
        {"SignalIrfft", &LimitCheck::TypeOption},
        {"SignalOverlapAdd", &LimitCheck::TypeOption},
        {"SignalRfft", &LimitCheck::TypeOption},
        {"TANH", &LimitCheck::Sigmoid},
        {"TFLM_DECODE", &LimitCheck::Decode},
        {"TFLite_Detection_PostProcess", &LimitCheck::Detection},
        {"TRANSPOSE_CONV", &LimitCheck::Conv},
        {"UNIDIRECTIONAL_SEQUENCE_LSTM", &LimitCheck::Lstm},
        {"WHILE", &LimitCheck::Call},
    };
    for (const auto& [name, rule] : kRules) {
      if (name == op_.name) (this->*rule)();
    }
    if (exceeded_ == nullptr) return std::nullopt;
    return exceeded_;
  }

 private:
  // Returns `holds`.
  bool Require(bool holds, const char* otherwise) {
    if (!holds && exceeded_ == nullptr) exceeded_ = otherwise;
    return holds;
  }

  bool Has(size_t i) const { return model_.Input(op_, i) != nullptr; }
  const TensorInfo& X(size_t i = 0) const { return *model_.Input(op_, i); }
  const TensorInfo& Y(size_t i = 0) const {
    return model_.tensors[op_.outputs[i]];
  }
  bool Gives(DType dtype) const { return Y().dtype == dtype; }
  bool quantised() const { return IsNarrowInteger(Y().dtype); }

  // Of the result, and of the inputs that have its type.
  template <typename Test>
  bool AllOfItsType(Test test) const {
    for (size_t i = 0; i < op_.inputs.size(); ++i) {
      if (Has(i) && Gives(X(i).dtype) && !test(X(i))) return false;
    }
    return test(Y());
  }

  void Scaled() {
    if (!quantised()) return;
    Require(
        AllOfItsType([](const auto& x) { return FirstScheme(x).scale > 0; }),
        "for narrow integers without a scale");
  }

  void ScaledIfInt8() {
    if (Gives(DType::kI8) || IsQuantised(X())) Scaled();
  }

  void Symmetric() {
    if (!Gives(DType::kI16)) return;
    Require(
        AllOfItsType([](const auto& x) { return FirstScheme(x).zero == 0; }),
        "for int16 with a zero point");
  }

  void PlainIfInt32() {
    if (!Gives(DType::kI32)) return;
    Require(!IsQuantised(X(0)) && !IsQuantised(X(1)), "for int32 with a scale");
  }

  void KeepsScheme() {
    if (!Gives(DType::kI8)) return;
    Require(AllOfItsType([&](const TensorInfo& x) {
              return FirstScheme(x) == FirstScheme(Y());
            }),
            "that changes the scale or zero point");
  }

  // `tolerance` is a share of the scale.
  void RequireResult(double scale, int64_t zero, double tolerance,
                     const char* otherwise) {
    const FirstScheme y(Y());
    Require(y.zero == zero && std::abs(y.scale - scale) <= tolerance * scale,
            otherwise);
  }

  void Add() {
    Scaled();
    PlainIfInt32();
    if (!quantised()) return;
    const double largest =
        std::max(FirstScheme(X(0)).scale, FirstScheme(X(1)).scale);
    const double headroom = Gives(DType::kI8) ? 1 << 20 : 1 << 15;
    Require(2 * largest < headroom * FirstScheme(Y()).scale,
            "whose result's scale is so much finer than an input's");
  }

  void AddN() {
    Scaled();
    for (size_t i = 1; i < op_.inputs.size(); ++i) {
      Require(X(i).shape == X().shape, "that broadcasts");
      Require(!quantised() || FirstScheme(X(i)) == FirstScheme(X()),
              "whose inputs differ in scale or zero point");
    }
  }

  void Compare() {
    if (X().dtype != DType::kI8) return;
    for (const size_t i : {0, 1}) {
      const double scale = FirstScheme(X(i)).scale;
      Require(scale > 0 && scale < 1, "for int8 without a scale below 1");
    }
  }

  void Concatenation() {
    const auto* options = op_.table->options_as_Concatenation();
    Require(op_.inputs.size() <= 10, "of more than 10 inputs");
    Require(
        options == nullptr || options->activation() == wire::Activation::kNone,
        "with an activation");
    KeepsScheme();
  }

  void L2Norm() {
    const auto* options = op_.table->options_as_L2Norm();
    Require(
        options == nullptr || options->activation() == wire::Activation::kNone,
        "with an activation");
  }

  void RequireScaleForEachChannel(const TensorInfo& filter, size_t axis) {
    const int64_t scales = std::ssize(filter.Scales());
    if (scales <= 1) return;
    const auto stored = static_cast<size_t>(filter.quantization->axis());
    Require(std::max(axis, stored) < filter.shape.size() &&
                filter.shape[axis] == scales && filter.shape[stored] == scales,
            "whose filter's scales are not one for each output channel");
  }

  void Conv() {
    const TensorInfo& image = X(op_.Is("TRANSPOSE_CONV") ? 2 : 0);
    Require(image.shape.size() == 4 && X(1).shape.size() == 4,
            "for fewer than 4 axes");
    Require(!op_.Is("DEPTHWISE_CONV_2D") || op_.inputs.size() == 2 || Has(2),
            "whose bias is listed as omitted");
    if (!quantised()) return;
    Require(IsQuantised(image) && IsQuantised(X(1)) && IsQuantised(Y()),
            "for narrow integers without a scale");
    RequireScaleForEachChannel(X(1), op_.Is("DEPTHWISE_CONV_2D") ? 3 : 0);
  }

  void FullyConnected() {
    if (!quantised()) return;
    const FirstScheme filter(X(1));

    RequireScaleForEachChannel(X(1), 0);
    if (X(1).Scales().size() > 1) {
      Require(X(1).packed_bits == 0, "for int4 with a scale for each channel");
    } else if (Has(2)) {
      const double error = std::abs(FirstScheme(X()).scale * filter.scale -
                                    FirstScheme(X(2)).scale);
      Require(error / FirstScheme(Y()).scale <= 0.02,
              "whose bias's scale is not the input's times the filter's");
    }
  }

  void EmbeddingLookup() {
    Require(Gives(X(1).dtype) || FirstScheme(X(1)).zero == 0,
            "that widens a table with a zero point");
  }

  void HardSwish() {
    if (!quantised()) return;
    Require(FirstScheme(X()).scale < 128 * FirstScheme(Y()).scale,
            "whose result's scale is so much finer than its input's");
  }

  void Pool() {
    Require(X().shape.size() == 4, "for fewer than 4 axes");
    if (!quantised()) return;
    const FirstScheme x(X());
    const FirstScheme y(Y());
    Require(std::abs(x.scale - y.scale) <= 1e-6 && x.zero == y.zero,
            "that changes the scale or zero point");
  }

  void Pad() {
    Require(
        !Has(2) || !Gives(DType::kI8) || FirstScheme(X(2)) == FirstScheme(Y()),
        "whose value differs from its result in scale or zero point");
  }

  void Prelu() {
    Require(quantised() || Y().shape.size() <= 4,
            "for floats with more than 4 axes");
  }

  void TypeOption() {
    Require(
        CustomCount(op_, "T") == StoredTensor(model_, op_.outputs[0]).type(),
        "whose option T is not its type");
  }

  void Quantize() {
    Require(IsQuantised(Y()) && Y().Scales().size() == 1,
            "whose result has no scale, or several");
  }

  void Sigmoid() {
    Symmetric();
    if (Gives(DType::kI16)) {
      RequireResult(0x1p-15, 0, 6.9e-4, "whose result's scale is not 1/32768");
    } else if (Gives(DType::kI8) && op_.Is("LOGISTIC")) {
      Require(FirstScheme(Y()).zero == -128,
              "whose result's zero point is not -128");
    }
  }

  void Softmax() {
    if (!quantised()) return;
    if (X().dtype == DType::kI16) {
      Symmetric();
      RequireResult(0x1p-15, 0, 1e-3, "whose result's scale is not 1/32768");
      return;
    }
    if (Gives(DType::kI16)) {
      RequireResult(0x1p-16, -32768, 1e-3,
                    "without a result in 65536ths from -32768");
    } else {
      RequireResult(0x1p-8, -128, 0, "without a result in 256ths from -128");
    }
    // The host's multiplier for differences must be above 1.
    const wire::Softmax* options = op_.table->options_as_Softmax();
    const double beta = options != nullptr ? options->beta() : 0;
    Require(beta * FirstScheme(X()).scale > 0x1p-26,
            "whose input's scale times beta is so small");
  }

  void LogSoftmax() {
    Scaled();
    if (!quantised()) return;
    RequireResult(0x1p-4, 127, 0, "without a result in 16ths up to 127");
  }

  void Reshape() {
    Require(ElementCount(X().shape) == ElementCount(Y().shape),
            "that changes the number of elements");
  }

  void ResizeBilinear() {
    const auto* options = op_.table->options_as_ResizeBilinear();
    Require(options == nullptr || !options->align_corners() ||
                !options->half_pixel(),
            "with both aligned corners and half-pixel centres");
  }

  void Reverse() {
    Dims axes = IntegersOf(&X(1));
    for (int64_t& axis : axes) {
      if (axis < 0) axis += std::ssize(X().shape);
    }
    std::ranges::sort(axes);
    for (size_t i = 1; i < axes.size(); ++i) {
      Require(int64_t{axes[i - 1]} + 1 == axes[i],
              "along axes that are not neighbours");
    }
  }

  // The host takes a bound for each axis of the input, and ignores these
  // options.
  void StridedSlice() {
    Require(ElementCount(X(1).shape) >= std::ssize(X().shape),
            "with fewer bounds than axes");
    const auto* options = op_.table->options_as_StridedSlice();
    if (options == nullptr) return;
    Require(options->new_axis_mask() == 0, "that adds axes");
    const auto ellipsis = static_cast<uint32_t>(options->ellipsis_mask());
    const auto whole =
        static_cast<uint32_t>(options->begin_mask() & options->end_mask());
    Require((ellipsis & ~whole) == 0, "with an ellipsis");
    Require(!options->offset() ||
                std::ranges::all_of(IntegersOf(&X(1)), std::logical_not()),
            "whose ends count from its beginnings");
  }

  void Svdf() {
    Require(X(4).home == Home::kVariable, "whose state is not a variable");
    if (!quantised()) return;
    const double product = FirstScheme(X(4)).scale * FirstScheme(X(2)).scale;
    Require(std::abs(FirstScheme(X(3)).scale - product) < 1e-5,
            "whose bias's scale is not the state's times the weights'");
  }

  // Inputs 1 to 8 are weights, 12 to 15 biases, and 18 and 19 the state.
  void Lstm() {
    if (!Require(op_.inputs.size() == 24, "without all 24 operands")) return;
    const DType weight = quantised() ? DType::kI8 : DType::kF32;
    const DType bias = !quantised()        ? DType::kF32
                       : Gives(DType::kI8) ? DType::kI32
                                           : DType::kI64;
    const DType cell = quantised() ? DType::kI16 : DType::kF32;
    for (size_t i = 1; i < op_.inputs.size(); ++i) {
      const bool state = i == 18 || i == 19;
      if (i > 8 && (i < 12 || i > 15) && !state) {
        Require(!Has(i), "with peepholes, a projection or normalisation");
      } else if (Require(Has(i), "without all four gates and its state")) {
        const DType wanted = i == 18   ? Y().dtype
                             : i == 19 ? cell
                             : i > 8   ? bias
                                       : weight;
        Require(X(i).dtype == wanted && X(i).packed_bits == 0,
                "whose weights, biases or state have such types");
        Require(!state || X(i).home == Home::kVariable,
                "whose state is not a variable");
      }
    }
  }

  // The kernel does not size its results, and would write past them.
  void Detection() {
    const int64_t kept = CustomCount(op_, "max_detections");
    Require(Y(0).bytes >= 16 * kept && Y(1).bytes >= 4 * kept &&
                Y(2).bytes >= 4 * kept,
            "whose results' shapes are not in the file");
  }

  // Every second input starts with a kind and a version.
  void Decode() {
    Require(op_.inputs.size() == 2 * op_.outputs.size(),
            "without two inputs for each result");
    for (size_t i = 1; i < op_.inputs.size(); i += 2) {
      const std::string_view header = Has(i) ? X(i).data : "";
      Require(header.size() >= 2 && static_cast<uint8_t>(header[0]) <= 2 &&
                  header[1] == 1,
              "of such a kind or version");
    }
  }

  // Operands are copied to and from the subgraphs' own tensors.
  void Call() {
    const auto same = [&](const auto& ours,
                          std::span<const TensorIndex> theirs) {
      return std::ranges::equal(
          ours, theirs, [&](std::optional<TensorIndex> a, TensorIndex b) {
            return a && model_.tensors[*a].dtype == model_.tensors[b].dtype &&
                   ElementCount(model_.tensors[*a].shape) ==
                       ElementCount(model_.tensors[b].shape);
          });
    };
    const bool loops = op_.Is("WHILE");
    const auto arguments = std::span(op_.inputs).subspan(loops ? 0 : 1);
    for (size_t i = 0; i < op_.callees.size(); ++i) {
      const SubgraphInfo& callee = model_.subgraphs[op_.callees[i]];
      const bool tests = loops && i == 0;
      Require(same(arguments, callee.inputs) &&
                  (tests ? same(arguments, op_.outputs)
                         : callee.outputs.empty() ||
                               same(op_.outputs, callee.outputs)),
              "whose operands differ from its subgraphs' in type or size");
    }
  }

  const Model& model_;
  const OperatorInfo& op_;
  // The first.
  const char* exceeded_ = nullptr;
};

}  // namespace

std::optional<std::string> ExceededLimit(const Model& model,
                                         const OperatorInfo& op) {
  return LimitCheck(model, op).Run();
}

}  // namespace memplan::tflite

// Layers of well-known models, loaded on the CPU backend. The tests and the
// benchmark share them.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "runtime/cpu/cpu_backend.h"

namespace memplan::layers {

using Dims = std::vector<int64_t>;

struct Argument {
  Access access = Access::kAbsent;
  DType dtype = DType::kF32;
  Dims shape;
  Dims strides;  // C order if empty.
  // Each of its bytes. This makes a modest number in every float type.
  uint8_t fill = 0x3c;
};

struct Layer {
  std::string name;
  Op op;
  fb::AttributesT attributes;
  std::vector<Argument> arguments;
};

inline Argument In(const Dims& shape, const Dims& strides = {}) {
  return {Access::kRead, DType::kF32, shape, strides};
}

inline Argument Out(const Dims& shape) {
  return {Access::kWrite, DType::kF32, shape};
}

// The weight is stored [n, k], as PyTorch does.
inline Layer Linear(const std::string& name, int64_t m, int64_t n, int64_t k,
                    DType dtype = DType::kF32) {
  Layer layer{
      name,
      Op::kMatmul,
      {},
      {In({m, k}), In({k, n}, {1, k}), In({m, n}, {0, 1}), Out({m, n})}};
  for (Argument& argument : layer.arguments) argument.dtype = dtype;
  return layer;
}

inline Layer Conv(const std::string& name, int64_t inputs, int64_t outputs,
                  int64_t side, int64_t taps, int64_t stride,
                  int64_t groups = 1) {
  const Dims pads(2, taps / 2);
  return {name,
          Op::kConv,
          {.strides = {stride, stride},
           .pads_before = pads,
           .pads_after = pads,
           .dilations = {1, 1},
           .groups = groups},
          {In({1, inputs, side, side}),
           In({outputs, inputs / groups, taps, taps}),
           {},
           Out({1, outputs, side / stride, side / stride})}};
}

inline Layer CausalAttention(const std::string& name, int64_t tokens) {
  const Dims shape = {1, 12, tokens, 64};
  return {name,
          Op::kAttention,
          {.alpha = 0.125, .causal = true},
          {In(shape), In(shape), In(shape), {}, Out(shape), {}}};
}

inline Argument ChannelsLast(Argument image) {
  const Dims& shape = image.shape;
  image.strides = {ElementCount(shape), 1, shape[1] * shape[3], shape[1]};
  return image;
}

// A convolution as a default plan has it.
inline Layer Tuned(Layer conv) {
  conv.name += "_tuned";
  for (const int i : {ConvOp::kX, ConvOp::kWeight, ConvOp::kY}) {
    conv.arguments[i] = ChannelsLast(conv.arguments[i]);
  }
  Argument& weight = conv.arguments[ConvOp::kWeight];
  const Dims& shape = weight.shape;
  weight.strides[0] = ElementCount(shape) / shape[0];
  conv.attributes.packed = conv.attributes.winograd = shape[1] > 1;
  if (shape[1] == 1) weight.strides = {1, 1, shape[3] * shape[0], shape[0]};
  return conv;
}

// That in int8, with a ReLU and the input's zero point in its bias.
inline Layer Integer(Layer conv, const char* kind = "_int8") {
  const std::string name = conv.name + kind;
  conv = Tuned(conv);
  conv.name = name;
  conv.op = Op::kIntegerConv;
  fb::AttributesT& attributes = conv.attributes;
  attributes.packed = conv.arguments[ConvOp::kWeight].shape[1] % 4 == 0;
  attributes.winograd = false;
  attributes.input_offset = attributes.zero_point = -128;
  for (Argument& argument : conv.arguments) argument.dtype = DType::kI8;
  const Dims outputs = {conv.arguments[ConvOp::kY].shape[1]};
  conv.arguments[ConvOp::kBias] = {Access::kRead, DType::kI32, outputs};
  conv.arguments.insert(conv.arguments.end(),
                        {{Access::kRead, DType::kI32, outputs},
                         {Access::kRead, DType::kI8, outputs, {}, 0xf8},
                         {}});
  return conv;
}

inline Layer OfInt16(Layer conv) {
  conv = Integer(conv, "_int16");
  conv.attributes.rounding = fb::Rounding::kOnce;
  conv.attributes.input_offset = conv.attributes.zero_point = 0;
  conv.arguments[ConvOp::kX].dtype = DType::kI16;
  conv.arguments[ConvOp::kY].dtype = DType::kI16;
  return conv;
}

inline Layer OfInt4(Layer conv) {
  conv.arguments[ConvOp::kWeight].shape[1] /= 2;
  conv = Integer(conv, "_int4");
  conv.attributes.packed = false;
  conv.arguments[ConvOp::kWeight].dtype = DType::kI4x2;
  return conv;
}

inline Layer WithWeightZeros(Layer conv) {
  conv = Integer(conv, "_int8_weight_zeros");
  conv.arguments[IntegerConvOp::kWeightZeros] =
      conv.arguments[IntegerConvOp::kShifts];
  return conv;
}

inline Layer Unary(const std::string& name, Function function) {
  return {name,
          Op::kElementwise,
          {.function = function},
          {In({32, 3072}), Out({32, 3072})}};
}

// One token of each of nine heads, which share three heads' cache.
inline Layer Decoding(const std::string& name, int64_t tokens) {
  const Dims queries = {1, 9, 1, 64};
  const Dims cache = {1, 3, tokens, 64};
  return {name,
          Op::kAttention,
          {.alpha = 0.125},
          {In(queries), In(cache), In(cache), {}, Out(queries), {}}};
}

inline Layer Attention(const std::string& name, const Dims& shape) {
  return {name,
          Op::kAttention,
          {.alpha = 0.125},
          {In(shape), In(shape), In(shape), {}, Out(shape), {}}};
}

inline std::vector<Layer> ModelLayers() {
  const Dims hidden = {128, 768};
  const Dims wide = {128, 3072};
  const Dims image = {1, 64, 112, 112};
  const fb::AttributesT pooling = {.window = {3, 3},
                                   .strides = {2, 2},
                                   .pads_before = {1, 1},
                                   .pads_after = {1, 1},
                                   .dilations = {1, 1}};
  const Dims narrow = {1, 72, 28, 28};
  const Argument per_feature = In(hidden, {0, 1});
  const Argument per_channel = In({64});
  return {
      Linear("linear", 128, 3072, 768),
      Linear("linear_one_token", 1, 3072, 768),
      Linear("linear_bf16", 128, 3072, 768, DType::kBF16),
      CausalAttention("attention", 1024),
      Conv("conv7x7_stem", 3, 64, 224, 7, 2),
      Conv("conv3x3_56", 64, 64, 56, 3, 1),
      Conv("conv3x3_7", 512, 512, 7, 3, 1),
      Conv("conv1x1_28", 512, 128, 28, 1, 1),
      Conv("depthwise_56", 144, 144, 56, 3, 1, 144),
      Conv("depthwise_112_stride2", 96, 96, 112, 3, 2, 96),
      Tuned(Conv("conv3x3_56", 64, 64, 56, 3, 1)),
      Tuned(Conv("conv1x1_28", 512, 128, 28, 1, 1)),
      Tuned(Conv("depthwise_56", 144, 144, 56, 3, 1, 144)),
      Integer(Conv("conv7x7_stem", 3, 64, 224, 7, 2)),
      Integer(Conv("conv3x3_56", 64, 64, 56, 3, 1)),
      Integer(Conv("conv1x1_28", 512, 128, 28, 1, 1)),
      Integer(Conv("depthwise_56", 144, 144, 56, 3, 1, 144)),
      OfInt16(Conv("conv3x3_56", 64, 64, 56, 3, 1)),
      OfInt16(Conv("depthwise_56", 144, 144, 56, 3, 1, 144)),
      OfInt4(Conv("conv3x3_56", 64, 64, 56, 3, 1)),
      OfInt4(Conv("linear_one_token", 768, 3072, 1, 1, 1)),
      WithWeightZeros(Conv("conv3x3_56", 64, 64, 56, 3, 1)),
      {"max_pool", Op::kPool, pooling, {In(image), Out({1, 64, 56, 56}), {}}},
      {"batch_norm",
       Op::kBatchNorm,
       {.epsilon = 1e-5},
       {In(image),
        per_channel,
        per_channel,
        per_channel,
        per_channel,
        Out(image),
        {},
        {}}},
      {"layer_norm",
       Op::kNorm,
       {.centered = true, .epsilon = 1e-5},
       {In(hidden), per_feature, per_feature, Out(hidden), {}, {}}},
      {"softmax", Op::kSoftmax, {}, {In({12, 128, 128}), Out({12, 128, 128})}},
      {"gelu",
       Op::kElementwise,
       {.function = Function::kGelu},
       {In(wide), Out(wide)}},
      {"add",
       Op::kElementwise,
       {.function = Function::kAdd},
       {In(wide), In(wide), Out(wide)}},
      Unary("silu", Function::kSilu),
      Unary("gelu_tanh", Function::kGeluTanh),
      Unary("hardswish", Function::kHardSwish),
      Unary("tanh", Function::kTanh),
      Unary("log", Function::kLog),
      Unary("sin", Function::kSin),
      {"scale_channels",
       Op::kElementwise,
       {.function = Function::kMul},
       {ChannelsLast(In(narrow)), In(narrow, {0, 1, 0, 0}),
        ChannelsLast(Out(narrow))}},
      {"mean_of_pixels",
       Op::kReduce,
       {.reduction = Reduction::kMean, .axes = 2},
       {ChannelsLast(In(narrow)), Out({1, 72})}},
      {"to_channels_last",
       Op::kCopy,
       {},
       {In(narrow), ChannelsLast(Out(narrow))}},
      {"channel_shuffle",
       Op::kCopy,
       {},
       {In({784, 58, 2}, {116, 1, 58}), Out({784, 58, 2})}},
      {"max_pool_channels_last",
       Op::kPool,
       pooling,
       {ChannelsLast(In(image)), ChannelsLast(Out({1, 64, 56, 56})), {}}},
      {"layer_norm_96",
       Op::kNorm,
       {.centered = true, .epsilon = 1e-5},
       {In({3136, 96}),
        In({3136, 96}, {0, 1}),
        In({3136, 96}, {0, 1}),
        Out({3136, 96}),
        {},
        {}}},
      {"argmax",
       Op::kReduce,
       {.reduction = Reduction::kArgMax},
       {In({49152}), {Access::kWrite, DType::kI64}}},
      Attention("attention_16", {1, 12, 16, 32}),
      Attention("attention_49", {64, 3, 49, 32}),
      Attention("attention_197", {1, 12, 197, 64}),
      Attention("attention_1500", {1, 6, 1500, 64}),
      Decoding("attention_one_token", 512),
  };
}

// A backend that has prepared one layer.
class Loaded {
 public:
  explicit Loaded(const Layer& layer) : arguments_(layer.arguments) {
    builder_.Finish(fb::Attributes::Pack(builder_, &layer.attributes));
    for (Argument& argument : arguments_) {
      Dims& strides = argument.strides;
      const std::span<const int64_t> shape = argument.shape;
      while (strides.size() < shape.size()) {
        strides.push_back(ElementCount(shape.subspan(strides.size() + 1)));
      }
      operands_.push_back(
          {{{argument.dtype, shape, strides}, argument.access}});
    }
    call_ = {.op = layer.op,
             .attributes = flatbuffers::GetRoot<fb::Attributes>(
                 builder_.GetBufferPointer()),
             .operands = operands_};
    ok_ = backend_->Reserve({.steps = 1}).ok() && backend_->Prepare(call_).ok();
  }

  const Backend& backend() const { return *backend_; }

  // Gives the operands and the workspace their memory.
  bool Allocate() {
    for (size_t i = 0; i < operands_.size(); ++i) {
      operands_[i].data =
          Filled(Extent(operands_[i]).size(), arguments_[i].fill).data();
    }
    return ok_ &&
           backend_->BindWorkspace(Filled(backend_->workspace_bytes(), 0)).ok();
  }

  bool Launch() { return backend_->Launch(call_).ok(); }

 private:
  std::span<std::byte> Filled(size_t bytes, uint8_t fill) {
    auto& memory =
        memories_.emplace_back(bytes + kWorkspaceAlignment, std::byte{fill});
    void* start = memory.data();
    size_t room = memory.size();
    return {static_cast<std::byte*>(
                std::align(kWorkspaceAlignment, bytes, start, room)),
            bytes};
  }

  std::vector<Argument> arguments_;
  flatbuffers::FlatBufferBuilder builder_;
  std::vector<TensorRef> operands_;
  std::vector<std::vector<std::byte>> memories_;
  Call call_;
  std::unique_ptr<Backend> backend_ = MakeCpuBackend();
  bool ok_ = false;
};

}  // namespace memplan::layers

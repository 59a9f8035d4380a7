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

inline std::vector<Layer> ModelLayers() {
  const Dims hidden = {128, 768};
  const Dims wide = {128, 3072};
  const Dims image = {1, 64, 112, 112};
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
      {"max_pool",
       Op::kPool,
       {.window = {3, 3},
        .strides = {2, 2},
        .pads_before = {1, 1},
        .pads_after = {1, 1},
        .dilations = {1, 1}},
       {In(image), Out({1, 64, 56, 56}), {}}},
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
    for (TensorRef& operand : operands_) {
      operand.data = Filled(Extent(operand).size()).data();
    }
    return ok_ &&
           backend_->BindWorkspace(Filled(backend_->workspace_bytes())).ok();
  }

  bool Launch() { return backend_->Launch(call_).ok(); }

 private:
  // With 0x3c, which makes a modest number in every float type.
  std::span<std::byte> Filled(size_t bytes) {
    auto& memory =
        memories_.emplace_back(bytes + kWorkspaceAlignment, std::byte{0x3c});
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

// The operators that PT2E and torchao put around float ones, and ATen's fake
// quantisation.

#include <cfloat>
#include <utility>

#include "planner/build/affine.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

enum class Granularity : uint8_t { kTensor, kChannel, kToken, kGroup, kBlock };

// `dtype` narrows the bounds that are not given.
Bounds BoundsOf(const AtenCall& call, DType dtype) {
  const Bounds all = Bounds().Within(dtype);
  const Bounds given{all.Clamp(call.Int("quant_min", all.lowest)),
                     all.Clamp(call.Int("quant_max", all.highest))};
  Require(given.lowest <= given.highest);
  return given;
}

// How many neighbours share a scale along each axis.
Dims BlockOf(const AtenCall& call, Granularity granularity, const Dims& shape) {
  Dims block = shape;
  if (granularity == Granularity::kChannel) {
    block[call.Axis("axis", shape.size())] = 1;
  } else if (granularity == Granularity::kBlock) {
    block = call.Ints("block_size");
  } else if (granularity != Granularity::kTensor) {
    Require(!shape.empty());
    std::fill(block.begin(), block.end() - 1, 1);
    if (granularity == Granularity::kGroup) {
      block.back() = std::min(call.Int("group_size", 128), shape.back());
    }
  }
  Require(block.size() == shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    Require(block[axis] > 0 && shape[axis] % block[axis] == 0);
  }
  return block;
}

// For a first argument whose stored values have that type.
QParams QParamsOf(AtenCall& call, Granularity granularity, DType stored) {
  const Dims shape = call.In(0).shape;
  QParams qparams{.block = BlockOf(call, granularity, shape),
                  .bounds = BoundsOf(call, stored)};
  Dims blocks = shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    blocks[axis] /= qparams.block[axis];
  }
  const int first = granularity == Granularity::kBlock ? 2 : 1;
  for (const auto& [position, list] :
       {std::pair(first, &qparams.scale),
        std::pair(first + 1, &qparams.zero_point)}) {
    if (position > first && !call.Has(position)) continue;
    *list = call.TensorOrNumber(position);
    const Tensor* given = std::get_if<Tensor>(list);
    if (given == nullptr) continue;
    const Tensor narrow =
        given->dtype == DType::kF64 ? call.Cast(*given, DType::kF32) : *given;
    *list = call.ReshapeOrCopy(narrow, blocks);
  }
  return qparams;
}

void LowerQuantize(AtenCall& call, Granularity granularity) {
  const Tensor y = call.Result();
  QuantizeAffine(call, call.In(0), QParamsOf(call, granularity, y.dtype), y);
}

void LowerDequantize(AtenCall& call, Granularity granularity) {
  const Tensor x = call.In(0);
  DequantizeAffine(call, x, QParamsOf(call, granularity, x.dtype),
                   call.Result());
}

void LowerFakeQuantize(AtenCall& call, Granularity granularity) {
  const Bounds bounds = BoundsOf(call, DType::kI32);
  DType stored = DType::kI32;
  for (const DType dtype : {DType::kI16, DType::kU8, DType::kI8}) {
    if (bounds.Within(dtype) == bounds) stored = dtype;
  }
  const QParams qparams = QParamsOf(call, granularity, stored);
  // A zero point that is a float is added before rounding.
  const Tensor* zero_point = std::get_if<Tensor>(&qparams.zero_point);
  Require(zero_point == nullptr || !IsFloat(zero_point->dtype));
  const Tensor y = call.Result();
  const Tensor values = call.Temporary(stored, y.shape);
  QuantizeAffine(call, call.In(0), qparams, values);
  DequantizeAffine(call, values, qparams, y);
}

void ChooseByBlock(AtenCall& call, Granularity granularity,
                   const DynamicRange& range) {
  const Tensor x = call.In(0);
  const Dims block = BlockOf(call, granularity, x.shape);
  Dims split;
  Dims axes;
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    if (x.shape[axis] > block[axis])
      split.push_back(x.shape[axis] / block[axis]);
    if (block[axis] == 1) continue;
    axes.push_back(std::ssize(split));
    split.push_back(block[axis]);
  }
  ChooseQParams(call, ViewAs(x, split), axes, range, call.Result(0),
                call.Result(1));
}

void LowerChooseForTensor(AtenCall& call, bool symmetric) {
  DynamicRange range{BoundsOf(call, DType::kI32), call.Number("eps").real};
  if (symmetric) range.middle = call.Text("dtype", "") == "uint8" ? 128 : 0;
  ChooseByBlock(call, Granularity::kTensor, range);
}

void LowerChooseAffine(AtenCall& call) {
  const llvm::StringRef mapping = call.Text("mapping_type", "");
  Require(mapping == "SYMMETRIC" || mapping == "ASYMMETRIC");
  std::optional<DType> stored;
  for (const DType dtype : {DType::kI8, DType::kU8, DType::kI16, DType::kI32}) {
    if (call.Text("target_dtype", "").str() == DTypeName(dtype)) stored = dtype;
  }
  DynamicRange range{
      BoundsOf(call, Must(stored)),
      call.Real("eps", call.In(0).dtype == DType::kF16 ? 0x1p-14 : FLT_MIN)};
  if (mapping == "SYMMETRIC") {
    range.middle =
        (int64_t{range.bounds.lowest} + range.bounds.highest + 1) / 2;
  }
  ChooseByBlock(call, Granularity::kBlock, range);
}

}  // namespace

std::string QuantizationAdvice(const SourceNode& node) {
  const bool of_backend = node.space == "onednn" && node.name.contains('q');
  if (!of_backend && node.space != "torchao" &&
      !node.target.contains("quant") && !node.name.contains("scaled_mm") &&
      !node.name.contains("pack_mm")) {
    return "";
  }
  return Format("The quantised operator {0} does not run; {1}.", node.target,
                node.name.contains("fake_quant")
                    ? "export after convert_pt2e"
                    : "quantise with PT2E to int8, uint8 or int16, and export "
                      "before lowering to a backend");
}

void AddQuantizedRules(Rules& rules) {
  using enum Granularity;
  const auto decomposed = [](const std::string& name) {
    return "quantized_decomposed." + name;
  };
  for (const auto& [suffix, granularity] :
       {std::pair("tensor", kTensor), std::pair("channel", kChannel),
        std::pair("token", kToken), std::pair("channel_group", kGroup)}) {
    rules.Add(decomposed("quantize_per_") + suffix, LowerQuantize, granularity);
    rules.Add(decomposed("dequantize_per_") + suffix, LowerDequantize,
              granularity);
  }
  rules.Add(decomposed("choose_qparams"), LowerChooseForTensor,
            /*symmetric=*/false);
  rules.Add(decomposed("choose_qparams_symmetric"), LowerChooseForTensor,
            /*symmetric=*/true);
  rules.Add(decomposed("choose_qparams_per_token"), ChooseByBlock, kToken,
            DynamicRange{{-INT8_MAX, INT8_MAX}, 1e-5 / INT8_MAX, 0});
  rules.Add(decomposed("choose_qparams_per_token_asymmetric ") +
                decomposed("_choose_qparams_per_token_asymmetric_impl"),
            ChooseByBlock, kToken,
            DynamicRange{{INT8_MIN, INT8_MAX}, FLT_EPSILON});
  rules.Add("_int_mm", [](AtenCall& call) {
    const auto widened = [&](const Tensor& x) {
      Tensor wide = call.Temporary(DType::kI32, x.shape);
      DequantizeAffine(call, x, {}, wide);
      return wide;
    };
    const Tensor a = widened(call.In(0));
    call.Matmul(a, widened(call.In(1)), call.Result());
  });
  rules.Add("torchao.quantize_affine", LowerQuantize, kBlock);
  rules.Add("torchao.dequantize_affine", LowerDequantize, kBlock);
  rules.Add("torchao.choose_qparams_affine", LowerChooseAffine);
  rules.Add("fake_quantize_per_tensor_affine", LowerFakeQuantize, kTensor);
  rules.Add("fake_quantize_per_channel_affine", LowerFakeQuantize, kChannel);
}

}  // namespace memplan::pt2

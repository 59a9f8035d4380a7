#include "planner/models/quantization.h"

#include <cmath>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/models/decoder_builder.h"
#include "planner/models/linear.h"
#include "schema/limits.h"

namespace memplan::models {
namespace {

// The bytes that store one matrix, by the suffixes of their names.
std::vector<std::pair<const char*, Dims>> QuantizedParts(
    const Quantization& method, const Dims& shape) {
  const int64_t rows = shape[shape.size() - 2];
  const int64_t columns = shape.back();
  const auto blocks_of = [](int64_t extent, int64_t block) {
    return static_cast<double>(block == 0 ? 1 : DivideUp(extent, block));
  };
  const double blocks = blocks_of(rows, method.block_rows) *
                        blocks_of(columns, method.block_columns);
  const auto bytes_of = [](double bits) {
    return static_cast<int64_t>(std::ceil(bits / 8));
  };
  return {
      {"", {rows, DivideUp(columns * method.bits, 8)}},
      {"_scales", {bytes_of(blocks * method.scale_bits + method.matrix_bits)}},
      {"_zeros", {bytes_of(blocks * method.zero_bits)}},
      {"_columns", {DivideUp(columns * method.column_bits, 8)}}};
}

}  // namespace

std::string Quantization::Facts() const {
  return Format(" {0} {1} {2} {3}", method, bits, block_rows, block_columns);
}

Quantization Mxfp4() {
  return {.method = "mxfp4", .bits = 4, .block_columns = 32, .scale_bits = 8};
}

Quantization Nvfp4() {
  return {.method = "nvfp4",
          .bits = 4,
          .block_columns = 16,
          .scale_bits = 8,
          .matrix_bits = 64};
}

std::optional<Quantization> QuantizationNamed(const std::string& name,
                                              bool of_weights) {
  constexpr const char* kFp8Names[] = {
      "fp8",           "f8",         "float8", "fp8_e4m3", "fp8_e5m2",
      "float8_e4m3fn", "float8_e5m2"};
  if (llvm::is_contained(kFp8Names, name))
    return Quantization{.method = "fp8", .bits = 8};
  if (name == "int8" || name == "i8")
    return Quantization{.method = "int8", .bits = 8};
  if (name == "int4" || name == "i4") {
    return Quantization{
        .method = "int4", .bits = 4, .block_columns = of_weights ? 128 : 0};
  }
  if (!of_weights) return std::nullopt;
  if (name == "mxfp4") return Mxfp4();
  if (name == "nvfp4") return Nvfp4();
  if (name != "nf4") return std::nullopt;
  return Quantization{
      .method = name, .bits = 4, .block_columns = 64, .scale_bits = 32};
}

QuantizedWeights QuantizedWeights::OfLinearLayers(
    const Quantization& scheme, const std::map<std::string, Dims>& shapes) {
  QuantizedWeights weights{.method = scheme.method};
  // It stands for bitsandbytes, which transformers keeps from stacked experts.
  const size_t most_axes = scheme.method == "nf4" ? 2 : 3;
  for (const auto& [name, shape] : shapes) {
    const std::string module = ParentOf(name);
    if (IsMatrix(name, shape) && !IsEmbedding(module) && !IsGate(module) &&
        module != "lm_head" && shape.size() <= most_axes) {
      weights.modules[module] = scheme;
    }
  }
  return weights;
}

const Quantization* QuantizedWeights::Find(const std::string& module) const {
  const auto found = modules.find(module);
  return found == modules.end() ? nullptr : &found->second;
}

std::string QuantizedWeights::Facts() const {
  if (modules.empty()) return Quantization{.method = method}.Facts();
  const std::string first = modules.begin()->second.Facts();
  std::string facts = first;
  for (const auto& [module, scheme] : modules) {
    if (scheme.Facts() != first) facts += " " + module + scheme.Facts();
  }
  return facts;
}

bool IsGate(const std::string& module) {
  return module.ends_with(".mlp.gate") ||
         module.ends_with(".shared_expert_gate") ||
         module.ends_with(".indexer.weights_proj");
}

bool IsMatrix(const std::string& name, const Dims& shape) {
  return shape.size() >= 2 && name.ends_with(".weight") &&
         name.find("conv") == std::string::npos;
}

int64_t QuantizedBytes(const Quantization& method, const Dims& shape) {
  int64_t bytes = 0;
  for (const auto& [suffix, part] : QuantizedParts(method, shape)) {
    bytes += ElementCount(part);
  }
  return bytes;
}

std::vector<Tensor> AddQuantized(DecoderBuilder& build, const std::string& name,
                                 const Quantization& method, const Dims& shape,
                                 BufferRole role, Space space) {
  std::vector<Tensor> tensors;
  for (const auto& [suffix, inner] : QuantizedParts(method, shape)) {
    if (inner.back() == 0) continue;
    Dims bytes(shape.begin(), shape.end() - 2);
    bytes.append(inner);
    tensors.push_back(
        build.Shared(name + suffix, DType::kU8, bytes, role, space));
  }
  return tensors;
}

Attributes QuantizedKernel(const Quantization& method, const char* work) {
  return {.kernel = Format("memplan.{0}_{1}", method.method, work),
          .arguments =
              Format(R"({{"bits":{0},"block_rows":{1},"block_columns":{2}})",
                     method.bits, method.block_rows, method.block_columns)};
}

}  // namespace memplan::models

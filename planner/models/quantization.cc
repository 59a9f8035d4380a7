#include "planner/models/quantization.h"

#include <cmath>
#include <utility>

#include "planner/models/decoder_builder.h"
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
  return {{"", {rows, DivideUp(columns * method.bits, 8)}},
          {"_scales", {bytes_of(blocks * method.scale_bits)}},
          {"_zeros", {bytes_of(blocks * method.zero_bits)}},
          {"_columns", {DivideUp(columns * method.column_bits, 8)}}};
}

}  // namespace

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

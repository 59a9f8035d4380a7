// The storage of quantised matrices and caches. Their steps are opaque: they
// are planned, and run only with an embedder's kernels.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "planner/ir/graph.h"

namespace memplan::models {

class DecoderBuilder;

// How a matrix, or a cache, is stored in fewer bits than it is computed with.
struct Quantization {
  // For messages and kernels' names: "gptq", "int4".
  std::string method;
  int64_t bits = 0;
  // A block of this many rows and columns shares a scale. 0 is all of them.
  int64_t block_rows = 1;
  int64_t block_columns = 0;
  // For each block: its scale, with any scales of scales, and its zero point.
  double scale_bits = 16;
  double zero_bits = 0;
  // For each column, such as GPTQ's index of its group.
  int64_t column_bits = 0;
  // For the whole matrix, such as a scale of its scales.
  double matrix_bits = 0;

  // For the fingerprint.
  std::string Facts() const;
};

// Four-bit floats: with a power of two for each 32, or with an fp8 scale for
// each 16 and two f32s for the matrix and its input.
Quantization Mxfp4();
Quantization Nvfp4();

// What --weight-dtype names, or else --kv-dtype, if that is no plain type.
std::optional<Quantization> QuantizationNamed(const std::string& name,
                                              bool of_weights);

// How a model's matrices are stored.
struct QuantizedWeights {
  // All but the embeddings, lm_head and gates, of parameters with these shapes.
  static QuantizedWeights OfLinearLayers(
      const Quantization& scheme, const std::map<std::string, Dims>& shapes);

  // Null if the module's matrix stays as it was.
  const Quantization* Find(const std::string& module) const;
  std::string Facts() const;

  std::string method;
  // By names such as "model.layers.0.mlp.experts.up_proj" and "lm_head".
  std::map<std::string, Quantization> modules;
};

// Whether a linear layer only weighs experts or heads. Quantisers leave these
// few and sensitive values alone.
bool IsGate(const std::string& module);

// Whether a parameter is the matrix of a linear layer or of an embedding, or a
// stack of the experts' matrices.
bool IsMatrix(const std::string& name, const Dims& shape);

// `shape` ends in the rows and columns of a matrix. Gives its packed values,
// its scales and whatever else the method keeps, as bytes with the other axes.
std::vector<Tensor> AddQuantized(DecoderBuilder& build, const std::string& name,
                                 const Quantization& method, const Dims& shape,
                                 BufferRole role, Space space);

// Of the kernel "memplan.`method`_`work`".
Attributes QuantizedKernel(const Quantization& method, const char* work);

// Of one matrix, with its scales and the like.
int64_t QuantizedBytes(const Quantization& method, const Dims& shape);

}  // namespace memplan::models

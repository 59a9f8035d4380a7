// The storage of quantised matrices and caches. Their steps are opaque: they
// are planned, and run only with an embedder's kernels.
#pragma once

#include <set>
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
  // Of those like "model.layers.0.mlp.up_proj" and "lm_head", the matrices that
  // stay as they were. Embeddings always do.
  std::set<std::string> skipped;
};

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

// The storage of quantised matrices and caches. Their steps are opaque: they
// are planned, and run only with an embedder's kernels.
#pragma once

#include <string>
#include <vector>

#include "planner/build/node_writer.h"
#include "planner/import/hf/config.h"

namespace memplan::hf {

// `shape` ends in the rows and columns of a matrix. Gives its packed values,
// its scales and whatever else the method keeps, as bytes with the other axes.
std::vector<Tensor> AddQuantized(NodeWriter& out, const std::string& name,
                                 const Quantization& method, const Dims& shape,
                                 BufferRole role, Space space);

// Of the kernel "memplan.`method`_`work`".
Attributes QuantizedKernel(const Quantization& method, const char* work);

// Of one matrix, with its scales and the like.
int64_t QuantizedBytes(const Quantization& method, const Dims& shape);

}  // namespace memplan::hf

// Weights that a model's file does not hold, and that the planner makes.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "planner/ir/graph.h"

namespace memplan {

// Its name is `kind` and a digest of its contents, so that weights which were
// written for other sizes are refused rather than misread. Equal constants
// share a storage.
Tensor AddConstantBytes(Graph& graph, const char* kind, DType dtype,
                        const Dims& shape, std::string bytes);

// `values` are of that type, in C order.
template <typename T>
Tensor AddConstant(Graph& graph, const char* kind, DType dtype,
                   const Dims& shape, const std::vector<T>& values) {
  return AddConstantBytes(graph, kind, dtype, shape,
                          {reinterpret_cast<const char*>(values.data()),
                           values.size() * sizeof(T)});
}

// A weight that `convert` makes from all the bytes of the weight `source`, when
// it is read. The same source and suffix give the same storage.
Tensor AddConverted(Graph& graph, StorageId source, const char* suffix,
                    DType dtype, const Dims& shape,
                    std::function<std::string(std::string)> convert);

}  // namespace memplan

// A new first subgraph for a model, and the file that it makes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/import/tflite/model.h"

namespace memplan::tflite {

// Numbers the first subgraph's own tensors, and after them the draft's.
using DraftIndex = uint32_t;

// Indices [begin, end) along one axis.
struct ChannelCut {
  size_t axis = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

struct DraftTensor {
  // The model's tensor whose type and quantisation it has. None for a constant
  // of 32-bit `numbers`.
  std::optional<TensorIndex> like;
  Dims shape;
  // Of a constant: it holds that part of its data and of its channels' scales.
  std::optional<ChannelCut> cut;
  std::vector<int32_t> numbers;
};

struct DraftOperator {
  // The operator of the first subgraph whose code and options it has. With
  // none, it is the builtin `name`: SLICE, PAD, RESHAPE, CONCATENATION, or
  // MAX_POOL_2D with a window of one pixel.
  std::optional<uint32_t> like;
  std::string name;
  // Of a convolution or a pool, in place of its own: SAME or else VALID.
  std::optional<bool> pads_same;
  // Likewise: down the rows, and across the columns.
  std::optional<std::pair<int64_t, int64_t>> strides;
  // Of a new CONCATENATION.
  int32_t axis = 0;
  std::vector<std::optional<DraftIndex>> inputs;
  std::vector<DraftIndex> outputs;
};

// The subgraph keeps its inputs and outputs.
struct Draft {
  std::vector<DraftTensor> tensors;
  std::vector<DraftOperator> operators;
};

// The first subgraph as it is.
Draft DraftOf(const Model& model);

// The model with that subgraph, less its plan and less the tensors, data and
// operator codes that nothing uses now. `model` is of `file`.
llvm::Expected<std::string> WriteDraft(std::span<const std::byte> file,
                                       const Model& model, const Draft& draft);

}  // namespace memplan::tflite

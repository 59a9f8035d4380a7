#pragma once

#include <optional>
#include <string>

#include "planner/parallel/sharding.h"

namespace memplan::models {

// Where a decoder's weights come from, such as a folder of safetensors files.
// It is read only when the weights file is written.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  // Gives a parameter, or a range of it, in C order and rounded to `dtype`.
  // `name` is transformers'. Fails if the parameter does not have `shape`.
  virtual llvm::Error Read(const std::string& name, const Dims& shape,
                           std::optional<AxisRange> range, DType dtype,
                           ByteSink sink) = 0;
};

}  // namespace memplan::models

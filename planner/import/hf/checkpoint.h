// The safetensors files of a Hugging Face folder.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/ir/graph.h"

namespace memplan::hf {

// Indices [begin, begin + count) along an axis. Past its end they are zeros.
struct AxisRange {
  size_t axis = 0;
  int64_t begin = 0;
  int64_t count = 0;
};

// Opens nothing until it is asked. Errors name the file and the tensor.
class Checkpoint {
 public:
  explicit Checkpoint(std::string folder);
  ~Checkpoint();

  // Gives, in C order and rounded to `dtype`, the tensor or a range of it. It
  // must have `shape`, of one or two axes, and a floating-point type.
  llvm::Error Read(const std::string& name, const Dims& shape,
                   std::optional<AxisRange> range, DType dtype, ByteSink sink);

  // The type of its largest tensor; nothing if the folder has no weights.
  llvm::Expected<std::optional<DType>> StoredType();

  // Every file that reading may open.
  llvm::Expected<std::vector<std::string>> Paths();

 private:
  struct Files;

  std::string folder_;
  std::unique_ptr<Files> files_;
};

}  // namespace memplan::hf

// A run of consecutive operators that may be cut into stripes together.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "llvm/ADT/SmallVector.h"
#include "planner/hosts/tflite_micro/rewrite/survey.h"

namespace memplan::tflite {

// A style has a bit for each.
inline constexpr uint32_t kMaxStretchOperators = 32;

// Operators [begin, end), all of which can be cut along `axis`.
struct Stretch {
  uint32_t begin = 0;
  uint32_t end = 0;
  size_t axis = 1;
  // Its images. The first `source_count` come from outside.
  std::vector<TensorIndex> images;
  size_t source_count = 0;
  // By operator, as places in `images`: those that it cuts, and makes.
  std::vector<llvm::SmallVector<size_t, 2>> reads;
  std::vector<llvm::SmallVector<size_t, 1>> makes;
  // By source: whether only its rows in this stretch keep it alive.
  std::vector<bool> dies;
  // The images that are needed afterwards.
  std::vector<size_t> results;
  // The rows of the shortest result, by which stripes are counted.
  int64_t units = 0;

  // Operators [begin, end) of the stretch's own numbers, which can make their
  // one result a group of channels at a time.
  struct Chain {
    uint32_t begin = 0;
    uint32_t end = 0;
  };
  std::vector<Chain> chains;

  uint32_t size() const { return end - begin; }
};

// Nothing if those operators cannot run in stripes.
std::optional<Stretch> DescribeStretch(const Survey& survey, uint32_t begin,
                                       uint32_t end, size_t axis);

}  // namespace memplan::tflite

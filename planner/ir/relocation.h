// Moving a storage's elements into a view of another.
#pragma once

#include <optional>

#include "planner/ir/tensor.h"

namespace memplan {

// Says where each view of a storage lies if element p of `from` is kept at
// element p of `to` instead. The two have one shape and type and no terms, and
// `from` is dense and covers its storage.
class Relocation {
 public:
  Relocation(const Tensor& from, const Tensor& to);

  // Nothing if no strides give those elements, as when the view runs across
  // rows that are no longer adjacent.
  std::optional<Tensor> Apply(const Tensor& view) const;

 private:
  struct Axis {
    int64_t extent = 1;
    int64_t old_stride = 1;
    int64_t new_stride = 1;
  };

  Tensor to_;
  // Outermost first, and merged where both layouts allow it.
  llvm::SmallVector<Axis, 4> axes_;
};

}  // namespace memplan

// The runs of adjacent elements of a view, whatever the order of its axes.
#pragma once

#include <algorithm>

#include "llvm/ADT/SmallVector.h"
#include "schema/layout.h"

namespace memplan {

// It has the same elements, from the lowest address up.
class ByteRuns {
 public:
  explicit ByteRuns(const Layout& view) : dtype_(view.dtype) {
    for (size_t axis = 0; axis < view.rank(); ++axis) {
      const int64_t stride = std::abs(view.strides[axis]);
      if (stride == 0 && view.shape[axis] > 0) continue;
      auto* const place =
          std::ranges::upper_bound(strides_, stride, std::greater<>());
      shape_.insert(shape_.begin() + (place - strides_.begin()),
                    view.shape[axis]);
      strides_.insert(place, stride);
    }
  }

  int64_t count() const {
    size_t outer = shape_.size();
    while (outer > 0 &&
           IsContiguous({dtype_, std::span(shape_).subspan(outer - 1),
                         std::span(strides_).subspan(outer - 1)})) {
      --outer;
    }
    return ElementCount(std::span(shape_).first(outer));
  }

  // Calls `visit(bytes)`, counted from the view's lowest address.
  template <typename Visit>
  void ForEach(Visit visit) const {
    ForEachByteRun({dtype_, shape_, strides_},
                   [&](int64_t offset, int64_t bytes) {
                     visit(ByteRange{offset, offset + bytes});
                   });
  }

 private:
  DType dtype_;
  llvm::SmallVector<int64_t, kMaxRank> shape_;
  llvm::SmallVector<int64_t, kMaxRank> strides_;
};

}  // namespace memplan

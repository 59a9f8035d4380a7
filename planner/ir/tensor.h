// Tensors as strided views of a storage, and the views that derive from them.
#pragma once

#include <cstdint>
#include <optional>

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/SmallVector.h"
#include "schema/layout.h"

namespace memplan {

enum class StorageId : uint32_t {};
enum class VariableId : uint32_t {};

template <typename Id>
  requires std::is_enum_v<Id>
constexpr uint32_t Index(Id id) {
  return static_cast<uint32_t>(id);
}

using Dims = llvm::SmallVector<int64_t, 4>;

// Adds `stride` elements to an offset for each unit of the variable.
struct Term {
  VariableId variable{};
  int64_t stride = 0;

  bool operator==(const Term&) const = default;
};

// A value type: making a view makes no step and no bytes.
struct Tensor {
  StorageId storage{};
  DType dtype = DType::kF32;
  Dims shape;
  Dims strides;
  int64_t offset = 0;
  llvm::SmallVector<Term, 0> terms;

  size_t rank() const { return shape.size(); }

  // With every variable at 0. Borrows from this tensor.
  Layout layout() const { return {dtype, shape, strides, offset}; }

  bool operator==(const Tensor&) const = default;
};

Dims ContiguousStrides(llvm::ArrayRef<int64_t> shape);

// Axes and ranges must be valid: readers check what comes from a file.

// Axis i of the result is axis order[i] of `x`.
Tensor Permute(const Tensor& x, llvm::ArrayRef<int64_t> order);
Tensor Transpose(Tensor x, size_t first, size_t second);
// `count` elements from `start` on, `step` apart.
Tensor Slice(Tensor x, size_t axis, int64_t start, int64_t count,
             int64_t step = 1);
Tensor Select(Tensor x, size_t axis, int64_t index);
// The element along `axis` that the variable names at run time.
Tensor Select(Tensor x, size_t axis, VariableId index);
Tensor Unsqueeze(Tensor x, size_t axis);

// By NumPy's rules; nothing if the shapes do not allow it.
std::optional<Tensor> Broadcast(const Tensor& x, llvm::ArrayRef<int64_t> shape);

// Nothing if the counts differ or the strides would need a copy.
std::optional<Tensor> Reshape(const Tensor& x, llvm::ArrayRef<int64_t> shape);

// Its elements, less those that a stride of 0 repeats.
int64_t DistinctCount(const Tensor& x);

// Of tensors of one shape. Axes of extent 1 do not count.
bool HaveEqualStrides(const Tensor& a, const Tensor& b);

// Whether they are the same elements of the same storage.
bool SameElements(const Tensor& a, const Tensor& b);

// Whether they may have a byte in common, for some values of the variables.
bool MayOverlap(const Tensor& a, const Tensor& b);

}  // namespace memplan

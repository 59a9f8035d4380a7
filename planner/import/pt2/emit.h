// The steps that many rules are made of. Inputs broadcast to the result.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "planner/import/pt2/call.h"

namespace memplan::pt2 {

template <typename T>
T Must(std::optional<T> value) {
  if (!value) throw Unsupported();
  return *std::move(value);
}

// Absent without a tensor.
Operand Optional(const std::optional<Tensor>& x, Access access = Access::kRead);

// Axes `axes`, in that order, after all the others.
Tensor MoveToBack(const Tensor& x, llvm::ArrayRef<int64_t> axes);

// Rank 0 becomes [1], so that there is an axis to work along.
Tensor AtLeast1d(const Tensor& x);

void Copy(Call& call, const Tensor& x, const Tensor& y);

// Copies the first argument to the result, which the rule goes on to update.
// The copy vanishes from an in-place form.
Tensor CopyOfSelf(Call& call);

// `x` itself if it has the type, else a temporary.
Tensor Cast(Call& call, const Tensor& x, DType dtype);

// A view if the strides allow one, else a temporary. For reading only.
Tensor ReshapeOrCopy(Call& call, const Tensor& x, const Dims& shape);

// A number becomes a temporary of rank 0.
Tensor ToTensor(Call& call, const Input& x, DType dtype);

// The number as PyTorch converts it for a tensor of the type.
Scalar Convert(Scalar number, DType dtype);

Node FillNode(const Tensor& y, Scalar value, std::optional<Scalar> step = {});
void Fill(Call& call, const Tensor& y, Scalar value,
          std::optional<Scalar> step = {});

// y = function(inputs...), with PyTorch's type promotion.
void Map(Call& call, Function function, std::vector<Input> inputs,
         const Tensor& y);

// y = mask ? value : otherwise, in y's type whatever that of `value`.
void MaskedFill(Call& call, const Tensor& mask, const Input& value,
                const Input& otherwise, const Tensor& y);

// `y` may keep the reduced axes with extent 1.
void Reduce(Call& call, Reduction reduction, const Tensor& x,
            llvm::ArrayRef<int64_t> axes, const Tensor& y,
            double correction = 0);

// The running sum or product along `axis`.
void Scan(Call& call, Reduction reduction, const Tensor& x, int64_t axis,
          const Tensor& y);

}  // namespace memplan::pt2

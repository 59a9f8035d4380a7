// The steps that many rules are made of. Inputs broadcast to the result.
#pragma once

#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "planner/ir/graph.h"
#include "planner/ir/refusal.h"
#include "planner/ir/scalar.h"

namespace memplan {

// Takes the steps of one call of an operator. Both methods throw Unsupported
// for what the primitives do not allow.
class Emitter {
 public:
  virtual ~Emitter() = default;

  // A contiguous tensor that the source model does not name.
  virtual Tensor Temporary(DType dtype, const Dims& shape) = 0;
  virtual void Emit(Op op, Attributes attributes,
                    std::vector<Operand> operands) = 0;
};

using Input = std::variant<Tensor, Scalar>;

// `axis` counted from the front. As in PyTorch, rank 0 accepts 0 and -1.
size_t WrapAxis(int64_t axis, size_t rank);

// Without the axes along which it repeats: they get extent 1.
Tensor Compact(Tensor x);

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

void Copy(Emitter& call, const Tensor& x, const Tensor& y);

// `x` itself if it has the type, else a temporary.
Tensor Cast(Emitter& call, const Tensor& x, DType dtype);

// A view if the strides allow one, else a temporary. For reading only.
Tensor ReshapeOrCopy(Emitter& call, const Tensor& x, const Dims& shape);

// A number becomes a temporary of rank 0.
Tensor ToTensor(Emitter& call, const Input& x, DType dtype);

// The number as PyTorch converts it for a tensor of the type.
Scalar Convert(Scalar number, DType dtype);

Node FillNode(const Tensor& y, Scalar value, std::optional<Scalar> step = {});
void Fill(Emitter& call, const Tensor& y, Scalar value,
          std::optional<Scalar> step = {});

// y = function(inputs...), with PyTorch's type promotion.
void Map(Emitter& call, Function function, std::vector<Input> inputs,
         const Tensor& y);

// y = mask ? value : otherwise, in y's type whatever that of `value`.
void MaskedFill(Emitter& call, const Tensor& mask, const Input& value,
                const Input& otherwise, const Tensor& y);

// `y` may keep the reduced axes with extent 1.
void Reduce(Emitter& call, Reduction reduction, const Tensor& x,
            llvm::ArrayRef<int64_t> axes, const Tensor& y,
            double correction = 0);

// The running sum or product along `axis`.
void Scan(Emitter& call, Reduction reduction, const Tensor& x, int64_t axis,
          const Tensor& y);

}  // namespace memplan

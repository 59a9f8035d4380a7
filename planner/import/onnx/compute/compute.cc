#include "planner/import/onnx/compute/compute.h"

#include <algorithm>

#include "llvm/ADT/STLExtras.h"

namespace memplan::onnx {

void AddComputeRules(Rules& rules) {
  AddElementwiseRules(rules);
  AddReductionRules(rules);
  AddNormRules(rules);
  AddMatmulRules(rules);
  AddWindowRules(rules);
  AddAttentionRules(rules);
  AddResizeRules(rules);
  AddQuantizedRules(rules);
  AddPlannedRules(rules);
  AddClassicalRules(rules);
}

const Dims& RankedShape(const Call& call, size_t input, size_t least,
                        size_t most) {
  const Dims& shape = call.Shape(input);
  if (shape.size() < least || shape.size() > most) {
    RefuseShapes("input {0} has rank {1}, and must have rank {2} {3}", input,
                 shape.size(), shape.size() < least ? "at least" : "at most",
                 shape.size() < least ? least : most);
  }
  return shape;
}

int64_t Divide(int64_t whole, int64_t parts) {
  if (parts <= 0 || whole % parts != 0) {
    RefuseShapes("an extent of {0} does not divide into {1} parts", whole,
                 parts);
  }
  return whole / parts;
}

void DeclareLikeInput(Call& call) {
  call.Declare(0, call.TypeOf(0), call.Shape(0));
}

Tensor ResultLikeInput(Call& call) {
  return call.Result(0, call.TypeOf(0), call.Shape(0));
}

Type TypeAttribute(const Call& call, llvm::StringRef name, Type fallback) {
  const int64_t code = call.Int(name, 0);
  return code == 0 ? fallback : Type::FromCode(code);
}

Dims AxesFrom(size_t first, size_t rank) {
  Dims axes;
  for (size_t axis = first; axis < rank; ++axis) {
    axes.push_back(static_cast<int64_t>(axis));
  }
  return axes;
}

Dims ReducedShape(const Dims& shape, const Dims& axes, bool keep_axes) {
  Dims reduced;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (!llvm::is_contained(axes, axis)) {
      reduced.push_back(shape[axis]);
    } else if (keep_axes) {
      reduced.push_back(1);
    }
  }
  return reduced;
}

DType Widened(DType dtype) {
  return IsFloat(dtype) ? AccumulatorType(dtype) : dtype;
}

Tensor Workspace(Call& call, const Tensor& y) {
  const DType dtype = Widened(y.dtype);
  return dtype == y.dtype ? y : call.Temporary(dtype, y.shape);
}

Tensor Count(Call& call, const Dims& shape, int64_t first, int64_t step) {
  Tensor numbers = call.Temporary(DType::kI64, shape);
  Fill(call, numbers, first, step);
  return numbers;
}

void GatherRows(Call& call, const Tensor& table, const Tensor& ids,
                const Tensor& y) {
  Require(table.rank() == 2 && y.rank() > 0);
  Dims shape = y.shape;
  shape.push_back(table.shape[0]);
  call.Emit(
      Op::kGather, {},
      {Read(Must(Broadcast(Transpose(table, 0, 1), shape))),
       Read(Must(Broadcast(Unsqueeze(ids, ids.rank()), y.shape))), Write(y)});
}

}  // namespace memplan::onnx

#include "planner/ir/steps.h"

#include <algorithm>
#include <array>

#include "llvm/ADT/APFloat.h"
#include "llvm/ADT/STLExtras.h"

namespace memplan {
namespace {

fb::Literal ToLiteral(Scalar number, size_t slot) {
  return {number.integer, number.real, static_cast<uint8_t>(slot)};
}

// The floating-point type that PyTorch promotes the inputs to, if any. Tensors
// with axes decide it, then those of rank 0, then numbers.
std::optional<DType> PromotedFloat(const std::vector<Input>& inputs) {
  std::array<std::optional<DType>, 3> by_priority;
  for (const Input& input : inputs) {
    const Tensor* x = std::get_if<Tensor>(&input);
    if (x == nullptr) {
      if (std::get<Scalar>(input).is_real()) by_priority[2] = DType::kF32;
    } else if (IsFloat(x->dtype)) {
      std::optional<DType>& type = by_priority[x->rank() == 0 ? 1 : 0];
      type = !type || type == x->dtype
                 ? x->dtype
                 : std::max({*type, x->dtype, DType::kF32});
    }
  }
  for (const std::optional<DType>& type : by_priority) {
    if (type) return type;
  }
  return {};
}

// Comparisons see their inputs rounded to the promoted type.
void RoundInputs(Emitter& call, std::vector<Input>& inputs, DType dtype) {
  for (Input& input : inputs) {
    if (const Tensor* x = std::get_if<Tensor>(&input)) {
      input = Cast(call, *x, dtype);
      continue;
    }
    llvm::APFloat number(std::get<Scalar>(input).real);
    bool inexact = false;
    for (const llvm::fltSemantics* format :
         {&llvm::APFloat::IEEEsingle(),
          dtype == DType::kF16 ? &llvm::APFloat::IEEEhalf()
                               : &llvm::APFloat::BFloat(),
          &llvm::APFloat::IEEEdouble()}) {
      number.convert(*format, llvm::APFloat::rmNearestTiesToEven, &inexact);
    }
    input = Scalar(number.convertToDouble());
  }
}

}  // namespace

size_t WrapAxis(int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(std::max<size_t>(rank, 1));
  Require(axis >= -count && axis < count);
  return axis < 0 ? axis + count : axis;
}

Tensor Compact(Tensor x) {
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    if (x.strides[axis] == 0 && x.shape[axis] > 1) x.shape[axis] = 1;
  }
  return x;
}

Operand Optional(const std::optional<Tensor>& x, Access access) {
  return x ? Operand{*x, access} : Operand();
}

Tensor MoveToBack(const Tensor& x, llvm::ArrayRef<int64_t> axes) {
  Dims order;
  for (int64_t axis = 0; axis < std::ssize(x.shape); ++axis) {
    if (!llvm::is_contained(axes, axis)) order.push_back(axis);
  }
  order.append(axes.begin(), axes.end());
  Require(order.size() == x.rank());
  return Permute(x, order);
}

Tensor AtLeast1d(const Tensor& x) {
  return x.rank() == 0 ? Unsqueeze(x, 0) : x;
}

void Copy(Emitter& call, const Tensor& x, const Tensor& y) {
  call.Emit(Op::kCopy, {}, {Read(Must(Broadcast(x, y.shape))), Write(y)});
}

Tensor Cast(Emitter& call, const Tensor& x, DType dtype) {
  if (x.dtype == dtype) return x;
  const Tensor source = Compact(x);
  const Tensor cast = call.Temporary(dtype, source.shape);
  Copy(call, source, cast);
  return Must(Broadcast(cast, x.shape));
}

Tensor ReshapeOrCopy(Emitter& call, const Tensor& x, const Dims& shape) {
  if (std::optional<Tensor> view = Reshape(x, shape)) return *std::move(view);
  const Tensor copy = call.Temporary(x.dtype, x.shape);
  Copy(call, x, copy);
  return Must(Reshape(copy, shape));
}

Tensor ToTensor(Emitter& call, const Input& x, DType dtype) {
  if (const Tensor* tensor = std::get_if<Tensor>(&x)) {
    return Cast(call, *tensor, dtype);
  }
  Tensor constant = call.Temporary(dtype, {});
  Fill(call, constant, std::get<Scalar>(x));
  return constant;
}

Scalar Convert(Scalar number, DType dtype) {
  if (dtype == DType::kBool) return number.real != 0;
  return IsFloat(dtype) ? number : Scalar(number.integer);
}

Node FillNode(const Tensor& y, Scalar value, std::optional<Scalar> step) {
  // PyTorch lets a constant fill a tensor that repeats its elements.
  Node node{.op = Op::kFill, .operands = {Write(step ? y : Compact(y))}};
  node.attributes.literals.push_back(ToLiteral(Convert(value, y.dtype), 0));
  if (step) {
    node.attributes.literals.push_back(ToLiteral(Convert(*step, y.dtype), 1));
  }
  return node;
}

void Fill(Emitter& call, const Tensor& y, Scalar value,
          std::optional<Scalar> step) {
  Node node = FillNode(y, value, step);
  call.Emit(node.op, std::move(node.attributes), std::move(node.operands));
}

void Map(Emitter& call, Function function, std::vector<Input> inputs,
         const Tensor& y) {
  const std::optional<DType> promoted = PromotedFloat(inputs);
  if (function >= Function::kEq && function <= Function::kGe && promoted &&
      ElementBytes(*promoted) == 2) {
    RoundInputs(call, inputs, *promoted);
  }
  Attributes attributes;
  attributes.function = function;
  if (!promoted && TakesIntegers(function) &&
      !(IsFloat(y.dtype) && TakesFloats(function))) {
    attributes.compute = DType::kI64;
  } else if (promoted == DType::kF64 || y.dtype == DType::kF64) {
    attributes.compute = DType::kF64;
  }
  std::vector<Operand> operands;
  for (size_t slot = 0; slot < inputs.size(); ++slot) {
    if (const Tensor* x = std::get_if<Tensor>(&inputs[slot])) {
      operands.push_back(Read(Must(Broadcast(*x, y.shape))));
    } else {
      attributes.literals.push_back(
          ToLiteral(std::get<Scalar>(inputs[slot]), slot));
    }
  }
  operands.push_back(Write(y));
  call.Emit(Op::kElementwise, std::move(attributes), std::move(operands));
}

void MaskedFill(Emitter& call, const Tensor& mask, const Input& value,
                const Input& otherwise, const Tensor& y) {
  Input converted = value;
  if (const Scalar* number = std::get_if<Scalar>(&value)) {
    converted = Convert(*number, y.dtype);
  } else if (!IsFloat(y.dtype)) {
    converted = Cast(call, std::get<Tensor>(value), y.dtype);
  }
  Map(call, Function::kWhere, {mask, converted, otherwise}, y);
}

void Reduce(Emitter& call, Reduction reduction, const Tensor& x,
            llvm::ArrayRef<int64_t> axes, const Tensor& y, double correction) {
  const Tensor moved = MoveToBack(x, axes);
  Attributes attributes;
  attributes.reduction = reduction;
  attributes.axes = static_cast<uint8_t>(axes.size());
  attributes.correction = correction;
  const auto kept = llvm::ArrayRef<int64_t>(moved.shape).drop_back(axes.size());
  call.Emit(Op::kReduce, std::move(attributes),
            {Read(moved), Write(Must(Reshape(y, kept)))});
}

void Scan(Emitter& call, Reduction reduction, const Tensor& x, int64_t axis,
          const Tensor& y) {
  Attributes attributes;
  attributes.reduction = reduction;
  call.Emit(Op::kScan, std::move(attributes),
            {Read(MoveToBack(x, {axis})), Write(MoveToBack(y, {axis}))});
}

}  // namespace memplan

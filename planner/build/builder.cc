#include "planner/build/builder.h"

#include <array>

#include "llvm/ADT/APFloat.h"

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
                 : AccumulatorType(*type == DType::kF64 ? *type : x->dtype);
    }
  }
  for (const std::optional<DType>& type : by_priority) {
    if (type) return type;
  }
  return {};
}

// Comparisons see their inputs rounded to the promoted type.
void RoundInputs(Builder& build, std::vector<Input>& inputs, DType dtype) {
  for (Input& input : inputs) {
    if (const Tensor* x = std::get_if<Tensor>(&input)) {
      input = build.Cast(*x, dtype);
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

Operand Optional(const std::optional<Tensor>& x, Access access) {
  return x ? Operand{*x, access} : Operand();
}

void Builder::Copy(const Tensor& x, const Tensor& y) {
  Emit(Op::kCopy, {}, {Read(BroadcastTo(x, y.shape)), Write(y)});
}

Tensor Builder::Cast(const Tensor& x, DType dtype) {
  if (x.dtype == dtype) return x;
  const Tensor source = Compact(x);
  const Tensor cast = Temporary(dtype, source.shape);
  Copy(source, cast);
  return BroadcastTo(cast, x.shape);
}

Tensor Builder::ReshapeOrCopy(const Tensor& x, const Dims& shape) {
  if (std::optional<Tensor> view = Reshape(x, shape)) return *std::move(view);
  const Tensor copy = Temporary(x.dtype, x.shape);
  Copy(x, copy);
  return ViewAs(copy, shape);
}

Tensor Builder::ToTensor(const Input& x, DType dtype) {
  if (const Tensor* tensor = std::get_if<Tensor>(&x)) {
    return Cast(*tensor, dtype);
  }
  Tensor constant = Temporary(dtype, {});
  Fill(constant, std::get<Scalar>(x));
  return constant;
}

Tensor Builder::WideScratch(const Tensor& y) {
  const bool narrow = IsFloat(y.dtype) && y.dtype != AccumulatorType(y.dtype);
  return narrow ? Temporary(DType::kF32, y.shape) : y;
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

void Builder::Fill(const Tensor& y, Scalar value, std::optional<Scalar> step) {
  Node node = FillNode(y, value, step);
  Emit(node.op, std::move(node.attributes), std::move(node.operands));
}

Tensor Builder::Iota(const Dims& shape, int64_t first, int64_t step) {
  Tensor numbers = Temporary(DType::kI64, shape);
  Fill(numbers, first, step);
  return numbers;
}

void Builder::Map(Function function, std::vector<Input> inputs,
                  const Tensor& y) {
  const std::optional<DType> promoted = PromotedFloat(inputs);
  if (IsComparison(function) && promoted && ElementBytes(*promoted) == 2) {
    RoundInputs(*this, inputs, *promoted);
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
      operands.push_back(Read(BroadcastTo(*x, y.shape)));
    } else {
      attributes.literals.push_back(
          ToLiteral(std::get<Scalar>(inputs[slot]), slot));
    }
  }
  operands.push_back(Write(y));
  Emit(Op::kElementwise, std::move(attributes), std::move(operands));
}

Tensor Builder::Apply(Function function, std::vector<Input> inputs,
                      DType dtype) {
  Dims shape;
  for (const Input& input : inputs) {
    const Tensor* x = std::get_if<Tensor>(&input);
    if (x != nullptr) shape = Must(JointShape(shape, x->shape));
  }
  Tensor y = Temporary(dtype, shape);
  Map(function, std::move(inputs), y);
  return y;
}

void Builder::Clamp(const Tensor& x, const std::optional<Input>& low,
                    const std::optional<Input>& high, const Tensor& y) {
  if (low && high) return Map(Function::kClamp, {x, *low, *high}, y);
  if (low) return Map(Function::kMaximum, {x, *low}, y);
  if (high) return Map(Function::kMinimum, {x, *high}, y);
  Copy(x, y);
}

void Builder::MaskedFill(const Tensor& mask, const Input& value,
                         const Input& otherwise, const Tensor& y) {
  Input converted = value;
  if (const Scalar* number = std::get_if<Scalar>(&value)) {
    converted = Convert(*number, y.dtype);
  } else if (!IsFloat(y.dtype)) {
    converted = Cast(std::get<Tensor>(value), y.dtype);
  }
  Map(Function::kWhere, {mask, converted, otherwise}, y);
}

}  // namespace memplan

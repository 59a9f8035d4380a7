// Operators that make a tensor from shapes and attributes.

#include <algorithm>
#include <cmath>

#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

void LowerConstant(OnnxCall& call) {
  if (call.HasAttribute("value")) {
    call.ReturnValue(call.TensorAttribute("value"));
  } else if (call.HasAttribute("value_int")) {
    call.Return(call.Literal(DType::kI64, {}, {call.Int("value_int")}));
  } else if (call.HasAttribute("value_float")) {
    call.Return(call.Literal(DType::kF32, {}, {call.Real("value_float")}));
  } else if (call.HasAttribute("value_ints")) {
    call.Return(call.List(DType::kI64, call.Ints("value_ints")));
  } else if (call.HasAttribute("value_floats")) {
    call.Return(call.List(DType::kF32, call.Reals("value_floats")));
  } else {
    Refuse(
        "its value is sparse, a string or missing; save it as a dense tensor");
  }
}

void LowerConstantOfShape(OnnxCall& call) {
  const OnnxValue value =
      call.HasAttribute("value")
          ? call.TensorAttribute("value")
          : OnnxValue::Of(call.Literal(DType::kF32, {}, {0}));
  if (ElementCount(value.shape) != 1) {
    Refuse("its value is {0}, not one number", Describe(value));
  }
  DeclareRankFrom(call, value.type, 0);
  const Tensor y = call.Result(0, value.type, call.ConstantInts(0));
  call.Copy(ViewAs(value.tensor, {}), y);
}

void LowerRange(OnnxCall& call) {
  const Type type = call.TypeOf(0);
  call.DeclarePartly(0, type, {kUnknownExtent});
  const Scalar start = call.ConstantNumber(0);
  const Scalar limit = call.ConstantNumber(1);
  const Scalar delta = call.ConstantNumber(2);
  if (call.ValueOf(0).sizing.kind == Sizing::kDerived ||
      call.ValueOf(2).sizing.kind == Sizing::kDerived) {
    throw DataDependent("where it starts, or its step");
  }
  if (delta.real == 0) Refuse("its delta is 0");
  int64_t count = 0;
  if (delta.is_real()) {
    double span = limit.real - start.real;
    if (type != DType::kF64) span = static_cast<float>(span);
    count = Scalar(std::ceil(span / delta.real)).integer;
  } else {
    const __int128 span = __int128{limit.integer} - start.integer;
    count = static_cast<int64_t>(std::clamp<__int128>(
        (span + delta.integer + (delta.integer > 0 ? -1 : 1)) / delta.integer,
        0, INT64_MAX));
  }
  call.Fill(call.Result(0, type, {std::max<int64_t>(count, 0)}), start, delta);
}

Type ResultType(const OnnxCall& call, Type fallback) {
  return Type::FromCode(call.Int("dtype", fallback.code()));
}

}  // namespace

void AddFactoryRules(Rules& rules) {
  rules.Add("Constant", LowerConstant);
  rules.Add("ConstantOfShape", LowerConstantOfShape);
  rules.Add("Shape", [](OnnxCall& call) {
    const llvm::ArrayRef<int64_t> shape = call.Shape(0);
    const int64_t rank = std::ssize(shape);
    const auto place = [&](int64_t axis) {
      return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
    };
    const int64_t end = place(call.Int("end", rank));
    const int64_t start = std::min(place(call.Int("start", 0)), end);
    call.Return(call.List(DType::kI64, shape.slice(start, end - start)));
  });
  rules.Add("Size", [](OnnxCall& call) {
    call.Return(call.Literal(DType::kI64, {}, {ElementCount(call.Shape(0))}));
  });
  rules.Add("Range", LowerRange);
  rules.Add("EyeLike", [](OnnxCall& call) {
    const Dims& shape = call.Shape(0);
    if (shape.size() != 2)
      RefuseShapes("{0} is not a matrix", FormatShape(shape));
    call.Eye(call.Result(0, ResultType(call, call.TypeOf(0)), shape),
             call.Int("k", 0));
  });
  rules.AddPlanned("RandomNormal RandomUniform", [](OnnxCall& call) {
    call.Declare(0, ResultType(call, DType::kF32), call.Ints("shape"));
  });
  rules.AddPlanned(
      "RandomNormalLike RandomUniformLike Bernoulli", [](OnnxCall& call) {
        call.Declare(0, ResultType(call, call.TypeOf(0)), call.Shape(0));
      });
  rules.AddPlanned("Multinomial", [](OnnxCall& call) {
    const Dims& from = call.Shape(0);
    call.Declare(
        0, ResultType(call, DType::kI32),
        {from[CheckAxis(-2, from.size())], call.Int("sample_size", 1)});
  });
}

}  // namespace memplan::onnx

// The results of quantised operators, which are planned and do not run. Their
// convolutions, pools and attention are sized beside the float forms.

#include "llvm/Support/MathExtras.h"
#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

// That of a zero point, if there is one.
Type TypeOr(const OnnxCall& call, size_t input, Type fallback) {
  return call.Has(input) ? call.TypeOf(input) : fallback;
}

void SizeQuantize(OnnxCall& call) {
  call.Declare(0,
               TypeOr(call, 2, TypeAttribute(call, "output_dtype", DType::kU8)),
               call.Shape(0));
}

void SizeDequantize(OnnxCall& call) {
  call.Declare(0, TypeAttribute(call, "output_dtype", call.TypeOf(1)),
               call.Shape(0));
}

// Of the first input and the one at `b`.
void DeclareProduct(OnnxCall& call, size_t b, Type type) {
  call.Declare(0, type, ProductShape(call.Shape(0), call.Shape(b)));
}

// The weight is a blob, which the attributes describe.
void SizeBlockProduct(OnnxCall& call) {
  Dims weight = {call.Int("K"), call.Int("N")};
  if (!call.Flag("transB", true)) std::swap(weight[0], weight[1]);
  call.DeclareShape(ProductShape(call.Shape(0), weight));
}

void SizeBlockGather(OnnxCall& call) {
  Dims shape = RankedShape(call, 0, 1);
  // Bytes hold several narrower elements of the last axis.
  if (call.TypeOf(0) == DType::kU8) {
    shape.back() = CheckedMul(shape.back(), Divide(8, call.Int("bits", 4)));
  }
  const Dims& indices = call.Shape(1);
  const size_t axis = call.Axis("gather_axis", shape.size(), 0);
  shape.insert(shape.erase(shape.begin() + axis), indices.begin(),
               indices.end());
  call.Declare(0, call.TypeOf(2), shape);
}

int64_t GroupCount(int64_t whole, int64_t part) {
  if (part <= 0) Refuse("its group_size must be positive");
  return CheckedAdd(whole, part - 1) / part;
}

void SizePack(OnnxCall& call) {
  Dims shape = call.Shape(0);
  int64_t& extent = shape[call.Axis("axis", shape.size(), -1)];
  int64_t bits = call.Int("bits", 0);
  // A group is stored as one number, with a digit for each element.
  if (!call.HasAttribute("bits")) {
    const int64_t radix = call.Int("radix");
    if (radix < 2) Refuse("its radix must be at least 2");
    int64_t values = 1;
    for (int64_t i = 0; i < call.Int("group_size"); ++i) {
      values = CheckedMul(values, radix);
    }
    bits = llvm::Log2_64_Ceil(values);
    extent = GroupCount(extent, call.Int("group_size"));
  }
  const Type word = TypeAttribute(call, "output_type", DType::kU8);
  extent = GroupCount(CheckedMul(extent, bits), word.bits());
  call.Declare(0, word, shape);
}

}  // namespace

void AddQuantizedRules(Rules& rules) {
  rules.AddPlanned("QuantizeLinear com.microsoft.QuantizeLinear", SizeQuantize);
  rules.AddPlanned("DequantizeLinear com.microsoft.DequantizeLinear",
                   SizeDequantize);
  rules.AddPlanned("DynamicQuantizeLinear", [](OnnxCall& call) {
    call.Declare(0, DType::kU8, call.Shape(0));
    call.Declare(1, DType::kF32, {});
    call.Declare(2, DType::kU8, {});
  });
  rules.AddPlanned("DequantizePacked", [](OnnxCall& call) {
    call.Declare(0, TypeAttribute(call, "output_dtype", DType::kF32),
                 call.Ints("shape"));
  });
  rules.AddPlanned("Pack", SizePack);
  rules.AddPlanned("Unpack", [](OnnxCall& call) {
    Dims shape = call.Shape(0);
    shape[call.Axis("axis", shape.size(), -1)] = call.ConstantNumber(1).integer;
    call.Declare(0, DType::kU8, shape);
  });
  rules.AddPlanned("MatMulInteger", DeclareProduct, 1, DType::kI32);
  rules.AddPlanned("QLinearMatMul", [](OnnxCall& call) {
    DeclareProduct(call, 3, call.TypeOf(7));
  });
  rules.AddPlanned(
      "com.microsoft.DynamicQuantizeMatMul com.microsoft.MatMulIntegerToFloat",
      [](OnnxCall& call) { DeclareProduct(call, 1, call.TypeOf(2)); });
  rules.AddPlanned("com.microsoft.MatMulNBits com.microsoft.MatMulBnb4",
                   SizeBlockProduct);
  rules.AddPlanned("com.microsoft.QGemm", [](OnnxCall& call) {
    call.Declare(0, TypeOr(call, 8, DType::kF32), GemmShape(call, 0, 3));
  });
  rules.AddPlanned(
      "com.microsoft.QLinearAdd com.microsoft.QLinearMul", [](OnnxCall& call) {
        call.DeclareShape(BroadcastShapes(call.Shape(0), call.Shape(3)));
      });
  rules.AddPlanned(
      "com.microsoft.QLinearLeakyRelu com.microsoft.QLinearSigmoid "
      "com.microsoft.QLinearSoftmax",
      DeclareLikeInput);
  // Each quantised input is followed by its scale and its zero point.
  rules.AddPlanned("com.microsoft.QLinearConcat", [](OnnxCall& call) {
    Dims shape = call.Shape(2);
    const size_t axis = call.Axis("axis", shape.size());
    for (size_t i = 5; i < call.input_count(); i += 3) {
      shape[axis] = CheckedAdd(
          shape[axis], RankedShape(call, i, shape.size(), shape.size())[axis]);
    }
    call.Declare(0, call.TypeOf(2), shape);
  });
  rules.AddPlanned("com.microsoft.QLinearWhere", [](OnnxCall& call) {
    call.Declare(
        0, call.TypeOf(1),
        BroadcastShapes(call.Shape(0),
                        BroadcastShapes(call.Shape(1), call.Shape(4))));
  });
  rules.AddPlanned("com.microsoft.GatherBlockQuantized", SizeBlockGather);
}

}  // namespace memplan::onnx

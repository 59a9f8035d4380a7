// Quantised operators, as float steps between dequantising and quantising ones.
// An input is followed by its scale and its zero point, unless said otherwise.

#include <utility>

#include "planner/import/onnx/compute/quantized.h"
#include "schema/limits.h"

namespace memplan::onnx {
namespace {

constexpr int32_t kHalfOfU16 = 1 << 15;

Tensor AsI16(Tensor x) {
  x.dtype = DType::kI16;
  return x;
}

// That of a zero point, if there is one.
Type TypeOr(const OnnxCall& call, size_t input, Type fallback) {
  return call.Has(input) ? call.TypeOf(input) : fallback;
}

QParamInputs After(size_t input) { return {input + 1, input + 2}; }

// For a tensor of that type and rank. A list lies along `axis`.
QParams ReadQParams(OnnxCall& call, QParamInputs inputs, Type type, size_t rank,
                    int64_t axis) {
  const auto placed = [&](const Tensor& list) {
    if (ElementCount(list.shape) == 1) return ViewAs(list, {});
    return list.rank() == 1 ? ListAlong(list, CheckAxis(axis, rank), rank)
                            : list;
  };
  const IntegerForm form = IntegerFormOf(type);
  QParams qparams{.zero_point = Scalar(form.zero), .bounds = form.bounds};
  if (inputs.scale) qparams.scale = placed(call.In(*inputs.scale));
  if (call.Has(inputs.zero_point)) {
    Require(call.TypeOf(inputs.zero_point) == type);
    qparams.zero_point = placed(StoredIntegers(call, inputs.zero_point));
  }
  return qparams;
}

// Those of QuantizeLinear and DequantizeLinear.
QParams ReadLinearQParams(OnnxCall& call, Type type) {
  const size_t rank = call.Shape(0).size();
  const int64_t axis = call.Int("axis", 1);
  QParams qparams = ReadQParams(call, After(0), type, rank, axis);
  const int64_t block = call.Int("block_size", 0);
  if (block != 0 && ElementCount(call.Shape(1)) > 1) {
    qparams.block.assign(rank, 1);
    qparams.block[CheckAxis(axis, rank)] = block;
  }
  return qparams;
}

void QuantizeResult(OnnxCall& call, const Tensor& x, const QParams& qparams) {
  Require(call.Wants(0));
  const Type type = call.Declared(0)->type;
  const DType dtype = IntegerFormOf(type).dtype;
  if (type == dtype) return QuantizeAffine(call, x, qparams, call.Result());
  const int64_t count = ElementCount(x.shape);
  const int64_t padded =
      type.packed() ? RoundUp(count, 8 / type.bits()) : count;
  const Tensor flat = call.Temporary(dtype, {padded});
  const Tensor values = ViewAs(Slice(flat, 0, 0, count), x.shape);
  if (padded > count) call.Fill(flat, 0);
  QuantizeAffine(call, x, qparams, values);
  if (!type.packed()) {
    return call.Map(Function::kBitwiseXor, {values, -kHalfOfU16},
                    AsI16(call.Result()));
  }
  const OnnxValue y =
      call.importer().Add(call.site().ResultName(0), type, x.shape);
  PackBits(call, flat, type.bits(), y.tensor);
  call.ReturnValue(y);
}

// By the scale at that input, and the zero point after it.
void QuantizeResult(OnnxCall& call, const Tensor& x, size_t scale) {
  Require(call.Wants(0));
  QuantizeResult(call, x,
                 ReadQParams(call, After(scale - 1), call.Declared(0)->type,
                             x.rank(), /*axis=*/-2));
}

Tensor Reals(OnnxCall& call, size_t input, int64_t axis = -1) {
  return Dequantized(call, input, After(input), axis, DType::kF32);
}

// A bias is stored in units of the two factors' scales.
OptionalTensor RealBias(OnnxCall& call, size_t input, size_t weight,
                        double alpha = 1) {
  if (!call.Has(input)) return {};
  const Tensor stored = call.In(input);
  const Tensor scales = call.In(weight + 1);
  Tensor bias =
      call.Temporary(DType::kF32, BroadcastShapes(stored.shape, scales.shape));
  (stored * (Pointwise(ViewAs(call.In(1), {})) * scales * alpha))
      .Store(call, bias);
  return bias;
}

// Where the operator writes its floats.
Tensor RealResult(OnnxCall& call, DType dtype = DType::kF32) {
  Require(call.Wants(0));
  return call.Temporary(dtype, call.Declared(0)->shape);
}

// ONNX Runtime's operators may keep the channels last.
Tensor AsPlanes(const Tensor& x, bool channels_last) {
  if (!channels_last) return x;
  return MoveToBack(x, AxesFrom(1, x.rank() - 1));
}

// With one scale, straight into the bytes: a step for each place in a byte.
void QuantizePacked(OnnxCall& call, const Tensor& flat, Type type) {
  using enum fb::Function;
  const auto [lowest, highest] = IntegerFormOf(type).bounds;
  const int values = 1 << type.bits();
  const int lanes = 8 / type.bits();
  Pointwise zero = 0;
  if (call.Has(2)) {
    zero = (Pointwise(ViewAs(call.ValueOf(2).tensor, {})) - lowest) % values +
           lowest;
  }
  const OnnxValue y =
      call.importer().Add(call.site().ResultName(0), type, call.Shape(0));
  for (int lane = 0; lane < std::min<int64_t>(lanes, flat.shape[0]); ++lane) {
    const int64_t count = DivideUp(flat.shape[0] - lane, lanes);
    const Tensor bytes = Slice(y.tensor, 0, 0, count);
    const Pointwise rounded(kQuantize, {Slice(flat, 0, lane, count, lanes),
                                        ViewAs(call.In(1), {}), zero});
    // A NaN would spoil its neighbours.
    const Pointwise bits =
        Choose({kIsNan, {rounded}}, 0,
               Pointwise(kClamp, {rounded, lowest, highest}) % values);
    (lane == 0 ? bits
               : Pointwise(kMulAdd, {bytes, bits, 1 << (lane * type.bits())}))
        .StoreTruncated(call, bytes);
  }
  call.ReturnValue(y);
}

void LowerQuantize(OnnxCall& call) {
  const Type type =
      TypeOr(call, 2, TypeAttribute(call, "output_dtype", DType::kU8));
  call.Declare(0, type, call.Shape(0));
  const Tensor x = call.In(0);
  const std::optional<Tensor> flat = Reshape(x, {ElementCount(x.shape)});
  if (type.packed() && flat && flat->shape[0] > 0 &&
      ElementCount(call.Shape(1)) == 1) {
    return QuantizePacked(call, *flat, type);
  }
  QuantizeResult(call, x, ReadLinearQParams(call, type));
}

void LowerDequantize(OnnxCall& call) {
  const Tensor y = call.Result(
      0, TypeAttribute(call, "output_dtype", call.TypeOf(1)), call.Shape(0));
  const Type type = call.TypeOf(0);
  if (type != DType::kI32) call.KeepSteps();
  DequantizeAffine(call, StoredIntegers(call, 0), ReadLinearQParams(call, type),
                   y);
}

// Gives the scale and the zero point with which it has quantised `x`.
QParams QuantizeDynamically(OnnxCall& call, const Tensor& x, const Tensor& y) {
  const Tensor scale = call.Temporary(DType::kF32, {});
  const Tensor zero_point = call.Temporary(DType::kU8, {});
  ChooseQParams(call, x, AxesFrom(0, x.rank()), {.bounds = {0, UINT8_MAX}},
                scale, zero_point);
  QParams qparams{scale, zero_point};
  QuantizeAffine(call, x, qparams, y);
  return qparams;
}

void LowerDynamicQuantize(OnnxCall& call) {
  call.Declare(1, DType::kF32, {});
  call.Declare(2, DType::kU8, {});
  const Tensor y = call.Result(0, DType::kU8, call.Shape(0));
  const QParams qparams = QuantizeDynamically(call, call.In(0), y);
  call.Return(std::get<Tensor>(qparams.scale), 1);
  call.Return(std::get<Tensor>(qparams.zero_point), 2);
}

// Of the first input and the one at `b`.
void DeclareProduct(OnnxCall& call, size_t b, Type type) {
  call.Declare(0, type, ProductShape(call.Shape(0), call.Shape(b)));
}

void LowerQGemm(OnnxCall& call) {
  call.Declare(0, TypeOr(call, 8, DType::kF32), GemmShape(call, 0, 3));
  Require(call.Has(7) == call.Has(8));
  const auto factor = [&](size_t input, llvm::StringRef transposed) {
    RankedShape(call, input, 2, 2);
    if (!call.Flag(transposed)) return Reals(call, input);
    return Transpose(Reals(call, input, /*axis=*/0), 0, 1);
  };
  const Tensor a = factor(0, "transA");
  const Tensor b = factor(3, "transB");
  const double alpha = call.Real("alpha", 1);
  const Tensor y = call.Has(7) ? RealResult(call) : call.Result();
  call.Product(a, b, y, {RealBias(call, 6, 3, alpha), alpha});
  if (call.Has(7)) QuantizeResult(call, y, 7);
}

void LowerQLinearConv(OnnxCall& call) {
  ConvOptions options = DeclareConv(call, 3, call.TypeOf(7));
  const bool last = call.Flag("channels_last");
  const Tensor x = Reals(call, 0);
  const Tensor weight = Reals(call, 3, /*axis=*/0);
  options.bias = RealBias(call, 8, 3);
  const Tensor y = RealResult(call);
  call.Conv(AsPlanes(x, last), weight, AsPlanes(y, last), options);
  QuantizeResult(call, y, 6);
}

// An f64 holds every sum exactly.
void LowerConvInteger(OnnxCall& call) {
  const ConvOptions options = DeclareConv(call, 1, DType::kI32);
  const Tensor x = Dequantized(call, 0, {.zero_point = 2}, 1, DType::kF64);
  const Tensor weight = Dequantized(call, 1, {.zero_point = 3}, 0, DType::kF64);
  const Tensor y = RealResult(call, DType::kF64);
  call.Conv(x, weight, y, options);
  call.Copy(y, call.Result());
}

void LowerQLinearArithmetic(OnnxCall& call, Function function) {
  call.DeclareShape(BroadcastShapes(call.Shape(0), call.Shape(3)));
  QuantizeResult(
      call, call.Apply(function, {Reals(call, 0), Reals(call, 3)}, DType::kF32),
      6);
}

void LowerQLinearSoftmax(OnnxCall& call) {
  DeclareLikeInput(call);
  const Tensor x = Reals(call, 0);
  const Tensor y = RealResult(call);
  const size_t axis = call.Axis("axis", x.rank(), -1);
  Dims shape = x.shape;
  // Before opset 13, the axis is made of all those from it on.
  if (call.Int("opset") < 13) {
    shape.resize(axis);
    shape.push_back(ElementCount(std::span(x.shape).subspan(axis)));
  }
  call.Softmax(ViewAs(x, shape), axis, ViewAs(y, shape));
  QuantizeResult(call, y, 3);
}

// The result's scale and zero point come first.
void LowerQLinearConcat(OnnxCall& call) {
  Dims shape = call.Shape(2);
  const size_t axis = call.Axis("axis", shape.size());
  for (size_t i = 5; i < call.input_count(); i += 3) {
    shape[axis] = CheckedAdd(
        shape[axis], RankedShape(call, i, shape.size(), shape.size())[axis]);
  }
  const Type type = call.TypeOf(2);
  call.Declare(0, type, shape);
  std::vector<Tensor> parts;
  for (size_t i = 2; i < call.input_count(); i += 3) {
    parts.push_back(Reals(call, i));
  }
  const Tensor y = RealResult(call);
  call.Concat(parts, axis, y);
  QuantizeResult(call, y, ReadQParams(call, {0, 1}, type, y.rank(), -1));
}

void LowerQLinearAveragePool(OnnxCall& call) {
  const bool last = call.Flag("channels_last");
  const WindowOptions window = DeclarePool(call, last);
  const Tensor x = Reals(call, 0);
  const Tensor y = RealResult(call);
  call.Pool(call.Flag("count_include_pad") ? Pooling::kAverage
                                           : Pooling::kAverageInside,
            AsPlanes(x, last), AsPlanes(y, last), window);
  QuantizeResult(call, y, 3);
}

void LowerQLinearGlobalPool(OnnxCall& call) {
  const Dims& shape = RankedShape(call, 0, 2);
  const Dims axes = call.Flag("channels_last") ? AxesFrom(1, shape.size() - 1)
                                               : AxesFrom(2, shape.size());
  call.DeclareShape(ReducedShape(shape, axes));
  const Tensor x = Reals(call, 0);
  const Tensor y = RealResult(call);
  call.Reduce(Reduction::kMean, x, axes, y);
  QuantizeResult(call, y, 3);
}

}  // namespace

IntegerForm IntegerFormOf(Type type) {
  const DType dtype = type.dtype();
  if (dtype == DType::kU16) return {.dtype = DType::kI16, .zero = -kHalfOfU16};
  if (!type.packed()) {
    Require(IsNarrowInteger(dtype) || dtype == DType::kI32);
    return {dtype};
  }
  const int32_t count = 1 << type.bits();
  if (type.name().starts_with("uint")) return {DType::kU8, {0, count - 1}};
  Require(type.name().starts_with("int"));
  return {DType::kI8, {-count / 2, count / 2 - 1}};
}

Tensor StoredIntegers(OnnxCall& call, size_t input) {
  const OnnxValue& x = call.ValueOf(input);
  const DType dtype = IntegerFormOf(x.type).dtype;
  if (x.type == dtype) return x.tensor;
  if (!x.type.packed()) {
    return call.Apply(Function::kBitwiseXor, {AsI16(x.tensor), -kHalfOfU16},
                      dtype);
  }
  const Tensor flat = call.Temporary(dtype, {ElementCount(x.shape)});
  UnpackBits(call, x.tensor, x.type.bits(), flat);
  return ViewAs(flat, x.shape);
}

Tensor Dequantized(OnnxCall& call, size_t input, QParamInputs inputs,
                   int64_t axis, DType dtype) {
  const Tensor x = StoredIntegers(call, input);
  Tensor y = call.Temporary(dtype, x.shape);
  DequantizeAffine(
      call, x, ReadQParams(call, inputs, call.TypeOf(input), x.rank(), axis),
      y);
  return y;
}

std::string QuantizationAdvice(const OnnxCall& call) {
  constexpr std::pair<const char*, const char*> kAdvice[] = {
      {"DynamicQuantizeLSTM QAttention QEmbedLayerNormalization QMoE",
       "leave that operator out of op_types_to_quantize, so that it stays in "
       "floats"},
      {"MatMulBnb4", "quantise the weights as MatMulNBits"},
      {"MatMulNBits",
       "quantise to 2, 4 or 8 bits, without g_idx (act_order) or prepacking"},
      {"GatherBlockQuantized",
       "quantise along the last axis, and gather along another"},
      {"DequantizePacked Pack Unpack", "store the weights as int4 or int8"}};
  const llvm::StringRef op = call.op();
  const char* advice = nullptr;
  if (op.contains("uantize") || std::string_view(op).starts_with("QLinear") ||
      std::string_view(op).starts_with("QOrdered") || op == "QGemm" ||
      op.contains("Integer")) {
    advice =
        "quantise to integers of 4, 8 or 16 bits in the QDQ format, with one "
        "scale for each tensor, channel or block";
  }
  for (const auto& [names, text] : kAdvice) {
    if (llvm::is_contained(llvm::split(names, ' '), op)) advice = text;
  }
  if (advice == nullptr) return "";
  std::string types;
  for (const std::optional<OnnxValue>& x : call.site().inputs) {
    const std::string name = x ? x->type.name() : "";
    if (name.starts_with("float8") ||
        (name.starts_with("float") && x->type.packed())) {
      types = " on " + name;
    }
  }
  return Format("The quantised operator {0}{1} does not run; {2}.",
                call.site().origin.op, types, advice);
}

void AddQuantizedRules(Rules& rules) {
  using enum Function;
  rules.Add("QuantizeLinear com.microsoft.QuantizeLinear", LowerQuantize);
  rules.Add("DequantizeLinear com.microsoft.DequantizeLinear", LowerDequantize);
  rules.Add("DynamicQuantizeLinear", LowerDynamicQuantize);
  rules.Add("ConvInteger", LowerConvInteger);
  rules.Add("QLinearConv com.microsoft.QLinearConv", LowerQLinearConv);
  rules.Add("MatMulInteger", [](OnnxCall& call) {
    DeclareProduct(call, 1, DType::kI32);
    const Tensor a = Dequantized(call, 0, {.zero_point = 2}, -2, DType::kI32);
    const Tensor b = Dequantized(call, 1, {.zero_point = 3}, -1, DType::kI32);
    call.Product(a, b, call.Result());
  });
  rules.Add("QLinearMatMul", [](OnnxCall& call) {
    DeclareProduct(call, 3, call.TypeOf(7));
    const Tensor a = Reals(call, 0, /*axis=*/-2);
    const Tensor b = Reals(call, 3);
    const Tensor y = RealResult(call);
    call.Product(a, b, y);
    QuantizeResult(call, y, 6);
  });
  rules.Add("com.microsoft.DynamicQuantizeMatMul", [](OnnxCall& call) {
    DeclareProduct(call, 1, call.TypeOf(2));
    const Tensor y = call.Result();
    const Tensor bytes = call.Temporary(DType::kU8, call.Shape(0));
    const Tensor a = call.Temporary(y.dtype, bytes.shape);
    DequantizeAffine(call, bytes, QuantizeDynamically(call, call.In(0), bytes),
                     a);
    call.Product(a, Dequantized(call, 1, After(1), -1, y.dtype), y,
                 {call.OptionalIn(4)});
  });
  rules.Add("com.microsoft.MatMulIntegerToFloat", [](OnnxCall& call) {
    DeclareProduct(call, 1, call.TypeOf(2));
    const Tensor y = call.Result();
    const Tensor a = Dequantized(call, 0, {2, 4}, -2, y.dtype);
    const Tensor b = Dequantized(call, 1, {3, 5}, -1, y.dtype);
    call.Product(a, b, y, {call.OptionalIn(6)});
  });
  rules.Add("com.microsoft.QGemm", LowerQGemm);
  rules.Add("com.microsoft.QLinearAdd", LowerQLinearArithmetic, kAdd);
  rules.Add("com.microsoft.QLinearMul", LowerQLinearArithmetic, kMul);
  rules.Add("com.microsoft.QLinearSigmoid", [](OnnxCall& call) {
    DeclareLikeInput(call);
    QuantizeResult(call, call.Apply(kSigmoid, {Reals(call, 0)}, DType::kF32),
                   3);
  });
  rules.Add("com.microsoft.QLinearLeakyRelu", [](OnnxCall& call) {
    DeclareLikeInput(call);
    const Scalar slope = call.Real("alpha", 0.01F);
    QuantizeResult(
        call, call.Apply(kLeakyRelu, {Reals(call, 0), slope}, DType::kF32), 3);
  });
  rules.Add("com.microsoft.QLinearWhere", [](OnnxCall& call) {
    call.Declare(
        0, call.TypeOf(1),
        BroadcastShapes(call.Shape(0),
                        BroadcastShapes(call.Shape(1), call.Shape(4))));
    QuantizeResult(
        call,
        call.Apply(kWhere, {call.In(0), Reals(call, 1), Reals(call, 4)},
                   DType::kF32),
        7);
  });
  rules.Add("com.microsoft.QLinearSoftmax", LowerQLinearSoftmax);
  rules.Add("com.microsoft.QLinearConcat", LowerQLinearConcat);
  rules.Add("com.microsoft.QLinearAveragePool", LowerQLinearAveragePool);
  rules.Add("com.microsoft.QLinearGlobalAveragePool", LowerQLinearGlobalPool);
  rules.Add("com.microsoft.NhwcMaxPool", [](OnnxCall& call) {
    const WindowOptions window = DeclarePool(call, /*channels_last=*/true);
    call.Pool(Pooling::kMax, AsPlanes(call.In(0), true),
              AsPlanes(call.Result(), true), window);
  });
}

}  // namespace memplan::onnx

// Matrix products.

#include "planner/build/einsum.h"
#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

Tensor TransposedIf(bool transposed, const Tensor& x) {
  if (!transposed || x.rank() < 2) return x;
  return Transpose(x, x.rank() - 2, x.rank() - 1);
}

void LowerGemm(OnnxCall& call) {
  const Tensor y = call.ResultOfShape(GemmShape(call, 0, 1));
  const double alpha = call.Real("alpha", 1);
  const double beta = call.Real("beta", 1);
  Require(IsFloat(y.dtype) || (alpha == 1 && (beta == 0 || beta == 1)));
  call.Product(TransposedIf(call.Flag("transA"), call.In(0)),
               TransposedIf(call.Flag("transB"), call.In(1)), y,
               {call.OptionalIn(2), alpha, beta});
}

void LowerFusedMatMul(OnnxCall& call) {
  const auto factor = [&](size_t input, llvm::StringRef transposed,
                          llvm::StringRef batch_transposed) {
    Tensor x = call.In(input);
    // The rows then come first, before the batch axes.
    if (call.Flag(batch_transposed)) {
      for (size_t axis = 1; axis + 1 < x.rank(); ++axis) {
        x = Transpose(x, axis - 1, axis);
      }
    }
    return TransposedIf(call.Flag(transposed), x);
  };
  const Tensor a = factor(0, "transA", "transBatchA");
  const Tensor b = factor(1, "transB", "transBatchB");
  const Tensor y = call.Result(0, a.dtype, ProductShape(a.shape, b.shape));
  call.Product(a, b, y, {.alpha = call.Real("alpha", 1)});
}

void LowerEinsum(OnnxCall& call) {
  std::vector<Tensor> inputs;
  for (size_t i = 0; i < call.input_count(); ++i) inputs.push_back(call.In(i));
  const auto view =
      Einsum(call, call.Text("equation"), inputs,
             [&](const Dims& shape) { return call.ResultOfShape(shape); });
  if (view) call.Return(*view);
}

}  // namespace

Dims ProductShape(const Dims& a, const Dims& b) {
  if (a.empty() || b.empty()) RefuseShapes("it cannot multiply a scalar");
  const int64_t inner = b[b.size() < 2 ? 0 : b.size() - 2];
  if (a.back() != inner) {
    RefuseShapes("its first factor has {0} columns and its second {1} rows",
                 a.back(), inner);
  }
  const auto batch = [](const Dims& x) {
    return x.size() < 2 ? Dims() : Dims(x.begin(), x.end() - 2);
  };
  Dims shape = BroadcastShapes(batch(a), batch(b));
  if (a.size() > 1) shape.push_back(a[a.size() - 2]);
  if (b.size() > 1) shape.push_back(b.back());
  return shape;
}

Dims GemmShape(const OnnxCall& call, size_t a, size_t b) {
  const auto factor = [&](Dims shape, llvm::StringRef transposed) {
    if (call.Flag(transposed) && shape.size() > 1) {
      std::swap(shape[shape.size() - 2], shape.back());
    }
    return shape;
  };
  // From opset 29 on, the first factor may have any rank.
  return ProductShape(factor(call.Shape(a), "transA"),
                      factor(RankedShape(call, b, 2, 2), "transB"));
}

void AddMatmulRules(Rules& rules) {
  rules.Add("MatMul", [](OnnxCall& call) {
    const Tensor y =
        call.ResultOfShape(ProductShape(call.Shape(0), call.Shape(1)));
    call.Product(call.In(0), call.In(1), y);
  });
  rules.Add("Gemm", LowerGemm);
  rules.Add("Einsum", LowerEinsum);
  rules.Add("com.microsoft.FusedGemm", [](OnnxCall& call) {
    LowerGemm(call);
    std::vector<double> parameters;
    for (const char* name : {"activation_alpha", "activation_beta"}) {
      if (call.HasAttribute(name)) parameters.push_back(call.Real(name));
    }
    ActivateFused(call, call.Result(), parameters);
  });
  rules.Add("com.microsoft.FusedMatMul", LowerFusedMatMul);
  rules.Add("com.microsoft.GemmFastGelu", [](OnnxCall& call) {
    const Tensor y =
        call.ResultOfShape(ProductShape(call.Shape(0), call.Shape(1)));
    call.Product(call.In(0), call.In(1), y, {call.OptionalIn(2)});
    call.Map(Function::kGeluTanh, {y}, y);
  });
}

}  // namespace memplan::onnx

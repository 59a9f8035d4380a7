// Fourier transforms and their windows. The last axis of a signal holds the
// real and the imaginary part.

#include "planner/build/fourier.h"
#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

void LowerDft(OnnxCall& call) {
  Dims shape = RankedShape(call, 0, 2);
  int64_t given_axis = call.opset() < 20 ? call.Int("axis", 1) : -2;
  if (call.Has(2)) given_axis = call.ConstantNumber(2).integer;
  const size_t axis = CheckAxis(given_axis, shape.size());
  const bool one_sided = call.Flag("onesided");
  const bool inverse = call.Flag("inverse");
  const bool to_real = one_sided && inverse;
  int64_t length = to_real ? CheckedMul(shape[axis] - 1, 2) : shape[axis];
  if (call.Has(1)) length = call.ConstantNumber(1).integer;
  shape[axis] = one_sided && !to_real ? length / 2 + 1 : length;
  shape.back() = to_real ? 1 : 2;
  const Tensor y = call.ResultOfShape(shape);
  Require(length > 0);
  Fourier(call, call.importer().graph(), call.In(0), axis, y,
          {.length = length,
           .inverse = inverse,
           .scale = inverse ? 1 / static_cast<double>(length) : 1});
}

void LowerStft(OnnxCall& call) {
  const Dims& signal = RankedShape(call, 0, 2, 3);
  const int64_t step = call.ConstantNumber(1).integer;
  int64_t frame = signal[1];
  if (call.Has(2)) {
    frame = RankedShape(call, 2, 1, 1)[0];
  } else if (call.Has(3)) {
    frame = call.ConstantNumber(3).integer;
  }
  if (step <= 0 || frame <= 0 || frame > signal[1]) {
    RefuseShapes("frames of {0} samples, {1} apart, do not fit a signal of {2}",
                 frame, step, signal[1]);
  }
  const Tensor y = call.ResultOfShape(
      {signal[0], (signal[1] - frame) / step + 1,
       call.Flag("onesided", true) ? frame / 2 + 1 : frame, 2});
  Require(!call.Has(3) || call.ConstantNumber(3).integer == frame);
  const Tensor x = call.In(0);
  ShortTimeFourier(call, call.importer().graph(),
                   x.rank() == 2 ? Unsqueeze(x, 2) : x, y,
                   {.length = frame,
                    .hop = step,
                    .span = frame,
                    .window = call.OptionalIn(2)});
}

void LowerCosineWindow(OnnxCall& call, CosineTerms terms) {
  const Tensor y =
      call.Result(0, TypeAttribute(call, "output_datatype", DType::kF32),
                  {call.ConstantNumber(0).integer});
  CosineWindow(call, terms, call.Flag("periodic", true), y);
}

}  // namespace

void AddFourierRules(Rules& rules) {
  rules.Add("DFT", LowerDft);
  rules.Add("STFT", LowerStft);
  rules.Add("HannWindow", LowerCosineWindow, kHann);
  rules.Add("HammingWindow", [](OnnxCall& call) {
    const CosineTerms terms = call.opset() < 29
                                  ? CosineTerms{25.0 / 46, 21.0 / 46}
                                  : CosineTerms{call.Real("alpha", kHamming.a0),
                                                call.Real("beta", kHamming.a1)};
    LowerCosineWindow(call, terms);
  });
  rules.Add("BlackmanWindow", LowerCosineWindow, kBlackman);
}

}  // namespace memplan::onnx

// Fourier transforms, their windows, and arithmetic on their complex results.

#include <cmath>
#include <utility>

#include "planner/build/fourier.h"
#include "planner/build/pointwise.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

bool IsComplex(const Tensor& x) {
  return IsOfKind<DTypeKind::kComplex>(x.dtype);
}

void LowerStft(AtenCall& call) {
  // torch.stft pads for `center` by an operator of its own.
  Require(call.node().overload != "center");
  FrameOptions options{.length = call.Int("n_fft"),
                       .window = call.OptionalIn("window")};
  options.hop = call.Int("hop_length", options.length / 4);
  options.span = call.Int("win_length", options.length);
  Require(!call.Flag("align_to_window") || options.span == options.length);
  if (call.Flag("normalized")) {
    options.scale = 1 / std::sqrt(static_cast<double>(options.length));
  }
  Tensor x = PartsOf(call.In(0));
  Tensor y = call.Result();
  if (IsComplex(y)) y = PartsOf(y);
  if (x.rank() == 2) {
    x = Unsqueeze(x, 0);
    y = Unsqueeze(y, 0);
  }
  Require(y.rank() == 4);
  ShortTimeFourier(call, call.importer().graph(), x, Transpose(y, 1, 2),
                   options);
}

// The result is divided by the length to the power of `halves` / 2.
void Transform(AtenCall& call, int64_t given_axis, bool inverse,
               int64_t halves) {
  const Tensor x = call.In(0);
  const Tensor y = call.Result();
  Require(x.rank() > 0 && x.rank() == y.rank());
  const size_t axis = WrapAxis(given_axis, x.rank());
  const int64_t length =
      IsComplex(x) ? y.shape[axis] : call.Int("n", x.shape[axis]);
  Fourier(call, call.importer().graph(), PartsOf(x), axis, PartsOf(y),
          {.length = length,
           .inverse = inverse,
           .scale = std::pow(static_cast<double>(length),
                             static_cast<double>(halves) / -2)});
}

void LowerFft(AtenCall& call, bool inverse) {
  const llvm::StringRef norm = call.Text("norm", "backward");
  const int64_t halves = (norm == "backward") == inverse ? 2 : 0;
  Transform(call, call.Int("dim", -1), inverse, norm == "ortho" ? 1 : halves);
}

void LowerCoreFft(AtenCall& call, bool forward) {
  const Dims axes = call.Ints("dim");
  Require(axes.size() == 1);
  Transform(call, axes[0], !call.Flag("forward", forward),
            call.Int("normalization"));
}

void LowerCosineWindow(AtenCall& call, CosineTerms terms) {
  const Tensor y = call.Result();
  if (ElementCount(y.shape) <= 1) return call.Fill(y, 1);
  CosineWindow(call, terms, call.Flag("periodic", true), y);
}

std::pair<Tensor, Tensor> RealAndImaginary(const Tensor& x) {
  Require(IsComplex(x));
  const Tensor parts = PartsOf(x);
  return {Select(parts, x.rank(), 0), Select(parts, x.rank(), 1)};
}

// Squares neither part, which could overflow or vanish.
void LowerMagnitude(AtenCall& call) {
  const auto [real, imaginary] = RealAndImaginary(call.In(0));
  const Pointwise a(Function::kAbs, {real});
  const Pointwise b(Function::kAbs, {imaginary});
  const Pointwise large(Function::kMaximum, {a, b});
  const Pointwise small(Function::kMinimum, {a, b});
  const Pointwise ratio = Choose(small < large, small / large, 1);
  (large * Pointwise(Function::kSqrt, {1 + ratio * ratio}))
      .Store(call, call.Result());
}

void LowerComplexProduct(AtenCall& call, const Tensor& x, const Tensor& other) {
  MultiplyComplex(call, PartsOf(x), PartsOf(other), PartsOf(call.Result()));
}

// Applies a real factor or divisor to both parts.
void ScaleComplex(AtenCall& call, Function function, const Tensor& x,
                  Input factor) {
  Require(IsComplex(x) && IsComplex(call.Expected()));
  if (Tensor* tensor = std::get_if<Tensor>(&factor)) {
    Require(!IsComplex(*tensor));
    *tensor = PartsOf(*tensor);
  }
  call.Map(function, {PartsOf(x), factor}, PartsOf(call.Result()));
}

void AddComplexRules(Rules& rules) {
  rules.Add("abs absolute", LowerMagnitude);
  rules.Add("angle", [](AtenCall& call) {
    const auto [real, imaginary] = RealAndImaginary(call.In(0));
    call.Map(Function::kAtan2, {imaginary, real}, call.Result());
  });
  rules.Add("mul multiply", [](AtenCall& call) {
    const Tensor x = call.In(0);
    const Input other = call.TensorOrNumber(1);
    const Tensor* tensor = std::get_if<Tensor>(&other);
    if (tensor == nullptr || !IsComplex(*tensor)) {
      return ScaleComplex(call, Function::kMul, x, other);
    }
    if (IsComplex(x)) return LowerComplexProduct(call, x, *tensor);
    ScaleComplex(call, Function::kMul, *tensor, x);
  });
  rules.Add("div divide true_divide", [](AtenCall& call) {
    ScaleComplex(call, Function::kDiv, call.In(0), call.TensorOrNumber(1));
  });
  rules.Add("pow square", [](AtenCall& call) {
    Require(call.Real("exponent", 2) == 2);
    LowerComplexProduct(call, call.In(0), call.In(0));
  });
}

}  // namespace

Tensor PartsOf(const Tensor& x) {
  Tensor parts = Unsqueeze(x, x.rank());
  if (!IsComplex(x)) return parts;
  Require(x.dtype != DType::kComplex32);
  return Reinterpret(parts,
                     x.dtype == DType::kComplex64 ? DType::kF32 : DType::kF64);
}

const Rules& ComplexRules() {
  static const Rules all = {AddComplexRules};
  return all;
}

void AddFourierRules(Rules& rules) {
  rules.Add("stft", LowerStft);
  rules.Add("fft_fft fft_rfft", LowerFft, /*inverse=*/false);
  rules.Add("fft_ifft fft_irfft", LowerFft, /*inverse=*/true);
  rules.Add("_fft_r2c _fft_c2c", LowerCoreFft, /*forward=*/true);
  rules.Add("_fft_c2r", LowerCoreFft, /*forward=*/false);
  rules.Add("hann_window", LowerCosineWindow, kHann);
  rules.Add("blackman_window", LowerCosineWindow, kBlackman);
  rules.Add("hamming_window", [](AtenCall& call) {
    LowerCosineWindow(call, {call.Real("alpha", kHamming.a0),
                             call.Real("beta", kHamming.a1)});
  });
}

}  // namespace memplan::pt2

// SVDF and LSTM, whose variable operands are state, and the functions of 16-bit
// activations that an LSTM is made of.

#include <array>
#include <cmath>

#include "planner/import/tflite/fixed_point.h"
#include "planner/import/tflite/integer_formulas.h"
#include "planner/import/tflite/rules.h"

namespace memplan::tflite {
namespace {

Tensor VariableArg(OperatorCall& call, size_t i) {
  if (call.ArgInfo(i).home != Home::kVariable) {
    Decline("its input {0} must be a variable", i);
  }
  return call.Arg(i);
}

// The host's kernels ignore the scheme in the file.
void RequireFractionResult(OperatorCall& call) {
  const Quantized y = call.QuantizedResult();
  const NearestPower power(y.scale());
  if (y.values.dtype != DType::kI16 || !power.exact || power.exponent != -15 ||
      y.zero_point() != 0 || call.QuantizedArg(0).zero_point() != 0) {
    Decline(
        "on int16 it needs zero points of 0, and a result's scale of 2^-15");
  }
}

void LowerWideCurve(OperatorCall& call, Function function) {
  RequireFractionResult(call);
  const float scale = call.QuantizedArg(0).scale();
  const NearestPower power(scale);
  const int doublings = power.exponent + 12;
  CurveInput input;
  if (power.exact &&
      (doublings == 0 || (doublings == 1 && function == Function::kTanh))) {
    input.multiplier <<= doublings;
  } else {
    double multiplier = scale * 4096.0 * 3;
    for (; multiplier <= INT16_MAX / 2.0 && input.shift < 31; ++input.shift) {
      multiplier *= 2;
    }
    input.multiplier = Scalar(multiplier).integer;
  }
  IntegerFormulas(call, call.graph())
      .Curve(function, call.Arg(0), input, call.Result());
}

void LowerWideSoftmax(OperatorCall& call) {
  RequireFractionResult(call);
  const double beta = call.Options<wire::Softmax>().beta();
  IntegerFormulas(call, call.graph())
      .Softmax(call.Arg(0), beta * call.QuantizedArg(0).scale(), call.Result());
}

// Each filter projects the input to one number, and keeps the latest of those.
// A unit is a weighted sum of what its filters keep.
class Svdf {
 public:
  explicit Svdf(OperatorCall& call) : call_(call), y_(call.Result()) {
    const Dims x = call.Arg(kInput).shape;
    const Dims time = call.Arg(kTime).shape;
    const int64_t rank = call.Options<wire::Svdf>().rank();
    Require(x.size() == 2 && time.size() == 2 && ElementCount(time) > 0 &&
            rank > 0 && time[0] % rank == 0);
    Require(y_.shape == Dims{x[0], time[0] / rank} &&
            call.Arg(kFeatures).shape == Dims{time[0], x[1]});
    state_ = ViewAs(VariableArg(call, kState), {x[0], time[0], time[1]});
    Require(state_.dtype == call.ArgInfo(kTime).dtype);
    terms_ = rank * time[1];
  }

  void Lower() {
    const Tensor latest =
        call_.Temporary(state_.dtype, {state_.shape[0], state_.shape[1]});
    if (IsFloat(state_.dtype)) {
      call_.Product(call_.Arg(kInput), Transpose(call_.Arg(kFeatures), 0, 1),
                    latest);
      Keep(latest);
      return SumFloats();
    }
    Project(latest);
    Keep(latest);
    SumIntegers();
  }

 private:
  enum Operand : uint8_t { kInput, kFeatures, kTime, kBias, kState };

  // The host ignores the weights' zero points.
  double ScaleOf(Operand i) { return call_.QuantizedArg(i).scale(); }

  // The state's zero point is added after the clamp, and may wrap.
  void Project(const Tensor& latest) {
    const Quantized x = call_.QuantizedArg(kInput);
    const double scale = x.scale() * ScaleOf(kFeatures) / ScaleOf(kState);
    call_.quantized().Linear(
        x, {call_.Arg(kFeatures)}, {latest},
        {.result = {Rounding::kTwice}, .scaling = FixedScale(scale)});
    const int32_t zero_point = call_.QuantizedArg(kState).zero_point();
    if (zero_point == 0) return;
    Require(latest.dtype == DType::kI8);
    (Pointwise(latest) + zero_point).StoreExact(call_, latest);
  }

  void Keep(const Tensor& latest) {
    const Tensor next = call_.Temporary(state_.dtype, state_.shape);
    call_.Concat(
        {Slice(state_, 2, 1, state_.shape[2] - 1), Unsqueeze(latest, 2)}, 2,
        next);
    call_.Copy(next, state_);
  }

  void Sum(const Tensor& sums) {
    const int64_t batch = y_.shape[0];
    const int64_t units = y_.shape[1];
    MatmulOptions options;
    if (call_.Has(kBias))
      options.bias = ViewAs(call_.Arg(kBias), {units, 1, 1});
    call_.Matmul(ViewAs(state_, {batch, units, 1, terms_}),
                 ViewAs(call_.Arg(kTime), {units, terms_, 1}),
                 ViewAs(sums, {batch, units, 1, 1}), options);
  }

  void SumFloats() {
    const Activation activation = call_.Options<wire::Svdf>().activation();
    if (activation != Activation::kTanh) {
      return call_.Activated(activation, [&](const Tensor& y) { Sum(y); });
    }
    const Tensor sums = call_.Temporary(y_.dtype, y_.shape);
    Sum(sums);
    call_.Map(Function::kTanh, {sums}, y_);
  }

  // Only the result's type clamps it: the host applies no activation.
  void SumIntegers() {
    const Quantized y = call_.QuantizedResult();
    const double scale = ScaleOf(kState) * ScaleOf(kTime) / y.scale();
    if (state_.dtype == DType::kI16) {
      const Tensor sums = call_.Temporary(DType::kI32, y_.shape);
      Sum(sums);
      return call_.quantized().Rescale({{sums, FixedScale(1)}},
                                       {y_, FixedScale(scale, y.zero_point())},
                                       {Rounding::kTwice});
    }
    const int64_t batch = y_.shape[0];
    const int64_t units = y_.shape[1];
    call_.quantized().Conv(
        {ViewAs(state_, {batch, units, 1, terms_}),
         {1},
         call_.QuantizedArg(kState).zero_points},
        {ViewAs(call_.Arg(kTime), {units, 1, 1, terms_})},
        {ViewAs(y_, {batch, units, 1, 1}), {1}, y.zero_points},
        {.conv = {.window = {.strides = {1, 1},
                             .dilations = {1, 1},
                             .pads_before = {0, 0},
                             .pads_after = {0, 0}},
                  .bias = call_.OptionalArg(kBias),
                  .groups = units},
         .result = {Rounding::kTwice},
         .scaling = FixedScale(scale)});
  }

  OperatorCall& call_;
  Tensor y_;
  // [batch, filters, memory], with the oldest first.
  Tensor state_;
  // Of a unit's sum.
  int64_t terms_ = 0;
};

// If quantised, the gates' sums and the memory are i16.
class SequenceLstm {
 public:
  explicit SequenceLstm(OperatorCall& call)
      : call_(call),
        options_(call.Options<wire::SequenceLstm>()),
        formulas_(call, call.graph()) {
    for (const size_t i : {9, 10, 11, 16, 17, 20, 21, 22, 23}) {
      if (!call.Has(i)) continue;
      Decline("it has peepholes, a projection or layer normalisation");
    }
    if (options_.activation() != Activation::kTanh) {
      Decline("its activation is not tanh");
    }
  }

  void Lower() {
    Tensor x = call_.Arg(0);
    Tensor y = call_.Result();
    Require(x.rank() == 3 && y.rank() == 3 && x.dtype == y.dtype);
    if (!options_.time_major()) {
      x = Transpose(x, 0, 1);
      y = Transpose(y, 0, 1);
    }
    Require(x.shape[0] == y.shape[0] && x.shape[1] == y.shape[1]);
    hidden_ = ViewAs(VariableArg(call_, kHidden), {y.shape[1], y.shape[2]});
    memory_ = ViewAs(VariableArg(call_, kMemory), hidden_.shape);
    Require(hidden_.dtype == x.dtype &&
            memory_.dtype == (IsFloat(x.dtype) ? x.dtype : DType::kI16));
    if (x.shape[0] == 1) return Step(Select(x, 0, 0), Select(y, 0, 0));
    const VariableId time = call_.LoopIndex(x.shape[0]);
    call_.BeginLoop(time);
    Step(Select(x, 0, time), Select(y, 0, time));
    call_.End();
  }

 private:
  // The first three begin a run of operands, in the order of the gates.
  enum Operand : uint8_t {
    kInputWeights = 1,
    kHiddenWeights = 5,
    kBiases = 12,
    kHidden = 18,
    kMemory = 19
  };
  enum Gate : uint8_t { kAdmit, kForget, kCandidate, kEmit };
  // The scales of a quantised gate, before and after its function.
  static constexpr float kSumScale = 0x1p-12F;
  static constexpr float kGateScale = 0x1p-15F;

  Tensor NewRow() { return call_.Temporary(memory_.dtype, memory_.shape); }

  void Step(const Tensor& x, const Tensor& y) {
    IsFloat(x.dtype) ? StepFloats(x) : StepIntegers(x);
    call_.Copy(hidden_, y);
  }

  Pointwise FloatGate(const Tensor& x, size_t gate) {
    const auto weight = [&](size_t first) {
      Require(call_.ArgInfo(first + gate).shape.size() == 2);
      return Transpose(call_.RealArg(first + gate), 0, 1);
    };
    const Tensor sum = NewRow();
    call_.Product(x, weight(kInputWeights), sum,
                  {.bias = call_.Arg(kBiases + gate)});
    call_.Product(hidden_, weight(kHiddenWeights), sum, {.bias = sum});
    return {gate == kCandidate ? Function::kTanh : Function::kSigmoid, {sum}};
  }

  void StepFloats(const Tensor& x) {
    (FloatGate(x, kForget) * memory_).Store(call_, memory_);
    const Pointwise admit = FloatGate(x, kAdmit);
    Pointwise next = memory_ + admit * FloatGate(x, kCandidate);
    if (const float clip = options_.memory_clip(); clip > 0) {
      next = {Function::kClamp, {next, -clip, clip}};
    }
    next.Store(call_, memory_);
    (FloatGate(x, kEmit) * Pointwise(Function::kTanh, {memory_}))
        .Store(call_, hidden_);
  }

  Tensor Multiplied(const Quantized& x, size_t weight, OptionalTensor bias) {
    if (call_.ArgInfo(weight).Scales().size() > 1) {
      Decline("its weights are quantised per channel");
    }
    Tensor product = NewRow();
    const bool wide = x.values.dtype == DType::kI16;
    call_.quantized().Linear(
        x, call_.QuantizedArg(weight), {product, {kSumScale}},
        {.conv = {.bias = std::move(bias)},
         .result = {wide ? Rounding::kOnce : Rounding::kTwice},
         .short_multipliers = wide});
    return product;
  }

  Quantized Activated(Function function, const Tensor& x, CurveInput input) {
    const Tensor y = NewRow();
    formulas_.Curve(function, x, input, y);
    return {y, {kGateScale}};
  }

  Quantized IntegerGate(const Tensor& x, size_t gate) {
    const Pointwise fresh =
        Multiplied(call_.QuantizedArg(0).With(x), kInputWeights + gate,
                   call_.Arg(kBiases + gate));
    const Pointwise recalled = Multiplied(
        call_.QuantizedArg(kHidden).With(hidden_), kHiddenWeights + gate, {});
    return Activated(gate == kCandidate ? Function::kTanh : Function::kSigmoid,
                     formulas_.Stored(Saturated16(fresh + recalled),
                                      DType::kI16, memory_.shape),
                     {});
  }

  void StepIntegers(const Tensor& x) {
    const float scale = call_.QuantizedArg(kMemory).scale();
    const auto multiply = [&](const Quantized& a, const Quantized& b,
                              const Quantized& y) {
      call_.quantized().Combine(Function::kMul, a, b, y, {Rounding::kTwice});
      return y.values;
    };
    const Pointwise kept = multiply(IntegerGate(x, kForget), {memory_, {scale}},
                                    {NewRow(), {scale}});
    const Quantized admit = IntegerGate(x, kAdmit);
    const Quantized candidate = IntegerGate(x, kCandidate);
    Pointwise next =
        Saturated16(kept + multiply(admit, candidate, {NewRow(), {scale}}));
    if (const double clip = options_.memory_clip(); clip > 0) {
      const double most = std::min<double>(std::trunc(clip / scale), INT16_MAX);
      next = {Function::kClamp, {next, -most, most}};
    }
    next.StoreExact(call_, memory_);

    // The memory's scale counts as the nearest power of two.
    const int doublings = NearestPower(scale).exponent + 12;
    Require(doublings < 16);
    const CurveInput input = {3 << std::max(doublings, 0),
                              std::max(-doublings, 0)};
    const Quantized emit = IntegerGate(x, kEmit);
    multiply(Activated(Function::kTanh, memory_, input), emit,
             call_.QuantizedArg(kHidden).With(hidden_));
  }

  OperatorCall& call_;
  const wire::SequenceLstm& options_;
  IntegerFormulas formulas_;
  // Each is [batch, units].
  Tensor hidden_;
  Tensor memory_;
};

}  // namespace

void AddRecurrentRules(Rules& rules) {
  rules.Add("LOGISTIC:int16", LowerWideCurve, Function::kSigmoid);
  rules.Add("TANH:int16", LowerWideCurve, Function::kTanh);
  rules.Add("SOFTMAX:int16", LowerWideSoftmax);
  rules.Add("SVDF", [](OperatorCall& call) { Svdf(call).Lower(); });
  rules.Add("UNIDIRECTIONAL_SEQUENCE_LSTM",
            [](OperatorCall& call) { SequenceLstm(call).Lower(); });
}

}  // namespace memplan::tflite

// The custom operators that carry samples from one call to the next: those of
// TFLite Micro's signal library, and CIRCULAR_BUFFER.

#include "planner/import/tflite/integer_formulas.h"
#include "planner/import/tflite/rules.h"

namespace memplan::tflite {
namespace {

// [..., N] as [rows, N].
Tensor AsSignals(const Tensor& x) {
  Require(x.rank() > 0 && ElementCount(x.shape) > 0);
  return ViewAs(x, {ElementCount(x.shape) / x.shape.back(), x.shape.back()});
}

// Writes what `past` holds and then `fresh` to `joined`, and keeps the end of
// that in `past`. All are [rows, samples].
void Extend(OperatorCall& call, const Tensor& past, const Tensor& fresh,
            const Tensor& joined) {
  call.Concat({past, fresh}, 1, joined);
  if (past.shape[1] == 0) return;
  call.Copy(Slice(joined, 1, fresh.shape[1], past.shape[1]), past);
}

// The signals of the first input, each after `count` of its earlier samples.
Tensor WithPast(OperatorCall& call, int64_t count) {
  const Tensor x = AsSignals(call.Arg(0));
  Tensor joined = call.Temporary(x.dtype, {x.shape[0], count + x.shape[1]});
  Extend(call, call.OwnState(".past", x.dtype, {x.shape[0], count}), x, joined);
  return joined;
}

void LowerCircularBuffer(OperatorCall& call) {
  const Tensor x = call.Arg(0);
  const Tensor y = call.Result();
  Require(y.rank() == 4 && ElementCount(y.shape) > 0 && x.dtype == y.dtype &&
          x.shape == Dims{1, 1, y.shape[2], y.shape[3]} && y.shape[0] == 1);
  // Without the option, the host goes by these sizes.
  const int64_t slots = y.shape[1];
  const int32_t period = call.CustomOptions()["cycles_max"].AsInt32();
  if (period > 1 || (period < 1 && slots != 5 && slots != 13 && slots != 25)) {
    Decline("in some calls it skips the rest of the model");
  }
  TensorInfo past = call.ResultInfo();
  past.name += ".past";
  past.shape = {1, (slots - 1) * ElementCount(x.shape)};
  if (past.home != Home::kVariable) past.quantization = nullptr;
  Extend(call, call.importer().AddState(past),
         ViewAs(x, {1, ElementCount(x.shape)}),
         ViewAs(y, {1, ElementCount(y.shape)}));
}

void LowerDelay(OperatorCall& call) {
  const Tensor joined = WithPast(call, call.CustomInt("delay_length"));
  call.Give(Corner(joined, AsSignals(call.Arg(0)).shape));
}

// Without `prefill`, the frames count as valid once they hold no padding.
void LowerFramer(OperatorCall& call) {
  const int64_t size = call.CustomInt("frame_size", 1);
  const int64_t step = call.CustomInt("frame_step", 1, size);
  const int64_t fresh = AsSignals(call.Arg(0)).shape[1];
  Require(fresh % step == 0);
  const bool prefill = call.CustomInt("prefill") != 0;
  const int64_t past = prefill ? size - step : (size - 1) / step * step;
  Tensor frames =
      Repeated(Slice(WithPast(call, past), 1, 0, size), 1, {fresh / step});
  frames.strides[1] = step;
  call.Give(frames);
  if (prefill) return call.Fill(call.Result(1), true);
  const Tensor seen = call.OwnState(".seen", DType::kI32, {});
  (past - 1 < Pointwise(seen)).StoreExact(call, call.Result(1));
  Least(Pointwise(seen) + fresh, past).StoreExact(call, seen);
}

// The first frame also stands for those before it.
void LowerStacker(OperatorCall& call) {
  const int64_t later = call.CustomInt("stacker_right_context");
  const int64_t others = call.CustomInt("stacker_left_context") + later;
  const int64_t step = call.CustomInt("stacker_step", 1, others + 1);
  const int64_t channels = call.CustomInt("num_channels", 1);
  const Tensor x = ViewAs(call.Arg(0), {1, channels});
  const Tensor y = ViewAs(call.Result(), {1, (others + 1) * channels});
  const Tensor calls = call.OwnState(".calls", DType::kI32, {});
  const Tensor past = call.OwnState(".past", x.dtype, {others, channels});
  const Pointwise count = calls;
  if (others > 0) Choose(count, past, x).StoreExact(call, past);
  Extend(call, ViewAs(past, {1, others * channels}), x, y);
  Choose(count < later, 0, (count - later) % step < 1)
      .StoreExact(call, call.Result(1));
  Choose(count < later + step, count + 1, later + 1).StoreExact(call, calls);
}

void LowerOverlapAdd(OperatorCall& call) {
  const Tensor all = call.Arg(0);
  Require(all.rank() > 1);
  const int64_t size = all.shape.back();
  const int64_t count = all.shape[all.rank() - 2];
  const int64_t step = call.CustomInt("frame_step", 1, size);
  const int64_t rows = AsSignals(all).shape[0] / count;
  const Tensor x = ViewAs(all, {rows, count, size});
  const Tensor y = ViewAs(call.Result(), {rows, count, step});
  // Its last `step` samples stay zero.
  const Tensor pending = call.OwnState(".pending", x.dtype, {rows, size});
  const VariableId frame = call.LoopIndex(count);
  call.BeginLoop(frame);
  const Tensor sum = call.Temporary(x.dtype, pending.shape);
  const Pointwise added = Pointwise(pending) + Select(x, 1, frame);
  if (IsFloat(x.dtype)) {
    added.Store(call, sum);
  } else {
    Saturated16(added).StoreExact(call, sum);
  }
  call.Copy(Slice(sum, 1, 0, step), Select(y, 1, frame));
  if (step < size) {
    call.Copy(Slice(sum, 1, step, size - step),
              Slice(pending, 1, 0, size - step));
  }
  call.End();
}

}  // namespace

void AddFrameRules(Rules& rules) {
  rules.Add("CUSTOM.CIRCULAR_BUFFER", LowerCircularBuffer);
  rules.Add("CUSTOM.SignalDelay", LowerDelay);
  rules.Add("CUSTOM.SignalFramer", LowerFramer);
  rules.Add("CUSTOM.SignalStacker:int16", LowerStacker);
  rules.Add("CUSTOM.SignalOverlapAdd:int16 CUSTOM.SignalOverlapAdd:float32",
            LowerOverlapAdd);
}

}  // namespace memplan::tflite

// Operators that make a tensor from numbers. Its shape and type are the
// result's, so a tensor passed only to be imitated is not read.

#include <algorithm>

#include "planner/import/pt2/emit.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

void FillWith(Call& call, Key key) {
  const Input value = call.TensorOrNumber(key);
  if (const Tensor* tensor = std::get_if<Tensor>(&value)) {
    Copy(call, *tensor, call.Result());
  } else {
    Fill(call, call.Result(), std::get<Scalar>(value));
  }
}

void LowerLinspace(Call& call) {
  const Tensor y = call.Result();
  Require(IsFloat(y.dtype));
  const double start = call.Number("start").real;
  const int64_t gaps = std::max<int64_t>(ElementCount(y.shape) - 1, 1);
  Fill(call, y, start,
       (call.Number("end").real - start) / static_cast<double>(gaps));
}

void LowerEye(Call& call) {
  Tensor y = call.Result();
  Require(y.rank() == 2);
  Fill(call, y, 0);
  y.shape = {std::min(y.shape[0], y.shape[1])};
  y.strides = {y.strides[0] + y.strides[1]};
  Fill(call, y, 1);
}

}  // namespace

void AddFactoryRules(Rules& rules) {
  // `empty` gives zeros, so that a run never depends on the plan's offsets.
  rules.Add(
      "zero zeros zeros_like new_zeros empty empty_like new_empty "
      "empty_strided new_empty_strided empty_permuted",
      [](Call& call) { Fill(call, call.Result(), 0); });
  rules.Add("ones ones_like new_ones",
            [](Call& call) { Fill(call, call.Result(), 1); });
  rules.Add("full full_like new_full",
            [](Call& call) { FillWith(call, "fill_value"); });
  rules.Add("fill", [](Call& call) { FillWith(call, "value"); });
  rules.Add("scalar_tensor", [](Call& call) { FillWith(call, 0); });
  rules.Add("arange prims.iota", [](Call& call) {
    Fill(call, call.Result(), call.Number("start", 0), call.Number("step", 1));
  });
  rules.Add("linspace", LowerLinspace);
  rules.Add("eye", LowerEye);
}

}  // namespace memplan::pt2

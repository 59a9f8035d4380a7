// Operators that make a tensor from numbers. Its shape and type are the
// result's, so a tensor passed only to be imitated is not read.

#include <algorithm>

#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

void FillWith(AtenCall& call, Key key) {
  const Input value = call.TensorOrNumber(key);
  const Tensor* tensor = std::get_if<Tensor>(&value);
  if (tensor != nullptr) return call.Copy(*tensor, call.Result());
  call.Fill(call.Result(), std::get<Scalar>(value));
}

}  // namespace

void AddFactoryRules(Rules& rules) {
  // `empty` gives zeros, so that a run never depends on the plan's offsets.
  rules.Add(
      "zero zeros zeros_like new_zeros empty empty_like new_empty "
      "empty_strided new_empty_strided empty_permuted",
      [](AtenCall& call) { call.Fill(call.Result(), 0); });
  rules.Add("ones ones_like new_ones",
            [](AtenCall& call) { call.Fill(call.Result(), 1); });
  rules.Add("full full_like new_full", FillWith, "fill_value");
  rules.Add("fill", FillWith, "value");
  rules.Add("scalar_tensor", FillWith, 0);
  rules.Add("arange prims.iota", [](AtenCall& call) {
    call.Fill(call.Result(), call.Number("start", 0), call.Number("step", 1));
  });
  rules.Add("linspace", [](AtenCall& call) {
    const Tensor y = call.Result();
    Require(IsFloat(y.dtype));
    const double start = call.Number("start").real;
    const int64_t gaps = std::max<int64_t>(ElementCount(y.shape) - 1, 1);
    call.Fill(y, start,
              (call.Number("end").real - start) / static_cast<double>(gaps));
  });
  rules.Add("eye", [](AtenCall& call) { call.Eye(call.Result()); });
}

}  // namespace memplan::pt2

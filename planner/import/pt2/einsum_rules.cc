#include "planner/import/common/einsum.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {

void AddEinsumRules(Rules& rules) {
  rules.AddView("einsum", [](Call& call) {
    const Einsum einsum(call.Text("equation", ""), call.List("tensors"));
    Require(einsum.ResultShape() == call.Expected().shape);
    if (const std::optional<Tensor> view = einsum.View()) {
      return call.Return(*view);
    }
    einsum.Lower(call, call.Result());
  });
}

}  // namespace memplan::pt2

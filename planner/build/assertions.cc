#include "planner/build/assertions.h"

#include <utility>
#include <variant>

namespace memplan {
namespace {

Tensor ReduceStored(Builder& build, Reduction reduction, const Tensor& x,
                    DType dtype) {
  Tensor y = build.Temporary(dtype, {});
  build.Reduce(reduction, Compact(x), AxesFrom(0, x.rank()), y);
  return y;
}

void FailUnless(Builder& build, const Tensor& holds, std::string failure) {
  FailIf(build, build.Apply(Function::kLogicalNot, {holds}, DType::kI32),
         std::move(failure));
}

}  // namespace

// It gathers from a table of one element, which the index 1 lies outside.
void FailIf(Builder& build, const Tensor& failed, std::string failure) {
  build.Gather({Unsqueeze(failed, 0), {failed}},
               build.Temporary(failed.dtype, {}),
               {.failure = std::move(failure)});
}

void AssertNoZero(Builder& build, const Input& x, std::string failure) {
  if (const Tensor* tensor = std::get_if<Tensor>(&x)) {
    FailUnless(build,
               ReduceStored(build, Reduction::kAll, *tensor, DType::kBool),
               std::move(failure));
  } else if (std::get<Scalar>(x).real == 0) {
    FailIf(build, build.ToTensor(1, DType::kI32), std::move(failure));
  }
}

void AssertProbabilities(Builder& build, const Tensor& x, std::string failure) {
  if (ElementCount(x.shape) == 0) return;
  const auto bounded = [&](Reduction extreme, Function compare, int bound) {
    return build.Apply(compare,
                       {ReduceStored(build, extreme, x, x.dtype), bound},
                       DType::kBool);
  };
  const Tensor low = bounded(Reduction::kMin, Function::kGe, 0);
  const Tensor high = bounded(Reduction::kMax, Function::kLe, 1);
  FailUnless(build,
             build.Apply(Function::kLogicalAnd, {low, high}, DType::kBool),
             std::move(failure));
}

}  // namespace memplan

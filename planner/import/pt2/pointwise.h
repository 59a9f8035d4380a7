// Formulas of several elementwise functions that take one step and no memory.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "planner/import/common/steps.h"

namespace memplan::pt2 {

// Copies share their parts, and a part that is used twice is computed once.
class Pointwise {
 public:
  // These are implicit so that formulas can be written with plain operands.
  Pointwise(Tensor x);
  Pointwise(double number);
  Pointwise(Function function, std::vector<Pointwise> arguments);

  // Emits y = this, which must apply a function. Tensors broadcast to y, a
  // float. Intermediate values are f32, or f64 if any tensor is.
  void Store(Emitter& call, const Tensor& y) const;

 private:
  struct Part;

  void CollectParts(std::vector<const Part*>& parts) const;

  std::shared_ptr<const Part> part_;
};

Pointwise operator+(Pointwise a, Pointwise b);
Pointwise operator-(Pointwise a, Pointwise b);
Pointwise operator*(Pointwise a, Pointwise b);
Pointwise operator/(Pointwise a, Pointwise b);

// condition ? a : b
Pointwise Choose(Pointwise condition, Pointwise a, Pointwise b);

}  // namespace memplan::pt2

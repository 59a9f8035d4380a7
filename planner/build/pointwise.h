// Formulas of several elementwise functions that take one step and no memory.
#pragma once

#include <concepts>
#include <memory>
#include <utility>
#include <vector>

#include "planner/build/builder.h"

namespace memplan {

// Copies share their parts, and a part that is used twice is computed once.
class Pointwise {
 public:
  // These are implicit so that formulas can be written with plain operands.
  Pointwise(Tensor x);
  Pointwise(double number);
  template <std::integral T>
  Pointwise(T number) : Pointwise(static_cast<double>(number)) {}
  Pointwise(Function function, std::vector<Pointwise> arguments);

  // Whether it applies a function, and is not just a tensor or a number.
  bool IsFormula() const;

  // Emits y = this, which must be a formula. Tensors broadcast to y, a float.
  // Intermediate values are f32, or f64 if any tensor is. A formula that is too
  // long for one chain takes several, with temporaries.
  void Store(Builder& build, const Tensor& y) const;
  // The same for an integer y, which takes the whole part of the result.
  void StoreTruncated(Builder& build, const Tensor& y) const;
  // The same in i64, for a y of any type. Numbers must be below 2^53.
  void StoreExact(Builder& build, const Tensor& y) const;

 private:
  struct Part;

  void StoreIn(DType compute, Builder& build, const Tensor& y) const;
  void CollectParts(std::vector<const Part*>& parts) const;
  bool FitsOneChain() const;
  // With a part that fits one chain computed into a temporary.
  Pointwise Shortened(DType compute, Builder& build, const Dims& shape) const;

  std::shared_ptr<const Part> part_;
};

Pointwise AsFormula(const Input& x);

inline Pointwise operator+(Pointwise a, Pointwise b) {
  return {Function::kAdd, {std::move(a), std::move(b)}};
}
inline Pointwise operator-(Pointwise a, Pointwise b) {
  return {Function::kSub, {std::move(a), std::move(b)}};
}
inline Pointwise operator*(Pointwise a, Pointwise b) {
  return {Function::kMul, {std::move(a), std::move(b)}};
}
inline Pointwise operator/(Pointwise a, Pointwise b) {
  return {Function::kDiv, {std::move(a), std::move(b)}};
}

// With the sign of b.
inline Pointwise operator%(Pointwise a, Pointwise b) {
  return {Function::kRemainder, {std::move(a), std::move(b)}};
}
inline Pointwise operator<(Pointwise a, Pointwise b) {
  return {Function::kLt, {std::move(a), std::move(b)}};
}

// Whether low <= x < high.
inline Pointwise IsWithin(const Pointwise& x, int64_t low, int64_t high) {
  return {Function::kEq, {x, {Function::kClamp, {x, low, high - 1}}}};
}

// condition ? a : b
inline Pointwise Choose(Pointwise condition, Pointwise a, Pointwise b) {
  return {Function::kWhere, {std::move(condition), std::move(a), std::move(b)}};
}

}  // namespace memplan

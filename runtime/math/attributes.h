// Readings of a call's attributes on which the backends must agree. Host code.
#pragma once

#include <cmath>
#include <optional>
#include <type_traits>

#include "runtime/math/operands.h"
#include "schema/panels.h"

namespace memplan::math {

template <typename T>
T ValueOf(const fb::Literal& literal) {
  if constexpr (std::is_integral_v<T>) {
    return literal.integer();
  } else {
    return static_cast<T>(literal.real());
  }
}

// 2 or 3 for that constant power, else 0. RMS norm squares and GPT-2's GELU
// cubes; pow would dominate both.
inline uint8_t SmallPower(const fb::Literal& exponent) {
  const double power = exponent.real();
  return power == 2 || power == 3 ? static_cast<uint8_t>(power) : 0;
}

// A link of a kChain, as kernels run it.
struct Operation {
  Function function = Function::kNeg;
  bool cast = false;
  // SmallPower, in f32. If not 0, it replaces `function`.
  uint8_t power = 0;
  // Whether the result has to pass through `dtype`. Not where that changes
  // nothing, or storing it in y does the same.
  bool rounds = false;
  DType dtype = DType::kF32;
  // Those beyond the function's arity repeat the first.
  uint8_t arguments[3] = {};
};

// A kElementwise is a chain of one link.
inline size_t LinkCount(const Call& call) {
  return call.op == Op::kChain ? call.attributes->links()->size() : 1;
}

inline Operation OnlyOperationOf(const Call& call) {
  const fb::Attributes& attributes = *call.attributes;
  Operation link{.function = attributes.function()};
  const auto literals = AsSpan(attributes.literals());
  for (size_t slot = 0, input = 0; slot < 3; ++slot) {
    const auto found = std::ranges::find(literals, slot, &fb::Literal::slot);
    if (slot >= Arity(link.function)) {
      link.arguments[slot] = link.arguments[0];
    } else if (found == literals.end()) {
      link.arguments[slot] = input++;
    } else {
      link.arguments[slot] =
          call.operands.size() - 1 + (found - literals.begin());
      if (slot == 1 && link.function == Function::kPow &&
          attributes.compute() == DType::kF32) {
        link.power = SmallPower(*found);
      }
    }
  }
  return link;
}

inline Operation OperationOf(const Call& call, size_t index) {
  if (call.op == Op::kElementwise) return OnlyOperationOf(call);
  const auto links = AsSpan(call.attributes->links());
  const auto literals = AsSpan(call.attributes->literals());
  const size_t inputs = call.operands.size() - 1;
  const DType compute = call.attributes->compute();
  const fb::Link& link = links[index];
  const size_t arity = link.cast() ? 1 : Arity(link.function());
  const bool exact = link.dtype() == compute ||
                     (link.dtype() == DType::kF64 && compute == DType::kF32);
  const bool stored =
      index + 1 == links.size() && link.dtype() == call.operands.back().dtype;
  Operation operation{.function = link.function(),
                      .cast = link.cast(),
                      .rounds = !exact && !stored,
                      .dtype = link.dtype(),
                      .arguments = {link.a(), arity > 1 ? link.b() : link.a(),
                                    arity > 2 ? link.c() : link.a()}};
  if (!link.cast() && link.function() == Function::kPow &&
      compute == DType::kF32 && link.b() >= inputs &&
      link.b() < inputs + literals.size()) {
    operation.power = SmallPower(literals[link.b() - inputs]);
  }
  return operation;
}

// Of a kMatmul or kConv. Null if it has none.
inline const TensorRef* AddendOf(const Call& call) {
  constexpr size_t kAddend = ProductOp::kAddend;
  return call.operands.size() > kAddend ? &call.operands[kAddend] : nullptr;
}

// Of a kMatmul or kConv. Nothing unless its weight is packed.
inline std::optional<PanelLayout> PanelsOf(const Call& call) {
  if (!call.attributes->packed()) return std::nullopt;
  const TensorRef& weight = call.operands[ConvOp::kWeight];
  const auto y = call.operands[ConvOp::kY].shape;
  const int64_t word = kPanelWordBytes / ElementBytes(weight.dtype);
  if (call.op == Op::kMatmul) {
    return PanelLayout{y.back(), weight.shape[y.size() - 2], word};
  }
  return PanelLayout{y[1] / call.attributes->groups(),
                     ElementCount(weight.shape) / y[1], word};
}

inline bool HasActivation(const Call& call) {
  return !AsSpan(call.attributes->links()).empty();
}

// A product's activation as a kChain that runs in place on `y`.
class ActivationCall {
 public:
  ActivationCall(const Call& product, const TensorRef& y)
      : operands_{y, y},
        call_{product.step, product.stream, Op::kChain, product.attributes,
              operands_} {
    operands_[0].access = Access::kRead;
    operands_[1].access = Access::kWrite;
  }
  ActivationCall(const ActivationCall&) = delete;
  ActivationCall& operator=(const ActivationCall&) = delete;
  ~ActivationCall() = default;

  const Call& call() const { return call_; }

 private:
  std::array<TensorRef, 2> operands_;
  Call call_;
};

// Of a kReduce or kScan. PyTorch casts x to y's type before it sums or
// multiplies. For bools, that makes the two "any" and "all".
inline Reduction ReductionOf(const Call& call) {
  const Reduction reduction = call.attributes->reduction();
  if (call.operands[ReduceOp::kY].dtype != DType::kBool ||
      !IsSumOrProduct(reduction)) {
    return reduction;
  }
  return reduction == Reduction::kSum ? Reduction::kAny : Reduction::kAll;
}

// Whether a kReduce or kScan works in double, and not in int64_t.
inline bool ReducesReals(const Call& call) {
  const Reduction reduction = ReductionOf(call);
  if (reduction == Reduction::kAny || reduction == Reduction::kAll) return true;
  return IsFloat(
      call.operands[IsSumOrProduct(reduction) ? ReduceOp::kY : ReduceOp::kX]
          .dtype);
}

// Calls visit.operator()<R>() for a reduction R that math::Reducer does alone.
template <typename Visitor>
void VisitFold(Reduction reduction, const Visitor& visit) {
  using enum fb::Reduction;
  if (reduction == kProd) return visit.template operator()<kProd>();
  if (reduction == kMax) return visit.template operator()<kMax>();
  if (reduction == kMin) return visit.template operator()<kMin>();
  if (reduction == kAny) return visit.template operator()<kAny>();
  if (reduction == kAll) return visit.template operator()<kAll>();
  visit.template operator()<kSum>();
}

// Of a kNorm or kBatchNorm.
inline double ReciprocalDeviation(double variance, const Call& call) {
  return 1 / std::sqrt(variance + call.attributes->epsilon());
}

// Of a kMatmul. As in PyTorch, a bias that is multiplied by zero is not read.
inline bool HasBias(const Call& call) {
  return call.operands[MatmulOp::kBias].present() &&
         call.attributes->beta() != 0;
}

// Whether a kMatmul reads a bias that, at some launch, may be its result.
inline bool BiasMayBeResult(const Call& call) {
  const TensorRef& bias = call.operands[MatmulOp::kBias];
  const TensorRef& y = call.operands[MatmulOp::kY];
  if (!HasBias(call) || ElementBytes(bias.dtype) != ElementBytes(y.dtype)) {
    return false;
  }
  for (size_t axis = 0; axis < y.rank(); ++axis) {
    if (StrideOf(bias, axis) != StrideOf(y, axis)) return false;
  }
  return true;
}

// Calls `visit` with a zero of the type that a kMatmul sums in. Integers stay
// exact, and wrap, unless something in the call is fractional.
template <typename Visitor>
auto VisitProductType(const Call& call, const Visitor& visit) {
  if (IsFloat(call.operands[MatmulOp::kA].dtype))
    return VisitPrecision(call, visit);
  const auto whole = [](double x) { return x == std::trunc(x); };
  const bool exact =
      !IsFloat(call.operands[MatmulOp::kY].dtype) &&
      whole(call.attributes->alpha()) &&
      (!HasBias(call) || (!IsFloat(call.operands[MatmulOp::kBias].dtype) &&
                          whole(call.attributes->beta())));
  return exact ? visit(int64_t{}) : visit(double{});
}

}  // namespace memplan::math

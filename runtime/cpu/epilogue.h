// What turns the sums of a kMatmul or kConv into its results.
#pragma once

#include <limits>
#include <optional>

#include "runtime/cpu/fold.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/tile.h"
#include "runtime/math/attributes.h"

namespace memplan::cpu {

// The bounds, if the activation only clamps. Kernels do that in registers.
inline std::optional<Bounds> BoundsOf(const Call& call) {
  const auto literals = AsSpan(call.attributes->literals());
  const auto literal = [&](size_t value) {
    return value >= 1 && value <= literals.size()
               ? math::ValueOf<float>(literals[value - 1])
               : std::numeric_limits<float>::quiet_NaN();
  };
  std::optional<Bounds> bounds;
  size_t done = 0;
  for (const fb::Link& link : AsSpan(call.attributes->links())) {
    Bounds own = kUnbounded;
    switch (link.cast() ? Function::kNeg : link.function()) {
      case Function::kRelu:
        own.low = 0;
        break;
      case Function::kMaximum:
        own.low = literal(link.b());
        break;
      case Function::kMinimum:
        own.high = literal(link.b());
        break;
      case Function::kClamp:
        own = {literal(link.b()), literal(link.c())};
        break;
      default:
        return std::nullopt;
    }
    if (link.a() != (done == 0 ? 0 : literals.size() + done) ||
        link.dtype() != DType::kF32 || !(own.low <= own.high)) {
      return std::nullopt;
    }
    bounds = done++ == 0 ? own
                         : Bounds{std::clamp(bounds->low, own.low, own.high),
                                  std::clamp(bounds->high, own.low, own.high)};
  }
  return bounds;
}

// Matching parts of a product's operands. An absent one has no data.
struct Results {
  Matrix y;
  Matrix bias;
  Matrix addend;

  Results Block(Interval down, Interval across) const {
    return {y.Block(down, across), bias.Block(down, across),
            addend.Block(down, across)};
  }
};

// Where it can, a kernel sums in y, adds the bias and the addend and clamps.
// Otherwise the sums are staged in scratch memory.
template <typename T>
class Epilogue {
 public:
  // The results' columns lie along the axis `columns`, and the bias's along its
  // last.
  Epilogue(const Call& call, size_t columns)
      : call_(call),
        scaled_(call.op == Op::kMatmul),
        alpha_(scaled_ ? math::Cast<T>(call.attributes->alpha()) : 1),
        beta_(scaled_ ? math::Cast<T>(call.attributes->beta()) : 1),
        bias_(call.operands[ConvOp::kBias].present() &&
                      (!scaled_ || math::HasBias(call))
                  ? &call.operands[ConvOp::kBias]
                  : nullptr),
        bounds_(BoundsOf(call)) {
    const auto suits = [](const TensorRef* x, size_t axis) {
      return x == nullptr || (x->dtype == math::kDTypeOf<T> &&
                              (x->shape[axis] == 1 || x->strides[axis] == 1));
    };
    sums_in_y_ = alpha_ == 1 && (bias_ == nullptr || beta_ == 1) &&
                 suits(&call.operands[ConvOp::kY], columns) &&
                 suits(addend(), columns) &&
                 suits(bias_, scaled_ ? columns : 0);
  }

  // Null if absent.
  const TensorRef* bias() const { return bias_; }
  const TensorRef* addend() const { return math::AddendOf(call_); }

  bool sums_in_y() const { return sums_in_y_; }
  void Stage() { sums_in_y_ = false; }
  // What the kernel clamps to.
  std::optional<Bounds> bounds() const {
    return sums_in_y_ ? bounds_ : std::nullopt;
  }
  // Whether sums in y still need FinishInPlace.
  bool leaves_work() const { return !bounds_ && math::HasActivation(call_); }

  void FinishInPlace(const Matrix& y) const {
    if (leaves_work()) ActivateRows(y);
  }

  // `sums` has rows of at most kBlock values, which it loses.
  void FinishStaged(const Matrix& sums, const Results& results) const {
    for (int64_t i = 0; i < sums.rows; ++i) {
      alignas(64) T block[kBlock];
      T* values = reinterpret_cast<T*>(sums.RowAt(i).data);
      const auto add = [&](T own, T factor, const Matrix& term) {
        Blend(own, values, factor, Read(term.RowAt(i), sums.columns, block),
              sums.columns);
      };
      if (bias_ != nullptr) {
        add(alpha_, beta_, results.bias);
      } else if (alpha_ != 1) {
        Scale(values, sums.columns, alpha_);
      }
      if (addend() != nullptr) add(1, 1, results.addend);
    }
    if (math::HasActivation(call_)) ActivateRows(sums);
    StoreMatrix<T>(sums, results.y);
  }

 private:
  // Only a product in f32 has an activation.
  void ActivateRows(const Matrix& m) const {
    Activate(call_, reinterpret_cast<float*>(m.data), m.rows, m.columns,
             m.row_stride);
  }

  const Call& call_;
  bool scaled_;
  T alpha_;
  T beta_;
  const TensorRef* bias_;
  std::optional<Bounds> bounds_;
  bool sums_in_y_;
};

}  // namespace memplan::cpu

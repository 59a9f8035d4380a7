// kRescale, kLookup and kIntegerSoftmax.

#include <bit>
#include <cmath>
#include <cstring>
#include <optional>
#include <utility>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/pieces.h"
#include "runtime/cpu/simd/integers.h"
#include "runtime/reference/kernels.h"

namespace memplan::cpu {
namespace {

// It is finite whatever the exponent.
double PowerOfTwo(int32_t exponent) {
  return std::bit_cast<double>(int64_t{1023 + Bounded(exponent, -99, 99)}
                               << 52);
}

// The largest magnitude of a value less its zero point.
double ReachOf(DType dtype, int32_t zero_point) {
  const math::Bounds all = math::BoundsOf(dtype);
  return std::max(1.0 * all.highest - zero_point,
                  1.0 * zero_point - all.lowest);
}

// None unless it would seldom be in doubt.
std::optional<SumEstimate> EstimateOf(const math::Rescaling& formula,
                                      DType dtype) {
  const bool as_floats = formula.rounding == Rounding::kFloat;
  bool ordinary = true;
  const auto scale = [&](const math::Rescaling::Side& side) {
    ordinary &= side.shift >= kLeastShift && side.shift <= kMostShift;
    return side.multiplier * 0x1p-31 * PowerOfTwo(side.shift);
  };
  const double last = scale(formula.y);
  double factors[2] = {last, 0};
  // In units of the result, as all below.
  double error = 0;
  if (formula.binary) {
    const double both = last * PowerOfTwo(formula.headroom);
    factors[0] = both * scale(formula.a);
    factors[1] =
        both * scale(formula.b) * (formula.function == Function::kSub ? -1 : 1);
    if (!as_floats) error = 2 * std::abs(last);
  }
  if (formula.rounding == Rounding::kTwice && formula.y.shift < 0)
    error += PowerOfTwo(formula.y.shift) / 2;
  const int32_t zeros[] = {formula.a.zero_point, formula.b.zero_point};
  const double reaches[] = {ReachOf(dtype, zeros[0]), ReachOf(dtype, zeros[1])};
  const double reach =
      reaches[0] * std::abs(factors[0]) + reaches[1] * std::abs(factors[1]);
  // A scale, a product, the sum, a scale and a product are each rounded.
  if (as_floats) error = reach * 6 * 0x1p-24;
  if (!ordinary || reach > 1 << 14) return std::nullopt;
  const int bits = 31 - std::bit_width(static_cast<uint32_t>(reach + 3));
  const double one = PowerOfTwo(bits);
  const double margin = error * one + (reaches[0] + reaches[1]) / 2 + 2;
  if (margin * 1024 > one) return std::nullopt;
  const auto half_window =
      static_cast<int32_t>(std::bit_ceil(static_cast<uint32_t>(margin + 1)));
  SumEstimate estimate{.of_signed = dtype == DType::kI8,
                       .fraction_bits = bits,
                       .certain_bits = (1 << bits) - 2 * half_window};
  int64_t constant = (1 << (bits - 1)) + half_window;
  for (int i = 0; i < 2; ++i) {
    const int64_t factor = std::llrint(factors[i] * one);
    estimate.factors[i] = static_cast<int32_t>(factor);
    constant -= factor * zeros[i];
  }
  estimate.constant = static_cast<int32_t>(constant);
  return estimate;
}

// A kRescale as passes over 32-bit values.
class RescalePasses {
 public:
  explicit RescalePasses(const Call& call)
      : formula_(*call.attributes, call.operands.back().dtype),
        result_{.rounding = formula_.rounding,
                .multipliers = &formula_.y.multiplier,
                .shifts = &formula_.y.shift,
                .uniform = true,
                .zero_point = formula_.y.zero_point,
                .bounds = formula_.bounds,
                .dtype = call.operands.back().dtype} {
    const bool adds = formula_.binary && formula_.function != Function::kMul;
    const DType dtype = call.operands[0].dtype;
    if ((adds || !formula_.binary) && ElementBytes(dtype) == 1 &&
        ElementBytes(result_.dtype) == 1 &&
        call.operands[call.operands.size() - 2].dtype == dtype) {
      estimate_ = EstimateOf(formula_, dtype);
    }
    double reach =
        Describe(call.operands[0].dtype, formula_.a, adds, terms_[0]);
    if (formula_.binary) {
      const double other =
          Describe(call.operands[1].dtype, formula_.b, adds, terms_[1]);
      reach = adds ? reach + other : reach * other;
      terms_[1].function = formula_.function;
    }
    if (formula_.rounding == Rounding::kFloat) {
      result_.of_floats = adds;
      fits_ &= result_.dtype != DType::kI32;
      if (!adds) Require(reach, 0);
      return;
    }
    Require(reach,
            MoveLeft(formula_.y.shift, result_.rounding,
                     formula_.binary ? terms_[1].result_left : terms_[0].left));
    // Bounds less the zero point must be within 32 bits.
    fits_ &= formula_.bounds.lowest < 1 << 30 &&
             formula_.bounds.highest > -(1 << 30);
  }
  RescalePasses(const RescalePasses&) = delete;

  // Whether 32 bits are enough.
  bool fits() const { return fits_; }

  void Evaluate(Sheet a, Sheet b, Size size, Sheet y) const {
    const auto is_array = [&](const Sheet& x) {
      return x.first.stride == 1 && IsOneRow(x, size);
    };
    if (!estimate_ || !is_array(a) || !is_array(b) || !is_array(y))
      return EvaluateInPasses(a, b, size, y);
    const auto bytes = [](const Sheet& x) {
      return reinterpret_cast<uint8_t*>(x.first.data);
    };
    int64_t left = size.count();
    const auto advance = [&](int64_t count) {
      for (Sheet* x : {&a, &b, &y}) x->first.data += count;
      left -= count;
    };
    // Some scales leave many results at a half exactly.
    for (int failures = 0; left > 0;) {
      const int64_t done = passes_.add_bytes(bytes(a), bytes(b), left,
                                             *estimate_, result_, bytes(y));
      advance(done);
      failures = done == 0 ? failures + 1 : 0;
      const int64_t count = failures > 1 ? left : std::min(left, kDoubtedBytes);
      if (count > 0) EvaluateInPasses(a, b, {1, count}, y);
      advance(count);
    }
  }

 private:
  void EvaluateInPasses(const Sheet& a, const Sheet& b, Size size,
                        const Sheet& y) const {
    alignas(64) int32_t blocks[2][kLongestTerm + kSpareWords];
    const int last = formula_.binary ? 1 : 0;
    LoadTerm(passes_, a, size, terms_[0], blocks[0]);
    if (formula_.binary) {
      Term second = terms_[1];
      second.other = blocks[0];
      LoadTerm(passes_, b, size, second, blocks[1]);
    }
    const bool direct = y.first.stride == 1 && IsOneRow(y, size);
    std::byte* const to =
        direct ? y.first.data : reinterpret_cast<std::byte*>(blocks[1 - last]);
    // As rows of one vector, whose constants are then worked out once.
    const int64_t pitch = kSpareWords * ElementBytes(result_.dtype);
    const int64_t rows = size.count() / kSpareWords;
    passes_.requantize({blocks[last], kSpareWords, 1}, {rows, kSpareWords},
                       result_, {to, pitch});
    passes_.requantize({blocks[last] + rows * kSpareWords, 0, 1},
                       {1, size.count() % kSpareWords}, result_,
                       {to + rows * pitch});
    if (!direct) CopySheet({{to, result_.dtype, 1}, size.columns}, size, y);
  }

  // `reach` is the largest magnitude of some values.
  void Require(double reach, int32_t left) {
    fits_ = fits_ && left < 31 && reach * (1 << left) <= INT32_MAX;
  }

  // The passes scale quickly by a negative shift. Any other rounds only once,
  // so it is -1 with the rest done first. Returns the new `left`.
  static int32_t MoveLeft(int32_t& shift, Rounding& rounding, int32_t& left) {
    if (shift < 0) return left;
    left += std::min(std::exchange(shift, -1), kMostShift) + 1;
    rounding = Rounding::kOnce;
    return left;
  }

  // Returns the term's largest magnitude.
  double Describe(DType dtype, const math::Rescaling::Side& side, bool scaled,
                  Term& term) {
    term = {.zero_point = side.zero_point,
            .left = scaled ? formula_.headroom : 0,
            .scaled = scaled,
            .rounding = formula_.rounding,
            .multiplier = side.multiplier,
            .shift = side.shift};
    // The lowest i32 has no opposite, but needs none.
    const double reach = dtype == DType::kI32 && side.zero_point == 0 &&
                                 !formula_.binary && formula_.y.shift < 0
                             ? INT32_MAX
                             : ReachOf(dtype, side.zero_point);
    if (scaled && term.rounding != Rounding::kFloat) {
      // TFLite's sums halve the input with the larger scale.
      if (term.multiplier == 1 << 30 && term.shift == 0 && term.left > 0) {
        Require(reach, term.left--);
        term.scaled = false;
      } else {
        MoveLeft(term.shift, term.rounding, term.left);
      }
    }
    Require(reach, term.left);
    if (!fits_) return 0;
    const double shifted = reach * (1 << term.left);
    return term.scaled ? shifted / 2 + 1 : shifted;
  }

  const IntegerPasses& passes_ = Integers();
  math::Rescaling formula_;
  Term terms_[2];
  Requantization result_;
  std::optional<SumEstimate> estimate_;
  bool fits_ = true;
};

template <typename T>
void LookUpRow(const Row& x, int64_t count, const uint8_t* table,
               const Row& y) {
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(
        y.data + i * y.stride * int64_t{sizeof(T)},
        table + std::to_integer<size_t>(x.data[i * x.stride]) * sizeof(T),
        sizeof(T));
  }
}

}  // namespace

Status Rescale(const Call& call, Context& context) {
  const RescalePasses passes(call);
  if (!passes.fits()) return reference::Rescale(call);
  const TensorRef& a = call.operands.front();
  const TensorRef& b = call.operands[call.operands.size() - 2];
  const TensorRef& y = call.operands.back();
  Pieces<3>({&y, &a, &b}, kLongestTerm)
      .ParallelForEach(context, [&](const Piece<3>& piece) {
        passes.Evaluate(piece.In(a, 1), piece.In(b, 2), piece.size,
                        piece.In(y, 0));
      });
  return {};
}

Status TableLookup(const Call& call, Context& context) {
  const TensorRef& x = call.operands[LookupOp::kX];
  const TensorRef& y = call.operands[LookupOp::kY];
  const uint8_t* table = call.attributes->entries()->Data();
  const int64_t bytes = ElementBytes(y.dtype);
  const auto look_up = Integers().look_up;
  const auto strided = bytes == 1   ? LookUpRow<uint8_t>
                       : bytes == 2 ? LookUpRow<uint16_t>
                                    : LookUpRow<uint32_t>;
  Pieces<2>({&y, &x}, 4 * kBlock)
      .ParallelForEach(context, [&](const Piece<2>& piece) {
        for (int64_t row = 0; row < piece.size.rows; ++row) {
          const Row from = piece.In(x, 1)[row];
          const Row to = piece.In(y, 0)[row];
          if (bytes > 1 || from.stride != 1 || to.stride != 1) {
            strided(from, piece.size.columns, table, to);
          } else {
            look_up(reinterpret_cast<uint8_t*>(from.data), piece.size.columns,
                    table, reinterpret_cast<uint8_t*>(to.data));
          }
        }
      });
  return {};
}

Status IntegerSoftmax(const Call& call, Context& context) {
  // Its scalar passes take as long as so many elements of other kernels.
  constexpr int64_t kCost = 16;
  const TensorRef& x = call.operands[IntegerSoftmaxOp::kX];
  const TensorRef& y = call.operands[IntegerSoftmaxOp::kY];
  const size_t last = x.rank() - 1;
  const auto line = [&](const TensorRef& tensor, int64_t offset) {
    return math::QuantizedLine{tensor.dtype, RowOf(tensor, offset, 1).data,
                               StrideOf(tensor, last)};
  };
  ParallelForEachLine(context, SpaceOf<2>({&x, &y}, 0, last),
                      kCost * x.shape[last], [&](const Offsets<2>& at) {
                        math::IntegerSoftmax(call.attributes->entries()->data(),
                                             x.shape[last], line(x, at[0]),
                                             line(y, at[1]));
                      });
  return {};
}

}  // namespace memplan::cpu

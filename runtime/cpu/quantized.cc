// kRescale and kLookup.

#include <cmath>
#include <cstring>
#include <optional>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/pieces.h"
#include "runtime/cpu/simd/integers.h"
#include "runtime/reference/kernels.h"

namespace memplan::cpu {
namespace {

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

  void Evaluate(const Sheet& a, const Sheet& b, Size size,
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

 private:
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
    const math::Bounds all = math::BoundsOf(dtype);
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
                             : std::max(1.0 * all.highest - side.zero_point,
                                        1.0 * side.zero_point - all.lowest);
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

}  // namespace memplan::cpu

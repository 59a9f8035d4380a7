#include <bit>
#include <cmath>
#include <numbers>
#include <vector>

#include "planner/build/constants.h"
#include "planner/import/tflite/integer_formulas.h"

namespace memplan::tflite {
namespace {

// Complex tensors have their two parts along the last axis. Every stored value
// wraps, as the host's do.
class FixedFourier {
 public:
  FixedFourier(Builder& build, Graph& graph, DType dtype, bool inverse)
      : build_(build),
        graph_(graph),
        formulas_(build, graph),
        dtype_(dtype),
        bits_(8 * ElementBytes(dtype) - 1),
        direction_(inverse ? 1 : -1) {}

  // Of complex numbers, [B, n, 2]. Each pass joins the transforms of 4
  // interleaved sequences, or at first of 2, into one.
  void Transform(Tensor x, const Tensor& y) {
    const int64_t count = x.shape[1];
    for (int64_t size = 1; size < count;) {
      const bool odd =
          std::countr_zero(static_cast<uint64_t>(count / size)) % 2;
      const int64_t radix = odd ? 2 : 4;
      const Tensor next =
          size * radix == count ? y : build_.Temporary(dtype_, x.shape);
      Join(x, radix, size, next);
      x = next;
      size *= radix;
    }
  }

  // Between the spectrum of a real signal and that of its neighbours paired as
  // complex numbers, whichever way `x` and `y` are given. It leaves out the
  // bins 0 and `count`.
  void Untangle(const Tensor& x, int64_t count, const Tensor& y) {
    const int64_t half = count / 2;
    const auto front = [&](const Tensor& t) { return Slice(t, 1, 1, half); };
    const auto back = [&](const Tensor& t) {
      return Slice(t, 1, count - 1, half, -1);
    };
    const Dims shape = front(x).shape;
    const Pointwise conjugate = Numbers("conjugate", {2}, {1, -1});
    const Pointwise a = Divided(front(x), 2);
    const Pointwise b =
        Divided(formulas_.Stored(back(x) * conjugate, dtype_, shape), 2);
    const Pointwise sum = formulas_.Stored(a + b, dtype_, shape);
    std::vector<int64_t> turns;
    for (int64_t k = 1; k <= half; ++k) {
      AppendTurn(turns, std::numbers::pi * (Real(k) / Real(count) + 0.5));
    }
    const Tensor turned = build_.Temporary(dtype_, shape);
    Multiply(formulas_.Stored(a - b, dtype_, shape), 1,
             Numbers("twiddles", {half, 2}, turns), turned);
    const int halving = direction_ < 0 ? 1 : 0;
    ((sum + turned) >> halving).StoreExact(build_, front(y));
    ((sum - turned) * conjugate >> halving).StoreExact(build_, back(y));
  }

  Pointwise Divided(const Pointwise& x, int64_t divisor) const {
    return divisor == 1 ? x : ShiftRounding(x * (Largest() / divisor), bits_);
  }

 private:
  static double Real(int64_t number) { return static_cast<double>(number); }
  static Tensor Part(const Tensor& x, int64_t part) {
    return Select(x, x.rank() - 1, part);
  }
  int64_t Largest() const { return (int64_t{1} << bits_) - 1; }

  // Twice as wide as the data, since they may hold 1.
  Tensor Numbers(const char* kind, const Dims& shape,
                 const std::vector<int64_t>& values) {
    if (dtype_ == DType::kI32)
      return AddConstant(graph_, kind, DType::kI64, shape, values);
    return AddConstant(graph_, kind, DType::kI32, shape,
                       std::vector<int32_t>(values.begin(), values.end()));
  }

  void AppendTurn(std::vector<int64_t>& turns, double angle) const {
    for (const double part : {std::cos(angle), std::sin(direction_ * angle)}) {
      turns.push_back(std::llround(std::floor(0.5 + Real(Largest()) * part)));
    }
  }

  // y = x / divisor * factor
  void Multiply(const Tensor& x, int64_t divisor, const Tensor& factor,
                const Tensor& y) {
    const Pointwise a = Divided(Part(x, 0), divisor);
    const Pointwise b = Divided(Part(x, 1), divisor);
    ShiftRounding(a * Part(factor, 0) - b * Part(factor, 1), bits_)
        .StoreExact(build_, Part(y, 0));
    ShiftRounding(a * Part(factor, 1) + b * Part(factor, 0), bits_)
        .StoreExact(build_, Part(y, 1));
  }

  // The DFT of `radix` complex numbers, as a real matrix of 0, 1 and -1.
  Tensor Butterfly(int64_t radix) {
    std::string bytes;
    for (int64_t row = 0; row < 2 * radix; ++row) {
      for (int64_t column = 0; column < 2 * radix; ++column) {
        const int64_t quarters =
            direction_ * (row / 2) * (column / 2) * (4 / radix) + row % 2 -
            column % 2;
        const int64_t cosine = quarters % 2 != 0 ? 0 : 1 - (quarters & 2);
        bytes.append(reinterpret_cast<const char*>(&cosine),
                     ElementBytes(dtype_));
      }
    }
    return AddConstantBytes(graph_, "butterfly", dtype_, {2 * radix, 2 * radix},
                            std::move(bytes));
  }

  // `x` is a row of transforms of `size` numbers, and `y` of `radix` times
  // that.
  void Join(const Tensor& x, int64_t radix, int64_t size, const Tensor& y) {
    const int64_t batch = x.shape[0];
    const int64_t count = x.shape[1];
    const int64_t joined = count / size / radix;
    std::vector<int64_t> turns;
    for (int64_t k = 0; k < size; ++k) {
      turns.insert(turns.end(), {Largest() + 1, 0});
      for (int64_t r = 1; r < radix; ++r) {
        AppendTurn(turns,
                   2 * std::numbers::pi * Real(r * k * joined) / Real(count));
      }
    }
    const Dims shape = {batch, joined, size, radix, 2};
    const Tensor turned = build_.Temporary(dtype_, shape);
    Multiply(
        Permute(ViewAs(x, {batch, radix, joined, size, 2}), {0, 2, 3, 1, 4}),
        radix, Numbers("twiddles", {size, radix, 2}, turns), turned);
    const Tensor sums = build_.Temporary(dtype_, shape);
    const Dims rows = {batch * joined * size, 2 * radix};
    build_.Matmul(ViewAs(turned, rows), Butterfly(radix), ViewAs(sums, rows));
    build_.Copy(Transpose(sums, 2, 3),
                ViewAs(y, {batch, joined, radix, size, 2}));
  }

  Builder& build_;
  Graph& graph_;
  IntegerFormulas formulas_;
  DType dtype_;
  int64_t bits_;
  // The sign of the exponent.
  int direction_;
};

}  // namespace

void IntegerFourier(Builder& build, Graph& graph, const Tensor& signal,
                    const Tensor& spectrum, bool inverse) {
  const int64_t count = signal.shape[1] / 2;
  const Tensor pairs = ViewAs(signal, {signal.shape[0], count, 2});
  const Tensor tangled = build.Temporary(signal.dtype, pairs.shape);
  FixedFourier fourier(build, graph, signal.dtype, inverse);
  const auto at = [](const Tensor& x, int64_t bin, int64_t part) {
    return Select(Select(x, 2, part), 1, bin);
  };
  if (inverse) {
    const Pointwise first = at(spectrum, 0, 0);
    const Pointwise last = at(spectrum, count, 0);
    (first + last).StoreExact(build, at(tangled, 0, 0));
    (first - last).StoreExact(build, at(tangled, 0, 1));
    const Tensor ends = Select(tangled, 1, 0);
    fourier.Divided(ends, 2).StoreExact(build, ends);
    fourier.Untangle(spectrum, count, tangled);
    return fourier.Transform(tangled, pairs);
  }
  fourier.Transform(pairs, tangled);
  const Pointwise evens = fourier.Divided(at(tangled, 0, 0), 2);
  const Pointwise odds = fourier.Divided(at(tangled, 0, 1), 2);
  build.Fill(Slice(spectrum, 1, 0, 2, count), 0);
  (evens + odds).StoreExact(build, at(spectrum, 0, 0));
  (evens - odds).StoreExact(build, at(spectrum, count, 0));
  fourier.Untangle(tangled, count, spectrum);
}

}  // namespace memplan::tflite

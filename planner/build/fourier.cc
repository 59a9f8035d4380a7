#include "planner/build/fourier.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "planner/build/pointwise.h"

namespace memplan {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
// A basis grows with the square of the length, so a longer transform is split
// into two if it can be.
constexpr int64_t kShortFourierLength = 1024;
constexpr int64_t kMaxUnsplitLength = 4096;
constexpr int64_t kMaxFourierLength = int64_t{1} << 24;

// A matrix from the parts of `inputs` numbers to those of `outputs`.
struct FourierBasis {
  FourierOptions options;
  int64_t inputs = 0;
  int64_t input_parts = 0;
  int64_t outputs = 0;
  int64_t output_parts = 0;

  template <typename T>
  void Stream(ByteSink sink) const {
    const int64_t length = options.length;
    std::vector<double> cosines;
    std::vector<double> sines;
    for (int64_t i = 0; i < length; ++i) {
      const double angle = (options.inverse ? kTurn : -kTurn) *
                           static_cast<double>(i) / static_cast<double>(length);
      // Exact zeros keep the first and the middle bin of a real signal real.
      const bool on_axis = 4 * i % length == 0;
      cosines.push_back(on_axis ? std::round(std::cos(angle))
                                : std::cos(angle));
      sines.push_back(on_axis ? std::round(std::sin(angle)) : std::sin(angle));
    }
    std::vector<T> row;
    for (int64_t i = 0; i < inputs * input_parts; ++i) {
      const int64_t place = options.lead + i / input_parts;
      const bool imaginary = i % input_parts == 1;
      // It also stands for its mirror image in the half that is left out.
      const double weight =
          output_parts == 1 && 2 * place % length != 0 ? 2 : 1;
      row.clear();
      for (int64_t k = 0; k < outputs; ++k) {
        const double cosine = cosines[place * k % length];
        const double sine = sines[place * k % length];
        row.push_back(static_cast<T>(weight * (imaginary ? -sine : cosine)));
        if (output_parts == 2) {
          row.push_back(static_cast<T>(imaginary ? cosine : sine));
        }
      }
      sink({reinterpret_cast<const char*>(row.data()), row.size() * sizeof(T)});
    }
  }

  // Equal transforms share one weight.
  Tensor AddTo(Graph& graph, DType dtype) const {
    const Dims shape = {inputs * input_parts, outputs * output_parts};
    const std::string name =
        Format("memplan.{0}{1}.{2}+{3}x{4}.{5}x{6}.{7}",
               options.inverse ? "idft" : "dft", options.length, options.lead,
               inputs, input_parts, outputs, output_parts, DTypeName(dtype));
    for (size_t i = 0; i < graph.storages.size(); ++i) {
      const Storage& known = graph.storages[i];
      if (known.name == name && known.dtype == dtype && known.shape == shape) {
        return {static_cast<StorageId>(i), dtype, shape,
                ContiguousStrides(shape)};
      }
    }
    Tensor weight = graph.AddTensor(name, dtype, shape, Space::kWeight);
    graph.storage(weight.storage).contents = [*this, dtype](ByteSink sink) {
      dtype == DType::kF64 ? Stream<double>(sink) : Stream<float>(sink);
      return llvm::Error::success();
    };
    return weight;
  }
};

// With the last two axes as one.
Dims JoinParts(Dims shape) {
  const int64_t parts = shape.pop_back_val();
  shape.back() *= parts;
  return shape;
}

// In this function and the next, the axis is the last but one.
void MultiplyByBasis(Builder& build, Graph& graph, const Tensor& x,
                     const Tensor& y, const FourierOptions& options) {
  Require(options.length <= kMaxUnsplitLength);
  const size_t axis = x.rank() - 2;
  const FourierBasis basis{options, x.shape[axis], x.shape.back(),
                           y.shape[axis], y.shape.back()};
  const Tensor rows = build.ReshapeOrCopy(x, JoinParts(x.shape));
  const bool direct = Reshape(y, JoinParts(y.shape)).has_value();
  const Tensor product = direct ? y : build.Temporary(y.dtype, y.shape);
  build.Product(rows, basis.AddTo(graph, x.dtype),
                ViewAs(product, JoinParts(y.shape)), {.alpha = options.scale});
  if (!direct) build.Copy(product, y);
}

// One step of Cooley and Tukey's method. With the signal as a matrix of `rows`
// rows, it transforms the columns, turns each result, and transforms the rows.
// The spectrum is that matrix, column by column.
void SplitFourier(Builder& build, Graph& graph, Tensor x, const Tensor& y,
                  int64_t rows, const FourierOptions& options) {
  const size_t axis = x.rank() - 2;
  const int64_t columns = options.length / rows;
  const auto shape = [&](const Dims& last) {
    Dims whole(x.shape.begin(), x.shape.end() - 2);
    whole.append(last);
    return whole;
  };
  const auto transposed = [&](const Tensor& t) {
    return Transpose(t, axis, axis + 1);
  };
  if (x.shape[axis] < options.length) {
    const Tensor padded =
        build.Temporary(x.dtype, shape({options.length, x.shape.back()}));
    build.Fill(padded, 0);
    build.Copy(x, Slice(padded, axis, options.lead, x.shape[axis]));
    x = padded;
  }
  const Tensor partial = build.Temporary(x.dtype, shape({columns, rows, 2}));
  Fourier(build, graph,
          transposed(ViewAs(x, shape({rows, columns, x.shape.back()}))),
          axis + 1, partial, {.length = rows, .inverse = options.inverse});

  const FourierBasis turns{
      {.length = options.length, .inverse = options.inverse},
      rows,
      1,
      columns,
      2};
  const Tensor turned = build.Temporary(x.dtype, shape({rows, columns, 2}));
  MultiplyComplex(build, transposed(partial),
                  ViewAs(turns.AddTo(graph, x.dtype), {rows, columns, 2}),
                  turned);

  const int64_t whole = y.shape[axis] / rows;
  const int64_t rest = y.shape[axis] % rows;
  const Tensor spectrum =
      build.Temporary(y.dtype, shape({rows, whole + (rest > 0 ? 1 : 0), 2}));
  Fourier(
      build, graph, turned, axis + 1, spectrum,
      {.length = columns, .inverse = options.inverse, .scale = options.scale});
  build.Copy(Slice(transposed(spectrum), axis, 0, whole),
             ViewAs(Slice(y, axis, 0, whole * rows), shape({whole, rows, 2})));
  if (rest > 0) {
    build.Copy(Slice(Select(spectrum, axis + 1, whole), axis, 0, rest),
               Slice(y, axis, whole * rows, rest));
  }
}

// The largest that is at most its square root.
int64_t MiddleDivisor(int64_t number) {
  int64_t found = 1;
  for (int64_t i = 2; i * i <= number; ++i) {
    if (number % i == 0) found = i;
  }
  return found;
}

}  // namespace

void MultiplyComplex(Builder& build, const Tensor& x, const Tensor& other,
                     const Tensor& y) {
  const auto part = [](const Tensor& t, int64_t index) {
    Require(t.rank() > 0 && t.shape.back() == 2);
    return Select(t, t.rank() - 1, index);
  };
  const Pointwise a = part(x, 0);
  const Pointwise b = part(x, 1);
  (a * part(other, 0) - b * part(other, 1)).Store(build, part(y, 0));
  (a * part(other, 1) + b * part(other, 0)).Store(build, part(y, 1));
}

void Fourier(Builder& build, Graph& graph, Tensor x, size_t axis, Tensor y,
             const FourierOptions& options) {
  const int64_t length = options.length;
  Require(axis + 1 < x.rank() && x.rank() == y.rank() && IsFloat(x.dtype) &&
          ElementCount(x.shape) > 0 && ElementCount(y.shape) > 0 &&
          x.shape.back() <= 2 && y.shape.back() <= 2 && options.lead < length &&
          y.shape[axis] <= length && length <= kMaxFourierLength);
  const bool to_real = y.shape.back() == 1;
  const int64_t most = to_real ? length / 2 + 1 : length;
  x = Slice(x, axis, 0, std::min(x.shape[axis], most - options.lead));
  const Dims last = {static_cast<int64_t>(axis), std::ssize(x.shape) - 1};
  x = build.Cast(MoveToBack(x, last), AccumulatorType(x.dtype));
  y = MoveToBack(y, last);
  const int64_t rows =
      to_real || length <= kShortFourierLength ? 1 : MiddleDivisor(length);
  if (rows == 1) return MultiplyByBasis(build, graph, x, y, options);
  SplitFourier(build, graph, x, y, rows, options);
}

void ShortTimeFourier(Builder& build, Graph& graph, const Tensor& x,
                      const Tensor& y, const FrameOptions& options) {
  const auto& [length, hop, span, window, scale] = options;
  Require(x.rank() == 3 && y.rank() == 4 && y.shape[3] == 2 && hop > 0 &&
          span > 0 && span <= length && length <= x.shape[1] &&
          y.shape[1] == (x.shape[1] - length) / hop + 1);
  const int64_t lead = (length - span) / 2;
  Tensor frames = Repeated(Slice(x, 1, lead, span), 1, {y.shape[1]});
  frames.strides[1] = std::min(hop, x.shape[1]) * x.strides[1];
  if (window) {
    Require(window->shape == Dims{span});
    frames = build.Apply(Function::kMul, {frames, Unsqueeze(*window, 1)},
                         AccumulatorType(x.dtype));
  }
  Fourier(build, graph, frames, 2, y,
          {.length = length, .lead = lead, .scale = scale});
}

void CosineWindow(Builder& build, CosineTerms terms, bool periodic,
                  const Tensor& y) {
  const int64_t gaps = ElementCount(y.shape) - (periodic ? 0 : 1);
  Require(gaps > 0);
  const Tensor angles = build.WideScratch(y);
  build.Fill(angles, 0.0, kTurn / static_cast<double>(gaps));
  const Pointwise t = angles;
  Pointwise window = terms.a0 - terms.a1 * Pointwise(Function::kCos, {t});
  if (terms.a2 != 0) {
    window = window + terms.a2 * Pointwise(Function::kCos, {2 * t});
  }
  window.Store(build, y);
}

}  // namespace memplan

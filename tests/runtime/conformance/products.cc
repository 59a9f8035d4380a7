#include "tests/runtime/conformance/products.h"

namespace memplan::conformance {

Values MatmulReference(const Attributes& attributes, const Tensor& a,
                       const Tensor& b, const Tensor& bias, const Tensor& y) {
  const int64_t m = y.shape[y.shape.size() - 2];
  const int64_t n = y.shape.back();
  const int64_t depth = a.shape.back();
  const Values left = a.ToValues();
  const Values right = b.ToValues();
  Values result = bias.ToValues(y.count(), 0);
  for (int64_t i = 0; i < std::ssize(result); ++i) {
    const double* row = left.data() + i / n * depth;
    const double* matrix = right.data() + i / (m * n) * depth * n;
    double sum = 0;
    for (int64_t k = 0, j = i % n; k < depth; ++k, j += n) {
      sum += row[k] * matrix[j];
    }
    result[i] = attributes.alpha * sum + attributes.beta * result[i];
  }
  return result;
}

Dims Spatial(const Tensor& image) {
  return {image.shape.begin() + 2, image.shape.end()};
}

std::optional<int64_t> Under(const Attributes& a, const Dims& window,
                             const Dims& tap, const Dims& wide) {
  int64_t index = 0;
  for (size_t i = 0; i < wide.size(); ++i) {
    const int64_t place =
        window[i] * a.strides[i] + tap[i] * a.dilations[i] - a.pads_before[i];
    if (place < 0 || place >= wide[i]) return std::nullopt;
    index = index * wide[i] + place;
  }
  return index;
}

// Each weight joins an element of the wide image with one of the narrow; only
// the direction differs between a convolution and its transpose.
Values ConvReference(const Attributes& a, const Tensor& x, const Tensor& weight,
                     const Tensor& bias, const Tensor& y) {
  const Tensor& wide = a.transposed ? y : x;
  const Tensor& narrow = a.transposed ? x : y;
  const Values xs = x.ToValues();
  const Values weights = weight.ToValues();
  const Values biases = bias.ToValues(y.shape[1], 0);
  Values ys(y.count());
  for (int64_t i = 0, plane = Count(Spatial(y)); i < std::ssize(ys); ++i) {
    ys[i] = biases[i / plane % y.shape[1]];
  }
  const Dims wides = Spatial(wide);
  const Dims narrows = Spatial(narrow);
  const Dims taps = Spatial(weight);
  const int64_t wide_count = Count(wides);
  const int64_t narrow_count = Count(narrows);
  const int64_t tap_count = Count(taps);
  const int64_t channels = narrow.shape[1];
  const int64_t fan = weight.shape[1];
  // Tests are not optimised, and a vector's subscript would be a call.
  const double* from = xs.data();
  double* to = ys.data();
  const int64_t planes = x.shape[0] * channels;
  for (int64_t pair = 0; pair < narrow_count * tap_count; ++pair) {
    const int64_t p = pair / tap_count;
    const int64_t t = pair % tap_count;
    const auto place = Under(a, Unravel(p, narrows), Unravel(t, taps), wides);
    for (int64_t plane = 0; place && plane < planes; ++plane) {
      const int64_t o = plane % channels;
      const int64_t first =
          plane / channels * wide.shape[1] + o / (channels / a.groups) * fan;
      const int64_t filter = o * fan * tap_count + t;
      const int64_t j = plane * narrow_count + p;
      int64_t i = first * wide_count + *place;
      for (int64_t c = 0; c < fan; ++c, i += wide_count) {
        to[a.transposed ? i : j] +=
            weights[filter + c * tap_count] * from[a.transposed ? j : i];
      }
    }
  }
  return ys;
}

int64_t Reach(const Attributes& a, const Dims& taps, size_t axis) {
  return (taps[axis] - 1) * a.dilations[axis] + 1;
}

}  // namespace memplan::conformance

// How the reference kernels reach elements. Every type and layout goes through
// these few functions, which is what keeps the kernels small.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "runtime/core/backend.h"
#include "runtime/math/image.h"
#include "schema/limits.h"
#include "schema/panels.h"

namespace memplan::reference {

// An index along each axis. A tensor ignores those beyond its rank.
using Place = std::array<int64_t, kMaxRank>;

// A set of axes, one bit each.
using Axes = uint32_t;

constexpr Axes AxesFrom(size_t first) { return ~Axes{0} << first; }
constexpr Axes AxesBefore(size_t end) { return ~AxesFrom(end); }

// Takes some axes of a place through a shape, in C order, and leaves them at 0.
//
//   for (Walk walk(place, x.shape); walk; ++walk) Get<float>(x, place);
class Walk {
 public:
  Walk(Place& place, std::span<const int64_t> shape, Axes axes = AxesFrom(0));

  explicit operator bool() const { return !done_; }
  void operator++();

  // How many places it has passed.
  int64_t index() const { return index_; }

 private:
  Place& place_;
  std::span<const int64_t> shape_;
  Axes axes_;
  bool done_ = false;
  int64_t index_ = 0;
};

// Here and below, the place must be one of the tensor's, and T is float, double
// or int64_t.
std::byte* Address(const TensorRef& tensor, const Place& place);

template <typename T>
T LoadElement(DType dtype, const std::byte* element);
template <typename T>
void StoreElement(DType dtype, std::byte* element, T value);

// An absent tensor gives `fallback`.
template <typename T>
T Get(const TensorRef& tensor, const Place& place, T fallback = 0);

// Does nothing to an absent tensor.
template <typename T>
void Set(const TensorRef& tensor, const Place& place, T value);

// The elements from a place onward, along an axis.
struct Line {
  const TensorRef& tensor;
  const Place& first;
  size_t axis;
  // Of a packed weight, in which the line must stay within one output.
  std::optional<PanelLayout> panels;
};

// Of one of an image's spatial axes.
const math::WindowAxis& WindowAlong(const math::Windows& windows,
                                    const TensorRef& image, size_t axis);

// Finds the input that a convolution's tap joins to an output. False if it is
// padding.
bool FindInput(const Call& call, const math::Windows& windows, const Place& tap,
               const Place& output, Place& input);

// What a kMatmul or kConv adds to its sum at a place of y.
float AddendAt(const Call& product, const Place& place);

// Of two tensors of one type. With no elements, the places may be anything.
template <typename T>
T Dot(const Line& a, const Line& b, int64_t count);

}  // namespace memplan::reference

// The operators behind `interpolate`.

#include <algorithm>
#include <cmath>

#include "planner/build/resize.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

// The first spatial axis.
constexpr size_t kFirstResized = 2;

// What the call gives for the axis, or 0.
double ScaleFactor(const AtenCall& call, size_t axis) {
  const size_t rank = call.Expected().rank();
  if (const Argument* list = call.Find("scale_factors")) {
    Require(list->items.size() + kFirstResized == rank);
    const Argument& factor = list->items[axis - kFirstResized];
    Require(factor.kind == Argument::Kind::kNumber);
    return factor.number.real;
  }
  constexpr const char* kNames[] = {"scales_w", "scales_h", "scales_d"};
  Require(rank - axis <= std::size(kNames));
  return call.Real(
      rank == kFirstResized + 1 ? "scales" : kNames[rank - 1 - axis], 0);
}

// Positions are computed in T as PyTorch does, since that decides their taps.
template <typename T>
struct ResizedAxis {
  ResizedAxis(const AtenCall& call, size_t axis)
      : from(call.In(0).shape[axis]), to(call.Expected().shape[axis]) {
    Require(std::min(from, to) > 0 && std::max(from, to) <= kMaxResizedExtent);
    const double factor = ScaleFactor(call, axis);
    if (call.Flag("align_corners")) {
      step = to > 1 ? static_cast<T>(from - 1) / static_cast<T>(to - 1) : 0;
    } else {
      step = factor > 0 ? static_cast<T>(1 / factor)
                        : static_cast<T>(from) / static_cast<T>(to);
    }
    Require(std::isfinite(step));
  }

  int64_t from;
  int64_t to;
  // In the input, from one place of the result to the next.
  T step = 0;
};

// With those, every rounding rule picks the same source.
bool HasWholeFactors(const AtenCall& call, const Tensor& x, const Tensor& y) {
  Require(x.rank() == y.rank());
  for (size_t axis = kFirstResized; axis < x.rank(); ++axis) {
    const double factor = ScaleFactor(call, axis);
    if (x.shape[axis] == 0 || y.shape[axis] % x.shape[axis] != 0 ||
        factor != std::trunc(factor)) {
      return false;
    }
  }
  return true;
}

// On the CPU, PyTorch has another kernel for these images. It ignores the
// factor of an axis that keeps its extent or doubles.
bool TakesNearestShortcuts(const AtenCall& call) {
  const Tensor& x = call.Example(0);
  const Dims& y = call.Expected().shape;
  return (x.rank() > 3 && x.shape[1] > 3 && x.strides[1] == 1) ||
         (x.rank() == 4 && y[2] + y[3] <= 128);
}

void LowerUpsampleNearest(AtenCall& call, bool exact) {
  const Tensor x = call.In(0);
  const Tensor y = call.Result();
  if (HasWholeFactors(call, x, y)) {
    return call.Repeat(x, y, /*interleave=*/true);
  }
  std::vector<AxisSources> axes;
  for (size_t axis = kFirstResized; axis < x.rank(); ++axis) {
    auto [from, to, step] = ResizedAxis<float>(call, axis);
    if (!exact && (to == from || to == 2 * from) &&
        TakesNearestShortcuts(call)) {
      step = to == from ? 1 : 0.5F;
    }
    axes.push_back({axis});
    for (int64_t i = 0; i < to; ++i) {
      const float position =
          (static_cast<float>(i) + (exact ? 0.5F : 0)) * step;
      axes.back().places.push_back(static_cast<int32_t>(
          std::min(position, static_cast<float>(from - 1))));
    }
  }
  PickAlongAxes(call, call.importer().graph(), x, axes, y);
}

void LowerUpsampleNearestBackward(AtenCall& call) {
  const Tensor g = call.In(0);
  const Tensor dx = call.Result();
  Require(HasWholeFactors(call, dx, g) && ElementCount(dx.shape) > 0);
  Dims shape;
  Dims repeats;
  for (size_t axis = 0; axis < g.rank(); ++axis) {
    shape.push_back(dx.shape[axis]);
    if (g.shape[axis] == dx.shape[axis]) continue;
    repeats.push_back(std::ssize(shape));
    shape.push_back(g.shape[axis] / dx.shape[axis]);
  }
  call.Reduce(Reduction::kSum, ViewAs(g, shape), repeats, dx);
}

template <typename T>
AxisPositions PositionsAlong(const AtenCall& call, size_t axis,
                             bool antialias) {
  const auto [from, to, step] = ResizedAxis<T>(call, axis);
  // Antialiasing takes only its step from `align_corners`.
  const T half = call.Flag("align_corners") && !antialias ? 0 : 0.5;
  AxisPositions along{.axis = axis,
                      .stretch = antialias ? std::max<double>(step, 1) : 1};
  for (int64_t i = 0; i < to; ++i) {
    along.positions.push_back(std::fma(step, static_cast<T>(i) + half, -half));
  }
  return along;
}

void LowerInterpolation(AtenCall& call, std::optional<double> cubic,
                        bool antialias) {
  const Tensor x = call.In(0);
  const Tensor y = call.Result();
  Require(x.rank() == y.rank());
  std::vector<AxisPositions> axes;
  for (size_t axis = kFirstResized; axis < x.rank(); ++axis) {
    // Only the plain cubic heeds the factor of an axis that keeps its extent.
    if (x.shape[axis] == y.shape[axis] && (antialias || !cubic)) continue;
    axes.push_back(x.dtype == DType::kF64
                       ? PositionsAlong<double>(call, axis, antialias)
                       : PositionsAlong<float>(call, axis, antialias));
  }
  Interpolate(call, call.importer().graph(), x, std::move(axes),
              {.cubic = cubic, .exclude_outside = antialias}, y);
}

}  // namespace

void AddResizeRules(Rules& rules) {
  for (const int axes : {1, 2, 3}) {
    for (const bool exact : {false, true}) {
      const std::string name = Format(
          exact ? "_upsample_nearest_exact{0}d" : "upsample_nearest{0}d", axes);
      rules.Add(name, LowerUpsampleNearest, exact);
      rules.Add(name + "_backward", LowerUpsampleNearestBackward);
    }
  }
  rules.Add("upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
            LowerInterpolation, std::nullopt, /*antialias=*/false);
  rules.Add("upsample_bicubic2d", LowerInterpolation, -0.75,
            /*antialias=*/false);
  rules.Add("_upsample_bilinear2d_aa", LowerInterpolation, std::nullopt,
            /*antialias=*/true);
  rules.Add("_upsample_bicubic2d_aa", LowerInterpolation, -0.5,
            /*antialias=*/true);
}

}  // namespace memplan::pt2

// Resize and Upsample. The nearest mode is one gather with constant indices;
// the others would need storage of the result's size, so they stay opaque.

#include <algorithm>
#include <cmath>

#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

// Of an axis whose indices are listed.
constexpr int64_t kMaxExtent = 1 << 16;

// Scales and coordinates are f32, as in ONNX Runtime: which way a position
// rounds depends on it.
struct Scaling {
  Dims shape;
  std::vector<float> scales;
};

int64_t ToExtent(float extent) {
  if (std::isnan(extent) || extent < 0 || extent >= 0x1p62F) {
    Refuse("its scales give an extent of {0}", extent);
  }
  return static_cast<int64_t>(extent);
}

// Upsample, and Resize in opset 10.
bool IsEarly(const OnnxCall& call) {
  return call.opset() < 11 || call.op() != "Resize";
}

Dims ListedAxes(const OnnxCall& call, size_t count) {
  Dims axes = AxesOrAll(call.Ints("axes"), call.Shape(0).size());
  if (axes.size() == count) return axes;
  RefuseShapes("it has {0} scales or sizes for {1} axes", count, axes.size());
}

void ApplySizes(const OnnxCall& call, Scaling& scaling) {
  const Dims& x = call.Shape(0);
  const Dims sizes = call.ConstantInts(3);
  const Dims axes = ListedAxes(call, sizes.size());
  std::vector<float> ratios;
  for (size_t i = 0; i < axes.size(); ++i) {
    ratios.push_back(static_cast<float>(sizes[i]) /
                     static_cast<float>(x[axes[i]]));
    scaling.shape[axes[i]] = sizes[i];
    scaling.scales[axes[i]] = ratios.back();
  }
  const llvm::StringRef policy =
      call.Text("keep_aspect_ratio_policy", "stretch");
  if (policy == "stretch" || axes.empty()) return;
  if (policy != "not_larger" && policy != "not_smaller") {
    Refuse("its keep_aspect_ratio_policy is unknown");
  }
  const float scale = policy == "not_larger" ? std::ranges::min(ratios)
                                             : std::ranges::max(ratios);
  for (const int64_t axis : axes) {
    scaling.scales[axis] = scale;
    scaling.shape[axis] =
        ToExtent(std::round(scale * static_cast<float>(x[axis])));
  }
}

Scaling ReadScaling(const OnnxCall& call) {
  const Dims& x = call.Shape(0);
  Scaling scaling = {x, std::vector<float>(x.size(), 1)};
  // Opsets 11 and 12 leave an input out by passing an empty tensor.
  if (call.Has(3) && ElementCount(call.Shape(3)) > 0) {
    ApplySizes(call, scaling);
    return scaling;
  }
  std::vector<double> scales = call.Reals("scales");
  if (scales.empty()) {
    for (const Scalar scale : call.ConstantNumbers(IsEarly(call) ? 1 : 2)) {
      scales.push_back(scale.real);
    }
  }
  const Dims axes = ListedAxes(call, scales.size());
  for (size_t i = 0; i < axes.size(); ++i) {
    const auto scale = static_cast<float>(scales[i]);
    scaling.scales[axes[i]] = scale;
    if (scale == 1) continue;
    scaling.shape[axes[i]] = ToExtent(scale * static_cast<float>(x[axes[i]]));
  }
  return scaling;
}

// Where in an input axis of extent `from` a position of the result lies.
float Source(llvm::StringRef mode, float position, float from, float to,
             float scale) {
  const float centered = (position + 0.5F) / scale;
  if (mode == "asymmetric") return position / scale;
  if (mode == "half_pixel") return centered - 0.5F;
  if (mode == "tf_half_pixel_for_nn") return centered;
  if (mode == "pytorch_half_pixel") return to > 1 ? centered - 0.5F : 0;
  if (mode == "align_corners") {
    return to > 1 ? position * (from - 1) / (to - 1) : 0;
  }
  Require(mode == "half_pixel_symmetric");
  const float offset = from / 2 * (1 - to / (scale * from));
  return static_cast<float>(offset + (position + 0.5) / scale - 0.5);
}

float Nearest(llvm::StringRef mode, float position) {
  if (mode == "floor") return std::floor(position);
  if (mode == "ceil") return std::ceil(position);
  const float below = std::floor(position);
  const float excess = position - below;
  Require(mode == "round_prefer_floor" || mode == "round_prefer_ceil");
  // A scale such as 0.6 is inexact, and so is a tie that it makes.
  const bool tie = std::abs(excess - 0.5F) <= 1e-6F;
  const bool up = tie ? mode == "round_prefer_ceil" : excess > 0.5F;
  return up ? below + 1 : below;
}

std::vector<Scalar> NearestIndices(const OnnxCall& call, int64_t from,
                                   int64_t to, float scale) {
  Require(from > 0 && from <= kMaxExtent && to <= kMaxExtent && scale > 0);
  const llvm::StringRef mapping =
      IsEarly(call) ? "asymmetric"
                    : call.Text("coordinate_transformation_mode", "half_pixel");
  llvm::StringRef rounding = call.Text("nearest_mode", "round_prefer_floor");
  if (IsEarly(call)) rounding = scale < 1 ? "ceil" : "floor";
  const auto last = static_cast<float>(from - 1);
  std::vector<Scalar> indices;
  for (int64_t i = 0; i < to; ++i) {
    const float source = Source(mapping, static_cast<float>(i), last + 1,
                                static_cast<float>(to), scale);
    indices.emplace_back(static_cast<int64_t>(
        std::clamp(Nearest(rounding, source), 0.0F, last)));
  }
  return indices;
}

void LowerResize(OnnxCall& call) {
  call.DeclarePartly(0, call.TypeOf(0),
                     Dims(call.Shape(0).size(), kUnknownExtent));
  const Scaling scaling = ReadScaling(call);
  const Tensor y = call.ResultOfShape(scaling.shape);
  const Tensor x = call.In(0);
  Require(call.Text("mode", "nearest") == "nearest" &&
          call.Text("coordinate_transformation_mode") != "tf_crop_and_resize");
  Places places{x};
  Tensor& table = places.table;
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    const float scale = scaling.scales[axis];
    if (scale == 1 && x.shape[axis] == y.shape[axis]) continue;
    Dims along(x.rank(), 1);
    along[axis] = y.shape[axis];
    const Tensor indices =
        call.Literal(DType::kI32, along,
                     NearestIndices(call, x.shape[axis], y.shape[axis], scale));
    places.indices.push_back(BroadcastTo(indices, y.shape));
    table.shape[axis] = y.shape[axis];
    table.strides[axis] = 0;
    table.shape.push_back(x.shape[axis]);
    table.strides.push_back(x.strides[axis]);
  }
  if (places.indices.empty()) return call.Copy(x, y);
  call.Gather(places, y);
}

}  // namespace

void AddResizeRules(Rules& rules) { rules.Add("Resize Upsample", LowerResize); }

}  // namespace memplan::onnx

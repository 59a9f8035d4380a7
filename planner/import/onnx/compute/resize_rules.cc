// Resize and Upsample.

#include <algorithm>
#include <cmath>

#include "planner/build/resize.h"
#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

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

// The part of an axis that is resized, as fractions of it.
struct Crop {
  float begin = 0;
  float end = 1;

  bool whole() const { return begin == 0 && end == 1; }
};

llvm::StringRef MappingOf(const OnnxCall& call) {
  return IsEarly(call)
             ? "asymmetric"
             : call.Text("coordinate_transformation_mode", "half_pixel");
}

bool Crops(const OnnxCall& call) {
  return MappingOf(call) == "tf_crop_and_resize";
}

// One for each axis.
std::vector<Crop> ReadCrops(const OnnxCall& call) {
  std::vector<Crop> crops(call.Shape(0).size());
  if (!Crops(call)) return crops;
  Require(call.Has(1));
  const std::vector<Scalar> roi = call.ConstantNumbers(1);
  const Dims axes = AxesOrAll(call.Ints("axes"), crops.size());
  Require(roi.size() == 2 * axes.size());
  for (size_t i = 0; i < axes.size(); ++i) {
    crops[axes[i]] = {static_cast<float>(roi[i].real),
                      static_cast<float>(roi[axes.size() + i].real)};
  }
  return crops;
}

float CropSource(Crop crop, float position, float from, float to) {
  if (to <= 1) return (crop.begin + crop.end) / 2 * (from - 1);
  return crop.begin * (from - 1) +
         position * (crop.end - crop.begin) * (from - 1) / (to - 1);
}

std::vector<double> Sources(const OnnxCall& call, int64_t from, int64_t to,
                            float scale, Crop crop) {
  Require(from > 0 && std::max(from, to) <= kMaxResizedExtent && scale > 0);
  const llvm::StringRef mapping = MappingOf(call);
  const bool crops = Crops(call);
  const auto before = static_cast<float>(from);
  const auto after = static_cast<float>(to);
  std::vector<double> sources;
  for (int64_t i = 0; i < to; ++i) {
    const auto place = static_cast<float>(i);
    sources.push_back(crops ? CropSource(crop, place, before, after)
                            : Source(mapping, place, before, after, scale));
    Require(std::isfinite(sources.back()));
  }
  return sources;
}

AxisSources NearestSources(const OnnxCall& call, const AxisPositions& along,
                           float scale) {
  llvm::StringRef rounding = call.Text("nearest_mode", "round_prefer_floor");
  if (IsEarly(call)) rounding = scale < 1 ? "ceil" : "floor";
  const auto last = static_cast<float>(call.Shape(0)[along.axis] - 1);
  AxisSources sources{along.axis};
  for (const double position : along.positions) {
    sources.places.push_back(static_cast<int32_t>(std::clamp(
        Nearest(rounding, static_cast<float>(position)), 0.0F, last)));
  }
  return sources;
}

// Overwrites the ends of the axis that a crop puts outside the input.
void Extrapolate(OnnxCall& call, const AxisPositions& along, const Tensor& y) {
  const auto last = static_cast<double>(call.Shape(0)[along.axis] - 1);
  const auto inside = [&](double at) { return at >= 0 && at <= last; };
  const auto fill = [&](int64_t begin, int64_t end) {
    if (begin == end) return;
    call.Fill(Slice(y, along.axis, begin, end - begin),
              call.Real("extrapolation_value", 0));
  };
  const std::vector<double>& all = along.positions;
  const auto first = std::ranges::find_if(all, inside);
  fill(0, first - all.begin());
  fill(std::find_if_not(first, all.end(), inside) - all.begin(),
       std::ssize(all));
}

void LowerResize(OnnxCall& call) {
  call.DeclarePartly(0, call.TypeOf(0),
                     Dims(call.Shape(0).size(), kUnknownExtent));
  const Scaling scaling = ReadScaling(call);
  const Tensor y = call.ResultOfShape(scaling.shape);
  const Tensor x = call.In(0);
  const llvm::StringRef mode = call.Text("mode", "nearest");
  const std::vector<Crop> crops = ReadCrops(call);
  std::vector<AxisPositions> axes;
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    const float scale = scaling.scales[axis];
    if (scale == 1 && x.shape[axis] == y.shape[axis] && crops[axis].whole()) {
      continue;
    }
    axes.push_back(
        {axis, Sources(call, x.shape[axis], y.shape[axis], scale, crops[axis]),
         call.Flag("antialias") && scale < 1 ? 1 / scale : 1});
  }
  Graph& graph = call.importer().graph();
  if (mode == "nearest") {
    std::vector<AxisSources> sources;
    sources.reserve(axes.size());
    for (const AxisPositions& along : axes) {
      sources.push_back(
          NearestSources(call, along, scaling.scales[along.axis]));
    }
    PickAlongAxes(call, graph, x, sources, y);
  } else {
    Require(mode == "linear" || mode == "cubic");
    ResizeFilter filter{.exclude_outside = call.Flag("exclude_outside")};
    if (mode == "cubic") filter.cubic = call.Real("cubic_coeff_a", -0.75);
    // ONNX Runtime truncates for the plain linear filter.
    filter.bytes = filter.cubic || call.Flag("antialias")
                       ? ByteResults::kRounded
                       : ByteResults::kTruncated;
    Interpolate(call, graph, x, axes, filter, y);
  }
  if (!Crops(call)) return;
  for (const AxisPositions& along : axes) Extrapolate(call, along, y);
}

}  // namespace

void AddResizeRules(Rules& rules) { rules.Add("Resize Upsample", LowerResize); }

}  // namespace memplan::onnx

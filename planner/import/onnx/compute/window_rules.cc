// Convolutions and pools, and other operators that slide a window.

#include <algorithm>

#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

using Extents = std::vector<int64_t>;

Dims Spatial(const Dims& shape) { return {shape.begin() + 2, shape.end()}; }

Dims Image(int64_t batch, int64_t channels, const Dims& spatial) {
  Dims shape = {batch, channels};
  shape.append(spatial);
  return shape;
}

// Refuses a wrong count, and bounds the values so that no window overflows.
Extents CheckList(llvm::StringRef name, const Dims& values, size_t count,
                  int64_t least) {
  if (values.size() != count) {
    RefuseShapes("its {0} has {1} values, and must have {2}", name,
                 values.size(), count);
  }
  for (const int64_t value : values) {
    if (value < least || value > INT32_MAX / 2) {
      Refuse("its {0} holds {1}, which is out of range", name, value);
    }
  }
  return {values.begin(), values.end()};
}

// A list attribute whose default is also its least value.
Extents List(const OnnxCall& call, llvm::StringRef name, size_t count,
             int64_t least) {
  const Dims given = call.Ints(name);
  return CheckList(name, given.empty() ? Dims(count, least) : given, count,
                   least);
}

// How a window slides over the spatial axes, by the node's attributes.
class Window {
 public:
  Window(const OnnxCall& call, const Dims& kernel, size_t axes)
      : padding_(call.Text("auto_pad", "NOTSET")) {
    const bool explicit_pads = padding_ == "NOTSET" || padding_.empty();
    if (!explicit_pads && padding_ != "VALID" && !same()) {
      Refuse("its auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER");
    }
    options_.size = CheckList("kernel", kernel, axes, 1);
    options_.strides = List(call, "strides", axes, 1);
    options_.dilations = List(call, "dilations", axes, 1);
    const Extents pads =
        explicit_pads ? List(call, "pads", 2 * axes, 0) : Extents(2 * axes);
    const auto middle = pads.begin() + static_cast<ptrdiff_t>(axes);
    options_.pads_before.assign(pads.begin(), middle);
    options_.pads_after.assign(middle, pads.end());
  }

  // With the pads that Positions or Spread has settled.
  const WindowOptions& options() const { return options_; }

  // How many places the window takes along each axis of `wide`.
  Dims Positions(const Dims& wide, bool round_up = false) {
    Dims places;
    for (size_t i = 0; i < wide.size(); ++i) {
      const int64_t stride = options_.strides[i];
      const int64_t extent = wide[i];
      if (same()) {
        places.push_back(CheckedAdd(extent, stride - 1) / stride);
        const int64_t reach = CheckedAdd((places[i] - 1) * stride, Span(i));
        SplitPad(i, std::max<int64_t>(reach - extent, 0));
        continue;
      }
      const int64_t padded = CheckedAdd(extent, Pads(i));
      const int64_t room = CheckedAdd(padded, stride) - Span(i);
      if (room < 0) {
        RefuseShapes(
            "its window spans {0} along an axis that is {1} with its pads",
            Span(i), padded);
      }
      places.push_back(room / stride);
      // The extra window must not start in the pad after the input.
      if (round_up && room % stride != 0 &&
          places[i] * stride < extent + options_.pads_before[i]) {
        ++places[i];
      }
    }
    return places;
  }

  // The extents that the window covers from `narrow` places, or `wanted` ones.
  Dims Spread(const Dims& narrow, const Extents& extra,
              const Extents& wanted = {}) {
    Dims wide;
    for (size_t i = 0; i < narrow.size(); ++i) {
      const int64_t stride = options_.strides[i];
      const int64_t full =
          CheckedAdd(CheckedMul(narrow[i] - 1, stride), Span(i) + extra[i]);
      if (!wanted.empty()) {
        SplitPad(i, full - wanted[i]);
      } else if (same()) {
        SplitPad(i, full - CheckedMul(narrow[i], stride));
      }
      wide.push_back(full - Pads(i));
      options_.pads_after[i] -= extra[i];
    }
    return wide;
  }

 private:
  bool same() const {
    return padding_ == "SAME_UPPER" || padding_ == "SAME_LOWER";
  }

  int64_t Span(size_t i) const {
    return (options_.size[i] - 1) * options_.dilations[i] + 1;
  }

  int64_t Pads(size_t i) const {
    return options_.pads_before[i] + options_.pads_after[i];
  }

  // A negative total lengthens the end.
  void SplitPad(size_t i, int64_t total) {
    const int64_t half =
        padding_ == "SAME_UPPER" ? total / 2 : total - total / 2;
    options_.pads_before[i] = std::max<int64_t>(half, 0);
    options_.pads_after[i] = total - options_.pads_before[i];
  }

  llvm::StringRef padding_;
  WindowOptions options_;
};

// Quantised operators of ONNX Runtime may keep the channels last.
Dims ChannelsFirst(Dims shape, bool channels_last) {
  if (channels_last)
    std::rotate(shape.begin() + 1, shape.end() - 1, shape.end());
  return shape;
}

Dims AsStored(Dims shape, bool channels_last) {
  if (channels_last) {
    std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  }
  return shape;
}

void Convolve(OnnxCall& call, ConvOptions options) {
  options.bias = call.OptionalIn(2);
  call.Conv(call.In(0), call.In(1), call.Result(), options);
}

void LowerConv(OnnxCall& call) {
  Convolve(call, DeclareConv(call, 1, call.TypeOf(0)));
}

void LowerConvTranspose(OnnxCall& call) {
  const Dims& x = RankedShape(call, 0, 3);
  const Dims& weight = RankedShape(call, 1, x.size(), x.size());
  const size_t axes = x.size() - 2;
  const int64_t groups = call.Int("group", 1);
  if (x[1] != weight[0]) {
    RefuseShapes("its input has {0} channels and its weight {1}", x[1],
                 weight[0]);
  }
  Dims wanted = call.Ints("output_shape");
  if (wanted.size() == x.size()) wanted = Spatial(wanted);
  Window window(call, Spatial(weight), axes);
  const Dims wide = window.Spread(
      Spatial(x), List(call, "output_padding", axes, 0),
      wanted.empty() ? Extents() : CheckList("output_shape", wanted, axes, 0));
  call.DeclareShape(Image(x[0], CheckedMul(weight[1], groups), wide));
  Convolve(call,
           {.window = window.options(), .groups = groups, .transposed = true});
}

void Pool(OnnxCall& call, Pooling pooling) {
  const WindowOptions window = DeclarePool(call);
  const Tensor x = call.In(0);
  const bool indexed = call.Wants(1);
  call.Pool(pooling, x, call.Result(), window,
            indexed ? OptionalTensor(call.Result(1)) : std::nullopt);
  if (!indexed) return;
  // ONNX counts through the whole input, and the primitive through one plane.
  Require(!call.Flag("storage_order") && ElementCount(x.shape) > 0);
  const Tensor planes = call.Iota(ReducedShape(x.shape, AxesFrom(2, x.rank())),
                                  0, ElementCount(Spatial(x.shape)));
  call.Map(Function::kAdd, {call.Result(1), planes}, call.Result(1));
}

}  // namespace

ConvOptions DeclareConv(OnnxCall& call, size_t weight_input, Type type) {
  const bool channels_last = call.Flag("channels_last");
  const Dims x = ChannelsFirst(RankedShape(call, 0, 3), channels_last);
  const Dims& weight = RankedShape(call, weight_input, x.size(), x.size());
  const int64_t groups = call.Int("group", 1);
  if (Divide(x[1], groups) != weight[1]) {
    RefuseShapes(
        "its input has {0} channels, and its weight {1} for each of {2} groups",
        x[1], weight[1], groups);
  }
  Window window(call, Spatial(weight), x.size() - 2);
  const Dims y = Image(x[0], weight[0], window.Positions(Spatial(x)));
  call.Declare(0, type, AsStored(y, channels_last));
  return {.window = window.options(), .groups = groups};
}

WindowOptions DeclarePool(OnnxCall& call, bool channels_last) {
  const Dims x = ChannelsFirst(RankedShape(call, 0, 3), channels_last);
  Window window(call, call.Ints("kernel_shape"), x.size() - 2);
  const Dims y =
      Image(x[0], x[1], window.Positions(Spatial(x), call.Flag("ceil_mode")));
  call.DeclareShape(AsStored(y, channels_last));
  call.Declare(1, DType::kI64, y);
  return window.options();
}

void AddWindowRules(Rules& rules) {
  rules.Add("Conv", LowerConv);
  rules.Add("com.microsoft.FusedConv", [](OnnxCall& call) {
    LowerConv(call);
    const Tensor y = call.Result();
    if (call.Has(3)) call.Map(Function::kAdd, {y, call.In(3)}, y);
    ActivateFused(call, y, call.Reals("activation_params"));
  });
  rules.Add("ConvTranspose", LowerConvTranspose);
  rules.Add("MaxPool", Pool, Pooling::kMax);
  rules.Add("AveragePool", [](OnnxCall& call) {
    Pool(call, call.Flag("count_include_pad") ? Pooling::kAverage
                                              : Pooling::kAverageInside);
  });
  rules.AddPlanned("LpPool", DeclarePool, /*channels_last=*/false);
  rules.AddPlanned("DeformConv", [](OnnxCall& call) {
    DeclareConv(call, 1, call.TypeOf(0));
  });
  rules.AddPlanned("MaxUnpool", [](OnnxCall& call) {
    if (call.Has(2)) return call.DeclareShape(call.ConstantInts(2));
    const Dims& x = RankedShape(call, 0, 3);
    const size_t axes = x.size() - 2;
    Window window(call, call.Ints("kernel_shape"), axes);
    call.DeclareShape(
        Image(x[0], x[1], window.Spread(Spatial(x), Extents(axes))));
  });
  rules.AddPlanned("Col2Im", [](OnnxCall& call) {
    const Dims& x = RankedShape(call, 0, 3, 3);
    int64_t block = 1;
    for (const int64_t extent : call.ConstantInts(2)) {
      block = CheckedMul(block, extent);
    }
    call.DeclareShape(Image(x[0], Divide(x[1], block), call.ConstantInts(1)));
  });
  rules.AddPlanned("CausalConvWithState", [](OnnxCall& call) {
    const Dims& x = RankedShape(call, 0, 3, 3);
    const int64_t kernel = RankedShape(call, 1, 3, 3)[2];
    DeclareLikeInput(call);
    call.Declare(1, call.TypeOf(0),
                 {x[0], x[1], CheckedMul(kernel - 1, call.Int("dilation", 1))});
  });
}

}  // namespace memplan::onnx

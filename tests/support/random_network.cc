// Random networks of convolutions and products.
#include <cmath>
#include <random>

#include "planner/build/node_writer.h"
#include "planner/build/resize.h"
#include "tests/support/random_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

class NetworkMaker {
 public:
  explicit NetworkMaker(uint32_t seed, bool awkward = false)
      : random_(seed), awkward_(awkward) {
    graph_.entry_points.emplace_back();
  }

  RandomGraph Make() && {
    EntryPoint& entry = graph_.entry_points[0];
    Dims shape = {Between(1, 2) * Between(1, 2), Between(2, 6), Between(9, 24)};
    for (int64_t i = OneIn(6) ? 2 : Between(0, 1); i > 0; --i) {
      shape.push_back(3);
    }
    Tensor x = graph_.AddTensor("x", DType::kF32, shape);
    entry.inputs.push_back({"x", Write(x)});
    const Array input = ToArray(Numbers(shape, -1, 1), shape);
    for (int i = 0; i < 4; ++i) {
      x = Block(x);
      if (OneIn(8)) Output(x);
    }
    Output(OneIn(3) ? x : Head(x));
    entry.nodes = std::move(nodes_);
    return {std::move(graph_), {input}};
  }

  RandomGraph MakeTall() && {
    EntryPoint& entry = graph_.entry_points[0];
    Dims shape = {OneIn(5) ? 2 : 1, Between(2, 5), Between(24, 70)};
    if (!OneIn(4)) shape.push_back(Between(3, 4));
    const bool channels_last = !OneIn(3);
    if (channels_last) std::rotate(&shape[1], &shape[2], shape.end());
    Tensor x = graph_.AddTensor("x", DType::kF32, shape);
    entry.inputs.push_back({"x", Write(x)});
    const Array input = ToArray(Numbers(shape, -1, 1), shape);
    if (channels_last)
      x = Permute(x, x.rank() == 3 ? Dims{0, 2, 1} : Dims{0, 3, 1, 2});
    for (int i = 0; i < 3; ++i) {
      x = awkward_ ? AwkwardBlock(AwkwardBlock(x)) : TallBlock(x, 2);
      if (OneIn(12)) Output(x);
    }
    Output(OneIn(2) ? x : Head(Conv(x, 2, 1, 3, 2)));
    entry.nodes = std::move(nodes_);
    return {std::move(graph_), {input}};
  }

 private:
  int64_t Between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }
  bool OneIn(int64_t count) { return Between(1, count) == 1; }

  Floats Numbers(const Dims& shape, float least, float most) {
    Floats values(ElementCount(shape));
    for (float& value : values) {
      value = std::lerp(least, most, static_cast<float>(Between(0, 99)) / 99);
    }
    return values;
  }

  Tensor Weight(const Dims& shape, float least = -0.5F, float most = 0.5F) {
    Tensor x = graph_.AddTensor("w" + std::to_string(graph_.storages.size()),
                                DType::kF32, shape, Space::kWeight);
    graph_.storage(x.storage).contents =
        [values = Numbers(shape, least, most)](ByteSink sink) {
          const std::string_view bytes(
              reinterpret_cast<const char*>(values.data()), 4 * values.size());
          sink(bytes.substr(0, 4));
          sink(bytes.substr(4));
          return llvm::Error::success();
        };
    // A tied weight.
    if (OneIn(25)) Output(x);
    return x;
  }

  Tensor New(const Dims& shape) { return build_.Temporary(DType::kF32, shape); }
  Tensor Apply(Function function, std::vector<Input> inputs) {
    return build_.Apply(function, std::move(inputs), DType::kF32);
  }
  void Output(const Tensor& x) {
    std::vector<Port>& outputs = graph_.entry_points[0].outputs;
    outputs.push_back({"y" + std::to_string(outputs.size()), Read(x)});
  }

  Tensor PerChannel(const Tensor& x) {
    Dims shape(x.rank() - 1, 1);
    shape[0] = x.shape[1];
    return Weight(shape, 0.5F, 1.5F);
  }

  // It keeps the size, or divides the height by the stride. If transposed, it
  // multiplies it.
  Tensor Conv(Tensor x, int64_t outputs, int64_t groups, int64_t taps,
              int64_t stride = 1, bool transposed = false) {
    const size_t axes = x.rank() - 2;
    const int64_t dilation = OneIn(5) ? 2 : 1;
    const std::vector<int64_t> pads(axes, taps / 2 * dilation);
    ConvOptions options{{.strides = std::vector<int64_t>(axes, 1),
                         .dilations = std::vector(axes, dilation),
                         .pads_before = pads,
                         .pads_after = pads},
                        std::nullopt,
                        groups,
                        transposed};
    options.window.strides[0] = stride;
    Dims shape = x.shape;
    shape[1] = outputs;
    shape[2] =
        (transposed ? (shape[2] - 1) * stride : (shape[2] - 1) / stride) + 1;
    Dims kernel(x.rank(), taps);
    kernel[0] = transposed ? x.shape[1] : outputs;
    kernel[1] = (transposed ? outputs : x.shape[1]) / groups;
    Tensor weight = Weight(kernel);
    if (OneIn(6)) weight = Apply(Function::kTanh, {weight});
    if (OneIn(2)) options.bias = Weight({outputs});
    if (!transposed && taps > 1 && OneIn(4)) x = Padded(x, options.window);
    Tensor y = New(shape);
    build_.Conv(x, weight, y, options);
    return y;
  }

  // Takes over the window's pads before each axis.
  Tensor Padded(const Tensor& x, WindowOptions& window) {
    PadOptions options{Dims(x.rank()), Dims(x.rank())};
    options.value = Scalar(OneIn(4) ? 1.0 : 0.0);
    Dims shape = x.shape;
    for (size_t axis = 2; axis < x.rank(); ++axis) {
      options.before[axis] = std::exchange(window.pads_before[axis - 2], 0);
      shape[axis] += options.before[axis];
    }
    Tensor y = New(shape);
    build_.Pad(x, y, options);
    return y;
  }

  Tensor Normalized(const Tensor& x) {
    if (OneIn(4)) return x;
    if (OneIn(4)) {
      return Apply(OneIn(2) ? Function::kAdd : Function::kSub,
                   {Apply(Function::kMul, {PerChannel(x), x}), PerChannel(x)});
    }
    const Dims channels = {x.shape[1]};
    BatchNormOptions options{.running_mean = Weight(channels),
                             .running_variance = Weight(channels, 0.5F, 2),
                             .epsilon = 0.1};
    if (!OneIn(4)) options.weight = Weight(channels, -1, 1);
    if (!OneIn(4)) options.bias = Weight(channels);
    Tensor y = New(x.shape);
    build_.BatchNorm(x, y, options);
    return y;
  }

  Tensor Activated(const Tensor& x) {
    switch (Between(0, 4)) {
      case 0:
        build_.Map(Function::kRelu, {x}, x);
        return x;
      case 1:
        return Apply(Function::kClamp, {x, Scalar(-0.5), Scalar(2.0)});
      case 2:
        return Apply(Function::kMul, {x, Apply(Function::kSigmoid, {x})});
      case 3:
        return Apply(Function::kSub, {Scalar(0.25), x});
      default:
        return x;
    }
  }

  Tensor Layer(const Tensor& conv) { return Activated(Normalized(conv)); }

  Tensor Block(const Tensor& x) {
    const int64_t channels = x.shape[1];
    switch (Between(0, 6)) {
      case 0:
      case 1: {
        const int64_t wide = 3 * channels;
        Tensor y = Layer(Conv(x, wide, 1, Between(0, 1) * 2 + 1));
        y = Layer(Conv(y, wide, wide, Between(1, 2) * 2 + 1, Between(1, 2)));
        y = Normalized(Conv(y, channels, 1, 1, OneIn(6) ? 2 : 1));
        return y.shape == x.shape ? Apply(Function::kAdd, {x, y}) : y;
      }
      case 2: {
        Tensor y = Normalized(Conv(x, channels, 1, 3));
        if (x.shape[2] % 2 == 0) y = Activated(y);
        return Activated(Apply(Function::kAdd, {y, OneIn(5) ? y : x}));
      }
      case 3: {
        const Tensor first = Layer(Conv(x, 3, 1, 3));
        const Tensor second = Layer(Conv(first, 2, 1, 1));
        Dims shape = x.shape;
        shape[1] = 5;
        const Tensor y = New(shape);
        build_.Concat({first, second}, 1, y);
        return Layer(y);
      }
      case 4: {
        const int64_t groups = OneIn(2) ? channels : 1;
        const int64_t outputs =
            channels > 4 ? channels : Between(1, 2) * channels;
        return Layer(
            Conv(x, outputs, groups, 3, x.shape[2] < 12 ? 2 : 1, OneIn(2)));
      }
      case 5: {
        const Tensor mean = New(ReducedShape(x.shape, AxesFrom(2, x.rank())));
        build_.Reduce(Reduction::kMean, x, AxesFrom(2, x.rank()), mean);
        return Apply(Function::kMul, {x, Layer(Conv(mean, channels, 1, 1))});
      }
      default:
        return Mixed(x);
    }
  }

  Tensor Pooled(const Tensor& x) {
    const std::vector<int64_t> ones(x.rank() - 2, 1);
    const std::vector<int64_t> zeros(ones.size());
    WindowOptions window = {ones, ones, ones, zeros, zeros};
    const int64_t taps = window.size[0] = Between(2, 3);
    const int64_t stride = window.strides[0] = Between(1, 3);
    const int64_t pad = window.pads_before[0] = Between(0, 1);
    Dims shape = x.shape;
    // Rounding up is PyTorch's ceil_mode.
    const int64_t extra = OneIn(2) ? std::min(stride, taps) - 1 : 0;
    shape[2] = (shape[2] + pad - taps + extra) / stride + 1;
    Tensor y = New(shape);
    build_.Pool(static_cast<Pooling>(Between(0, 2)), x, y, window);
    return y;
  }

  // To that height, at least the input's.
  Tensor Enlarged(const Tensor& x, int64_t height) {
    Dims shape = x.shape;
    shape[2] = height;
    Tensor y = New(shape);
    if (OneIn(2)) {
      AxisPositions along{2};
      for (int64_t i = 0; i < height; ++i) {
        along.positions.push_back((static_cast<double>(i) + 0.5) *
                                      static_cast<double>(x.shape[2]) /
                                      static_cast<double>(height) -
                                  0.5);
      }
      Interpolate(build_, graph_, x, {along}, {}, y);
      return y;
    }
    shape[2] = DivideUp(height, x.shape[2]) * x.shape[2];
    const Tensor repeated = New(shape);
    build_.Repeat(x, repeated, /*interleave=*/true);
    return Slice(repeated, 2, Between(0, shape[2] - height), height);
  }

  Tensor TallBlock(const Tensor& x, int levels) {
    const int64_t channels = x.shape[1];
    Dims shape = x.shape;
    switch (shape[2] < 8 ? 0 : Between(0, 8)) {
      case 0:
        return Conv(x, channels, 1, Between(1, 4) / 2 * 2 + 1, Between(2, 3),
                    /*transposed=*/true);
      case 1:
        return Pooled(Layer(Conv(x, 6, 1, 3)));
      case 2: {
        PadOptions options{Dims(x.rank()), Dims(x.rank()),
                           static_cast<PadMode>(Between(0, 3)), Scalar(0.5)};
        for (size_t axis = 2; axis < x.rank(); ++axis) {
          shape[axis] += (options.before[axis] = Between(0, 2)) +
                         (options.after[axis] = Between(0, 1));
        }
        const Tensor y = New(shape);
        build_.Pad(x, y, options);
        return Conv(y, channels, 1, 3);
      }
      case 3:
      case 4: {
        const Tensor skip = Layer(Conv(x, 4, 1, 3));
        Tensor deep = Layer(Conv(Pooled(skip), 3, 1, 3));
        if (levels > 0) deep = TallBlock(deep, levels - 1);
        if (deep.shape[2] > shape[2] || deep.shape.back() != shape.back())
          deep = Conv(skip, 3, 1, 3, 2);
        shape[1] = 4 + deep.shape[1];
        const Tensor both = New(shape);
        build_.Concat({Enlarged(deep, shape[2]), skip}, 1, both);
        return Layer(Conv(both, channels, 1, 3));
      }
      default:
        return Block(x);
    }
  }

  // New, of that shape. Its rows may be upside down, apart or innermost.
  Tensor AwkwardImage(Dims shape) {
    const int64_t rows = shape[2];
    const int64_t step = OneIn(6) ? 2 : 1;
    shape[2] = step * rows + (OneIn(6) ? 3 : 0);
    const Dims orders[] = {
        {0, 2, 3, 1}, {0, 2, 3, 1}, {0, 1, 2, 3}, {0, 3, 1, 2}};
    Dims order = orders[Between(0, 3)];
    if (shape.size() == 3) order.erase(std::ranges::find(order, 3));
    Dims stored;
    Dims back(order.size());
    for (const int64_t axis : order) {
      back[axis] = std::ssize(stored);
      stored.push_back(shape[axis]);
    }
    const Tensor whole = Permute(New(stored), back);
    if (shape[2] > rows) build_.Fill(whole, 0.25);
    const Tensor y = Slice(whole, 2, shape[2] - step * rows, rows, step);
    return OneIn(5) ? Reverse(y, 2) : y;
  }

  // Any stride, dilation and pads down the rows.
  Tensor AwkwardWindows(const Tensor& x) {
    const std::vector<int64_t> ones(x.rank() - 2, 1);
    const std::vector<int64_t> zeros(ones.size());
    WindowOptions window = {ones, ones, ones, zeros, zeros};
    const bool transposed = x.shape[2] < 16 || (x.shape[2] < 40 && OneIn(3));
    const bool pools = !transposed && OneIn(3);
    const int64_t taps = window.size[0] = Between(1, 4);
    const int64_t stride = window.strides[0] = Between(1, 3);
    const int64_t span = (taps - 1) * (window.dilations[0] = Between(1, 3)) + 1;
    const int64_t most_pad = pools ? taps / 2 : span;
    const int64_t pads =
        (window.pads_before[0] = Between(0, most_pad)) +
        (window.pads_after[0] = Between(transposed ? -2 : 0, most_pad));
    Dims shape = x.shape;
    shape[2] = transposed ? (shape[2] - 1) * stride + span - pads
                          : (shape[2] + pads - span) / stride + 1;
    if (shape[2] < 4) return x;
    if (!pools) shape[1] = Between(1, 6);
    Tensor y = New(shape);
    if (pools) {
      build_.Pool(static_cast<Pooling>(Between(0, 2)), x, y, window);
      return y;
    }
    Dims kernel = {shape[1], x.shape[1]};
    if (transposed) std::swap(kernel[0], kernel[1]);
    kernel.append(window.size.begin(), window.size.end());
    window.size.clear();
    build_.Conv(x, Weight(kernel), y, {window, std::nullopt, 1, transposed});
    return y;
  }

  // Through a wider image and back, into `y`.
  void Bottleneck(const Tensor& x, const Tensor& y) {
    const Tensor narrow = Conv(Layer(Conv(x, 8, 1, 3)), x.shape[1], 1, 3);
    build_.Map(Function::kTanh, {narrow}, y);
  }

  Tensor AwkwardBlock(const Tensor& x) {
    const int64_t rows = x.shape[2];
    const auto some_rows = [&](const Tensor& image, int64_t count) {
      return Slice(image, 2, Between(0, rows - count), count);
    };
    const int64_t kind = Between(0, 13);
    if (kind < 3) return AwkwardWindows(x);
    if (kind == 3) return TallBlock(x, 0);
    if (kind == 4) return rows < 12 ? x : some_rows(x, Between(4, rows));
    Tensor y = AwkwardImage(x.shape);
    switch (kind) {
      case 5:
        build_.Map(Function::kAdd,
                   {x, OneIn(2) ? Reverse(x, 2) : some_rows(x, 1)}, y);
        break;
      case 6: {
        const Tensor state =
            graph_.AddTensor("state" + std::to_string(graph_.storages.size()),
                             DType::kF32, x.shape, Space::kState);
        build_.Map(Function::kSub, {x, state}, y);
        Bottleneck(y, state);
        break;
      }
      case 7: {
        // Rows change after a window has read them.
        build_.Copy(x, y);
        const Tensor before = Conv(y, x.shape[1], 1, 3);
        const int64_t count = Between(1, rows);
        const Tensor part = some_rows(y, count);
        build_.Map(Function::kAdd, {part, some_rows(before, count)}, part);
        break;
      }
      case 8: {
        // Through a storage of bytes.
        const Tensor bytes =
            build_.Temporary(DType::kU8, {4 * ElementCount(x.shape)});
        y = {bytes.storage, DType::kF32, x.shape, ContiguousStrides(x.shape)};
        Bottleneck(x, y);
        break;
      }
      case 9: {
        build_.Copy(x, y);
        const VariableId round =
            graph_.AddVariable({"round", VariableKind::kLoopIndex, 2});
        build_.Emit(Op::kLoop, {.variable = Index(round)}, {});
        Bottleneck(y, y);
        build_.Emit(Op::kEnd, {}, {});
        break;
      }
      case 10: {
        Tensor corner = x;
        while (corner.rank() > 0) corner = Select(corner, 0, 0);
        build_.Emit(Op::kIf, {},
                    {Read(build_.Apply(Function::kLt, {corner, Scalar(0.1)},
                                       DType::kBool))});
        Bottleneck(x, y);
        build_.Emit(Op::kElse, {}, {});
        build_.Copy(Conv(x, x.shape[1], 1, 3), y);
        build_.Emit(Op::kEnd, {}, {});
        break;
      }
      default:
        build_.Map(Function::kTanh, {Conv(x, x.shape[1], 1, 3)},
                   OneIn(2) ? y : Reverse(y, 2));
        return Conv(y, Between(2, 5), 1, 3);
    }
    return y;
  }

  Tensor Linear(const Tensor& x, int64_t outputs) {
    const int64_t depth = x.shape.back();
    Dims shape = x.shape;
    shape.back() = outputs;
    MatmulOptions options{.alpha = OneIn(3) ? 0.5 : 1,
                          .beta = OneIn(3) ? 2.0 : 1};
    if (OneIn(2)) options.bias = Weight({outputs});
    Tensor y = New(shape);
    build_.Product(x,
                   OneIn(2) ? Weight({depth, outputs})
                            : Transpose(Weight({outputs, depth}), 0, 1),
                   y, options);
    return OneIn(2) ? y
                    : Apply(OneIn(2) ? Function::kAdd : Function::kMul,
                            {y, Weight({outputs})});
  }

  // Products over the channels, through transposed copies.
  Tensor Mixed(const Tensor& x) {
    const Tensor view = MoveToBack(x, {1});
    Tensor rows = New(view.shape);
    build_.Copy(view, rows);
    rows = Linear(Activated(Linear(rows, OneIn(3) ? 70 : 8)), x.shape[1]);
    Tensor y = New(x.shape);
    build_.Map(Function::kAdd, {rows, view}, MoveToBack(y, {1}));
    return y;
  }

  Tensor Head(const Tensor& x) {
    const int64_t samples = x.shape[0];
    return Linear(ViewAs(x, {samples, ElementCount(x.shape) / samples}), 3);
  }

  std::mt19937 random_;
  bool awkward_;
  Graph graph_;
  std::vector<Node> nodes_;
  NodeWriter build_{graph_, nodes_};
};

}  // namespace

RandomGraph MakeTallNetwork(uint32_t seed) {
  return NetworkMaker(seed).MakeTall();
}

RandomGraph MakeAwkwardNetwork(uint32_t seed) {
  return NetworkMaker(seed, /*awkward=*/true).MakeTall();
}

RandomGraph MakeRandomNetwork(uint32_t seed) {
  return NetworkMaker(seed).Make();
}

}  // namespace memplan

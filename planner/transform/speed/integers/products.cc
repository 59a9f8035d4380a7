// Convolutions, matrix products and averages as integer convolutions.
#include <algorithm>
#include <cmath>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/MathExtras.h"
#include "planner/build/constants.h"
#include "planner/build/node_writer.h"
#include "planner/transform/speed/integers/operators.h"
#include "schema/support/error.h"

namespace memplan::speed {
namespace {

// A bias becomes a whole number of units of the sum. Rounding may move it by
// this part of a quantised result's step, or of a unit if the result is a
// float.
constexpr double kBiasErrorInSteps = 0.25;
constexpr double kBiasErrorInUnits = 0.01;
// It leaves the other half of an i32 to the sum.
constexpr double kLargestBias = 0x1p30;
// A larger window of ones would take more weights than a float image saves.
constexpr int64_t kMaxAverageTaps = 256;

WindowOptions WindowOfStep(const Attributes& a) {
  return {a.window, a.strides, a.dilations, a.pads_before, a.pads_after};
}

// Windows side by side.
WindowOptions PlainWindow(const std::vector<int64_t>& size) {
  const size_t axes = size.size();
  return {size, size, std::vector<int64_t>(axes, 1), std::vector<int64_t>(axes),
          std::vector<int64_t>(axes)};
}

bool HasPads(const WindowOptions& window) {
  const auto pads = [](int64_t pad) { return pad != 0; };
  return llvm::any_of(window.pads_before, pads) ||
         llvm::any_of(window.pads_after, pads);
}

// The steps that `write` makes from constants become weights.
void Derive(Trace& trace, uint32_t at,
            llvm::function_ref<void(Builder&)> write) {
  std::vector<Node> steps;
  NodeWriter build(trace.graph(), steps);
  build.set_origin(trace.node(at).origin);
  write(build);
  trace.numbers().deriver().Fold(steps);
}

// The weight's axes in the order that the kernels read: outputs outermost and
// inputs innermost, or outputs innermost if it is depthwise.
Dims KernelOrder(const Tensor& weight, const ConvOptions& conv) {
  Dims order = AxesFrom(2, weight.rank());
  if (conv.groups > 1 && weight.shape[1] == 1) {
    order.append({1, 0});
  } else {
    order.insert(order.begin(), conv.transposed ? 1 : 0);
    order.push_back(conv.transposed ? 0 : 1);
  }
  return order;
}

llvm::Error WriteNibbles(const Storage& source, ByteSink sink) {
  if (!source.contents)
    return BadInput("weight '{0}' has no data", source.name);
  std::string bytes;
  MEMPLAN_RETURN_IF_ERROR(
      source.contents([&](std::string_view piece) { bytes += piece; }));
  std::string packed(bytes.size() / 2, '\0');
  for (size_t i = 0; i < bytes.size(); ++i) {
    if (!llvm::isInt<4>(static_cast<int8_t>(bytes[i]))) {
      return BadInput("weight '{0}' has values outside its stated 4 bits",
                      source.name);
    }
    packed[i / 2] =
        static_cast<char>(packed[i / 2] | (bytes[i] & 15) << (i % 2 * 4));
  }
  sink(packed);
  return llvm::Error::success();
}

// The storage of that name, and whether it is new. Products that share a weight
// also share what is made from it.
std::pair<StorageId, bool> FindOrAddStorage(Graph& graph,
                                            const std::string& name,
                                            DType dtype, const Dims& shape) {
  for (size_t id = 0; id < graph.storages.size(); ++id) {
    const Storage& made = graph.storages[id];
    if (made.space == Space::kWeight && made.name == name &&
        made.dtype == dtype && made.shape == shape) {
      return {static_cast<StorageId>(id), false};
    }
  }
  return {graph.AddTensor(name, dtype, shape).storage, true};
}

// Two values of `wide`, whose axis 1 is innermost, in each byte.
Tensor InNibbles(Graph& graph, Tensor wide) {
  const Storage source = graph.storage(wide.storage);
  wide.dtype = DType::kI4x2;
  wide.storage = FindOrAddStorage(graph, source.name + ".int4", wide.dtype,
                                  {source.size_bytes() / 2})
                     .first;
  Storage& packed = graph.storage(wide.storage);
  packed.space = Space::kWeight;
  packed.contents = [source](ByteSink sink) {
    return WriteNibbles(source, sink);
  };
  wide.shape[1] /= 2;
  for (int64_t& stride : wide.strides) stride /= 2;
  wide.strides[1] = 1;
  return wide;
}

class IntegerProduct {
 public:
  IntegerProduct(Trace& trace, uint32_t at, Builder& build, Tensor y);

  void Absorb(const ChannelMap& map);
  void Write(const std::optional<Scheme>& scheme);

 private:
  bool is_conv() const { return node_.op == Op::kConv; }
  // A convolution's operand as it is; rows [..., M, C] as [1, C, ..., M].
  Tensor AsImage(const Tensor& x) const;
  void MatchMatmul();
  void ArrangeWeight(const Dequantized& given);
  bool TakeBias(float input_scale, std::optional<float> step);
  void Convolve(const Quantized& x, const Quantized& y, Bounds bounds = {});
  void WriteFromSums();
  Tensor PaddedInput();

  Trace& trace_;
  uint32_t at_;
  const Node& node_;
  Builder& build_;
  // A matrix product is transposed if its constant is on the left.
  Tensor y_;
  Tensor left_;
  Tensor right_;
  OptionalTensor bias_;
  double beta_ = 1;
  // The axis of y along which the weight's outputs lie.
  size_t channels_ = 1;
  ConvOptions conv_;
  Dequantized x_;
  // As an i8.
  Quantized weight_;
  bool halved_ = false;
  bool swapped_ = false;
  ChannelMap map_;
};

IntegerProduct::IntegerProduct(Trace& trace, uint32_t at, Builder& build,
                               Tensor y)
    : trace_(trace),
      at_(at),
      node_(trace.node(at)),
      build_(build),
      y_(std::move(y)),
      left_(node_.tensor(ConvOp::kX)),
      right_(node_.tensor(ConvOp::kWeight)) {
  const Attributes& attributes = node_.attributes;
  Require(node_.operands.size() == ConvOp::kCount && attributes.links.empty() &&
          !attributes.packed && !HasEmptyOperand(node_));
  if (node_.operands[ConvOp::kBias].present()) {
    bias_ = node_.tensor(ConvOp::kBias);
  }
  if (is_conv()) {
    conv_ = {.window = WindowOfStep(attributes),
             .groups = attributes.groups,
             .transposed = attributes.transposed};
    if (bias_) bias_ = ListAlong(*bias_, 1, y_.rank());
  } else {
    MatchMatmul();
  }
  x_ = Must(trace.Source(left_, at));
  ArrangeWeight(Must(trace.Source(right_, at)));
  for (float& scale : weight_.scales) {
    if (!is_conv()) scale *= static_cast<float>(attributes.alpha);
  }
}

void IntegerProduct::MatchMatmul() {
  const size_t rank = y_.rank();
  if (!trace_.IsConstant(right_)) {
    swapped_ = true;
    std::swap(left_, right_);
    for (Tensor* x : {&left_, &right_, &y_, bias_ ? &*bias_ : nullptr}) {
      if (x != nullptr) *x = Transpose(*x, rank - 2, rank - 1);
    }
  }
  beta_ = node_.attributes.beta;
  if (beta_ == 0) bias_.reset();
  channels_ = rank - 1;
  while (right_.rank() > 2) {
    Require(right_.shape[0] == 1 || right_.strides[0] == 0);
    right_ = Select(right_, 0, 0);
  }
  const size_t axes = std::max<size_t>(rank - 1, 2);
  right_ = Repeated(Transpose(right_, 0, 1), 2, Dims(axes, 1));
  conv_.window = PlainWindow(std::vector<int64_t>(axes, 1));
}

Tensor IntegerProduct::AsImage(const Tensor& x) const {
  if (is_conv()) return x;
  const Tensor rows = x.rank() == 2 ? Unsqueeze(x, 0) : x;
  return Unsqueeze(MoveToBack(rows, AxesFrom(0, rows.rank() - 1)), 0);
}

void IntegerProduct::ArrangeWeight(const Dequantized& given) {
  const Tensor& values = given.values;
  Require(trace_.IsConstant(values) && ElementBytes(values.dtype) == 1);
  weight_ = trace_.Known(given, /*per_axis=*/true);
  // A transposed weight has its inputs first. They stand for the outputs only
  // if each group has one of both.
  const bool depthwise =
      values.shape[0] == conv_.groups && values.shape[1] == 1;
  Require(!weight_.per_axis() ||
          weight_.axis == (conv_.transposed && !depthwise ? 1 : 0));
  const Bounds bounds = given.qparams.bounds;
  halved_ = bounds.lowest >= -8 &&
            bounds.highest <= (bounds.lowest < 0 ? 7 : 15) &&
            !conv_.transposed && values.shape[1] % 2 == 0;
  int32_t shift = values.dtype == DType::kU8 ? 128 : 0;
  if (halved_) shift = bounds.lowest < 0 ? 0 : 8;
  for (int32_t& zero_point : weight_.zero_points) zero_point -= shift;

  trace_.Fold(values);
  Graph& graph = trace_.graph();
  const Dims order = KernelOrder(values, conv_);
  const Tensor ordered = Permute(values, order);
  if (shift == 0 && values.dtype == DType::kI8 &&
      IsContiguous(ordered.layout()) && CoversStorage(graph, values)) {
    return;
  }
  Digest digest;
  AddToDigest(graph, ordered, digest);
  digest.AddNumber(shift);
  const std::string name =
      Format("{0}.{1:x-8}", graph.storage(values.storage).name,
             static_cast<uint32_t>(digest.value()));
  const auto [id, added] =
      FindOrAddStorage(graph, name, DType::kI8, ordered.shape);
  const Tensor arranged{id, DType::kI8, ordered.shape,
                        ContiguousStrides(ordered.shape)};
  if (added) {
    Derive(trace_, at_, [&](Builder& build) {
      if (shift == 0) return build.Copy(ordered, arranged);
      build.Map(Function::kSub, {ordered, shift}, arranged);
    });
  }
  Dims inverse(order.size());
  for (size_t i = 0; i < order.size(); ++i) {
    inverse[order[i]] = static_cast<int64_t>(i);
  }
  weight_.values = Permute(arranged, inverse);
}

// Its gains join the weight's scales, and TakeBias takes the rest.
void IntegerProduct::Absorb(const ChannelMap& map) {
  Require(!swapped_ && !(conv_.transposed && conv_.groups > 1));
  map_ = map;
  std::vector<float> scales;
  for (size_t i = 0; i < map.gains.size(); ++i) {
    scales.push_back(static_cast<float>(
        weight_.scales[i % weight_.scales.size()] * map.gains[i]));
  }
  weight_.scales = std::move(scales);
  weight_.axis = conv_.transposed && y_.shape[1] > 1 ? 1 : 0;
}

// Moves the bias into the sums, unless that would change it too much.
bool IntegerProduct::TakeBias(float input_scale, std::optional<float> step) {
  if (!bias_ && map_.gains.empty()) return true;
  const Input bias = bias_ ? Input(*bias_) : Scalar(0);
  const Dims axes = VaryingAxes(bias);
  if (!trace_.IsConstant(bias) ||
      llvm::count(axes, static_cast<int64_t>(channels_)) != std::ssize(axes)) {
    return false;
  }
  const std::vector<double> reals = trace_.List(bias);
  const bool wide = x_.values.dtype == DType::kI16;
  std::vector<int64_t> units(y_.shape[channels_]);
  for (size_t i = 0; i < units.size(); ++i) {
    const double unit = static_cast<double>(input_scale) *
                        weight_.scales[i % weight_.scales.size()];
    double real = beta_ * reals[i % reals.size()];
    if (!map_.gains.empty()) real = real * map_.gains[i] + map_.shifts[i];
    const double count = real == 0 ? 0 : real / unit;
    const double error = std::abs(count - std::round(count));
    // The second term is the rounding of a bias that was stored as an integer.
    const double allowed = (step ? kBiasErrorInSteps * *step / std::abs(unit)
                                 : kBiasErrorInUnits) +
                           std::abs(count) * 0x1p-22;
    const bool fits = std::abs(count) < (wide ? 0x1p62 : kLargestBias);
    if (!(fits && error <= allowed) && !trace_.numbers().guessed())
      return false;
    units[i] = fits ? std::llround(count) : 0;
  }
  const Dims shape = {std::ssize(units)};
  Graph& graph = trace_.graph();
  conv_.bias =
      wide ? AddConstant(graph, "bias", DType::kI64, shape, units)
           : AddConstant(graph, "bias", DType::kI32, shape,
                         std::vector<int32_t>(units.begin(), units.end()));
  bias_.reset();
  return true;
}

void IntegerProduct::Convolve(const Quantized& x, const Quantized& y,
                              Bounds bounds) {
  Quantized weight = weight_;
  if (halved_) weight.values = InNibbles(trace_.graph(), weight.values);
  QuantizedBuilder(build_, trace_.graph())
      .Conv(x.With(AsImage(x.values)), weight, y.With(AsImage(y.values)),
            {.conv = conv_, .result = {.bounds = bounds}});
}

// With the zero point around it, so that the convolution needs no pads.
Tensor IntegerProduct::PaddedInput() {
  WindowOptions& window = conv_.window;
  if (!HasPads(window)) return x_.values;
  const Tensor zero = Compact(std::get<Tensor>(x_.qparams.zero_point));
  Require(!IsFloat(zero.dtype));
  Dims shape = x_.values.shape;
  for (size_t i = 2; i < shape.size(); ++i) {
    shape[i] += window.pads_before[i - 2] + window.pads_after[i - 2];
  }
  Tensor padded = build_.Temporary(x_.values.dtype, shape);
  build_.Copy(zero, padded);
  Tensor inner = padded;
  for (size_t i = 2; i < shape.size(); ++i) {
    inner = Slice(inner, i, std::exchange(window.pads_before[i - 2], 0),
                  x_.values.shape[i]);
    window.pads_after[i - 2] = 0;
  }
  build_.Copy(x_.values, inner);
  return padded;
}

// For an input whose scale or zero point only a run knows:
//
//   y = (x * weight - zero point * the sum of the weight) * both scales + bias
void IntegerProduct::WriteFromSums() {
  Require(ElementBytes(x_.values.dtype) == 1);
  // They may differ by row, or by sample.
  const auto by_row = [&](const Input& list) -> Pointwise {
    for (const int64_t axis : VaryingAxes(list)) {
      Require(is_conv() ? axis == 0 : std::cmp_not_equal(axis, channels_));
    }
    const Tensor* tensor = std::get_if<Tensor>(&list);
    return tensor != nullptr ? Compact(*tensor) : AsFormula(list);
  };
  Graph& graph = trace_.graph();
  const auto by_output = [&](const Tensor& list) {
    return ListAlong(list, channels_, y_.rank());
  };
  const Pointwise scale = by_row(x_.qparams.scale);
  const Tensor sums = build_.Temporary(DType::kI32, y_.shape);
  Pointwise value = sums;
  if (trace_.IsNumber(x_.qparams.zero_point)) {
    QParams unscaled = x_.qparams;
    unscaled.scale = Scalar(1);
    Convolve(trace_.Known({x_.values, unscaled}), {sums});
  } else {
    Require(!conv_.transposed);
    const Pointwise zero = by_row(x_.qparams.zero_point);
    Convolve({PaddedInput()}, {sums});
    const Tensor& weight = weight_.values;
    const std::vector<int32_t>& zeros = weight_.zero_points;
    Tensor totals;
    Derive(trace_, at_, [&](Builder& build) {
      const Tensor raw = build.Temporary(DType::kI32, {weight.shape[0]});
      build.Reduce(Reduction::kSum, weight, AxesFrom(1, weight.rank()), raw);
      totals = graph.AddTensor(
          Format("{0}.sums.{1}", graph.storage(weight.storage).name, at_),
          raw.dtype, raw.shape);
      const Pointwise offsets = AddConstant(graph, "zero_points", DType::kI32,
                                            {std::ssize(zeros)}, zeros);
      (raw - offsets * (ElementCount(weight.shape) / weight.shape[0]))
          .StoreExact(build, totals);
    });
    value = value - zero * by_output(totals);
  }
  std::vector<float> scales;
  for (int64_t i = 0; i < (weight_.per_axis() ? y_.shape[channels_] : 1); ++i) {
    scales.push_back(weight_.scales[i % weight_.scales.size()]);
  }
  if (!IsFloat(y_.dtype)) {
    Require(!bias_ && y_.dtype == DType::kI32 &&
            trace_.Number(x_.qparams.scale) == 1 && weight_.scale() == 1);
    return (value + 0).StoreExact(build_, y_);
  }
  value =
      value * (scale * by_output(AddConstant(graph, "scales", DType::kF32,
                                             {std::ssize(scales)}, scales)));
  if (bias_) value = value + Pointwise(*bias_) * beta_;
  value.Store(build_, y_);
}

void IntegerProduct::Write(const std::optional<Scheme>& scheme) {
  const bool known = trace_.IsNumber(x_.qparams.scale) &&
                     trace_.IsNumber(x_.qparams.zero_point);
  if (!scheme && (!known || AccumulatorType(y_.dtype) != DType::kF32)) {
    return WriteFromSums();
  }
  const Quantized x = trace_.Known(x_);
  if (scheme) {
    Require(TakeBias(x.scale(), scheme->scale));
    return Convolve(x, scheme->Of(y_), scheme->bounds);
  }
  TakeBias(x.scale(), {});
  const Tensor reals = build_.WideScratch(y_);
  Convolve(x, {reals});
  if (bias_) {
    build_.Map(Function::kMulAdd, {reals, *bias_, beta_}, y_);
  } else if (reals != y_) {
    build_.Copy(reals, y_);
  }
}

}  // namespace

void MultiplyIntegers(Trace& trace, uint32_t at, Builder& build,
                      const std::optional<Scheme>& scheme, const Tensor& y,
                      const ChannelMap& map) {
  IntegerProduct product(trace, at, build, y);
  if (!map.gains.empty()) product.Absorb(map);
  product.Write(scheme);
}

// Where every window has one divisor, a depthwise convolution with ones rounds
// once, as the model does. An integer pool rounds its halves another way.
void AverageIntegers(Trace& trace, uint32_t at, Builder& build,
                     const Scheme& scheme, const Tensor& y) {
  const Node& pool = trace.node(at);
  const Pooling pooling = pool.attributes.pooling;
  const Quantized x = trace.Known(Must(trace.Source(pool.tensor(0), at)));
  const Dims& shape = x.values.shape;
  WindowOptions window = WindowOfStep(pool.attributes);
  if (pooling == Pooling::kAdaptiveAverage) {
    for (size_t i = 2; i < shape.size(); ++i) {
      window.size.push_back(std::max<int64_t>(shape[i] / y.shape[i], 1));
    }
    window = PlainWindow(window.size);
  }
  bool even = pooling != Pooling::kAverageInside || !HasPads(window);
  for (size_t i = 0; i < window.size.size(); ++i) {
    const int64_t spare = shape[i + 2] + window.pads_before[i] +
                          window.pads_after[i] - 1 -
                          (y.shape[i + 2] - 1) * window.strides[i] -
                          (window.size[i] - 1) * window.dilations[i];
    even &= pooling == Pooling::kAdaptiveAverage ? spare == 0 : spare >= 0;
  }
  const int64_t taps = CheckedElementCount(window.size).value_or(INT64_MAX);
  if (!even || taps > kMaxAverageTaps) {
    Require(x.SameScheme(scheme.Of(y)) &&
            scheme.bounds == Bounds().Within(y.dtype) &&
            (pooling != Pooling::kAverage || !HasPads(window) ||
             scheme.zero_point == 0));
    return build.Pool(pooling, x.values, y, WindowOfStep(pool.attributes));
  }
  Dims stored(window.size.begin(), window.size.end());
  stored.append({1, shape[1]});
  const Tensor ones = AddConstant(trace.graph(), "ones", DType::kI8, stored,
                                  std::vector<int8_t>(taps * shape[1], 1));
  const Tensor weight =
      Transpose(MoveToBack(ones, AxesFrom(0, window.size.size())), 0, 1);
  QuantizedBuilder(build, trace.graph())
      .Conv(x, {weight, {1 / static_cast<float>(taps)}}, scheme.Of(y),
            {.conv = {.window = window, .groups = shape[1]},
             .result = {.bounds = scheme.bounds}});
}

}  // namespace memplan::speed

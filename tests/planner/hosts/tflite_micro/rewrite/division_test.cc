// Any division of any stretch must give the model's results. The interpreter
// here computes modulo 2^32, so that every wrong row shows.
#include "planner/hosts/tflite_micro/rewrite/division.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "planner/hosts/tflite_micro/rewrite/tilings.h"
#include "planner/import/tflite/model_generated.h"
#include "tests/planner/hosts/tflite_micro/rewrite/small_model.h"

namespace memplan::tflite {
namespace {

using Words = std::vector<uint32_t>;
using Index4 = std::array<int64_t, 4>;

constexpr fb::Target kOneTarget[] = {fb::Target::kAmd64};

class Interpreter {
 public:
  explicit Interpreter(const Model& model) : model_(model) {
    for (const TensorInfo& tensor : model.tensors) {
      Words& words = values_.emplace_back(tensor.data.size() / 4);
      std::ranges::copy(tensor.data, reinterpret_cast<char*>(words.data()));
    }
    const SubgraphInfo& main = model.subgraphs[0];
    std::mt19937 random(1);
    Words& input = values_[main.inputs[0]];
    input.resize(ElementCount(Shape(main.inputs[0])));
    std::ranges::generate(input, std::ref(random));
    for (const OperatorInfo& op : main.operators) Run(op);
  }

  std::vector<Words> Outputs() const {
    std::vector<Words> outputs;
    for (const TensorIndex y : model_.subgraphs[0].outputs) {
      outputs.push_back(values_[y]);
    }
    return outputs;
  }

 private:
  const Dims& Shape(TensorIndex x) const { return model_.tensors[x].shape; }

  std::optional<uint32_t> At(TensorIndex x, const Index4& index) const {
    int64_t place = 0;
    for (size_t i = 0; i < 4; ++i) {
      if (index[i] < 0 || index[i] >= Shape(x)[i]) return std::nullopt;
      place = place * Shape(x)[i] + index[i];
    }
    return values_[x].at(place);
  }

  // A pool counts its taps, so padding is not zeros to it.
  uint32_t Slide(const OperatorInfo& op, const Index4& y) const {
    const TensorIndex x = *op.inputs[0];
    const Window down = WindowOf(model_, op, 1).value();
    const Window across = WindowOf(model_, op, 2).value();
    const int64_t top = y[1] * down.stride - down.PadsOn(Shape(x)[1]).before;
    const int64_t left =
        y[2] * across.stride - across.PadsOn(Shape(x)[2]).before;
    const bool dense = op.Is("CONV_2D");
    const bool pool = op.inputs.size() == 1;
    uint32_t sum = pool ? 0 : values_[*op.inputs[2]].at(y[3]);
    for (int64_t tap = 0; tap < down.span * across.span; ++tap) {
      const int64_t i = tap / across.span;
      const int64_t k = tap % across.span;
      for (int64_t c = dense ? 0 : y[3]; c < (dense ? Shape(x)[3] : y[3] + 1);
           ++c) {
        if (const auto value = At(x, {y[0], top + i, left + k, c})) {
          sum +=
              pool ? *value + 1
                   : *value *
                         At(*op.inputs[1], {dense ? y[3] : 0, i, k, c}).value();
        }
      }
    }
    return sum;
  }

  uint32_t Element(const OperatorInfo& op, Index4 index) const {
    const TensorIndex x = *op.inputs[0];
    if (op.Is("ADD")) {
      return At(x, index).value() + 3 * At(*op.inputs[1], index).value();
    }
    if (op.Is("CONCATENATION")) {
      const int32_t axis = op.table->options_as_Concatenation()->axis();
      for (const auto& part : op.inputs) {
        if (const auto value = At(*part, index)) return *value;
        index[axis] -= Shape(*part)[axis];
      }
      ADD_FAILURE() << "the parts are too short";
      return 0;
    }
    for (size_t i = 0; i < 4; ++i) {
      if (op.Is("SLICE")) index[i] += values_[*op.inputs[1]][i];
      if (op.Is("PAD")) index[i] -= values_[*op.inputs[1]][2 * i];
      if (op.Is("RESIZE_NEAREST_NEIGHBOR") && (i == 1 || i == 2)) {
        index[i] = index[i] * Shape(x)[i] / values_[*op.inputs[1]][i - 1];
      }
    }
    if (op.Is("PAD")) return At(x, index).value_or(0);
    return op.Is("SLICE") || op.Is("RESIZE_NEAREST_NEIGHBOR")
               ? At(x, index).value()
               : Slide(op, index);
  }

  void Run(const OperatorInfo& op) {
    const Dims& shape = Shape(op.outputs[0]);
    for (int64_t i = 0; i < ElementCount(shape); ++i) {
      values_[op.outputs[0]].push_back(Element(
          op,
          {0, i / shape[3] / shape[2], i / shape[3] % shape[2], i % shape[3]}));
    }
  }

  const Model& model_;
  std::vector<Words> values_;
};

class RandomImages {
 public:
  explicit RandomImages(uint32_t seed) : random_(seed) {}

  int32_t Between(int64_t low, int64_t high) {
    return static_cast<int32_t>(low + random_() % (high - low + 1));
  }

  ParsedFile Make() {
    const Image input = New({1, Between(9, 22), Between(3, 7), 2});
    Image x = input;
    std::vector<int32_t> outputs;
    for (int layers = Between(2, 4); layers > 0; --layers) {
      x = Layer(x);
      if (layers == 1 || Between(0, 5) == 0) outputs.push_back(x.tensor);
    }
    small_.Ports({input.tensor}, outputs);
    return small_.Finish();
  }

  // Three convolutions, whose first image is by far the largest.
  ParsedFile Bottleneck() {
    const Image input = New({1, 24, 24, 2});
    const Image wide = Slide(WireBuiltin::kConv, input, 16, {1, 1, true});
    const Image x = Slide(WireBuiltin::kDepthwiseConv, wide, 16, {3, 1, true});
    small_.Ports({input.tensor},
                 {Slide(WireBuiltin::kConv, x, 2, {1, 1, true}).tensor});
    return small_.Finish();
  }

 private:
  using Shape = std::vector<int32_t>;
  struct Image {
    int32_t tensor = 0;
    Shape shape;
  };

  Image New(const Shape& shape) {
    return {small_.Tensor("", shape, WireType::kF32), shape};
  }
  int32_t Weight(const Shape& shape) {
    Words words(ElementCount(Dims(shape.begin(), shape.end())));
    std::ranges::generate(words, [&] { return random_() | 1; });
    return small_.Tensor("", shape, WireType::kF32, BytesOf(words));
  }
  int32_t Numbers(const Shape& shape, const Shape& numbers) {
    return small_.Tensor("", shape, WireType::kI32, BytesOf(numbers));
  }

  // The stride is only down the rows.
  Image Slide(WireBuiltin builtin, const Image& x, int32_t channels,
              Window down) {
    down.same |= down.span > x.shape[1];
    const Window across{
        std::min<int64_t>({down.span, Between(1, 3), x.shape[2]}), 1,
        down.same};
    const Image y =
        New({1, static_cast<int32_t>(down.ResultsOn(x.shape[1])),
             static_cast<int32_t>(across.ResultsOn(x.shape[2])), channels});
    const auto height = static_cast<int32_t>(down.span);
    const auto width = static_cast<int32_t>(across.span);
    std::vector<TreeField> options = {NumberField(1, down.same ? 0 : 1),
                                      NumberField(4, 1),
                                      NumberField(4, down.stride)};
    std::vector<int32_t> inputs = {x.tensor};
    uint8_t type = 5;
    if (builtin == WireBuiltin::kMaxPool) {
      options.insert(options.end(),
                     {NumberField(4, width), NumberField(4, height)});
    } else {
      const bool dense = builtin == WireBuiltin::kConv;
      type = dense ? 1 : 2;
      inputs.push_back(
          Weight({dense ? channels : 1, height, width, x.shape[3]}));
      inputs.push_back(Weight({channels}));
    }
    SmallModel::Options(small_.Operator(builtin, inputs, {y.tensor}), type,
                        options);
    return y;
  }

  Image Apply(WireBuiltin builtin, const Shape& inputs, const Shape& shape,
              uint8_t type = 0, const std::vector<TreeField>& options = {}) {
    const Image y = New(shape);
    TreeTable& op = small_.Operator(builtin, inputs, {y.tensor});
    if (type != 0) SmallModel::Options(op, type, options);
    return y;
  }

  Image Layer(const Image& x) {
    const Window any{Between(1, 5), Between(1, 3), Between(0, 2) > 0};
    const Window keeping{Between(1, 4), 1, true};
    const auto [one, rows, columns, channels] =
        std::array{x.shape[0], x.shape[1], x.shape[2], x.shape[3]};
    const int32_t top = Between(0, 3);
    switch (Between(0, 6)) {
      case 0:
        return Slide(WireBuiltin::kConv, x, Between(1, 3), any);
      case 1:
        return Slide(Between(0, 1) == 0 ? WireBuiltin::kMaxPool
                                        : WireBuiltin::kDepthwiseConv,
                     Slide(WireBuiltin::kConv, x, 9, keeping), 9, any);
      case 2: {
        const Image y = Slide(WireBuiltin::kConv, x, channels, keeping);
        return Apply(WireBuiltin::kAdd, {x.tensor, y.tensor}, x.shape);
      }
      case 3: {
        const Window other{1, any.stride, true};
        const Image a = Slide(WireBuiltin::kConv, x, 1, other);
        const Image b =
            Slide(WireBuiltin::kConv, x, 2, {any.span, any.stride, true});
        return Apply(WireBuiltin::kConcatenation, {a.tensor, b.tensor},
                     {one, a.shape[1], columns, 3}, 10, {NumberField(4, 3)});
      }
      case 4:
        return Apply(WireBuiltin::kPad,
                     {x.tensor, Numbers({4, 2}, {0, 0, top, 2, 1, 0, 0, 0})},
                     {one, rows + top + 2, columns + 1, channels});
      case 5: {
        const Shape shape = {one, Between(1, rows - rows / 4), columns, 1};
        return Apply(WireBuiltin::kSlice,
                     {x.tensor, Numbers({4}, {0, rows / 4, 0, channels - 1}),
                      Numbers({4}, shape)},
                     shape);
      }
      default:
        return Apply(WireBuiltin::kResizeNearest,
                     {x.tensor, Numbers({2}, {2 * rows, columns})},
                     {one, 2 * rows, columns, channels}, 74);
    }
  }

  std::mt19937 random_;
  SmallModel small_;
};

TEST(DivisionTest, EveryStyleAndCutGivesTheSameResults) {
  int64_t stripes = 0;
  int64_t grouped = 0;
  for (uint32_t seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    RandomImages random(seed);
    const ParsedFile file = random.Make();
    const Survey survey = llvm::cantFail(SurveyModel(file.model, kOneTarget));
    const uint32_t begin = random.Between(0, 1);
    const uint32_t end = survey.facts.size() - random.Between(0, 1);
    const std::optional<Stretch> stretch =
        DescribeStretch(survey, begin, end, seed % 4 == 0 ? 2 : 1);
    if (begin == end || !stretch) continue;
    Division division{
        &*stretch,
        {static_cast<uint32_t>(random.Between(0, 255)),
         static_cast<uint32_t>(random.Between(0, 255)), random.Between(1, 3)}};
    const int64_t thickest = random.Between(1, 6);
    for (int64_t unit = 0; unit < stretch->units;) {
      unit = std::min(stretch->units, unit + random.Between(1, thickest));
      division.cuts.push_back(
          {unit, unit < stretch->units && random.Between(0, 1) == 1});
    }
    stripes += std::ssize(division.cuts);
    if (division.style.groups > 1) grouped += std::ssize(stretch->chains);

    const ParsedFile cut = file.With(TilingSearch(survey, 1).DraftFor(
        {{std::make_shared<const Division>(division)}}));

    ASSERT_EQ(Interpreter(cut.model).Outputs(),
              Interpreter(file.model).Outputs());
  }
  EXPECT_GT(stripes, 600);
  EXPECT_GT(grouped, 20);
}

TEST(TilingSearchTest, ItsFiguresAreThoseOfTheFilesThatItGives) {
  const ParsedFile file = RandomImages(0).Bottleneck();
  const Survey survey = llvm::cantFail(SurveyModel(file.model, kOneTarget));
  TilingSearch search(survey, 0.1);
  const std::vector<Tiling> tilings = search.Run();

  EXPECT_EQ(tilings[0].peak_bytes, 2 * 24 * 24 * 16 * 4);
  const Tiling& best =
      *std::ranges::min_element(tilings, {}, &Tiling::estimate_bytes);
  EXPECT_LT(best.estimate_bytes(), tilings[0].peak_bytes / 2);
  for (const Tiling& tiling : tilings) {
    const ParsedFile cut = file.With(search.DraftFor(tiling));
    const Survey after = llvm::cantFail(SurveyModel(cut.model, kOneTarget));
    EXPECT_EQ(tiling.peak_bytes,
              std::ranges::max(after.facts, {}, &OperatorFacts::live_bytes)
                  .live_bytes);
    EXPECT_EQ(tiling.toll.multiply_adds,
              after.multiply_adds - survey.multiply_adds);
    EXPECT_LE(after.multiply_adds, 1.1 * survey.multiply_adds);
  }
}

TEST(SurveyTest, AResultInPlaceTakesNoBytesOfItsOwn) {
  SmallModel small;
  const int x = small.Tensor("x", {1, 8, 8, 1});
  const int y = small.Tensor("y", {1, 8, 8, 1});
  small.Operator(WireBuiltin::kRelu, {x}, {y});
  small.Ports({x}, {y});
  const ParsedFile file = small.Finish();

  for (const bool in_place : {false, true}) {
    const Survey survey =
        llvm::cantFail(SurveyModel(file.model, kOneTarget, in_place));
    Sketch sketch(survey);
    sketch.Add(sketch.Like(0));
    EXPECT_EQ(survey.facts[0].live_bytes, in_place ? 64 : 128);
    EXPECT_EQ(sketch.PeakBytes({{0U}}, {{1U}}), in_place ? 64 : 128);
  }
}

}  // namespace
}  // namespace memplan::tflite

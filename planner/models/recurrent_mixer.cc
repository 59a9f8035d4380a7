#include "planner/models/recurrent_mixer.h"

#include "llvm/ADT/STLExtras.h"
#include "planner/models/layers.h"
#include "planner/models/recurrent_state.h"

namespace memplan::models {
namespace {

// The first so many projections pass the convolution.
constexpr size_t kConvolved = 3;
constexpr const char* kProjectionLetters = "qkvzab";

// The sum over j of window[token + j] * filters[j], plus any bias. It makes the
// steps that the formula has too many inputs for, and leaves it room for one.
Pointwise SumOfTaps(DecoderBuilder& build, const Tensor& window,
                    const Tensor& filters, const OptionalTensor& bias) {
  const int64_t taps = filters.shape[0];
  std::optional<Pointwise> sum;
  if (bias) sum = *bias;
  size_t inputs = bias ? 1 : 0;
  for (int64_t tap = 0; tap < taps; ++tap) {
    const Tensor x = Slice(window, 0, tap, build.tokens.local);
    if (inputs + 2 + (tap + 1 == taps ? 1 : 0) > kMaxChainInputs) {
      sum = build.Compute(".sum", AccumulatorType(x.dtype), x.shape, *sum);
      inputs = 1;
    }
    const Pointwise term = x * Select(filters, 0, tap);
    sum = sum ? *sum + term : term;
    inputs += 2;
  }
  return *sum;
}

}  // namespace

std::string RecurrentMixer::SharedFacts() const {
  return Format(" {0} {1} {2} {3} {4} {5} {6} {7}{8}", heads, groups, key_size,
                value_size, taps, conv_biased, biased,
                static_cast<int>(activation.function),
                activation.OptionFacts());
}

RecurrentLayer::RecurrentLayer(const RecurrentMixer& mixer, int64_t layer,
                               int64_t hidden, Projection last)
    : mixer_(mixer),
      module_(LayerName(layer) + ".linear_attn"),
      outward_{module_ + ".out_proj", hidden, mixer.heads * mixer.value_size,
               Partition::kColumns, mixer.biased} {
  const int64_t keys = mixer.groups * mixer.key_size;
  const int64_t values = outward_.inputs;
  const int64_t widths[] = {keys,   keys,        values,
                            values, mixer.heads, mixer.heads};
  for (size_t i = 0; i <= static_cast<size_t>(last); ++i) {
    const bool of_groups = static_cast<Projection>(i) <= Projection::kK;
    inward_.push_back({module_ + ".in_proj_" + kProjectionLetters[i], widths[i],
                       hidden,
                       of_groups ? Partition::kKvRows : Partition::kRows,
                       mixer.biased, mixer.groups});
  }
}

std::vector<Parameter> RecurrentLayer::Filters() const {
  std::vector<Parameter> all;
  for (size_t i = 0; i < kConvolved; ++i) {
    Parameter& filter = all.emplace_back(inward_[i].weight());
    filter.name = module_ + ".conv1d_" + kProjectionLetters[i] + ".weight";
    filter.shape = {inward_[i].outputs, 1, mixer_.taps};
  }
  return all;
}

std::vector<Parameter> RecurrentLayer::FilterBiases() const {
  std::vector<Parameter> all;
  for (size_t i = 0; i < kConvolved && mixer_.conv_biased; ++i) {
    all.emplace_back(inward_[i].bias()).name =
        module_ + ".conv1d_" + kProjectionLetters[i] + ".bias";
  }
  return all;
}

std::vector<Parameter> RecurrentLayer::Parameters() const {
  std::vector<Parameter> all = {OfEachHead("dt_bias"), OfEachHead("A_log")};
  for (const auto& more : {ParametersOf(inward_), ParametersOf({outward_}),
                           Filters(), FilterBiases()}) {
    llvm::append_range(all, more);
  }
  return all;
}

void RecurrentLayer::Begin(DecoderBuilder& build, const Tensor& x) {
  build_ = &build;
  x_ = x;
  all_ = linear_.emplace(build, module_ + ".in_proj", inward_).All(x);
}

Tensor RecurrentLayer::Projected(size_t first, size_t count) const {
  const int64_t before = linear_->WidthOf(0, first);
  const int64_t width = linear_->WidthOf(first, count);
  return ViewAs(all_ ? Slice(*all_, 1, before, width) : linear_->One(first, x_),
                {build_->tokens.local, build_->batch, width});
}

RecurrentLayer::Convolved RecurrentLayer::Convolve() const {
  DecoderBuilder& build = *build_;
  const int64_t tokens = build.tokens.local;
  const int64_t earlier = mixer_.taps - 1;
  const int64_t keys = 2 * linear_->WidthOf(0);
  const int64_t values = linear_->WidthOf(2);
  const std::string conv = module_ + ".conv1d";
  build.Enter(conv, "conv1d");
  const Tensor window = build.New(
      ".window", x_.dtype, {earlier + tokens, build.batch, keys + values});
  const size_t at_once = all_ ? kConvolved : 1;
  int64_t filled = 0;
  for (size_t i = 0; i < kConvolved; i += at_once) {
    const Tensor part = Projected(i, at_once);
    build.Enter(conv, "conv1d");
    build.Copy(part, Slice(Slice(window, 0, earlier, tokens), 2, filled,
                           part.shape[2]));
    filled += part.shape[2];
  }
  PrependHistory(build, module_, earlier, window);

  // The steps below are fast with each tap's channels adjacent.
  const Tensor filters =
      build.New(".filters", x_.dtype, {mixer_.taps, keys + values});
  build.Copy(
      Select(StackedWeight(build, conv + ".weight", Filters()), 1, int64_t{0}),
      Transpose(filters, 0, 1));
  OptionalTensor bias;
  if (mixer_.conv_biased)
    bias = StackedWeight(build, conv + ".bias", FilterBiases());
  const Pointwise sum = SumOfTaps(build, window, filters, bias);
  const Tensor y =
      build.Compute("", x_.dtype, {tokens, build.batch, keys + values},
                    IfPresent(build, mixer_.activation.Of(sum), 0));
  const auto as_heads = [&](int64_t first, int64_t width, int64_t size) {
    return ViewAs(Slice(y, 2, first, width),
                  {tokens, build.batch, width / size, size});
  };
  return {as_heads(0, keys, mixer_.key_size),
          as_heads(keys, values, mixer_.value_size)};
}

Tensor RecurrentLayer::Of(Projection projection) const {
  Tensor y = Projected(static_cast<size_t>(projection));
  if (projection != Projection::kGate) return y;
  const int64_t size = mixer_.value_size;
  return ViewAs(y, {y.shape[0], y.shape[1], y.shape[2] / size, size});
}

Pointwise RecurrentLayer::StepSizes() const {
  // As in PyTorch, softplus is the identity from here on.
  constexpr double kThreshold = 20;
  const Tensor steps = Of(Projection::kStep);
  const Tensor bias = StoredParameter(*build_, OfEachHead("dt_bias"));
  return {Function::kSoftplus, {steps + bias, 1, kThreshold}};
}

Pointwise RecurrentLayer::DecayRates() const {
  const Pointwise rates(Function::kExp,
                        {StoredParameter(*build_, OfEachHead("A_log"))});
  return {Function::kNeg, {rates}};
}

Tensor RecurrentLayer::End(const Tensor& y,
                           const std::optional<Tensor>& residual) const {
  return RowParallel(*build_, outward_,
                     ViewAs(y, {x_.shape[0], y.shape[2] * y.shape[3]}),
                     residual, "mixed");
}

Builder::Qkv SplitQueriesAndKeys(const Tensor& both, const Tensor& values) {
  const int64_t groups = both.shape[2] / 2;
  return {Slice(both, 2, 0, groups), Slice(both, 2, groups, groups), values};
}

}  // namespace memplan::models

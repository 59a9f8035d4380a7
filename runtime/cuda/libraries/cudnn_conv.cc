// kConv. A transposed one is cuDNN's gradient of the input. One whose operands
// have their first two axes exchanged, which is how readers write the gradient
// of a filter, is cuDNN's gradient of the filter.

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "runtime/cuda/libraries/cudnn_graph.h"
#include "runtime/cuda/libraries/libraries.h"
#include "runtime/math/attributes.h"

namespace memplan::cuda {
namespace {

using enum ConvOp::Operand;

// The operands that are cuDNN's input, filter and output, by ConvResult.
constexpr std::array<int, 3> kOperandsFor[] = {
    {kX, kWeight, kY}, {kY, kWeight, kX}, {kX, kY, kWeight}};

struct Convolution {
  ConvResult result;
  CudnnLayout input;
  CudnnLayout filter;
  CudnnLayout output;
  CudnnWindow window;
};

// cuDNN has no one-dimensional images, so those gain a height of one.
CudnnLayout ImageLayout(const TensorRef& tensor) {
  CudnnLayout layout{CudnnTypeOf(tensor.dtype),
                     {tensor.shape.begin(), tensor.shape.end()},
                     {tensor.strides.begin(), tensor.strides.end()}};
  if (tensor.rank() == 3) {
    layout.shape.insert(layout.shape.begin() + 2, 1);
    layout.strides.insert(layout.strides.begin() + 2, 0);
  }
  return layout;
}

// Whether the axes lie in the order NCHW, or else NHWC. If so, axes of one
// element get the strides from which the library tells that order.
bool Arrange(CudnnLayout& layout, bool channels_last, bool may_have_gaps) {
  std::vector<size_t> inner_first;
  if (channels_last) inner_first.push_back(1);
  for (size_t axis = layout.shape.size() - 1; axis > 1; --axis) {
    inner_first.push_back(axis);
  }
  if (!channels_last) inner_first.push_back(1);
  inner_first.push_back(0);
  std::vector<int64_t> strides = layout.strides;
  int64_t reach = 1;
  for (const size_t axis : inner_first) {
    if (layout.shape[axis] == 1) strides[axis] = reach;
    const bool gap = may_have_gaps && axis != inner_first[0];
    if (gap ? strides[axis] < reach : strides[axis] != reach) return false;
    if (!FitsInt(strides[axis]) || !FitsInt(layout.shape[axis])) return false;
    reach = strides[axis] * layout.shape[axis];
  }
  if (!FitsInt(reach)) return false;
  layout.strides = std::move(strides);
  return true;
}

// Gives the window the pads after that produce the output: those before if they
// do, since more engines take even padding.
bool FitPads(Convolution& conv) {
  CudnnWindow& w = conv.window;
  for (size_t i = 0; i < w.strides.size(); ++i) {
    const int64_t before = w.pads_before[i];
    if (!FitsInt(before) || !FitsInt(w.strides[i]) || !FitsInt(w.dilations[i]))
      return false;
    const int64_t reach = (conv.filter.shape[2 + i] - 1) * w.dilations[i] + 1;
    const int64_t least = (conv.output.shape[2 + i] - 1) * w.strides[i] +
                          reach - before - conv.input.shape[2 + i];
    const int64_t after = std::clamp(before, least, least + w.strides[i] - 1);
    if (after < 0 || std::max(before, after) >= reach || !FitsInt(reach))
      return false;
    w.pads_after.push_back(after);
  }
  return true;
}

std::optional<Convolution> ConvolutionOf(const Call& call, ConvResult result) {
  const fb::Attributes& a = *call.attributes;
  const auto per_axis = [&](const flatbuffers::Vector<int64_t>* given,
                            int64_t of_height) {
    std::vector<int64_t> values(given->begin(), given->end());
    if (values.size() == 1) values.insert(values.begin(), of_height);
    return values;
  };
  const bool of_filter = result == ConvResult::kFilter;
  const auto layout = [&](size_t role) {
    const int operand = kOperandsFor[static_cast<size_t>(result)][role];
    const CudnnLayout image = ImageLayout(call.operands[operand]);
    return of_filter ? image.Transposed(0, 1) : image;
  };
  Convolution conv{result,
                   layout(0),
                   layout(1),
                   layout(2),
                   {.pads_before = per_axis(a.pads_before(), 0),
                    .strides = per_axis(a.strides(), 1),
                    .dilations = per_axis(a.dilations(), 1)}};
  if (of_filter) std::swap(conv.window.strides, conv.window.dilations);
  for (const bool channels_last : {false, true}) {
    // A filter's gradient reads one group's channels, and leaves out the places
    // that no window reaches.
    Convolution arranged = conv;
    if (Arrange(arranged.input, channels_last, of_filter) &&
        Arrange(arranged.output, channels_last, of_filter) &&
        (Arrange(arranged.filter, channels_last, false) ||
         Arrange(arranged.filter, false, false)) &&
        FitPads(arranged)) {
      return arranged;
    }
  }
  return std::nullopt;
}

std::optional<Convolution> ConvolutionOf(const Call& call) {
  const auto o = call.operands;
  for (const TensorRef& x : o) {
    if (x.present() && (x.dtype != o[kY].dtype || !IsLibraryType(x.dtype)))
      return std::nullopt;
  }
  for (const int i : {kX, kWeight, kY}) {
    if (ExpectedAlignment(o[i]) != kBufferAlignment) return std::nullopt;
  }
  if (call.attributes->transposed()) {
    return ConvolutionOf(call, ConvResult::kInput);
  }
  const auto conv = ConvolutionOf(call, ConvResult::kOutput);
  if (conv || call.attributes->groups() > 1) return conv;
  return ConvolutionOf(call, ConvResult::kFilter);
}

// Works through the batch in equal parts.
class ConvStep final : public LibraryStep {
 public:
  ConvStep(cudnnHandle_t library, const Call& call, Convolution conv,
           int64_t parts)
      : graph_(library), result_(conv.result), parts_(parts) {
    const int64_t images = conv.input.shape[0] / parts;
    const int64_t bytes = parts > 1 ? ElementBytes(call.operands[kY].dtype) : 0;
    conv.input.shape[0] = conv.output.shape[0] = images;
    part_bytes_ = {images * conv.input.strides[0] * bytes, 0,
                   images * conv.output.strides[0] * bytes};
    const CudnnGraph::Value input = graph_.Bound(conv.input);
    const CudnnGraph::Value filter = graph_.Bound(conv.filter);
    const CudnnGraph::Value output = graph_.Bound(conv.output);
    graph_.Convolve(result_, conv.window, input, filter, output,
                    call.operands[kBias].present());
  }

  bool PartsAreAligned() const {
    return (part_bytes_[0] | part_bytes_[2]) % kBufferAlignment == 0;
  }
  CudnnGraph& graph() { return graph_; }

  int64_t workspace_bytes() const override { return graph_.workspace_bytes(); }

  bool Accepts(const Call& call) const noexcept override {
    return std::ranges::all_of(std::array{kX, kWeight, kY}, [&](int i) {
      return ActualAlignment(call.operands[i]) == kBufferAlignment;
    });
  }

  Status Launch(const Call& call,
                const Context& context) const noexcept override {
    const auto o = call.operands;
    if (o[kBias].present()) {
      std::array<int64_t, kMaxRank> strides{};
      strides[1] = math::StrideOf(o[kBias], 0);
      TensorRef bias = o[kBias];
      bias.shape = o[kY].shape;
      bias.strides = std::span(strides).first(o[kY].rank());
      MEMPLAN_TRY(CopyBetween(call, bias, o[kY], context));
    }
    for (int64_t part = 0; part < parts_; ++part) {
      std::array<std::byte*, 3> addresses{};
      for (size_t i = 0; i < addresses.size(); ++i) {
        addresses[i] = o[kOperandsFor[static_cast<size_t>(result_)][i]].data +
                       part * part_bytes_[i];
      }
      MEMPLAN_TRY(
          graph_.Launch(addresses, context.workspace.data(), context.stream));
    }
    return {};
  }

 private:
  CudnnGraph graph_;
  ConvResult result_;
  int64_t parts_;
  std::array<int64_t, 3> part_bytes_{};
};

}  // namespace

Status PrepareConv(const Call& call, const BackendOptions& options,
                   Cudnn& library, std::unique_ptr<LibraryStep>& step) {
  using enum CudnnGraph::Outcome;
  const std::optional<Convolution> conv = ConvolutionOf(call);
  if (!conv) return {};
  MEMPLAN_TRY(Open(library));
  // On f32, tensor cores mean TF32.
  const EngineRules rules{.tensor_cores =
                              options.allow_tf32 ||
                              call.operands[kY].dtype != DType::kF32};
  // The best engine's workspace often grows with the batch, since it holds the
  // images in another layout. Splitting the batch keeps that engine; failing
  // that, the first that fitted stays. A filter's gradient sums over the batch.
  const int64_t batch = conv->input.shape[0];
  const int64_t most_parts = conv->result == ConvResult::kFilter
                                 ? 1
                                 : std::min(batch, kMaxLibraryCalls);
  for (int64_t parts = 1; parts <= most_parts; ++parts) {
    if (batch % parts != 0) continue;
    auto candidate =
        std::make_unique<ConvStep>(library.get(), call, *conv, parts);
    if (!candidate->PartsAreAligned()) continue;
    const CudnnGraph::Outcome outcome = candidate->graph().Build(rules);
    if (outcome == kBest || (outcome == kSecondBest && step == nullptr)) {
      step = std::move(candidate);
    }
    if (outcome == kBest) break;
  }
  return {};
}

}  // namespace memplan::cuda

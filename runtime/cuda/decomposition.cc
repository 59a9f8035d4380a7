#include "runtime/cuda/decomposition.h"

#include <utility>

#include "runtime/cuda/libraries/common.h"
#include "runtime/math/attributes.h"

namespace memplan::cuda {
namespace {

// A kMatmul's operands stand in the same places.
using enum ConvOp::Operand;

const fb::Attributes* SumAttributes() {
  static const flatbuffers::DetachedBuffer buffer = [] {
    flatbuffers::FlatBufferBuilder builder;
    builder.Finish(fb::CreateAttributes(builder, Function::kAdd));
    return builder.Release();
  }();
  return flatbuffers::GetRoot<fb::Attributes>(buffer.data());
}

std::vector<int64_t> DenseStrides(std::span<const int64_t> shape,
                                  bool channels_last) {
  std::vector<int64_t> strides(shape.size(), 1);
  int64_t next = channels_last ? shape[1] : 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (channels_last && axis == 1) continue;
    strides[axis] = next;
    next *= shape[axis];
  }
  return strides;
}

}  // namespace

bool IsTunedForCpu(const Call& call) {
  return (call.op == Op::kMatmul || call.op == Op::kConv) &&
         (call.attributes->packed() || math::HasActivation(call) ||
          math::AddendOf(call) != nullptr);
}

Decomposition::Decomposition(const Call& whole) {
  const bool is_conv = whole.op == Op::kConv;
  View x = ViewOf(whole, kX);
  View weight =
      whole.attributes->packed() ? Unpack(whole) : ViewOf(whole, kWeight);
  const View y = ViewOf(whole, kY);

  // Both images need one order, so take the one that copies less.
  const auto copied = [&](const View& image, bool order) {
    return SuitsCudnn(whole, image, order) ? 0 : ElementCount(image.shape);
  };
  const bool channels_last = is_conv && copied(x, true) + copied(y, true) <=
                                            copied(x, false) + copied(y, false);
  const auto suits = [&](const View& view) {
    return !is_conv || SuitsCudnn(whole, view, channels_last);
  };
  const auto arrange = [&](View& view) {
    const View given = std::exchange(view, StageDense(view, channels_last));
    Add(Op::kCopy, whole.attributes, {given, view});
  };
  if (!suits(x)) arrange(x);
  if (!suits(weight) && !SuitsCudnn(whole, weight, false)) arrange(weight);

  // The addend may be y itself, which the product must then leave alone.
  const bool adds = math::AddendOf(whole) != nullptr;
  View result = adds || !suits(y) ? StageDense(y, channels_last) : y;
  product_ = parts_.size();
  Add(whole.op, whole.attributes, {x, weight, ViewOf(whole, kBias), result});
  if (adds) {
    Add(Op::kElementwise, SumAttributes(),
        {result, ViewOf(whole, ProductOp::kAddend), y});
    result = y;
  }
  if (math::HasActivation(whole)) {
    Add(Op::kChain, whole.attributes, {result, y});
  } else if (!result.operand) {
    Add(Op::kCopy, whole.attributes, {result, y});
  }
}

Call Decomposition::PartOf(const Call& whole, size_t index, std::byte* staged,
                           Operands& operands) const noexcept {
  const Part& part = parts_[index];
  for (size_t i = 0; i < part.views.size(); ++i) {
    const View& view = part.views[i];
    TensorRef& tensor = operands[i];
    tensor = {
        {{view.dtype, view.shape, view.strides, view.offset}, view.access},
        staged};
    if (view.operand) {
      tensor.offset += whole.operands[*view.operand].offset;
      tensor.data = whole.operands[*view.operand].data;
    }
    if (tensor.data != nullptr) {
      tensor.data += view.offset * ElementBytes(view.dtype);
    }
  }
  return {whole.step, whole.stream, part.op, part.attributes,
          std::span(operands).first(part.views.size())};
}

Decomposition::View Decomposition::ViewOf(const Call& whole, size_t operand) {
  const TensorRef& tensor = whole.operands[operand];
  return {.operand = operand,
          .dtype = tensor.dtype,
          .shape = {tensor.shape.begin(), tensor.shape.end()},
          .strides = {tensor.strides.begin(), tensor.strides.end()},
          .access = tensor.present() ? Access::kRead : Access::kAbsent};
}

bool Decomposition::SuitsCudnn(const Call& whole, const View& view,
                               bool channels_last) {
  if (view.operand &&
      ExpectedAlignment(whole.operands[*view.operand]) != kBufferAlignment) {
    return false;
  }
  const Dims dense = DenseStrides(view.shape, channels_last);
  return SameElements({view.dtype, view.shape, view.strides},
                      {view.dtype, view.shape, dense});
}

Decomposition::View Decomposition::Stage(View like, int64_t count) {
  like.operand.reset();
  like.offset = staged_bytes_ / ElementBytes(like.dtype);
  staged_bytes_ +=
      RoundUp(count * ElementBytes(like.dtype), kWorkspaceAlignment);
  return like;
}

Decomposition::View Decomposition::StageDense(View like, bool channels_last) {
  like.strides = DenseStrides(like.shape, channels_last);
  const int64_t count = ElementCount(like.shape);
  return Stage(std::move(like), count);
}

// One copy for the full panels of all groups, and one for their last, narrower
// ones. The axes are the group, the panel, the output, the word and its parts.
Decomposition::View Decomposition::Unpack(const Call& whole) {
  const auto [outputs, depth, word] = *math::PanelsOf(whole);
  const int64_t groups = whole.op == Op::kConv ? whole.attributes->groups() : 1;
  const View packed = ViewOf(whole, kWeight);
  View unpacked = Stage(packed, groups * outputs * depth);
  const auto copy = [&](int64_t first, int64_t panels, int64_t width) {
    if (panels * width == 0) return;
    View from = packed;
    View to = unpacked;
    from.offset += first * depth;
    to.offset += first * depth;
    from.shape = to.shape = {groups, panels, width, depth / word, word};
    from.strides = {outputs * depth, width * depth, word, width * word, 1};
    to.strides = {outputs * depth, width * depth, depth, word, 1};
    Add(Op::kCopy, whole.attributes, {from, to});
  };
  const int64_t rest = outputs % kPanelWidth;
  copy(0, outputs / kPanelWidth, kPanelWidth);
  copy(outputs - rest, 1, rest);
  return unpacked;
}

void Decomposition::Add(Op op, const fb::Attributes* attributes,
                        std::vector<View> views) {
  views.back().access = Access::kWrite;
  parts_.push_back({op, attributes, std::move(views)});
}

}  // namespace memplan::cuda

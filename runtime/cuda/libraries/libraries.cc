#include "runtime/cuda/libraries/libraries.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "runtime/math/operands.h"

namespace memplan::cuda {
namespace {

bool MaySuitALibrary(const Call& call) {
  return (call.op == Op::kMatmul || call.op == Op::kConv ||
          call.op == Op::kAttention || call.op == Op::kAttentionBackward) &&
         std::ranges::none_of(call.operands, [](const TensorRef& tensor) {
           return tensor.present() && ElementCount(tensor.shape) == 0;
         });
}

// All that preparing a step may depend on.
using Key = std::vector<int64_t>;

Key KeyOf(const Call& call) {
  const fb::Attributes& a = *call.attributes;
  Key key = {static_cast<int64_t>(call.op),
             std::bit_cast<int64_t>(a.alpha()),
             std::bit_cast<int64_t>(a.beta()),
             std::bit_cast<int64_t>(a.soft_cap()),
             a.causal(),
             static_cast<int64_t>(a.guard()),
             a.groups(),
             a.transposed()};
  const auto append = [&](std::span<const int64_t> values) {
    key.push_back(std::ssize(values));
    key.insert(key.end(), values.begin(), values.end());
  };
  for (const auto* values :
       {a.strides(), a.dilations(), a.pads_before(), a.pads_after()}) {
    append(AsSpan(values));
  }
  for (const TensorRef& tensor : call.operands) {
    key.push_back(tensor.present());
    if (!tensor.present()) continue;
    key.push_back(static_cast<int64_t>(tensor.dtype));
    key.push_back(ExpectedAlignment(tensor));
    append(tensor.shape);
    for (size_t axis = 0; axis < tensor.rank(); ++axis) {
      key.push_back(math::StrideOf(tensor, axis));
    }
  }
  return key;
}

}  // namespace

Status Libraries::Prepare(const Call& call, const LibraryStep*& step) {
  step = nullptr;
  if (!MaySuitALibrary(call)) return {};
  Key key = KeyOf(call);
  auto found = steps_.find(key);
  if (found == steps_.end()) {
    std::unique_ptr<LibraryStep> made;
    MEMPLAN_TRY(
        call.op == Op::kMatmul ? PrepareMatmul(call, options_, cublas_lt_, made)
        : call.op == Op::kConv ? PrepareConv(call, options_, cudnn_, made)
                               : PrepareAttention(call, cudnn_, made));
    found = steps_.emplace(std::move(key), std::move(made)).first;
  }
  step = found->second.get();
  return {};
}

}  // namespace memplan::cuda

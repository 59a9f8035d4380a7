// Operators whose places are in a tensor.

#include <algorithm>
#include <utility>

#include "planner/build/pointwise.h"
#include "planner/import/tflite/rules.h"

namespace memplan::tflite {
namespace {

// Counts along `axis` of a tensor of that rank, and broadcasts along the rest.
Tensor CountAlong(OperatorCall& call, int64_t extent, size_t axis,
                  size_t rank) {
  Dims shape(rank, 1);
  shape[axis] = extent;
  return call.Folded([&] { return call.Iota(shape); });
}

void LowerGather(OperatorCall& call) {
  const auto& options = call.Options<wire::Gather>();
  const Tensor x = call.Arg(0);
  const Tensor indices = call.Arg(1);
  Require(x.rank() > 0);
  const size_t axis = WrapAxis(options.axis(), x.rank());
  int64_t batch_axes = options.batch_axes();
  if (batch_axes < 0) batch_axes += std::ssize(indices.shape);
  Require(batch_axes >= 0 &&
          static_cast<size_t>(batch_axes) <= std::min(axis, indices.rank()));
  if (ElementCount(indices.shape) == 1 && call.IsConstant(1)) {
    const int64_t index = call.Int(1);
    Require(index >= 0 && index < x.shape[axis]);
    return call.Give(Select(x, axis, index));
  }
  const auto between = [&](size_t first, size_t end) {
    return ElementCount(std::span(x.shape).subspan(first, end - first));
  };
  const int64_t batches = between(0, batch_axes);
  Require(batches > 0);
  const int64_t picks = ElementCount(indices.shape) / batches;
  const Dims shape = {batches, between(batch_axes, axis), picks,
                      between(axis + 1, x.rank())};
  const Tensor table = ViewAs(x, {shape[0], shape[1], x.shape[axis], shape[3]});
  call.Gather({Repeated(MoveToBack(table, {2}), 2, {picks}),
               {BroadcastTo(ViewAs(indices, {batches, 1, picks, 1}), shape)}},
              call.Result());
}

void LowerGatherNd(OperatorCall& call) {
  const Tensor x = call.Arg(0);
  const Tensor places = call.Arg(1);
  Require(places.rank() > 0 && places.shape.back() <= std::ssize(x.shape));
  std::vector<OptionalTensor> indices;
  for (int64_t i = 0; i < places.shape.back(); ++i) {
    indices.emplace_back(Select(places, places.rank() - 1, i));
  }
  call.Gather(Indexed(x, indices), call.Result());
}

void LowerEmbeddingLookup(OperatorCall& call) {
  const Tensor table = call.Arg(1);
  const Tensor y = call.Result();
  Require(table.rank() > 0);
  const Places rows = SlicesAt(table, 0, call.Arg(0));
  if (y.dtype == table.dtype) return call.Gather(rows, y);
  const Quantized scheme = call.QuantizedArg(1);
  if (scheme.per_axis()) {
    return call.Gather(SlicesAt(call.RealArg(1), 0, call.Arg(0)), y);
  }
  const Tensor picked = call.Temporary(table.dtype, y.shape);
  call.Gather(rows, picked);
  call.quantized().Dequantize(scheme.With(picked), y);
}

// The start moves so that the whole update lies within the result.
void LowerUpdateSlice(OperatorCall& call) {
  const Tensor y = call.Result();
  const Tensor update = call.Arg(1);
  const Tensor starts = ViewAs(call.Arg(2), {std::ssize(y.shape)});
  Require(update.rank() == y.rank() && update.dtype == y.dtype);
  Tensor target = Corner(y, update.shape);
  call.Copy(call.Arg(0), y);
  if (ElementCount(update.shape) == 0) return;
  const Dims known = call.IsConstant(2) ? call.Ints(2) : Dims();
  std::vector<Tensor> indices;
  for (size_t axis = 0; axis < y.rank(); ++axis) {
    const int64_t room = y.shape[axis] - update.shape[axis];
    if (room == 0) continue;
    if (!known.empty()) {
      target.offset +=
          std::clamp<int64_t>(known[axis], 0, room) * y.strides[axis];
      continue;
    }
    const Tensor count = CountAlong(call, update.shape[axis], axis, y.rank());
    const Tensor index = call.Temporary(DType::kI64, count.shape);
    const Pointwise start(
        Function::kClamp,
        {Select(starts, 0, static_cast<int64_t>(axis)), 0, room});
    (start + count).StoreExact(call, index);
    indices.push_back(BroadcastTo(index, update.shape));
    target.strides[axis] = 0;
    target.shape.push_back(y.shape[axis]);
    target.strides.push_back(y.strides[axis]);
  }
  if (indices.empty()) return call.Copy(update, target);
  call.Scatter(update, {target, indices});
}

}  // namespace

void AddIndexRules(Rules& rules) {
  rules.Add("GATHER", LowerGather);
  rules.Add("GATHER_ND", LowerGatherNd);
  rules.Add("EMBEDDING_LOOKUP", LowerEmbeddingLookup);
  rules.Add("DYNAMIC_UPDATE_SLICE", LowerUpdateSlice);
}

}  // namespace memplan::tflite

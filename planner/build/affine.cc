#include "planner/build/affine.h"

#include <utility>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "schema/limits.h"

namespace memplan {
namespace {

using BlockStep =
    llvm::function_ref<void(const Tensor& x, const QParams&, const Tensor& y)>;

// Gives the blocks along each of the first `axes` an axis of their own.
void ForEachBlockSize(const Tensor& x, const QParams& qparams, const Tensor& y,
                      size_t axes, BlockStep step) {
  if (axes == 0) return step(x, qparams, y);
  const size_t axis = axes - 1;
  const int64_t size = qparams.block[axis];
  const int64_t extent = x.shape[axis];
  Require(size > 0);
  if (size == 1 || size >= extent) {
    return ForEachBlockSize(x, qparams, y, axis, step);
  }
  const auto run = [&](int64_t first, int64_t count, int64_t length) {
    const auto split = [&](const Tensor& whole) {
      Dims shape = WithAxis(whole.shape, axis + 1, length);
      shape[axis] = count;
      return ViewAs(Slice(whole, axis, first * size, count * length), shape);
    };
    QParams part = qparams;
    for (Input* list : {&part.scale, &part.zero_point}) {
      Tensor* tensor = std::get_if<Tensor>(list);
      if (tensor == nullptr) continue;
      Require(tensor->rank() == x.rank() &&
              tensor->shape[axis] == DivideUp(extent, size));
      *tensor = Unsqueeze(Slice(*tensor, axis, first, count), axis + 1);
    }
    ForEachBlockSize(split(x), part, split(y), axis, step);
  };
  run(0, extent / size, size);
  if (extent % size != 0) run(extent / size, 1, extent % size);
}

void ForEachBlockSize(const Tensor& x, const QParams& qparams, const Tensor& y,
                      BlockStep step) {
  Require(x.shape == y.shape &&
          (qparams.block.empty() || qparams.block.size() == x.rank()));
  ForEachBlockSize(x, qparams, y, qparams.block.size(), step);
}

// Every `lanes`-th element of the last axis, from `lane` on.
Tensor LaneOf(const Tensor& x, int64_t lane, int64_t lanes) {
  return Slice(x, x.rank() - 1, lane, DivideUp(x.shape.back() - lane, lanes),
               lanes);
}

}  // namespace

Tensor ListAlong(const Tensor& list, size_t axis, size_t rank) {
  Dims line(rank, 1);
  Require(axis < rank);
  line[axis] = ElementCount(list.shape);
  return ViewAs(list, line);
}

void QuantizeAffine(Builder& build, const Tensor& x, const QParams& qparams,
                    const Tensor& y) {
  Require(IsNarrowInteger(y.dtype) || y.dtype == DType::kI32);
  const Bounds bounds = qparams.bounds.Within(y.dtype);
  // No f32 is INT32_MAX, and the next one up would not fit.
  const int32_t highest = std::min(bounds.highest, INT32_MAX - 127);
  ForEachBlockSize(
      x, qparams, y,
      [&](const Tensor& from, const QParams& a, const Tensor& to) {
        const Pointwise rounded(Function::kQuantize, {from, AsFormula(a.scale),
                                                      AsFormula(a.zero_point)});
        Pointwise(Function::kClamp, {rounded, bounds.lowest, highest})
            .StoreTruncated(build, to);
      });
}

void DequantizeAffine(Builder& build, const Tensor& x, const QParams& qparams,
                      const Tensor& y) {
  Require(!IsFloat(x.dtype));
  const Bounds bounds = qparams.bounds.Within(x.dtype);
  ForEachBlockSize(
      x, qparams, y,
      [&](const Tensor& from, const QParams& a, const Tensor& to) {
        Attributes attributes{.function = Function::kDequantize};
        attributes.lowest = bounds.lowest;
        attributes.highest = bounds.highest;
        std::vector<Operand> operands = {Read(from)};
        for (const auto& [slot, argument] :
             {std::pair(1, &a.scale), std::pair(2, &a.zero_point)}) {
          if (const Scalar* number = std::get_if<Scalar>(argument)) {
            attributes.literals.emplace_back(number->integer, number->real,
                                             slot);
          } else {
            operands.push_back(
                Read(BroadcastTo(std::get<Tensor>(*argument), to.shape)));
          }
        }
        operands.push_back(Write(to));
        build.Emit(Op::kElementwise, std::move(attributes),
                   std::move(operands));
      });
}

void ChooseQParams(Builder& build, const Tensor& x, const Dims& axes,
                   const DynamicRange& range, const Tensor& scale,
                   const Tensor& zero_point) {
  using enum Function;
  const auto extreme = [&](Reduction reduction, Function with_zero) {
    const Tensor found = build.Temporary(DType::kF32, scale.shape);
    build.Reduce(reduction, x, axes, found);
    return Pointwise(with_zero, {found, 0});
  };
  const Pointwise low = extreme(Reduction::kMin, kMinimum);
  const Pointwise high = extreme(Reduction::kMax, kMaximum);
  const auto [lowest, highest] = range.bounds;
  const double steps = static_cast<double>(highest) - lowest;
  const Pointwise step =
      range.middle ? Pointwise(kMaximum, {0 - low, high}) / (steps / 2)
                   : (high - low) / steps;
  const Tensor single = build.Temporary(DType::kF32, scale.shape);
  (range.least_scale > 0 ? Pointwise(kMaximum, {step, range.least_scale})
                         : Choose(0 < step, step, 1))
      .Store(build, single);
  build.Copy(single, scale);
  if (range.middle) return build.Fill(zero_point, *range.middle);
  Pointwise(kClamp,
            {lowest - Pointwise(kRound, {low / single}), lowest, highest})
      .StoreTruncated(build, ViewAs(zero_point, scale.shape));
}

void UnpackBits(Builder& build, const Tensor& bytes, int bits,
                const Tensor& y) {
  const int lanes = 8 / bits;
  Require(y.rank() > 0 && bytes.rank() == y.rank() &&
          bytes.shape.back() >= DivideUp(y.shape.back(), lanes));
  const int sign = y.dtype == DType::kI8 ? 1 << (bits - 1) : 0;
  for (int lane = 0; lane < std::min<int64_t>(lanes, y.shape.back()); ++lane) {
    const Tensor part = LaneOf(y, lane, lanes);
    const Tensor from = Slice(bytes, y.rank() - 1, 0, part.shape.back());
    const Pointwise shifted(Function::kShiftRight, {from, lane * bits});
    const Pointwise value(Function::kBitwiseAnd,
                          {shifted + sign, (1 << bits) - 1});
    (value - sign).StoreExact(build, part);
  }
}

void PackBits(Builder& build, const Tensor& x, int bits, const Tensor& bytes) {
  const int lanes = 8 / bits;
  Pointwise sum = 0;
  for (int lane = 0; lane < lanes; ++lane) {
    const Pointwise value(Function::kBitwiseAnd,
                          {LaneOf(x, lane, lanes), (1 << bits) - 1});
    sum = sum + value * (1 << (lane * bits));
  }
  sum.StoreExact(build, bytes);
}

}  // namespace memplan

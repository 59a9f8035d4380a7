// The builder's reductions and normalisations.

#include <cmath>

#include "planner/build/builder.h"

namespace memplan {
namespace {

Tensor AxisLast(const Tensor& x, size_t axis) {
  return MoveToBack(x, {static_cast<int64_t>(axis)});
}

Operand NormParameter(const OptionalTensor& parameter, const Tensor& x) {
  return parameter ? Read(BroadcastTo(*parameter, x.shape)) : Operand();
}

Operand RowStatistic(const OptionalTensor& statistic, const Tensor& x,
                     size_t axes, Access access) {
  Require(axes <= x.rank());
  if (!statistic) return {};
  return {ViewAs(*statistic, llvm::ArrayRef<int64_t>(x.shape).drop_back(axes)),
          access};
}

}  // namespace

void Builder::Reduce(Reduction reduction, const Tensor& x,
                     llvm::ArrayRef<int64_t> axes, const Tensor& y,
                     double correction) {
  const Tensor moved = MoveToBack(x, axes);
  const auto kept = llvm::ArrayRef<int64_t>(moved.shape).drop_back(axes.size());
  Emit(Op::kReduce,
       {.reduction = reduction,
        .axes = static_cast<uint8_t>(axes.size()),
        .correction = correction},
       {Read(moved), Write(ViewAs(y, kept))});
}

void Builder::LogSumExp(const Tensor& x, const Dims& axes, const Tensor& y) {
  Require(IsFloat(y.dtype));
  if (ElementCount(x.shape) == 0) return Fill(y, -HUGE_VAL);
  // Until the last step the result holds the maximum, or 0 if that is infinite:
  // subtracting it would turn infinite elements into NaN.
  const Tensor shift = ViewAs(y, ReducedShape(x.shape, axes));
  Reduce(Reduction::kMax, x, axes, shift);
  const Tensor sum = Apply(Function::kIsInf, {shift}, AccumulatorType(y.dtype));
  Map(Function::kWhere, {sum, 0, shift}, shift);
  const Tensor terms = Apply(Function::kSub, {x, shift}, sum.dtype);
  Map(Function::kExp, {terms}, terms);
  Reduce(Reduction::kSum, terms, axes, sum);
  Map(Function::kLog, {sum}, sum);
  Map(Function::kAdd, {sum, shift}, shift);
}

void Builder::Scan(Reduction reduction, const Tensor& x, size_t axis,
                   const Tensor& y) {
  Emit(Op::kScan, {.reduction = reduction},
       {Read(AxisLast(x, axis)), Write(AxisLast(y, axis))});
}

void Builder::TopK(const Tensor& x, size_t axis, bool largest,
                   const Tensor& values, const Tensor& indices) {
  Emit(Op::kTopK, {.reduction = largest ? Reduction::kMax : Reduction::kMin},
       {Read(AxisLast(x, axis)), Write(AxisLast(values, axis)),
        Write(AxisLast(indices, axis))});
}

void Builder::Softmax(const Tensor& x, size_t axis, const Tensor& y,
                      SoftmaxOptions options) {
  Emit(Op::kSoftmax, {.log = options.log, .safe = options.safe},
       {Read(AxisLast(x, axis)), Write(AxisLast(y, axis))});
}

void Builder::SoftmaxBackward(const Tensor& g, const Tensor& y, size_t axis,
                              const Tensor& dx, SoftmaxOptions options) {
  Emit(Op::kSoftmaxBackward, {.log = options.log},
       {Read(AxisLast(g, axis)), Read(AxisLast(y, axis)),
        Write(AxisLast(dx, axis))});
}

void Builder::Norm(const Tensor& x, const Tensor& y,
                   const NormOptions& options) {
  Emit(Op::kNorm,
       {.axes = static_cast<uint8_t>(options.axes),
        .centered = options.centered,
        .epsilon = options.epsilon},
       {Read(x), NormParameter(options.weight, x),
        NormParameter(options.bias, x), Write(y),
        RowStatistic(options.mean, x, options.axes, Access::kWrite),
        RowStatistic(options.rstd, x, options.axes, Access::kWrite)});
}

void Builder::NormBackward(const Tensor& g, const Tensor& x, const Tensor& dx,
                           const NormOptions& options) {
  Emit(Op::kNormBackward,
       {.axes = static_cast<uint8_t>(options.axes),
        .centered = options.centered,
        .epsilon = options.epsilon},
       {Read(g), Read(x), NormParameter(options.weight, x),
        RowStatistic(options.mean, x, options.axes, Access::kRead),
        RowStatistic(options.rstd, x, options.axes, Access::kRead), Write(dx)});
}

void Builder::GroupNorm(const Tensor& x, int64_t groups, const Tensor& y,
                        NormOptions options) {
  const Tensor split = SplitChannels(x, groups);
  for (OptionalTensor* parameter : {&options.weight, &options.bias}) {
    if (!*parameter) continue;
    Dims shape(x.rank(), 1);
    shape[0] = groups;
    shape[1] = ElementCount((*parameter)->shape) / groups;
    *parameter = ViewAs(**parameter, shape);
  }
  options.axes = x.rank() - 1;
  options.centered = true;
  Norm(split, ViewAs(y, split.shape), options);
}

void Builder::BatchNorm(const Tensor& x, const Tensor& y,
                        const BatchNormOptions& options) {
  Require(x.rank() >= 2);
  const Access access = options.training ? Access::kUpdate : Access::kRead;
  const auto statistic = [&](const OptionalTensor& result) {
    return result ? Write(ViewAs(*result, {x.shape[1]})) : Operand();
  };
  Emit(Op::kBatchNorm,
       {.epsilon = options.epsilon,
        .training = options.training,
        .momentum = options.momentum},
       {Read(x), Optional(options.weight), Optional(options.bias),
        Optional(options.running_mean, access),
        Optional(options.running_variance, access), Write(y),
        statistic(options.mean), statistic(options.rstd)});
}

}  // namespace memplan

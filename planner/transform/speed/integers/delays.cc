// Steps that can come before the dequantising that they follow.
#include <utility>

#include "planner/transform/speed/integers/operators.h"

namespace memplan::speed {
namespace {

QParams QParamsOf(const Quantized& x) {
  return {Scalar(static_cast<double>(x.scale())), Scalar(x.zero_point())};
}

// Runs the node from `x` in place of its first operand, into a new tensor.
Tensor RunOn(Builder& build, const Node& node, size_t result, const Tensor& x) {
  std::vector<Operand> operands = node.operands;
  operands.front().tensor = x;
  const Tensor y = build.Temporary(x.dtype, node.tensor(result).shape);
  operands[result].tensor = y;
  build.Emit(node.op, node.attributes, std::move(operands));
  return y;
}

// An embedding may have a scale for each row, which is gathered with it.
void GatherIntegers(const Trace& trace, Builder& build, const Node& gather,
                    Dequantized table) {
  const size_t result = gather.operands.size() - 1;
  const Tensor& y = gather.tensor(result);
  for (Input* list : {&table.qparams.scale, &table.qparams.zero_point}) {
    Tensor* tensor = std::get_if<Tensor>(list);
    if (tensor == nullptr) continue;
    if (VaryingAxes(*tensor).empty()) {
      *tensor = ViewAs(Compact(*tensor), {});
    } else {
      Require(trace.IsConstant(table.values));
      *tensor = RunOn(build, gather, result, *tensor);
    }
  }
  DequantizeAffine(build, RunOn(build, gather, result, table.values),
                   table.qparams, y);
}

// Over the last `axes` axes.
void MeanOfIntegers(Builder& build, const Quantized& x, size_t axes,
                    const Tensor& y) {
  const Tensor& values = x.values;
  const int64_t count = ElementCount(values.shape) / ElementCount(y.shape);
  Require(count <= int64_t{1} << (31 - 8 * ElementBytes(values.dtype)));
  const Tensor sums = build.Temporary(DType::kI32, y.shape);
  build.Reduce(Reduction::kSum, values,
               AxesFrom(values.rank() - axes, values.rank()), sums);
  DequantizeAffine(build, sums,
                   {Scalar(x.scale() / static_cast<double>(count)),
                    Scalar(count * x.zero_point())},
                   y);
}

}  // namespace

void DequantizeLater(Trace& trace, uint32_t at, Builder& build) {
  const Node& node = trace.node(at);
  const Attributes& attributes = node.attributes;
  const Dequantized x = Must(trace.Source(node.tensor(0), at));
  if (node.op == Op::kGather) return GatherIntegers(trace, build, node, x);
  const Tensor& y = node.tensor(1);
  Require(IsFloat(y.dtype));
  const bool pools = node.op == Op::kPool;
  if (pools ? attributes.pooling == Pooling::kMax
            : attributes.reduction == Reduction::kMax) {
    const QParams qparams = QParamsOf(trace.Known(x));
    return DequantizeAffine(build, RunOn(build, node, 1, x.values), qparams, y);
  }
  Require(pools ? attributes.pooling == Pooling::kAdaptiveAverage &&
                      ElementCount(y.shape) == y.shape[0] * y.shape[1]
                : attributes.reduction == Reduction::kMean);
  MeanOfIntegers(build, trace.Known(x), pools ? y.rank() - 2 : attributes.axes,
                 y);
}

}  // namespace memplan::speed

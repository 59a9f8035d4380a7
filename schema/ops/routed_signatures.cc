// The checks of products whose rows each choose a matrix.
#include "schema/ops/checks.h"

namespace memplan {
namespace {

using namespace checks;

// rows[T,S,K] matrices[E,K,N] choices[T,S] results[T,S,N]
OpFault CheckRouted(const OperandLayout& rows, const OperandLayout& matrices,
                    const OperandLayout& choices,
                    const OperandLayout& results) {
  if (!IsFloat(rows.dtype) || !IsFloat(matrices.dtype) ||
      !IsFloat(results.dtype) || choices.dtype != DType::kI64) {
    return kTypes;
  }
  if (choices.rank() != 2 || matrices.rank() != 3) return kShapes;
  const Shape c = choices.shape;
  if (!HasShape(rows, {c[0], c[1], matrices.shape[1]}) ||
      !HasShape(results, {c[0], c[1], matrices.shape[2]})) {
    return kShapes;
  }
  return {};
}

}  // namespace

OpFault RoutedMatmulOp::Check(const fb::Attributes& /*attributes*/,
                              Operands o) {
  if (const OpFault fault = CheckRouted(o[kX], o[kW], o[kChoices], o[kY]))
    return fault;
  if (o[kW].dtype != o[kX].dtype || !AllOfType(o.subspan(kBias, 1), IsFloat))
    return kTypes;
  return HasShape(o[kBias], {o[kW].shape[0], o[kW].shape[2]}) ? OpFault()
                                                              : kShapes;
}

OpFault RoutedMatmulBackwardOp::Check(const fb::Attributes& /*attributes*/,
                                      Operands o) {
  if (o[kG].dtype != o[kX].dtype) return kTypes;
  return CheckRouted(o[kX], o[kDw], o[kChoices], o[kG]);
}

}  // namespace memplan

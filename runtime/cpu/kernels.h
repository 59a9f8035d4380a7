// One function for each primitive of schema/primitives.h. Each requires a call
// that has passed SignatureFault and has something to write.
#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/core/backend.h"
#include "runtime/cpu/context.h"

namespace memplan::cpu {

Status Copy(const Call& call, Context& context);
Status Fill(const Call& call, Context& context);
Status Elementwise(const Call& call, Context& context);
Status Reduce(const Call& call, Context& context);
Status Scan(const Call& call, Context& context);
Status Softmax(const Call& call, Context& context);
Status Norm(const Call& call, Context& context);
Status BatchNorm(const Call& call, Context& context);
Status Pool(const Call& call, Context& context);
Status Gather(const Call& call, Context& context);
Status Scatter(const Call& call, Context& context);

// These work in tiles, and need so many bytes of workspace for each thread.
Status Matmul(const Call& call, Context& context);
int64_t MatmulScratchBytes(const Call& call);
Status Conv(const Call& call, Context& context);
int64_t ConvScratchBytes(const Call& call);
Status Attention(const Call& call, Context& context);
int64_t AttentionScratchBytes(const Call& call);

// Calls `visit` with a zero of the type that holds `dtype`'s values.
template <typename Visitor>
auto VisitWidened(DType dtype, const Visitor& visit) {
  if (!IsFloat(dtype)) return visit(int64_t{});
  return dtype == DType::kF64 ? visit(double{}) : visit(float{});
}

// Calls `visit` with a double if any operand is one, else with a float.
template <typename Visitor>
auto VisitPrecision(const Call& call, const Visitor& visit) {
  const bool wide = std::ranges::any_of(call.operands, [](const TensorRef& x) {
    return x.present() && x.dtype == DType::kF64;
  });
  return wide ? visit(double{}) : visit(float{});
}

}  // namespace memplan::cpu

// kConv: the choice among its methods.

#include "runtime/cpu/conv/direct.h"
#include "runtime/cpu/conv/planar.h"
#include "runtime/cpu/conv/winograd.h"
#include "runtime/cpu/kernels.h"

namespace memplan::cpu {
namespace {

bool IsPlanar(const Call& call) {
  return IsDepthwise(call) && StrideOf(call.operands[ConvOp::kX], 1) != 1;
}

// Calls `visit` with the method for a call that is not planar.
template <typename T, typename Visitor>
auto VisitMethod(const Call& call, const Visitor& visit) {
  const DirectConv<T> direct(call);
  if constexpr (std::is_same_v<T, float>) {
    if (WinogradConv::Suits(call, direct))
      return visit(WinogradConv(call, direct));
  }
  return visit(direct);
}

}  // namespace

int64_t ConvScratchBytes(const Call& call) {
  return VisitPrecision(call, [&]<typename T>(T /*zero*/) {
    return TileWorker<T>::Bytes(
        IsPlanar(call) ? PlanarScratch<T>(call)
                       : VisitMethod<T>(call, [](const auto& method) {
                           return method.Scratch();
                         }));
  });
}

Status Conv(const Call& call, Context& context) {
  VisitPrecision(call, [&]<typename T>(T /*zero*/) {
    if (IsPlanar(call)) return ConvolvePlanes<T>(call, context);
    VisitMethod<T>(call,
                   [&](const auto& method) { method.ConvolveAll(context); });
  });
  return {};
}

}  // namespace memplan::cpu

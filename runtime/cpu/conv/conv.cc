// kConv: the choice among its methods.

#include "runtime/cpu/conv/direct.h"
#include "runtime/cpu/conv/winograd.h"
#include "runtime/cpu/kernels.h"

namespace memplan::cpu {
namespace {

// Calls `visit` with the method that suits the call.
template <typename Visitor>
auto VisitMethod(const Call& call, const Visitor& visit) {
  if (math::HasDoubles(call)) return visit(DirectConv<double>(call), double{});
  const DirectConv<float> direct(call);
  return WinogradConv::Suits(call, direct)
             ? visit(WinogradConv(call, direct), float{})
             : visit(direct, float{});
}

}  // namespace

int64_t ConvScratchBytes(const Call& call) {
  return VisitMethod(call, []<typename T>(const auto& method, T /*zero*/) {
    return TileWorker<T>::Bytes(method.Scratch());
  });
}

Status Conv(const Call& call, Context& context) {
  VisitMethod(call, [&](const auto& method, auto /*zero*/) {
    method.ConvolveAll(context);
  });
  return {};
}

}  // namespace memplan::cpu

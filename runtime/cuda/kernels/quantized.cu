// kRescale and kLookup, a thread for each result; and kIntegerSoftmax, a thread
// for each row.

#include <cstring>

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/math/operands.h"
#include "runtime/math/quantized.h"

namespace memplan::cuda {
namespace {

enum : int { kResult, kFirst, kSecond };

math::QuantizedLine LineOf(const TensorRef& tensor) {
  return {tensor.dtype, tensor.data,
          tensor.rank() > 0 ? math::StrideOf(tensor, tensor.rank() - 1) : 0};
}

struct RescaleArguments {
  Packs<3> places;
  math::QuantizedLine operands[3];
  math::Rescaling rescale;
};

__global__ void __launch_bounds__(kBlockThreads)
    RescaleKernel(const RescaleArguments a) {
  ForEachIndex(a.places.count(), [&](int64_t index) {
    const math::Offsets<3> at = a.places.At(index).offsets;
    const auto input = [&](int i) {
      return math::LoadQuantized(a.operands[i].dtype, a.operands[i].data,
                                 at[i]);
    };
    math::StoreQuantized(a.operands[kResult].dtype, a.operands[kResult].data,
                         at[kResult], a.rescale(input(kFirst), input(kSecond)));
  });
}

struct TableArguments {
  TableArguments(const Call& call, const math::IndexSpace<2>& space)
      : places(space, 1),
        x(LineOf(call.operands[CopyOp::kX])),
        y(LineOf(call.operands[CopyOp::kY])),
        width(static_cast<int>(ElementBytes(y.dtype))) {
    const auto given = AsSpan(call.attributes->entries());
    std::memcpy(entries, given.data(), given.size_bytes());
  }

  Packs<2> places;
  math::QuantizedLine x;
  math::QuantizedLine y;
  // Of y's elements.
  int width;
  // Of a softmax's rows.
  int64_t length = 1;
  uint32_t entries[kTableEntries] = {};
};

__global__ void __launch_bounds__(kBlockThreads)
    LookupKernel(const TableArguments a) {
  ForEachIndex(a.places.count(), [&](int64_t index) {
    const math::Offsets<2> at = a.places.At(index).offsets;
    const int byte =
        static_cast<const uint8_t*>(a.x.data)[at[kFirst]] * a.width;
    // Only the result's width matters.
    const DType as = a.width == 1   ? DType::kU8
                     : a.width == 2 ? DType::kI16
                                    : DType::kI32;
    math::StoreQuantized(
        as, a.y.data, at[kResult],
        static_cast<int32_t>(a.entries[byte / 4] >> (byte % 4 * 8)));
  });
}

__global__ void __launch_bounds__(kBlockThreads)
    IntegerSoftmaxKernel(const TableArguments a) {
  ForEachIndex(a.places.count(), [&](int64_t index) {
    const math::Offsets<2> at = a.places.At(index).offsets;
    math::IntegerSoftmax(
        a.entries, a.length,
        {a.x.dtype, static_cast<char*>(a.x.data) + at[kFirst], a.x.step},
        {a.y.dtype, static_cast<char*>(a.y.data) + at[kResult] * a.width,
         a.y.step});
  });
}

}  // namespace

Status Rescale(const Call& call, const Context& context) noexcept {
  const TensorRef& y = call.operands.back();
  const TensorRef& first = call.operands.front();
  const TensorRef& second = call.operands[call.operands.size() - 2];
  const RescaleArguments a{
      {math::MemoryOrderSpace<3>({&y, &first, &second}), 1},
      {LineOf(y), LineOf(first), LineOf(second)},
      {*call.attributes, y.dtype}};
  return LaunchThreads(RescaleKernel, a.places.count(), context, a);
}

Status Lookup(const Call& call, const Context& context) noexcept {
  const TableArguments a(
      call, math::MemoryOrderSpace<2>(
                {&call.operands[LookupOp::kY], &call.operands[LookupOp::kX]}));
  return LaunchThreads(LookupKernel, a.places.count(), context, a);
}

Status IntegerSoftmax(const Call& call, const Context& context) noexcept {
  const TensorRef& x = call.operands[IntegerSoftmaxOp::kX];
  const TensorRef& y = call.operands[IntegerSoftmaxOp::kY];
  TableArguments a(call, math::SpaceOf<2>({&y, &x}, 0, x.rank() - 1));
  a.length = x.shape.back();
  return LaunchThreads(IntegerSoftmaxKernel, a.places.count(), context, a);
}

}  // namespace memplan::cuda

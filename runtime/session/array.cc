#include "runtime/session/array.h"

#include <cassert>
#include <cstring>

#include "runtime/math/element.h"

namespace memplan {
namespace {

template <typename To, typename From>
Array CastElements(const Array& array, DType dtype) {
  const std::vector<From> from = ElementsAs<From>(array);
  std::vector<To> to(from.size());
  std::ranges::transform(from, to.begin(), math::Cast<To, From>);
  return ArrayOf(dtype, array.shape, to);
}

}  // namespace

Array PackArray(const Layout& layout, const std::byte* data) {
  Array array{layout.dtype, {layout.shape.begin(), layout.shape.end()}, {}};
  array.bytes.reserve(ElementCount(layout.shape) * ElementBytes(layout.dtype));
  ForEachByteRun(layout, [&](int64_t offset, int64_t size_bytes) {
    array.bytes.insert(array.bytes.end(), data + offset,
                       data + offset + size_bytes);
  });
  return array;
}

void UnpackArray(const Array& array, const Layout& layout, std::byte* data) {
  assert(array.dtype == layout.dtype &&
         std::ranges::equal(array.shape, layout.shape));
  const std::byte* next = array.bytes.data();
  ForEachByteRun(layout, [&](int64_t offset, int64_t size_bytes) {
    std::memcpy(data + offset, next, size_bytes);
    next += size_bytes;
  });
}

Array RoundToBF16(const Array& array) {
  return CastElements<math::BFloat16, float>(array, DType::kBF16);
}

Array WidenBF16(const Array& array) {
  return CastElements<float, math::BFloat16>(array, DType::kF32);
}

}  // namespace memplan

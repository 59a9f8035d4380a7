#include "runtime/session/array.h"

#include <cassert>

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

void PackBytes(const Layout& layout, const std::byte* data, std::byte* packed) {
  ForEachByteRun(layout, [&](int64_t offset, int64_t size_bytes) {
    packed = std::copy_n(data + offset, size_bytes, packed);
  });
}

void UnpackBytes(const std::byte* packed, const Layout& layout,
                 std::byte* data) {
  ForEachByteRun(layout, [&](int64_t offset, int64_t size_bytes) {
    std::copy_n(packed, size_bytes, data + offset);
    packed += size_bytes;
  });
}

Array PackArray(const Layout& layout, const std::byte* data) {
  Array array{layout.dtype, {layout.shape.begin(), layout.shape.end()}, {}};
  array.bytes.resize(ElementCount(layout.shape) * ElementBytes(layout.dtype));
  PackBytes(layout, data, array.bytes.data());
  return array;
}

void UnpackArray(const Array& array, const Layout& layout, std::byte* data) {
  assert(array.dtype == layout.dtype &&
         std::ranges::equal(array.shape, layout.shape));
  UnpackBytes(array.bytes.data(), layout, data);
}

Array RoundToBF16(const Array& array) {
  return CastElements<math::BFloat16, float>(array, DType::kBF16);
}

Array WidenBF16(const Array& array) {
  return CastElements<float, math::BFloat16>(array, DType::kF32);
}

}  // namespace memplan

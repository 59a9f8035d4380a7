// Tensors in the host's memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "schema/layout.h"

namespace memplan {

// Little-endian, and in C order.
struct Array {
  std::string_view text() const {
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }
  bool operator==(const Array&) const = default;

  DType dtype = DType::kF32;
  std::vector<int64_t> shape;
  std::vector<std::byte> bytes;
};

// Copies `values`, a contiguous range that holds the elements' bytes.
template <typename Range>
Array ArrayOf(DType dtype, std::vector<int64_t> shape, const Range& values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {dtype, std::move(shape), {bytes.begin(), bytes.end()}};
}

// The elements, which are stored as `Stored`, converted to `Wanted`.
template <typename Wanted, typename Stored = Wanted>
std::vector<Wanted> ElementsAs(const Array& array) {
  std::vector<Stored> values(array.bytes.size() / sizeof(Stored));
  std::ranges::copy(array.bytes,
                    std::as_writable_bytes(std::span(values)).begin());
  return {values.begin(), values.end()};
}

// Copy between an array and a strided view of its type and shape. `data` is the
// address of element [0, .., 0]; the layout's offset is ignored.
Array PackArray(const Layout& layout, const std::byte* data);
void UnpackArray(const Array& array, const Layout& layout, std::byte* data);
// The same for the bytes of such an array.
void PackBytes(const Layout& layout, const std::byte* data, std::byte* packed);
void UnpackBytes(const std::byte* packed, const Layout& layout,
                 std::byte* data);

// Between f32 and bf16. Ties round to even.
Array RoundToBF16(const Array& array);
Array WidenBF16(const Array& array);

}  // namespace memplan

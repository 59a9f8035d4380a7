#include "runtime/reference/elements.h"

#include <cmath>

#include "runtime/math/attributes.h"
#include "runtime/math/function.h"

namespace memplan::reference {
namespace {

// Offsets are summed modulo the size of a pointer, which on a 32-bit core is
// cheap, and is exact because the sum lies within a buffer.
size_t OffsetOf(const TensorRef& tensor, const Place& place) {
  size_t offset = 0;
  for (size_t axis = 0; axis < tensor.rank(); ++axis) {
    offset += static_cast<size_t>(place[axis]) *
              static_cast<size_t>(tensor.strides[axis]);
  }
  return offset;
}

template <typename T>
T LoadAt(const TensorRef& tensor, size_t offset) {
  const auto width = static_cast<ptrdiff_t>(ElementBytes(tensor.dtype));
  return LoadElement<T>(tensor.dtype,
                        tensor.data + static_cast<ptrdiff_t>(offset) * width);
}

// The offsets along a line. A panel's word holds at most two elements, so even
// in a packed weight two steps alternate.
class Cursor {
 public:
  [[gnu::noinline]] Cursor(const Line& line, int64_t count) {
    const size_t first = OffsetOf(line.tensor, line.first);
    size_t offsets[3];
    for (size_t i = 0; i < 3; ++i) {
      offsets[i] =
          first + i * static_cast<size_t>(line.tensor.strides[line.axis]);
      if (line.panels && static_cast<int64_t>(i) < count) {
        offsets[i] = static_cast<size_t>(
            line.panels->PackedOffset(static_cast<int64_t>(offsets[i])));
      }
    }
    offset_ = offsets[0];
    step_ = offsets[1] - offsets[0];
    two_steps_ = offsets[2] - offsets[0];
  }

  [[gnu::always_inline]] size_t Next() {
    const size_t offset = offset_;
    offset_ += step_;
    step_ = two_steps_ - step_;
    return offset;
  }

 private:
  size_t offset_;
  size_t step_;
  size_t two_steps_;
};

template <typename T, typename Loader>
T SumProducts(const Line& a, const Line& b, int64_t count, const Loader& load) {
  Cursor in_a(a, count);
  Cursor in_b(b, count);
  T sum = 0;
  for (; count > 0; --count) {
    sum = math::Add(sum, math::Mul(load(a.tensor, in_a.Next()),
                                   load(b.tensor, in_b.Next())));
  }
  return sum;
}

}  // namespace

Walk::Walk(Place& place, std::span<const int64_t> shape, Axes axes)
    : place_(place), shape_(shape), axes_(axes) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if ((axes >> axis & 1) == 0) continue;
    place[axis] = 0;
    if (shape[axis] == 0) done_ = true;
  }
}

void Walk::operator++() {
  ++index_;
  for (size_t axis = shape_.size(); axis-- > 0;) {
    if ((axes_ >> axis & 1) == 0) continue;
    if (++place_[axis] < shape_[axis]) return;
    place_[axis] = 0;
  }
  done_ = true;
}

std::byte* Address(const TensorRef& tensor, const Place& place) {
  return tensor.data + static_cast<ptrdiff_t>(OffsetOf(tensor, place)) *
                           ElementBytes(tensor.dtype);
}

template <typename T>
[[gnu::noinline]] T LoadElement(DType dtype, const std::byte* element) {
  return math::Load<T>(dtype, element, 0);
}

template <typename T>
[[gnu::noinline]] void StoreElement(DType dtype, std::byte* element, T value) {
  // A 32-bit core makes a wider integer of a float in software.
  if constexpr (std::is_same_v<T, float>) {
    if (IsNarrowInteger(dtype) && std::fabs(value) < 0x1p31F) {
      return StoreElement<int64_t>(dtype, element, static_cast<int32_t>(value));
    }
  }
  math::Store(dtype, element, 0, value);
}

template <typename T>
T Get(const TensorRef& tensor, const Place& place, T fallback) {
  return tensor.present() ? LoadAt<T>(tensor, OffsetOf(tensor, place))
                          : fallback;
}

template <typename T>
void Set(const TensorRef& tensor, const Place& place, T value) {
  if (tensor.present())
    StoreElement(tensor.dtype, Address(tensor, place), value);
}

const math::WindowAxis& WindowAlong(const math::Windows& windows,
                                    const TensorRef& image, size_t axis) {
  return windows[math::kSpatialAxes + axis - image.rank()];
}

bool FindInput(const Call& call, const math::Windows& windows, const Place& tap,
               const Place& output, Place& input) {
  const TensorRef& x = call.operands[ConvOp::kX];
  for (size_t axis = 2; axis < x.rank(); ++axis) {
    const math::TapPairs pairs =
        WindowAlong(windows, x, axis)
            .Pairs(tap[axis], {output[axis], output[axis] + 1},
                   call.attributes->transposed());
    if (pairs.count == 0) return false;
    input[axis] = pairs.input;
  }
  return true;
}

float AddendAt(const Call& product, const Place& place) {
  const TensorRef* addend = math::AddendOf(product);
  // Adding a negative zero changes nothing, not even a zero's sign.
  return addend != nullptr ? Get<float>(*addend, place) : -0.0F;
}

template <typename T>
T Dot(const Line& a, const Line& b, int64_t count) {
  // Where models spend their time.
  if constexpr (std::is_same_v<T, float>) {
    if (a.tensor.dtype == DType::kF32) {
      return SumProducts<T>(a, b, count, [](const TensorRef& x, size_t offset) {
        return reinterpret_cast<const T*>(
            x.data)[static_cast<ptrdiff_t>(offset)];
      });
    }
  }
  return SumProducts<T>(a, b, count, LoadAt<T>);
}

template float LoadElement(DType, const std::byte*);
template double LoadElement(DType, const std::byte*);
template int64_t LoadElement(DType, const std::byte*);
template void StoreElement(DType, std::byte*, float);
template void StoreElement(DType, std::byte*, double);
template void StoreElement(DType, std::byte*, int64_t);
template float Get(const TensorRef&, const Place&, float);
template double Get(const TensorRef&, const Place&, double);
template int64_t Get(const TensorRef&, const Place&, int64_t);
template void Set(const TensorRef&, const Place&, float);
template void Set(const TensorRef&, const Place&, double);
template void Set(const TensorRef&, const Place&, int64_t);
template float Dot(const Line&, const Line&, int64_t);
template double Dot(const Line&, const Line&, int64_t);
template int64_t Dot(const Line&, const Line&, int64_t);

}  // namespace memplan::reference

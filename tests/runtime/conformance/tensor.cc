#include "tests/runtime/conformance/tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace memplan::conformance {
namespace {

template <typename T>
Exact ReadAs(const uint8_t* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <typename T>
void WriteAs(uint8_t* address, T value) {
  std::memcpy(address, &value, sizeof(T));
}

// A 16-bit float with so many bits of fraction.
struct Format {
  int fraction;

  int unit() const { return 1 << fraction; }
  int top_exponent() const { return (1 << (15 - fraction)) - 1; }
  int bias() const { return top_exponent() / 2; }

  double Decode(int bits) const {
    const int exponent = (bits & 0x7fff) >> fraction;
    const int digits = bits % unit();
    double size = std::ldexp(exponent == 0 ? digits : digits + unit(),
                             std::max(exponent, 1) - bias() - fraction);
    if (exponent == top_exponent()) size = digits == 0 ? kInf : kNan;
    return bits >= 0x8000 ? -size : size;
  }

  uint16_t Encode(double value) const {
    int bits = top_exponent() * unit() + (std::isnan(value) ? 1 : 0);
    if (std::isfinite(value)) {
      const int exponent =
          value == 0 ? 1 : std::max(std::ilogb(value) + bias(), 1);
      const double digits =
          std::ldexp(std::abs(value), fraction + bias() - exponent);
      bits = (exponent - 1) * unit() + static_cast<int>(digits);
    }
    return std::signbit(value) ? bits + 0x8000 : bits;
  }
};

Format FormatOf(DType dtype) { return {dtype == DType::kF16 ? 10 : 7}; }

double Tolerance(DType dtype) {
  switch (dtype) {
    case DType::kBF16:
      return 0x1p-8;
    case DType::kF16:
      return 0x1p-11;
    case DType::kF32:
      return 2e-6;
    case DType::kF64:
      return 1e-13;
    default:
      return 0;
  }
}

template <typename Expected, typename Allowance>
testing::AssertionResult Compare(const Tensor& actual, const Expected& expected,
                                 const Allowance& allowance) {
  if (actual.count() != std::ssize(expected)) {
    return testing::AssertionFailure() << "the counts differ";
  }
  for (int64_t i = 0; i < std::ssize(expected); ++i) {
    const Exact got = actual.Get(i);
    const Exact want = expected[i];
    if (got == want || (std::isnan(got) && std::isnan(want))) continue;
    if (std::isfinite(want) && std::abs(got - want) <= allowance(want))
      continue;
    return testing::AssertionFailure()
           << "element " << testing::PrintToString(Unravel(i, actual.shape))
           << " of " << DTypeName(actual.dtype)
           << testing::PrintToString(actual.shape) << " is " << got << ", not "
           << want;
  }
  return testing::AssertionSuccess();
}

}  // namespace

int64_t Count(const Dims& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

Dims Concat(Dims front, const Dims& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

Dims Unravel(int64_t index, const Dims& shape) {
  Dims place(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) {
    place[axis] = index % shape[axis];
  }
  return place;
}

int64_t Ravel(const Dims& place, const Dims& shape) {
  int64_t index = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    index = index * shape[axis] + place[axis];
  }
  return index;
}

uint8_t* Tensor::Address(int64_t index) const {
  int64_t element = offset;
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) {
    element += index % shape[axis] * strides[axis];
  }
  return storage->data() + element * ElementBytes(dtype);
}

Exact Tensor::Get(int64_t index) const {
  const uint8_t* address = Address(index);
  switch (dtype) {
    case DType::kBool:
    case DType::kU8:
      return *address;
    case DType::kI8:
      return ReadAs<int8_t>(address);
    case DType::kI16:
      return ReadAs<int16_t>(address);
    case DType::kI32:
      return ReadAs<int32_t>(address);
    case DType::kI64:
      return ReadAs<int64_t>(address);
    case DType::kF32:
      return ReadAs<float>(address);
    case DType::kF64:
      return ReadAs<double>(address);
    default:
      return FormatOf(dtype).Decode(address[0] | address[1] << 8);
  }
}

void Tensor::Set(int64_t index, Exact value) const {
  uint8_t* address = Address(index);
  if (dtype == DType::kF64) {
    WriteAs(address, static_cast<double>(value));
  } else if (dtype == DType::kF32) {
    WriteAs(address, static_cast<float>(value));
  } else if (IsFloat(dtype)) {
    WriteAs(address, FormatOf(dtype).Encode(static_cast<double>(value)));
  } else {
    const auto integer = static_cast<int64_t>(value);
    std::memcpy(address, &integer, ElementBytes(dtype));
  }
}

Values Tensor::ToValues(int64_t count, double fallback) const {
  Values values(present() ? this->count() : count, fallback);
  for (int64_t i = 0; present() && i < std::ssize(values); ++i) {
    values[i] = static_cast<double>(Get(i));
  }
  return values;
}

Tensor Tensor::Transposed(size_t a, size_t b) const {
  Tensor view = *this;
  std::swap(view.shape[a], view.shape[b]);
  std::swap(view.strides[a], view.strides[b]);
  return view;
}

Tensor Tensor::Expanded(size_t axis, int64_t extent) const {
  Tensor view = *this;
  view.shape.insert(view.shape.begin() + static_cast<int>(axis), extent);
  view.strides.insert(view.strides.begin() + static_cast<int>(axis), 0);
  return view;
}

Tensor Strided(DType dtype, const Dims& shape, const Dims& strides) {
  Tensor tensor{dtype, shape, strides};
  int64_t elements = Count(shape) == 0 ? 0 : 1;
  for (size_t axis = 0; elements > 0 && axis < shape.size(); ++axis) {
    const int64_t reach = (shape[axis] - 1) * strides[axis];
    elements += std::abs(reach);
    if (reach < 0) tensor.offset -= reach;
  }
  tensor.storage = std::make_shared<std::vector<uint8_t>>(
      elements * ElementBytes(dtype), 0x7b);
  return tensor;
}

Tensor Dense(DType dtype, const Dims& shape) {
  Dims strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) {
    strides[axis - 1] = strides[axis] * shape[axis];
  }
  return Strided(dtype, shape, strides);
}

Tensor Dense(DType dtype, const Dims& shape, const std::vector<Exact>& values) {
  Tensor tensor = Dense(dtype, shape);
  for (int64_t i = 0; i < tensor.count(); ++i) tensor.Set(i, values.at(i));
  return tensor;
}

Tensor Cloned(Tensor tensor) {
  tensor.storage = std::make_shared<std::vector<uint8_t>>(*tensor.storage);
  return tensor;
}

Tensor Vector(DType dtype, const std::vector<Exact>& values) {
  return Dense(dtype, {std::ssize(values)}, values);
}

testing::AssertionResult Holds(const Tensor& actual,
                               const std::vector<Exact>& expected) {
  return Compare(actual, expected, [](Exact) { return 0; });
}

testing::AssertionResult IsClose(const Tensor& actual, const Values& expected,
                                 DType compute, double scale) {
  if (!actual.present()) return testing::AssertionSuccess();
  const double arithmetic = IsFloat(compute) && compute != DType::kF64
                                ? Tolerance(DType::kF32)
                                : Tolerance(compute);
  return Compare(actual, expected, [&](Exact want) {
    return Tolerance(actual.dtype) * (std::abs(want) + 1e-3) +
           arithmetic * (std::abs(want) + scale);
  });
}

}  // namespace memplan::conformance

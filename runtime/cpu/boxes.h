// The parts in which convolutions and pools work, and where their images lie:
// in the operands, or staged in scratch memory with the channels last.
#pragma once

#include <array>
#include <cstdint>

#include "runtime/cpu/tile.h"
#include "runtime/math/image.h"

namespace memplan::cpu {

inline constexpr int kBoxAxes = 1 + math::kSpatialAxes;

// Positions in an image operand: images, and then each spatial axis.
using Box = std::array<Interval, kBoxAxes>;

inline int64_t RowsOf(const Box& box) {
  int64_t rows = 1;
  for (const Interval& axis : box) rows *= axis.size();
  return rows;
}

// Some channels of an image operand. Offsets and strides count elements.
struct Image {
  // Null if it is absent.
  std::byte* data = nullptr;
  DType dtype = DType::kF32;
  // Of position 0, which need not exist.
  int64_t origin = 0;
  std::array<int64_t, kBoxAxes> strides{};
  int64_t channel_stride = 0;

  static Image Of(const TensorRef* tensor) {
    if (tensor == nullptr) return {};
    const auto [d, h, w] = math::SpatialStridesOf(*tensor);
    return {tensor->data,
            tensor->dtype,
            0,
            {StrideOf(*tensor, 0), d, h, w},
            StrideOf(*tensor, 1)};
  }

  // Just `box`, in C order and a panel wide.
  template <typename T>
  static Image Staged(T* values, const Box& box) {
    Image image{.data = reinterpret_cast<std::byte*>(values),
                .dtype = math::kDTypeOf<T>,
                .channel_stride = 1};
    int64_t stride = kPanelWidth;
    for (int axis = kBoxAxes; axis-- > 0; stride *= box[axis].size()) {
      image.strides[axis] = stride;
      image.origin -= box[axis].begin * stride;
    }
    return image;
  }

  // Of a bias.
  std::byte* FirstChannel() const {
    return data != nullptr ? data + origin * ElementBytes(dtype) : nullptr;
  }

  // One image's lines and columns.
  ImageRows RowsOf(int64_t image) const {
    const int64_t bytes = ElementBytes(dtype);
    return {data, strides[2] * bytes, strides[3] * bytes,
            (origin + image * strides[0]) * bytes};
  }

  Image FromChannel(int64_t channel) const {
    Image image = *this;
    image.origin += channel * channel_stride;
    return image;
  }
};

// Calls visit(matrices) on evenly spaced runs of the positions of `box`, with a
// matrix of `width` channels for each image.
template <size_t N, typename Visitor>
void ForEachSheet(const std::array<Image, N>& images, const Box& box,
                  int64_t width, const Visitor& visit) {
  IndexSpace<N> rows;
  Offsets<N> origin;
  for (size_t i = 0; i < N; ++i) origin[i] = images[i].origin;
  for (int axis = 0; axis < kBoxAxes; ++axis) {
    Offsets<N> steps;
    for (size_t i = 0; i < N; ++i) steps[i] = images[i].strides[axis];
    rows.Append(box[axis].size(), steps);
    origin.Advance(steps, box[axis].begin);
  }
  ForEachRun(rows, origin, [&](const Run<N>& run) {
    std::array<Matrix, N> matrices;
    for (size_t i = 0; i < N; ++i) {
      const Image& image = images[i];
      if (image.data == nullptr) continue;
      matrices[i] = {image.data + run.offsets[i] * ElementBytes(image.dtype),
                     image.dtype,
                     run.count,
                     width,
                     run.strides[i],
                     image.channel_stride};
    }
    visit(matrices);
  });
}

// The result of sliding windows, cut into boxes of about `rows` positions. One
// is whole lines where it can be, so it may have nearly twice as many.
class Boxes {
 public:
  // If `staged`, which needs CanStage, each one's inputs fit StagedElements.
  Boxes(const math::Windows& windows, bool transposed, int64_t images,
        int64_t rows, bool staged);
  explicit Boxes(const std::array<Tiling, kBoxAxes>& axes) : axes_(axes) {}

  static bool CanStage(const math::Windows& windows, bool transposed);
  static int64_t StagedElements(const math::Windows& windows, int64_t images);

  int64_t count() const;
  Box operator[](int64_t number) const;

 private:
  std::array<Tiling, kBoxAxes> axes_;
};

// At least those that the windows of `outputs` read.
Box InputsOf(const math::Windows& windows, bool transposed, const Box& outputs);

// Copies `width` channels of a box into `values`.
template <typename T>
Image StageInputs(const Image& x, const Box& box, int64_t width, T* values) {
  const Image staged = Image::Staged(values, box);
  if (RowsOf(box) == 0) return staged;
  ForEachSheet(std::array{x, staged}, box, width, [](const auto& m) {
    Load(SheetOf(m[0]), {m[0].rows, m[0].columns},
         Sink<T>{reinterpret_cast<T*>(m[1].data), m[1].row_stride});
  });
  return staged;
}

}  // namespace memplan::cpu

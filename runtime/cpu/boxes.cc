#include "runtime/cpu/boxes.h"

#include <algorithm>

namespace memplan::cpu {
namespace {

// Positions of x that a box may read, if they are staged.
constexpr int64_t kMaxStagedInputs = 1024;

int64_t ReachOf(const math::WindowAxis& axis) {
  return (axis.taps - 1) * axis.dilation + 1;
}

Interval InputsAlong(const math::WindowAxis& axis, bool transposed,
                     Interval outputs) {
  const int64_t pad = axis.pad_before;
  if (transposed) {
    return math::StepsWithin(-pad, axis.stride, axis.input,
                             {outputs.begin - ReachOf(axis) + 1, outputs.end});
  }
  return math::StepsWithin(pad, 1, axis.input,
                           {outputs.begin * axis.stride,
                            (outputs.end - 1) * axis.stride + ReachOf(axis)});
}

// The most inputs that so many neighbouring outputs have.
int64_t MostInputs(const math::WindowAxis& axis, bool transposed,
                   int64_t outputs) {
  const int64_t inputs =
      transposed ? DivideUp(outputs + ReachOf(axis) - 1, axis.stride)
                 : (outputs - 1) * axis.stride + ReachOf(axis);
  return std::clamp<int64_t>(axis.input, 1, inputs);
}

// The inputs of one output, along the first `axes` of the windows.
double WindowSize(const math::Windows& windows, bool transposed, int axes) {
  double size = 1;
  for (int i = 0; i < axes; ++i) {
    size *= static_cast<double>(MostInputs(windows[i], transposed, 1));
  }
  return size;
}

}  // namespace

Boxes::Boxes(const math::Windows& windows, bool transposed, int64_t images,
             int64_t rows, bool staged) {
  // Squarer boxes stage fewer inputs twice.
  constexpr int64_t kStagedSide = 32;
  int64_t inputs = kMaxStagedInputs;
  for (int i = kBoxAxes; i-- > 0;) {
    const math::WindowAxis axis =
        i > 0 ? windows[i - 1] : math::WindowAxis{images, images};
    int64_t most = rows;
    if (staged) {
      if (i == kBoxAxes - 1 && windows[1].output > 1)
        most = std::min(most, kStagedSide);
      const auto room = static_cast<int64_t>(
          static_cast<double>(inputs) / WindowSize(windows, transposed, i - 1));
      while (MostInputs(axis, transposed, most) > room) most = most * 3 / 4;
    }
    axes_[i] = {axis.output, most, 1};
    if (staged) inputs /= MostInputs(axis, transposed, axes_[i].largest());
    rows = DivideUp(rows, most < rows ? axes_[i].largest() : axis.output);
  }
}

bool Boxes::CanStage(const math::Windows& windows, bool transposed) {
  return WindowSize(windows, transposed, math::kSpatialAxes) <=
         kMaxStagedInputs;
}

int64_t Boxes::StagedElements(const math::Windows& windows, int64_t images) {
  for (const math::WindowAxis& axis : windows) images *= axis.input;
  return std::min(images, kMaxStagedInputs) * kPanelWidth;
}

int64_t Boxes::count() const {
  int64_t count = 1;
  for (const Tiling& axis : axes_) count *= axis.count();
  return count;
}

Box Boxes::operator[](int64_t number) const {
  Box box;
  for (int i = kBoxAxes; i-- > 0;) {
    box[i] = axes_[i][TakeDigit(number, axes_[i].count())];
  }
  return box;
}

Box InputsOf(const math::Windows& windows, bool transposed,
             const Box& outputs) {
  Box inputs = outputs;
  for (int i = 0; i < math::kSpatialAxes; ++i) {
    inputs[1 + i] = InputsAlong(windows[i], transposed, outputs[1 + i]);
  }
  return inputs;
}

}  // namespace memplan::cpu

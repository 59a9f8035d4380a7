// A convolution as products that read the image where it lies:
//
//   y[positions, outputs] = x[positions, terms] @ weight[terms, outputs]
//
// where a term is one input channel at one tap of the window. Vectors run
// across the outputs, so channels-last images suit it best.
#pragma once

#include <array>
#include <cstdint>

#include "runtime/cpu/conv/regions.h"
#include "runtime/cpu/conv/strips.h"
#include "runtime/cpu/epilogue.h"
#include "runtime/cpu/tile.h"
#include "runtime/math/image.h"

namespace memplan::cpu {

// Positions of the result: images, and then each spatial axis.
using Box = std::array<Interval, 1 + math::kSpatialAxes>;

// T is float or double.
template <typename T>
class DirectConv {
 public:
  explicit DirectConv(const Call& call);

  ScratchSizes Scratch() const;
  void ConvolveAll(Context& context) const;

  // Panels count on through the groups.
  void Convolve(const Box& box, Interval panels, TileWorker<T>& worker) const;
  // The end of that: what the epilogue still has to do with the sums.
  void Finish(const Box& box, Interval panels, T* staged) const;

  const Epilogue<T>& epilogue() const { return epilogue_; }
  const math::Windows& windows() const { return windows_; }
  // Of the first group.
  const Weights& weights() const { return weights_; }

 private:
  // Of the input channels, and then each spatial axis.
  static constexpr int kTermAxes = 1 + math::kSpatialAxes;
  enum Walker : int { kInput, kSums, kAddend, kWalkers };
  class Region;

  // A panel of one section.
  struct Columns {
    int64_t section;
    int64_t panel;
    // The first channel of x and of y.
    int64_t input;
    int64_t output;
    int64_t width;
  };

  Columns ColumnsOf(int64_t panel) const;
  // Where its weights begin.
  std::byte* SectionOf(int64_t section) const;
  int64_t MostRows() const;
  bool TakesPairs() const;
  void Slide(const Box& box, Interval panels) const;
  void MultiplyChunk(const Box& box, Interval panels, Interval chunk,
                     bool pairs, TileWorker<T>& worker) const;

  const TensorRef& x_;
  const TensorRef& weight_;
  const TensorRef& y_;
  Epilogue<T> epilogue_;
  math::Windows windows_;
  bool transposed_;
  // Channels in a group.
  int64_t inputs_;
  int64_t outputs_;
  // Each output of a group then makes a section, whose columns are the groups.
  // Otherwise each group does.
  bool depthwise_;
  int64_t sections_;
  // The term axes in the order in which the weight has them, outermost first,
  // and by axis the number of terms that one step passes.
  std::array<int, kTermAxes> term_order_{};
  std::array<int64_t, kTermAxes> term_steps_{};
  Weights weights_;
  // For the commonest depthwise windows; else null.
  StripKernel slide_ = nullptr;
  // In elements, by axis of a Box. The sums' are those of y.
  std::array<Offsets<kWalkers>, 1 + math::kSpatialAxes> strides_;
};

// Whether it is depthwise, with few enough outputs for each input that a
// product has nothing to reuse.
inline bool IsDepthwise(const Call& call) {
  constexpr int64_t kMaxMultiplier = 4;
  const int64_t groups = call.attributes->groups();
  return call.operands[ConvOp::kX].shape[1] == groups && groups > 1 &&
         call.operands[ConvOp::kY].shape[1] / groups <= kMaxMultiplier &&
         !call.attributes->packed();
}

}  // namespace memplan::cpu

// A convolution as products that read the image where it lies:
//
//   y[positions, outputs] = x[positions, terms] @ weight[terms, outputs]
//
// where a term is one input channel at one tap of the window. Vectors run
// across the outputs, so channels-last images suit it best.
#pragma once

#include <array>
#include <cstdint>

#include "runtime/cpu/boxes.h"
#include "runtime/cpu/conv/regions.h"
#include "runtime/cpu/conv/strips.h"
#include "runtime/cpu/epilogue.h"

namespace memplan::cpu {

// T is float or double.
template <typename T>
class DirectConv {
 public:
  explicit DirectConv(const Call& call);

  ScratchSizes Scratch() const;
  void ConvolveAll(Context& context) const;

  // Panels count on through the sections.
  void Convolve(const Box& box, Interval panels, TileWorker<T>& worker) const;
  // The end of that: what the epilogue still has to do with the sums.
  void Finish(const Box& box, Interval panels, T* staged) const;

  const Epilogue<T>& epilogue() const { return epilogue_; }
  const math::Windows& windows() const { return windows_; }
  // Of the first section.
  const Weights& weights() const { return weights_; }

 private:
  // A panel of one section.
  struct Columns {
    int64_t panel;
    std::byte* weights;
    // The first channel of x and of y.
    int64_t input;
    int64_t output;
    int64_t width;
  };

  Columns ColumnsOf(int64_t panel) const;
  int64_t MostRows() const;
  bool TakesPairs() const;
  Frame FrameOf(const Box& box, const Columns& first,
                TileWorker<T>& worker) const;
  void Slide(const Frame& frame, const Box& box, Interval panels,
             TileWorker<T>& worker) const;
  void MultiplyChunk(const Frame& frame, const Box& box, Interval panels,
                     Interval chunk, TileWorker<T>& worker) const;

  Epilogue<T> epilogue_;
  Frame operands_;
  math::Windows windows_;
  bool transposed_;
  int64_t images_;
  int64_t positions_;
  // Channels in a group.
  int64_t inputs_;
  int64_t outputs_;
  // Each output of a group then makes a section, whose columns are the groups.
  // Otherwise each group does.
  bool depthwise_;
  // Whether it is depthwise and x has no vectors of channels to read.
  bool stages_x_;
  int64_t sections_;
  int64_t section_bytes_;
  TermOrder terms_;
  Weights weights_;
  // For the commonest depthwise windows; else null.
  StripKernel slide_ = nullptr;
};

}  // namespace memplan::cpu

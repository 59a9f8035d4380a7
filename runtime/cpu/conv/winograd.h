// Winograd's F(4x4, 3x3): a square of 4 x 4 outputs takes 36 multiplications
// for each pair of channels instead of 144.
//
// The 6 x 6 inputs under a square, and the filter, are each transformed to 6 x
// 6 points. Each point is a product over the channels, and the 36 sums
// transform back to the outputs. The filter is transformed anew in each task, a
// row of points at a time, since the transformed weights would be four times as
// large.
//
// The method mixes a square's inputs. So an infinity, or the rounding error of
// a large value, would reach outputs whose windows do not hold it, and those
// that should be zero would not be. Such squares are summed directly instead.
#pragma once

#include <cstdint>

#include "runtime/cpu/conv/direct.h"

namespace memplan::cpu {

class WinogradConv {
 public:
  // Whether the call allows it, and it would be the quicker.
  static bool Suits(const Call& call, const DirectConv<float>& direct);

  WinogradConv(const Call& call, const DirectConv<float>& direct);

  ScratchSizes Scratch() const;
  void ConvolveAll(Context& context) const;

 private:
  // Says of each square whether it could do it.
  void Convolve(Interval squares, int64_t panel, TileWorker<float>& worker,
                bool* written) const;
  // Calls visit(box) on the outputs of each row of squares among them.
  template <typename Visitor>
  void ForEachBox(Interval squares, const Visitor& visit) const;

  const TensorRef& x_;
  const TensorRef& weight_;
  const TensorRef& y_;
  const DirectConv<float>& direct_;
  // Squares down and across an image, and in all.
  int64_t down_;
  int64_t across_;
  int64_t squares_;
  // Of a task: the pitch of its panel, its channels at a time and its squares.
  int64_t pitch_;
  int64_t depth_;
  int64_t most_squares_;
};

}  // namespace memplan::cpu

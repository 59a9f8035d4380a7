// A loop keeps the best box that is left of every class at once, and drops
// those that overlap it, so the memory is a few numbers for each score.
#include "planner/build/suppression.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "planner/build/assertions.h"

namespace memplan {
namespace {

// The score of a box that is out of the running.
constexpr double kDropped = -HUGE_VAL;

// The first axis of a table of boxes. A corner takes two places.
enum BoxField : uint8_t { kBoxLow = 0, kBoxHigh = 2, kBoxArea = 4, kBoxFields };

Pointwise Lesser(const Pointwise& a, const Pointwise& b) {
  return {Function::kMinimum, {a, b}};
}

Pointwise Greater(const Pointwise& a, const Pointwise& b) {
  return {Function::kMaximum, {a, b}};
}

// [kBoxFields, B, N]
Tensor TabulateBoxes(Builder& build, const Tensor& boxes, BoxFormat format) {
  const Tensor given = MoveToBack(boxes, {0, 1});
  Tensor table = build.Temporary(boxes.dtype,
                                 {kBoxFields, boxes.shape[0], boxes.shape[1]});
  const Tensor a = Slice(given, 0, 0, 2);
  const Tensor b = Slice(given, 0, 2, 2);
  const Tensor low = Slice(table, 0, kBoxLow, 2);
  const Tensor high = Slice(table, 0, kBoxHigh, 2);
  if (format == BoxFormat::kCenterAndSize) {
    (a - Pointwise(b) / 2).Store(build, low);
    (a + Pointwise(b) / 2).Store(build, high);
  } else if (format == BoxFormat::kAnyCorners) {
    Lesser(a, b).Store(build, low);
    Greater(a, b).Store(build, high);
  } else {
    build.Copy(given, Slice(table, 0, 0, 4));
  }
  const Tensor sides = build.Apply(Function::kSub, {high, low}, boxes.dtype);
  build.Map(Function::kMul, {Select(sides, 0, 0), Select(sides, 0, 1)},
            Select(table, 0, kBoxArea));
  return table;
}

// Drops from left[B, C, N] the boxes best[B, C] and those that overlap them.
void DropOverlaps(Builder& build, const Tensor& table, const Tensor& best,
                  const Pointwise& overlap, const Tensor& left) {
  const Tensor all = Repeated(table, 2, {left.shape[1]});
  const Tensor kept =
      build.Temporary(table.dtype, WithAxis(best.shape, 0, kBoxFields));
  build.Gather({all, {BroadcastTo(best, kept.shape)}}, kept);
  const auto any = [&](int field) { return Pointwise(Select(all, 0, field)); };
  const auto one = [&](int field) {
    return Pointwise(Unsqueeze(Select(kept, 0, field), 2));
  };
  const auto side = [&](int axis) {
    return Greater(Lesser(one(kBoxHigh + axis), any(kBoxHigh + axis)) -
                       Greater(one(kBoxLow + axis), any(kBoxLow + axis)),
                   0);
  };
  const Tensor shared = build.Temporary(table.dtype, left.shape);
  side(0).Store(build, shared);
  (shared * side(1)).Store(build, shared);
  const Pointwise ratio = shared / (one(kBoxArea) + any(kBoxArea) - shared);
  Choose(overlap < ratio, kDropped, left).Store(build, left);
  // A box without area does not overlap itself.
  build.Scatter(build.ToTensor(kDropped, left.dtype), {left, {best}});
}

// [B, C, rounds]: the boxes that each class keeps, and then -1.
Tensor KeepBoxes(RegionBuilder& build, const Tensor& boxes,
                 const Tensor& scores, const SuppressionOptions& options,
                 int64_t rounds) {
  const Tensor table = TabulateBoxes(build, boxes, options.format);
  const Dims classes = {scores.shape[0], scores.shape[1]};
  // As in a sort, NaN comes first. A score of -inf must not count as dropped.
  Pointwise score = Choose(
      {Function::kIsNan, {scores}}, HUGE_VAL,
      Greater(scores, scores.dtype == DType::kF64 ? -DBL_MAX : -FLT_MAX));
  if (options.least_score) {
    score = Choose(*options.least_score < scores, score, kDropped);
  }
  const Tensor left = build.Temporary(scores.dtype, scores.shape);
  score.Store(build, left);
  Tensor kept = build.Temporary(DType::kI64, WithAxis(classes, 2, rounds));
  build.Fill(kept, -1);
  const Tensor goes_on = build.ToTensor(true, DType::kBool);

  const VariableId round = build.LoopIndex(rounds);
  build.BeginLoop(round);
  build.BeginIf(goes_on);
  const Tensor best = build.Temporary(DType::kI64, classes);
  build.Reduce(Reduction::kArgMax, left, {2}, best);
  const Tensor top = build.Temporary(left.dtype, classes);
  build.Gather({left, {best}}, top);
  const Tensor found =
      build.Apply(Function::kGt, {top, kDropped}, DType::kBool);
  build.Map(Function::kWhere, {found, best, -1},
            SliceOfIteration(kept, 2, round));
  DropOverlaps(build, table, best, options.overlap, left);
  build.Reduce(Reduction::kAny, found, {0, 1}, goes_on);
  build.Else();
  build.End();
  build.End();
  return kept;
}

}  // namespace

void SuppressBoxes(RegionBuilder& build, const Tensor& boxes,
                   const Tensor& scores, const SuppressionOptions& options,
                   const Tensor& y) {
  build.Fill(y, -1);
  // One round more than fits tells whether the result is too small.
  const int64_t rounds =
      std::min({options.most_kept, scores.shape[2], y.shape[0] + 1});
  if (rounds <= 0 || ElementCount(scores.shape) == 0) return;
  const int64_t classes = scores.shape[1];
  const int64_t total = scores.shape[0] * classes * rounds;
  const Tensor kept =
      ViewAs(KeepBoxes(build, boxes, scores, options, rounds), {total});

  // A stable sort moves the kept boxes to the front.
  const int64_t rows = std::min(y.shape[0], total);
  const Dims sorted = {std::min(rows + 1, total)};
  const Tensor is_kept = build.Temporary(DType::kI32, sorted);
  const Tensor order = build.Temporary(DType::kI64, sorted);
  build.TopK(build.Apply(Function::kGe, {kept, 0}, DType::kI32), 0,
             /*largest=*/true, is_kept, order);
  if (rows < total) FailIf(build, Select(is_kept, 0, rows), options.failure);
  const auto used = [&](const Tensor& x) { return Slice(x, 0, 0, rows); };
  build.Gather(SlicesAt(kept, 0, used(order)),
               used(y.rank() == 1 ? y : Select(y, 1, 2)));
  if (y.rank() == 1) return;
  const auto write = [&](int64_t column, int64_t period, int64_t count) {
    const Pointwise place(Function::kDivFloor, {used(order), period});
    Choose(used(is_kept), place % count, -1)
        .StoreExact(build, used(Select(y, 1, column)));
  };
  write(0, classes * rounds, scores.shape[0]);
  write(1, rounds, classes);
}

}  // namespace memplan

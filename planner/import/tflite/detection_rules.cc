// TFLite_Detection_PostProcess: decodes the boxes of a single-shot detector and
// keeps the best that do not overlap.

#include <algorithm>
#include <cmath>

#include "planner/build/suppression.h"
#include "planner/import/tflite/rules.h"

namespace memplan::tflite {
namespace {

constexpr int64_t kMaxDetections = 1 << 16;

// Of a part of input `i`.
Tensor AsReals(OperatorCall& call, size_t i, const Tensor& part) {
  if (part.dtype == DType::kF32) return part;
  return call.Folded([&] {
    Tensor real = call.Temporary(DType::kF32, part.shape);
    call.quantized().Dequantize(call.QuantizedArg(i).With(part), real);
    return real;
  });
}

// [1, N, 4]: the low corners, and then the high ones.
Tensor DecodeBoxes(OperatorCall& call, const flexbuffers::Map& options,
                   int64_t count) {
  const Tensor stored = call.Arg(0);
  Require(stored.rank() == 3);
  const Tensor codes = AsReals(call, 0, Corner(stored, {1, count, 4}));
  const Tensor anchors = AsReals(call, 2, ViewAs(call.Arg(2), {1, count, 4}));
  Tensor boxes = call.Temporary(DType::kF32, {1, count, 4});
  constexpr const char* kScales[] = {"y_scale", "x_scale", "h_scale",
                                     "w_scale"};
  const auto code = [&](int i) {
    return Pointwise(Select(codes, 2, i)) / options[kScales[i]].AsFloat();
  };
  for (const int axis : {0, 1}) {
    const Pointwise size = Select(anchors, 2, axis + 2);
    const Pointwise centre = code(axis) * size + Select(anchors, 2, axis);
    const Pointwise half =
        Pointwise(Function::kExp, {code(axis + 2)}) * size / 2;
    (centre - half).Store(call, Select(boxes, 2, axis));
    (centre + half).Store(call, Select(boxes, 2, axis + 2));
  }
  return boxes;
}

// Each is [detections, classes of each]. A box of -1 marks a row as unused.
struct Detections {
  Tensor boxes;
  Tensor classes;
  Tensor scores;
};

Tensor OrFirst(OperatorCall& call, const Tensor& places) {
  return call.Apply(Function::kMaximum, {places, 0}, DType::kI64);
}

Tensor RowsAt(OperatorCall& call, const Places& places) {
  Tensor rows = call.Temporary(places.table.dtype, places.shape());
  call.Gather(places, rows);
  return rows;
}

// Boxes compete by their best class. `scores` is [N, C], as stored.
Detections DetectAcrossClasses(OperatorCall& call, const Tensor& boxes,
                               const Tensor& scores, SuppressionOptions options,
                               const Dims& shape) {
  const Tensor best = call.Temporary(scores.dtype, {1, 1, scores.shape[0]});
  call.Reduce(Reduction::kMax, scores, {1}, best);
  const Tensor kept = call.Temporary(DType::kI64, {shape[0]});
  options.most_kept = shape[0];
  SuppressBoxes(call, boxes, AsReals(call, 1, best), options, kept);
  const Tensor rows = RowsAt(call, SlicesAt(scores, 0, OrFirst(call, kept)));
  Detections found = {BroadcastTo(Unsqueeze(kept, 1), shape),
                      call.Temporary(DType::kI64, shape),
                      call.Temporary(DType::kF32, shape)};
  call.TopK(AsReals(call, 1, rows), 1, /*largest=*/true, found.scores,
            found.classes);
  return found;
}

// Boxes compete within each class, and the best of all classes remain.
Detections DetectInEachClass(OperatorCall& call, const Tensor& boxes,
                             const Tensor& scores,
                             const SuppressionOptions& options, int64_t count) {
  const Tensor reals = AsReals(call, 1, scores);
  const int64_t rows = std::max(options.most_kept * scores.shape[1], count);
  const Tensor kept = call.Temporary(DType::kI64, {rows, 3});
  SuppressBoxes(call, boxes, Unsqueeze(Transpose(reals, 0, 1), 0), options,
                kept);
  const Tensor places = OrFirst(call, kept);
  const Tensor all = RowsAt(
      call, Indexed(reals, {Select(places, 1, 2), Select(places, 1, 1)}));
  Choose(Pointwise(Select(kept, 1, 2)) < 0, -HUGE_VAL, all).Store(call, all);
  const Tensor best = call.Temporary(DType::kF32, {count});
  const Tensor order = call.Temporary(DType::kI64, {count});
  call.TopK(all, 0, /*largest=*/true, best, order);
  const Tensor chosen = RowsAt(call, SlicesAt(kept, 0, order));
  return {Slice(chosen, 1, 2, 1), Slice(chosen, 1, 1, 1), Unsqueeze(best, 1)};
}

void GiveDetections(OperatorCall& call, const Tensor& boxes,
                    const Detections& found, int64_t rows) {
  const Dims& shape = found.boxes.shape;
  const Tensor used = call.Apply(Function::kGe, {found.boxes, 0}, DType::kBool);
  const auto give = [&](size_t i, const Tensor& values, const Tensor& mask,
                        const Dims& whole) {
    const Tensor y = call.SizedResult(i, whole);
    Require(y.dtype == DType::kF32);
    const Tensor flat = ViewAs(y, {ElementCount(whole)});
    const Tensor filled = Corner(flat, {ElementCount(values.shape)});
    if (filled != flat) call.Fill(y, 0);
    call.Map(Function::kWhere, {mask, values, 0}, ViewAs(filled, values.shape));
  };
  give(0,
       RowsAt(call,
              SlicesAt(Select(boxes, 0, 0), 0, OrFirst(call, found.boxes))),
       Unsqueeze(used, shape.size()), {1, rows, 4});
  give(1, found.classes, used, {1, rows});
  give(2, found.scores, used, {1, rows});
  call.Reduce(Reduction::kSum, call.Cast(Select(used, 1, 0), DType::kF32), {0},
              call.SizedResult(3, {1}));
}

void LowerDetection(OperatorCall& call) {
  const flexbuffers::Map options = call.CustomOptions();
  const auto count_of = [&](const char* key, int64_t otherwise = 0) {
    const int64_t count =
        options[key].IsNull() ? otherwise : options[key].AsInt64();
    if (count <= 0 || count > kMaxDetections) {
      Decline("its option {0} is missing or out of range", key);
    }
    return count;
  };
  const Tensor given = call.Arg(1);
  const int64_t classes = count_of("num_classes");
  Require(given.rank() == 3 && given.shape[0] == 1 && given.shape[1] > 0);
  const int64_t background = given.shape[2] - classes;
  Require(background == 0 || background == 1);
  const Tensor scores = Slice(Select(given, 0, 0), 1, background, classes);
  const Tensor boxes = DecodeBoxes(call, options, given.shape[1]);
  // A score that equals the threshold counts.
  SuppressionOptions suppression{
      .overlap = options["nms_iou_threshold"].AsFloat(),
      .least_score =
          std::nextafter(options["nms_score_threshold"].AsFloat(), -HUGE_VALF)};
  const int64_t count = count_of("max_detections");
  const int64_t each = count_of("max_classes_per_detection");
  suppression.most_kept =
      std::min(count_of("detections_per_class", 100), count);
  GiveDetections(
      call, boxes,
      options["use_regular_nms"].AsBool()
          ? DetectInEachClass(call, boxes, scores, suppression, count)
          : DetectAcrossClasses(call, boxes, scores, suppression,
                                {count, each}),
      count * each);
}

}  // namespace

void AddDetectionRules(Rules& rules) {
  rules.Add("CUSTOM.TFLite_Detection_PostProcess", LowerDetection);
}

}  // namespace memplan::tflite

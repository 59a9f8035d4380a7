// The results of operators that no primitive computes: sampling, filter banks
// and losses.

#include <algorithm>
#include <utility>

#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

void DeclareRegions(OnnxCall& call, const Dims& pooled) {
  if (pooled.size() != 2) Refuse("its pooled_shape must have 2 values");
  call.DeclareShape({RankedShape(call, 1, 2, 2)[0],
                     RankedShape(call, 0, 4, 4)[1], pooled[0], pooled[1]});
}

void SizeLoss(OnnxCall& call) {
  call.DeclareShape(call.Text("reduction") == "none" ? call.Shape(1) : Dims());
  call.Declare(1, call.TypeOf(0), call.Shape(0));
}

}  // namespace

void AddPlannedRules(Rules& rules) {
  rules.AddPlanned("GridSample com.microsoft.GridSample", [](OnnxCall& call) {
    Dims shape = RankedShape(call, 0, 3);
    const Dims& grid = RankedShape(call, 1, shape.size(), shape.size());
    std::copy(grid.begin() + 1, grid.end() - 1, shape.begin() + 2);
    call.DeclareShape(shape);
  });
  rules.AddPlanned("AffineGrid", [](OnnxCall& call) {
    Dims shape = call.ConstantInts(1);
    if (shape.size() != 4 && shape.size() != 5) {
      Refuse("its size has {0} values, and must have 4 or 5", shape.size());
    }
    shape.erase(shape.begin() + 1);
    shape.push_back(std::ssize(shape) - 1);
    call.DeclareShape(shape);
  });
  rules.AddPlanned("RoiAlign", [](OnnxCall& call) {
    DeclareRegions(call,
                   {call.Int("output_height", 1), call.Int("output_width", 1)});
  });
  rules.AddPlanned("MaxRoiPool", [](OnnxCall& call) {
    DeclareRegions(call, call.Ints("pooled_shape"));
  });
  // Each class of each image keeps boxes of its own. See LowerSuppression.
  rules.Add("NonMaxSuppression", [](OnnxCall& call) {
    const Dims& scores = RankedShape(call, 1, 3, 3);
    int64_t kept = call.Has(2) ? scores[2] : 0;
    if (call.Has(2) && call.IsConstant(2)) {
      kept = std::clamp<int64_t>(call.ConstantNumber(2).integer, 0, kept);
    }
    call.DeclareWithin(0, DType::kI64, {kUnknownExtent, 3},
                       {.most = scores[0] * scores[1] * kept});
    throw DataDependent("how many boxes it keeps");
  });
  rules.AddPlanned("MelWeightMatrix", [](OnnxCall& call) {
    call.Declare(0, TypeAttribute(call, "output_datatype", DType::kF32),
                 {call.ConstantNumber(1).integer / 2 + 1,
                  call.ConstantNumber(0).integer});
  });
  rules.AddPlanned("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
                   SizeLoss);
  rules.AddPlanned("Det", [](OnnxCall& call) {
    const Dims& x = RankedShape(call, 0, 2);
    call.DeclareShape(Dims(x.begin(), x.end() - 2));
  });
  rules.AddPlanned("GroupedMatMul", [](OnnxCall& call) {
    Dims shape = RankedShape(call, 2, 2, 2);
    shape.push_back(RankedShape(call, 1, 3, 3)[call.Flag("transB") ? 1 : 2]);
    call.DeclareShape(shape);
  });
  rules.AddPlanned("TfIdfVectorizer", [](OnnxCall& call) {
    Dims shape = RankedShape(call, 0, 1, 2);
    const Dims places = call.Ints("ngram_indexes");
    shape.back() = places.empty() ? 0 : CheckedAdd(std::ranges::max(places), 1);
    call.Declare(0, DType::kF32, shape);
  });
  rules.AddPlanned("com.microsoft.BiasSplitGelu", [](OnnxCall& call) {
    Dims shape = RankedShape(call, 0, 1);
    shape.back() = Divide(shape.back(), 2);
    call.DeclareShape(shape);
  });
  rules.AddPlanned(
      "LogCumSumExp com.microsoft.BiasSoftmax com.microsoft.MoE "
      "com.microsoft.QMoE",
      DeclareLikeInput);
}

}  // namespace memplan::onnx

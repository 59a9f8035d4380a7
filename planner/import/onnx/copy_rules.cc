// Operators that copy elements to places that their arguments fix.

#include <algorithm>

#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

void CastTo(OnnxCall& call, Type type) {
  if (type == call.TypeOf(0)) return call.ReturnValue(call.ValueOf(0));
  const Tensor y = call.Result(0, type, call.Shape(0));
  call.Copy(call.In(0), y);
}

void JoinParts(OnnxCall& call, OnnxValues parts) {
  if (parts.empty()) RefuseShapes("it has nothing to join");
  // As in ONNX Runtime, an empty input beside others may have any shape.
  const auto is_empty = [](const OnnxValue& x) {
    return ElementCount(x.shape) == 0;
  };
  if (!std::ranges::all_of(parts, is_empty)) std::erase_if(parts, is_empty);
  const OnnxValue& first = parts.front();
  Dims shape = first.shape;
  const size_t axis = call.Axis("axis", shape.size());
  int64_t total = 0;
  std::vector<Tensor> tensors;
  for (const OnnxValue& part : parts) {
    if (part.shape.size() == shape.size()) shape[axis] = part.shape[axis];
    if (part.shape != shape || part.type != first.type) {
      RefuseShapes("it cannot join {0} and {1} along axis {2}", Describe(first),
                   Describe(part), axis);
    }
    total = CheckedAdd(total, shape[axis]);
    tensors.push_back(part.tensor);
  }
  shape[axis] = total;
  const Tensor y = call.Result(0, first.type, shape);
  if (ElementCount(shape) > 0) call.Concat(tensors, axis, y);
}

void LowerConcatFromSequence(OnnxCall& call) {
  OnnxValues parts = call.ItemsOf(0);
  if (call.Flag("new_axis")) {
    for (OnnxValue& part : parts) {
      const size_t axis = call.Axis("axis", part.shape.size() + 1);
      part.shape.insert(part.shape.begin() + axis, 1);
      CheckShape(part.type, part.shape);
      if (!part.type.packed()) part.tensor = Unsqueeze(part.tensor, axis);
    }
  }
  JoinParts(call, std::move(parts));
}

void LowerTile(OnnxCall& call) {
  Dims shape = call.Shape(0);
  call.DeclarePartly(0, call.TypeOf(0), Dims(shape.size(), kUnknownExtent));
  const Dims repeats = call.ConstantInts(1);
  if (repeats.size() != shape.size()) {
    RefuseShapes("repeats {0} do not fit {1}", FormatShape(repeats),
                 FormatShape(shape));
  }
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    shape[axis] = CheckedMul(shape[axis], repeats[axis]);
  }
  const Tensor y = call.ResultOfShape(shape);
  if (ElementCount(shape) > 0) call.Repeat(call.In(0), y, /*interleave=*/false);
}

void PadBy(OnnxCall& call, const PadOptions& pads) {
  Dims shape = call.Shape(0);
  bool crops_all = false;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t before = pads.before[axis];
    const int64_t after = pads.after[axis];
    crops_all |= CheckedSum({shape[axis], std::min<int64_t>(before, 0),
                             std::min<int64_t>(after, 0)}) <= 0;
    shape[axis] = CheckedSum({shape[axis], before, after});
  }
  const Tensor y = call.ResultOfShape(shape);
  if (ElementCount(shape) == 0) return;
  if (crops_all && pads.mode != PadMode::kConstant) {
    RefuseShapes("it has no elements to pad with");
  }
  call.Pad(call.In(0), y, pads);
}

PadMode PadModeOf(llvm::StringRef mode) {
  if (mode == "constant") return PadMode::kConstant;
  if (mode == "reflect") return PadMode::kReflect;
  if (mode == "edge") return PadMode::kReplicate;
  if (mode != "wrap") Refuse("mode '{0}' is unknown", mode);
  return PadMode::kCircular;
}

void LowerPad(OnnxCall& call) {
  const size_t rank = call.Shape(0).size();
  call.DeclarePartly(0, call.TypeOf(0), Dims(rank, kUnknownExtent));
  const Dims pads = call.IntsOrInput("pads", 1);
  const Dims axes = AxesOrAll(call.IntsOrInput("axes", 3), rank);
  if (pads.size() != 2 * axes.size()) {
    RefuseShapes("pads {0} do not fit {1} axes", FormatShape(pads),
                 axes.size());
  }
  Dims before(rank);
  Dims after(rank);
  for (size_t i = 0; i < axes.size(); ++i) {
    before[axes[i]] = pads[i];
    after[axes[i]] = pads[axes.size() + i];
  }
  const bool has_value = call.Has(2) && ElementCount(call.Shape(2)) > 0;
  PadBy(call, {before, after, PadModeOf(call.Text("mode", "constant")),
               has_value ? Input(call.ValueOf(2).tensor)
                         : Input(Scalar(call.Real("value", 0)))});
}

void LowerCenterCropPad(OnnxCall& call) {
  const Dims& from = call.Shape(0);
  call.DeclarePartly(0, call.TypeOf(0), Dims(from.size(), kUnknownExtent));
  const Dims axes = AxesOrAll(call.Ints("axes"), from.size());
  const Dims extents = call.ConstantInts(1);
  if (extents.size() != axes.size()) {
    RefuseShapes("{0} does not fit {1} axes", FormatShape(extents),
                 axes.size());
  }
  Dims before(from.size());
  Dims after(from.size());
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t added = CheckedAdd(extents[i], -from[axes[i]]);
    before[axes[i]] = added / 2;
    after[axes[i]] = added - added / 2;
  }
  PadBy(call, {before, after});
}

void LowerTrilu(OnnxCall& call) {
  CheckAxis(-2, call.Shape(0).size());
  const Tensor y = ResultLikeInput(call);
  if (ElementCount(y.shape) == 0) return;
  Input diagonal = Scalar(0);
  if (call.Has(1)) {
    diagonal = call.IsConstant(1) ? Input(call.ConstantNumber(1)) : call.In(1);
  }
  call.Triangle(call.In(0), call.Flag("upper", true), diagonal, y);
}

// `deep` is [N, C * B * B, H, W], and `wide` [N, C, H * B, W * B].
void MoveBlocks(OnnxCall& call, bool to_space) {
  const Dims& from = call.Shape(0);
  const int64_t block = call.Int("blocksize");
  const int64_t area = CheckedMul(block, block);
  if (from.size() != 4 || block < 1 ||
      (to_space ? from[1] % area != 0
                : from[2] % block != 0 || from[3] % block != 0)) {
    RefuseShapes("{0} has no blocks of {1}", FormatShape(from), block);
  }
  const int64_t n = from[0];
  const int64_t c = to_space ? from[1] / area : from[1];
  const int64_t h = to_space ? from[2] : from[2] / block;
  const int64_t w = to_space ? from[3] : from[3] / block;
  const Tensor y = call.ResultOfShape(
      to_space ? Dims{n, c, CheckedMul(h, block), CheckedMul(w, block)}
               : Dims{n, CheckedMul(c, area), h, w});
  if (ElementCount(y.shape) == 0) return;
  const auto [deep, wide] =
      PairPixels(to_space ? call.In(0) : y, to_space ? y : call.In(0), block,
                 /*channels_last=*/call.Text("mode", "DCR") != "CRD");
  call.Copy(to_space ? deep : wide, to_space ? wide : deep);
}

}  // namespace

void AddCopyRules(Rules& rules) {
  rules.Add("Cast", [](OnnxCall& call) {
    CastTo(call, Type::FromCode(call.Int("to")));
  });
  rules.Add("CastLike", [](OnnxCall& call) { CastTo(call, call.TypeOf(1)); });
  rules.Add("Concat",
            [](OnnxCall& call) { JoinParts(call, call.AllValues()); });
  rules.Add("ConcatFromSequence", LowerConcatFromSequence);
  rules.Add("Tile", LowerTile);
  rules.Add("Pad", LowerPad);
  rules.Add("CenterCropPad", LowerCenterCropPad);
  rules.Add("Trilu", LowerTrilu);
  rules.Add("DepthToSpace", MoveBlocks, /*to_space=*/true);
  rules.Add("SpaceToDepth", MoveBlocks, /*to_space=*/false);
  rules.AddPlanned("ReverseSequence", DeclareLikeInput);
}

}  // namespace memplan::onnx

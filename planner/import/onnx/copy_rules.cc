// Operators that copy elements to places that their arguments fix.

#include <algorithm>
#include <numeric>

#include "planner/import/onnx/builder.h"
#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

void CastTo(Call& call, Type type) {
  if (type == call.TypeOf(0)) {
    call.ReturnValue(call.ValueOf(0));
    return;
  }
  const Tensor y = call.Result(0, type, call.Shape(0));
  Copy(call, call.In(0), y);
}

void JoinParts(Call& call, std::vector<Value> parts) {
  if (parts.empty()) RefuseShapes("it has nothing to join");
  // As in ONNX Runtime, an empty input beside others may have any shape.
  const auto is_empty = [](const Value& x) {
    return ElementCount(x.shape) == 0;
  };
  if (!std::ranges::all_of(parts, is_empty)) std::erase_if(parts, is_empty);
  const Value& first = parts.front();
  Dims shape = first.shape;
  const size_t axis = call.Axis("axis", shape.size());
  int64_t total = 0;
  for (const Value& part : parts) {
    if (part.shape.size() == shape.size()) shape[axis] = part.shape[axis];
    if (part.shape != shape || part.type != first.type) {
      RefuseShapes("it cannot join {0} and {1} along axis {2}", Describe(first),
                   Describe(part), axis);
    }
    total = CheckedAdd(total, shape[axis]);
  }
  shape[axis] = total;
  const Tensor y = call.Result(0, first.type, shape);
  if (ElementCount(shape) == 0) return;
  int64_t start = 0;
  for (const Value& part : parts) {
    Copy(call, part.tensor, Slice(y, axis, start, part.shape[axis]));
    start += part.shape[axis];
  }
}

void LowerConcat(Call& call) {
  std::vector<Value> parts;
  parts.reserve(call.input_count());
  for (size_t i = 0; i < call.input_count(); ++i)
    parts.push_back(call.ValueOf(i));
  JoinParts(call, std::move(parts));
}

void LowerConcatFromSequence(Call& call) {
  std::vector<Value> parts = call.ItemsOf(0);
  if (call.Flag("new_axis")) {
    for (Value& part : parts) {
      const size_t axis = call.Axis("axis", part.shape.size() + 1);
      part.shape.insert(part.shape.begin() + axis, 1);
      CheckShape(part.type, part.shape);
      if (!part.type.packed()) part.tensor = Unsqueeze(part.tensor, axis);
    }
  }
  JoinParts(call, std::move(parts));
}

void LowerTile(Call& call) {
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
  const Tensor y = call.Result(0, call.TypeOf(0), shape);
  if (ElementCount(shape) == 0) return;
  Tensor x = call.In(0);
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (repeats[axis] == 1) continue;
    x = Unsqueeze(x, axis);
    x.shape[axis] = repeats[axis];
    x.strides[axis] = 0;
  }
  Copy(call, x, Must(Reshape(y, x.shape)));
}

// `count` elements along an axis of the result from `to` on, which come from
// the input's at `from`, `step` apart.
struct Stretch {
  int64_t to = 0;
  int64_t count = 0;
  int64_t from = 0;
  int64_t step = 1;
};

// A padding that takes more copies than this stays opaque.
constexpr size_t kMaxPadCopies = 1024;

// The stretches of an axis of `extent` elements, padded to `total` of which
// `before` come first.
std::vector<Stretch> PadStretches(llvm::StringRef mode, int64_t extent,
                                  int64_t before, int64_t total) {
  if (mode == "constant" || extent == total) return {{before, extent}};
  if (extent == 0) RefuseShapes("it has no elements to pad with");
  std::vector<Stretch> stretches;
  for (int64_t to = 0; to < total; to += stretches.back().count) {
    Require(stretches.size() < kMaxPadCopies);
    const int64_t at = to - before;
    Stretch stretch;
    if (extent == 1) {
      stretch = {to, total, 0, 0};
    } else if (mode == "edge" && at < 0) {
      stretch = {to, -at, 0, 0};
    } else if (mode == "edge" && at >= extent) {
      stretch = {to, total, extent - 1, 0};
    } else {
      const int64_t period = mode == "reflect" ? 2 * (extent - 1) : extent;
      const int64_t phase = (at % period + period) % period;
      stretch = phase < extent
                    ? Stretch{to, extent - phase, phase, 1}
                    : Stretch{to, period - phase, period - phase, -1};
    }
    stretch.count = std::min(stretch.count, total - to);
    stretches.push_back(stretch);
  }
  return stretches;
}

// A negative pad crops, before anything is added.
void PadBy(Call& call, const Dims& before, const Dims& after,
           llvm::StringRef mode, const Input& value) {
  Dims shape = call.Shape(0);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    shape[axis] =
        CheckedAdd(CheckedAdd(shape[axis], before[axis]), after[axis]);
  }
  const Tensor y = call.Result(0, call.TypeOf(0), shape);
  if (ElementCount(shape) == 0) return;
  Tensor x = call.In(0);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t extent = x.shape[axis];
    const int64_t front = -std::clamp<int64_t>(before[axis], -extent, 0);
    const int64_t back = -std::clamp<int64_t>(after[axis], front - extent, 0);
    x = Slice(x, axis, front, extent - front - back);
  }
  if (mode == "constant" && x.shape != shape) {
    if (const Tensor* filler = std::get_if<Tensor>(&value)) {
      Copy(call, Must(Reshape(*filler, {})), y);
    } else {
      Fill(call, y, std::get<Scalar>(value));
    }
    if (ElementCount(x.shape) == 0) return;
  }
  std::vector<std::pair<Tensor, Tensor>> copies = {{x, y}};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    std::vector<std::pair<Tensor, Tensor>> finer;
    for (const Stretch& stretch :
         PadStretches(mode, x.shape[axis], std::max<int64_t>(before[axis], 0),
                      shape[axis])) {
      for (const auto& [from, to] : copies) {
        finer.emplace_back(
            Slice(from, axis, stretch.from, stretch.count, stretch.step),
            Slice(to, axis, stretch.to, stretch.count));
      }
      Require(finer.size() <= kMaxPadCopies);
    }
    copies = std::move(finer);
  }
  for (const auto& [from, to] : copies) Copy(call, from, to);
}

Dims AxesOrAll(const Dims& given, size_t rank) {
  if (!given.empty()) return CheckAxes(given, rank);
  Dims axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

void LowerPad(Call& call) {
  const size_t rank = call.Shape(0).size();
  call.DeclarePartly(0, call.TypeOf(0), Dims(rank, kUnknownExtent));
  const Dims pads = call.IntsOrInput("pads", 1);
  const Dims axes = AxesOrAll(call.IntsOrInput("axes", 3), rank);
  if (pads.size() != 2 * axes.size()) {
    RefuseShapes("pads {0} do not fit {1} axes", FormatShape(pads),
                 axes.size());
  }
  const llvm::StringRef mode = call.Text("mode", "constant");
  if (mode != "constant" && mode != "reflect" && mode != "edge" &&
      mode != "wrap") {
    Refuse("mode '{0}' is unknown", mode);
  }
  Dims before(rank);
  Dims after(rank);
  for (size_t i = 0; i < axes.size(); ++i) {
    before[axes[i]] = pads[i];
    after[axes[i]] = pads[axes.size() + i];
  }
  const bool has_value = call.Has(2) && ElementCount(call.Shape(2)) > 0;
  PadBy(call, before, after, mode,
        has_value ? Input(call.ValueOf(2).tensor)
                  : Input(Scalar(call.Real("value", 0))));
}

void LowerCenterCropPad(Call& call) {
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
  PadBy(call, before, after, "constant", Scalar(0));
}

void LowerTrilu(Call& call) {
  const Dims& shape = call.Shape(0);
  const int64_t rows = shape[CheckAxis(-2, shape.size())];
  const int64_t columns = shape.back();
  const Tensor y = call.Result(0, call.TypeOf(0), shape);
  if (ElementCount(shape) == 0) return;
  // One number for each diagonal, seen as a matrix of column less row.
  const Tensor kept = call.Temporary(DType::kI64, {rows + columns - 1});
  Fill(call, kept, 1 - rows, Scalar(1));
  Map(call, call.Flag("upper", true) ? Function::kGe : Function::kLe,
      {kept, call.Has(1) ? Input(call.In(1)) : Input(Scalar(0))}, kept);
  const Tensor mask{
      kept.storage, kept.dtype, {rows, columns}, {-1, 1}, rows - 1};
  Map(call, Function::kWhere, {mask, call.In(0), Scalar(0)}, y);
}

// `deep` is [N, C * B * B, H, W], and `wide` [N, C, H * B, W * B].
void MoveBlocks(Call& call, bool to_space) {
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
  const Tensor y = call.Result(
      0, call.TypeOf(0),
      to_space ? Dims{n, c, CheckedMul(h, block), CheckedMul(w, block)}
               : Dims{n, CheckedMul(c, area), h, w});
  if (ElementCount(y.shape) == 0) return;
  Tensor deep = to_space ? call.In(0) : y;
  deep = call.Text("mode", "DCR") == "CRD"
             ? Permute(Must(Reshape(deep, {n, c, block, block, h, w})),
                       {0, 1, 4, 2, 5, 3})
             : Permute(Must(Reshape(deep, {n, block, block, c, h, w})),
                       {0, 3, 4, 1, 5, 2});
  const Tensor wide = Must(Reshape(to_space ? y : call.In(0), deep.shape));
  Copy(call, to_space ? deep : wide, to_space ? wide : deep);
}

}  // namespace

void AddCopyRules(Rules& rules) {
  rules.Add("Cast",
            [](Call& call) { CastTo(call, Type::FromCode(call.Int("to"))); });
  rules.Add("CastLike", [](Call& call) { CastTo(call, call.TypeOf(1)); });
  rules.Add("Concat", LowerConcat);
  rules.Add("ConcatFromSequence", LowerConcatFromSequence);
  rules.Add("Tile", LowerTile);
  rules.Add("Pad", LowerPad);
  rules.Add("CenterCropPad", LowerCenterCropPad);
  rules.Add("Trilu", LowerTrilu);
  rules.Add("DepthToSpace", [](Call& call) { MoveBlocks(call, true); });
  rules.Add("SpaceToDepth", [](Call& call) { MoveBlocks(call, false); });
  rules.AddPlanned("ReverseSequence", [](Call& call) {
    call.Declare(0, call.TypeOf(0), call.Shape(0));
  });
}

}  // namespace memplan::onnx

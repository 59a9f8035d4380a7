// Operators that move elements without computing: each is a few strided copies.

#include <algorithm>

#include "planner/import/pt2/rules.h"
#include "schema/limits.h"

namespace memplan::pt2 {
namespace {

void Concatenate(AtenCall& call, const std::vector<Tensor>& inputs,
                 int64_t dim) {
  call.Concat(inputs, WrapAxis(dim, call.Expected().rank()), call.Result());
}

// Inputs of too low a rank gain axes of extent 1; a vector lies along
// `vector_axis`.
void StackAlong(AtenCall& call, int64_t dim, size_t vector_axis) {
  std::vector<Tensor> inputs = call.List(0);
  const size_t rank = call.Expected().rank();
  for (Tensor& x : inputs) {
    if (x.rank() == 1 && rank > 1 && vector_axis == 1) x = Unsqueeze(x, 0);
    while (x.rank() < rank) x = Unsqueeze(x, x.rank());
  }
  Concatenate(call, inputs, rank == 1 ? 0 : dim);
}

void Flip(AtenCall& call, const Dims& dims) {
  Tensor x = AtLeast1d(call.In(0));
  for (const int64_t dim : dims) x = Reverse(x, WrapAxis(dim, x.rank()));
  call.Copy(x, AtLeast1d(call.Result()));
}

// A circular padding before, and as much cropped after.
void LowerRoll(AtenCall& call) {
  Tensor x = AtLeast1d(call.In(0));
  Tensor y = AtLeast1d(call.Result());
  const Dims shifts = call.Ints("shifts");
  Dims dims = call.Ints("dims");
  if (dims.empty()) {
    x = call.ReshapeOrCopy(x, {ElementCount(x.shape)});
    y = ViewAs(y, x.shape);
    dims = {0};
  }
  Require(dims.size() == shifts.size());
  PadOptions pads{Dims(x.rank()), Dims(x.rank()), PadMode::kCircular};
  pads.crops_first = false;
  for (size_t i = 0; i < dims.size(); ++i) {
    const size_t axis = WrapAxis(dims[i], x.rank());
    pads.before[axis] += shifts[i] % std::max<int64_t>(x.shape[axis], 1);
    pads.after[axis] = -pads.before[axis];
  }
  Require(y.shape == x.shape);
  call.Pad(x, y, pads);
}

// PyTorch lists the pads of the last axis first.
void Pad(AtenCall& call, PadMode mode) {
  const Tensor x = call.In(0);
  const Tensor y = call.Result();
  const Dims given = call.Ints(1);
  Require(given.size() % 2 == 0 && given.size() / 2 <= x.rank() &&
          y.rank() == x.rank());
  PadOptions pads{Dims(x.rank()), Dims(x.rank()), mode, call.Number("value", 0),
                  /*crops_first=*/mode == PadMode::kCircular};
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t n = x.shape[axis];
    const size_t i = 2 * (x.rank() - 1 - axis);
    const int64_t before = pads.before[axis] = i < given.size() ? given[i] : 0;
    const int64_t after = pads.after[axis] =
        i < given.size() ? given[i + 1] : 0;
    Require(before >= -n && after >= -n && before <= kMaxBytes &&
            after <= kMaxBytes && before + n + after == y.shape[axis]);
    // PyTorch does not define wrapping round more than cropping leaves.
    Require(mode != PadMode::kCircular ||
            std::max(before, after) <=
                n + std::min<int64_t>(before, 0) + std::min<int64_t>(after, 0));
  }
  call.Pad(x, y, pads);
}

void LowerRepeatInterleave(AtenCall& call) {
  Require(call.node().overload == "self_int");
  const Tensor x = call.In(0);
  Dims shape = AtLeast1d(x).shape;
  const size_t axis = call.Axis("dim", shape.size(), -1);
  Require(
      !__builtin_mul_overflow(shape[axis], call.Int("repeats"), &shape[axis]));
  call.Repeat(x, ViewAs(call.Result(), shape), /*interleave=*/true);
}

void KeepTriangle(AtenCall& call, bool upper) {
  call.Triangle(call.In(0), upper, call.Number("diagonal", 0), call.Result());
}

}  // namespace

void AddCopyRules(Rules& rules) {
  // The constant behind lift_fresh must survive writes to its result.
  rules.Add(
      "clone _to_copy lift_fresh lift_fresh_copy prims.convert_element_type",
      [](AtenCall& call) { call.CopyOfSelf(); });
  rules.Add("copy", [](AtenCall& call) {
    // `x[0] = y` may give y leading axes of extent 1 that x[0] lacks.
    Tensor source = call.In("src");
    const Tensor y = call.Result();
    while (source.rank() > y.rank() && source.shape[0] == 1) {
      source = Select(source, 0, 0);
    }
    call.Copy(source, y);
  });
  rules.Add("native_dropout", [](AtenCall& call) {
    Require(!call.Flag("train", true) || call.Real("p", 0) == 0);
    call.CopyOfSelf();
    call.Fill(call.Result(1), 1);
  });
  rules.Add("cat concat concatenate", [](AtenCall& call) {
    Concatenate(call, call.List(0), call.Int("dim", 0));
  });
  rules.Add("stack", [](AtenCall& call) {
    std::vector<Tensor> inputs = call.List(0);
    const int64_t dim = call.Int("dim", 0);
    for (Tensor& x : inputs) x = Unsqueeze(x, WrapAxis(dim, x.rank() + 1));
    Concatenate(call, inputs, dim);
  });
  rules.Add("vstack row_stack", StackAlong, 0, 1);
  rules.Add("hstack column_stack", StackAlong, 1, 0);
  rules.Add("dstack", StackAlong, 2, 1);
  rules.Add("flip", [](AtenCall& call) { Flip(call, call.Ints("dims")); });
  rules.Add("flipud", [](AtenCall& call) { Flip(call, {0}); });
  rules.Add("fliplr", [](AtenCall& call) { Flip(call, {1}); });
  rules.Add("roll", LowerRoll);
  rules.Add("pad constant_pad_nd", [](AtenCall& call) {
    const llvm::StringRef mode = call.Text("mode", "constant");
    if (mode == "constant") return Pad(call, PadMode::kConstant);
    if (mode == "reflect") return Pad(call, PadMode::kReflect);
    Require(mode == "replicate" || mode == "circular");
    Pad(call, mode == "circular" ? PadMode::kCircular : PadMode::kReplicate);
  });
  rules.Add("reflection_pad1d reflection_pad2d reflection_pad3d", Pad,
            PadMode::kReflect);
  rules.Add("replication_pad1d replication_pad2d replication_pad3d", Pad,
            PadMode::kReplicate);
  rules.Add("repeat tile", [](AtenCall& call) {
    call.Repeat(call.In(0), call.Result(), /*interleave=*/false);
  });
  rules.Add("repeat_interleave", LowerRepeatInterleave);
  rules.Add("pixel_shuffle", [](AtenCall& call) {
    const auto [x, y] = PairPixels(call.In(0), call.Result(), call.Int(1));
    call.Copy(x, y);
  });
  rules.Add("pixel_unshuffle", [](AtenCall& call) {
    const auto [y, x] = PairPixels(call.Result(), call.In(0), call.Int(1));
    call.Copy(x, y);
  });
  rules.Add("tril", KeepTriangle, /*upper=*/false);
  rules.Add("triu", KeepTriangle, /*upper=*/true);
}

}  // namespace memplan::pt2

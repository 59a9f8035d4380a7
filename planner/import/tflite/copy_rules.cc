// Operators that only move elements, to places that are known when planning.

#include <algorithm>
#include <cmath>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/build/constants.h"
#include "planner/import/tflite/rules.h"
#include "schema/limits.h"

namespace memplan::tflite {
namespace {

constexpr int64_t kMaxBlockPlaces = 4096;

// The stored value that stands for 0.
Scalar StoredZero(const TensorInfo& info) {
  return IsNarrowInteger(info.dtype) ? info.ZeroPoint(0) : 0;
}

Dims IntsOfCount(OperatorCall& call, size_t i, size_t count) {
  Dims numbers = call.Ints(i);
  Require(numbers.size() == count);
  return numbers;
}

// One of the inputs, as the result holds its numbers.
Tensor InResultScheme(OperatorCall& call, size_t i) {
  Tensor values = call.Arg(i);
  Require(values.dtype == call.ResultInfo().dtype);
  if (!call.IsQuantized(i) || call.ResultInfo().Scales().empty()) return values;
  const Quantized x = call.QuantizedArg(i);
  const Quantized y = call.QuantizedResult();
  if (x.SameScheme(y)) return values;
  if (values.dtype != DType::kU8) {
    Decline("its inputs and its result must be quantised alike");
  }
  const float ratio = x.scale() * (1 / y.scale());
  const float offset = static_cast<float>(-x.zero_point()) * ratio;
  Tensor converted = call.Temporary(values.dtype, values.shape);
  call.quantized().Lookup(values, converted, [&](int32_t value) {
    const float scaled = static_cast<float>(value) * ratio;
    return double{std::round(scaled + offset)} + y.zero_point();
  });
  return converted;
}

void LowerConcatenation(OperatorCall& call) {
  const auto& options = call.Options<wire::Concatenation>();
  if (options.activation() != Activation::kNone) {
    Decline("it has a fused activation");
  }
  std::vector<Tensor> parts;
  for (size_t i = 0; i < call.arg_count(); ++i) {
    parts.push_back(InResultScheme(call, i));
  }
  const Tensor y = call.Result();
  call.Concat(parts, WrapAxis(options.axis(), y.rank()), y);
}

void LowerPack(OperatorCall& call) {
  const Tensor y = call.Result();
  const size_t axis = WrapAxis(call.Options<wire::Pack>().axis(), y.rank());
  std::vector<Tensor> parts;
  for (size_t i = 0; i < call.arg_count(); ++i) {
    const Tensor x = call.Arg(i);
    Require(x.rank() + 1 == y.rank() && x.dtype == y.dtype);
    parts.push_back(Unsqueeze(x, axis));
  }
  call.Concat(parts, axis, y);
}

// The results' own shapes say where to cut.
void GiveParts(OperatorCall& call, const Tensor& x, int64_t signed_axis,
               bool keeps_axis) {
  Require(x.rank() > 0);
  const size_t axis = WrapAxis(signed_axis, x.rank());
  int64_t start = 0;
  for (size_t i = 0; i < call.result_count(); ++i) {
    const Dims& shape = call.ResultInfo(i).shape;
    Require(!keeps_axis || shape.size() == x.rank());
    const int64_t count = keeps_axis ? shape[axis] : 1;
    Require(start + count <= x.shape[axis]);
    call.Give(Slice(x, axis, start, count), i);
    start += count;
  }
}

void LowerSlice(OperatorCall& call) {
  Tensor x = call.Arg(0);
  const Dims begin = IntsOfCount(call, 1, x.rank());
  const Dims size = IntsOfCount(call, 2, x.rank());
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t left = x.shape[axis] - begin[axis];
    const int64_t count = size[axis] == -1 ? left : size[axis];
    Require(begin[axis] >= 0 && count >= 0 && count <= left);
    x = Slice(x, axis, begin[axis], count);
  }
  call.Give(x);
}

// As Python's slices. New and dropped axes change only the shape.
void LowerStridedSlice(OperatorCall& call) {
  const auto& options = call.Options<wire::StridedSlice>();
  Tensor x = call.Arg(0);
  const Dims begin = call.Ints(1);
  const Dims end = IntsOfCount(call, 2, begin.size());
  const Dims steps = IntsOfCount(call, 3, begin.size());
  Require(begin.size() < 32);
  size_t axis = 0;
  for (size_t i = 0; i < begin.size(); ++i) {
    const auto has = [&](int32_t mask) { return (mask >> i & 1) != 0; };
    if (has(options.ellipsis_mask())) {
      axis = x.rank();
      for (size_t later = i + 1; later < begin.size(); ++later) {
        if ((options.new_axis_mask() >> later & 1) == 0) --axis;
      }
      continue;
    }
    if (has(options.new_axis_mask())) continue;
    const int64_t step = steps[i];
    Require(axis < x.rank() && step != 0);
    const int64_t extent = x.shape[axis];
    const int64_t near = step > 0 ? 0 : extent - 1;
    const int64_t far = step > 0 ? extent : -1;
    const auto place = [&](int64_t index) {
      return std::clamp(index < 0 ? index + extent : index, std::min(near, far),
                        std::max(near, far));
    };
    const int64_t first = has(options.begin_mask()) ? near : place(begin[i]);
    int64_t stop = has(options.end_mask())
                       ? far
                       : place(options.offset() ? first + end[i] : end[i]);
    if (has(options.shrink_mask())) stop = place(first) + (step > 0 ? 1 : -1);
    const int64_t count =
        DivideUp(step > 0 ? stop - first : first - stop, std::abs(step));
    Require(count > 0 && first >= 0 && first < extent);
    x = Slice(x, axis++, first, count, count > 1 ? step : 1);
  }
  call.Give(x);
}

void LowerTranspose(OperatorCall& call) {
  const Tensor x = call.Arg(0);
  const Dims order = WrapAxes(call.Ints(1), x.rank());
  Require(std::ranges::is_permutation(order, AxesFrom(0, x.rank())));
  call.Give(Permute(x, order));
}

void LowerReverse(OperatorCall& call) {
  Tensor x = AtLeast1d(call.Arg(0));
  for (const int64_t axis : WrapAxes(call.Ints(1), x.rank())) {
    x = Reverse(x, axis);
  }
  call.Give(x);
}

void PadBy(OperatorCall& call, PadOptions options) {
  Tensor x = call.Arg(0);
  Tensor y = call.Result();
  Require(x.rank() == y.rank() && x.dtype == y.dtype);
  const Dims pads = IntsOfCount(call, 1, 2 * x.rank());
  // FoldPads finds the padding of an image in the axes of its convolution.
  const Dims order = x.rank() == 4 ? Dims{0, 3, 1, 2} : AxesFrom(0, x.rank());
  for (const int64_t axis : order) {
    const int64_t before = pads[2 * axis];
    const int64_t after = pads[2 * axis + 1];
    Require(before >= 0 && after >= 0 &&
            before + x.shape[axis] + after == y.shape[axis]);
    options.before.push_back(before);
    options.after.push_back(after);
  }
  call.Pad(Permute(x, order), Permute(y, order), options);
}

void LowerPad(OperatorCall& call) {
  Input value = StoredZero(call.ResultInfo());
  if (call.Has(2)) {
    const Tensor given = ViewAs(call.Arg(2), {});
    value = call.IsConstant(2) ? Input(call.Numbers(2).front()) : given;
  }
  PadBy(call, {.value = value});
}

void LowerMirrorPad(OperatorCall& call) {
  const bool symmetric = call.Options<wire::MirrorPad>().mode() != 0;
  PadBy(call, {.mode = symmetric ? PadMode::kSymmetric : PadMode::kReflect});
}

// Pairs `deep`[N, H, W, b * b * C] with `wide`[N, H * b, W * b, C].
std::pair<Tensor, Tensor> PairBlocks(const Tensor& deep, const Tensor& wide,
                                     int64_t block) {
  Require(block > 0 && block <= kMaxBlockPlaces && deep.dtype == wide.dtype);
  const auto [blocks, pixels] = PairPixels(
      ChannelsFirst(deep), ChannelsFirst(wide), block, /*channels_last=*/true);
  return {MoveToBack(blocks, {1}), MoveToBack(pixels, {1})};
}

// Each place within a block of `space` has a batch of its own in `batches`. The
// margins before the spatial axes are padded or cropped.
void CopyBlocks(OperatorCall& call, const Tensor& space, const Tensor& batches,
                bool to_batches) {
  const Dims block = call.Ints(1);
  const Dims margins = IntsOfCount(call, 2, 2 * block.size());
  const int64_t places = Must(CheckedElementCount(block));
  Require(block.size() < space.rank() && batches.rank() == space.rank() &&
          space.dtype == batches.dtype && places <= kMaxBlockPlaces &&
          places > 0 && batches.shape[0] == places * space.shape[0]);
  for (size_t i = 0; i < block.size(); ++i) {
    Require(margins[2 * i] >= 0 && margins[2 * i + 1] >= 0 &&
            margins[2 * i] + space.shape[i + 1] + margins[2 * i + 1] ==
                block[i] * batches.shape[i + 1]);
  }
  if (to_batches && ElementCount(space.shape) < ElementCount(batches.shape)) {
    call.Fill(batches, StoredZero(call.ResultInfo()));
  }
  for (int64_t place = 0; place < places; ++place) {
    Tensor spread = space;
    Tensor batch = Slice(batches, 0, place * space.shape[0], space.shape[0]);
    int64_t rest = place;
    for (size_t axis = block.size(); axis > 0; --axis) {
      const int64_t step = block[axis - 1];
      const int64_t origin = rest % step - margins[2 * (axis - 1)];
      const int64_t skipped = DivideUp(std::max<int64_t>(-origin, 0), step);
      const int64_t first = origin + skipped * step;
      const int64_t count =
          DivideUp(std::max<int64_t>(space.shape[axis] - first, 0), step);
      spread = Slice(spread, axis, count > 0 ? first : 0, count, step);
      batch = Slice(batch, axis, count > 0 ? skipped : 0, count);
      rest /= step;
    }
    if (ElementCount(spread.shape) == 0) continue;
    call.Copy(to_batches ? spread : batch, to_batches ? batch : spread);
  }
}

void GiveNumbers(OperatorCall& call, const Dims& numbers) {
  const Tensor list =
      AddConstant(call.graph(), "shape", DType::kI64, {std::ssize(numbers)},
                  std::vector<int64_t>(numbers.begin(), numbers.end()));
  call.Give(call.Cast(list, call.ResultInfo().dtype));
}

void LowerFill(OperatorCall& call) {
  const Tensor value = ViewAs(call.Arg(1), {});
  if (!call.IsConstant(1)) return call.Copy(value, call.Result());
  call.Fill(call.Result(), call.Numbers(1).front());
}

void LowerRange(OperatorCall& call) {
  const std::vector<Scalar> start = call.Numbers(0);
  const std::vector<Scalar> step = call.Numbers(2);
  Require(start.size() == 1 && step.size() == 1 && call.IsConstant(1));
  call.Fill(call.Result(), start.front(), step.front());
}

}  // namespace

void AddCopyRules(Rules& rules) {
  rules.AddView("RESHAPE SQUEEZE EXPAND_DIMS",
                [](OperatorCall& call) { call.Give(call.Arg(0)); });
  rules.Add("CONCATENATION", LowerConcatenation);
  rules.Add("PACK", LowerPack);
  rules.Add("UNPACK", [](OperatorCall& call) {
    GiveParts(call, call.Arg(0), call.Options<wire::Unpack>().axis(), false);
  });
  rules.Add("SPLIT", [](OperatorCall& call) {
    GiveParts(call, call.Arg(1), call.Int(0), true);
  });
  rules.Add("SPLIT_V", [](OperatorCall& call) {
    GiveParts(call, call.Arg(0), call.Int(2), true);
  });
  rules.Add("SLICE", LowerSlice);
  rules.Add("STRIDED_SLICE", LowerStridedSlice);
  rules.Add("TRANSPOSE", LowerTranspose);
  rules.Add("REVERSE_V2", LowerReverse);
  rules.Add("PAD PADV2", LowerPad);
  rules.Add("MIRROR_PAD", LowerMirrorPad);
  rules.Add("DEPTH_TO_SPACE", [](OperatorCall& call) {
    const auto [deep, wide] = PairBlocks(
        call.Arg(0), call.Result(), call.Options<wire::DepthToSpace>().block());
    call.Copy(deep, wide);
  });
  rules.Add("SPACE_TO_DEPTH", [](OperatorCall& call) {
    const auto [deep, wide] = PairBlocks(
        call.Result(), call.Arg(0), call.Options<wire::SpaceToDepth>().block());
    call.Copy(wide, deep);
  });
  rules.Add("SPACE_TO_BATCH_ND", [](OperatorCall& call) {
    CopyBlocks(call, call.Arg(0), call.Result(), true);
  });
  rules.Add("BATCH_TO_SPACE_ND", [](OperatorCall& call) {
    CopyBlocks(call, call.Result(), call.Arg(0), false);
  });
  rules.Add("BROADCAST_TO", [](OperatorCall& call) {
    call.Give(BroadcastTo(call.Arg(0), call.ResultInfo().shape));
  });
  rules.Add("TILE", [](OperatorCall& call) {
    call.Repeat(call.Arg(0), call.Result(), /*interleave=*/false);
  });
  rules.Add("FILL", LowerFill);
  rules.Add("RANGE", LowerRange);
  rules.Add("ZEROS_LIKE",
            [](OperatorCall& call) { call.Fill(call.Result(), 0); });
  rules.Add("SHAPE", [](OperatorCall& call) {
    GiveNumbers(call, call.ArgInfo(0).shape);
  });
  rules.Add("RANK", [](OperatorCall& call) {
    GiveNumbers(call, {std::ssize(call.ArgInfo(0).shape)});
  });
  rules.Add("BROADCAST_ARGS", [](OperatorCall& call) {
    GiveNumbers(call, Must(JointShape(call.Ints(0), call.Ints(1))));
  });
}

}  // namespace memplan::tflite

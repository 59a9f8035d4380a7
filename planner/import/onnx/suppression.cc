#include "planner/import/onnx/suppression.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "planner/build/suppression.h"

namespace memplan::onnx {
namespace {

constexpr llvm::StringLiteral kElementwiseOperators =
    "Abs Add And Cast Ceil Clip Div Equal Exp Floor Greater GreaterOrEqual "
    "Identity Less LessOrEqual Max Min Mul Neg Not Or Relu Round Sigmoid Sqrt "
    "Sub Where";

Padding PaddingOfGather(const OnnxCall& call) {
  const std::optional<Padding>& data = call.ValueOf(0).padding;
  const std::optional<Padding>& indices = call.ValueOf(1).padding;
  const size_t axis = call.Axis("axis", call.Shape(0).size(), 0);
  if (!data) return Must(indices).At(axis + Must(indices).axis);
  Require(!indices && axis != data->axis);
  return data->At(data->axis < axis ? data->axis
                                    : data->axis + call.Shape(1).size() - 1);
}

// Only numbers that count from the front mean the same with padding.
Padding PaddingOfSlice(const OnnxCall& call, const Dims& shape) {
  Padding padding = Must(call.ValueOf(0).padding);
  const Dims starts = call.IntsOrInput("starts", 1);
  const Dims ends = call.IntsOrInput("ends", 2);
  const Dims axes = call.IntsOrInput("axes", 3);
  const Dims steps = call.IntsOrInput("steps", 4);
  for (const Dims* list : {&ends, &axes, &steps}) {
    Require(list->size() == starts.size() || (list != &ends && list->empty()));
  }
  for (size_t i = 0; i < starts.size(); ++i) {
    if ((axes.empty() ? i : CheckAxis(axes[i], shape.size())) != padding.axis) {
      continue;
    }
    const int64_t step = steps.empty() ? 1 : steps[i];
    const int64_t count = shape[padding.axis];
    Require(starts[i] >= 0 && ends[i] >= 0 && step > 0);
    padding.marks =
        Slice(padding.marks, 0, count > 0 ? starts[i] : 0, count, step);
  }
  return padding;
}

// The rows must be the axis that it infers.
Padding PaddingOfReshape(const OnnxCall& call, const Dims& shape) {
  const Padding padding = Must(call.ValueOf(0).padding);
  const Dims asked = call.ConstantInts(1);
  const size_t axis = llvm::find(asked, -1) - asked.begin();
  const Dims& given = call.Shape(0);
  Require(axis < shape.size() && shape[axis] == given[padding.axis] &&
          !llvm::is_contained(asked, 0) &&
          ElementCount(std::span(shape).first(axis)) ==
              ElementCount(std::span(given).first(padding.axis)));
  return padding.At(axis);
}

Padding PaddingOfResult(const OnnxCall& call, const Dims& shape) {
  const std::string& op = call.site().origin.op;
  const size_t rank = shape.size();
  std::vector<MaybePadded> inputs;
  for (const std::optional<OnnxValue>& x : call.site().inputs) {
    if (x) inputs.push_back({x->shape, x->padding});
  }
  if (llvm::is_contained(llvm::split(kElementwiseOperators, ' '), op)) {
    return JointPadding(inputs, rank);
  }
  if (op == "Gather") return PaddingOfGather(call);
  if (op == "GatherND") {
    const Padding padding = Must(call.ValueOf(1).padding);
    Require(!inputs.front().padding && call.Int("batch_dims", 0) == 0 &&
            padding.axis + 1 < call.Shape(1).size());
    return padding;
  }
  if (op == "Concat") {
    const Padding joint = JointPadding(inputs, rank);
    Require(call.Axis("axis", rank) != joint.axis);
    return joint;
  }
  if (op == "Slice") return PaddingOfSlice(call, shape);
  if (op == "Reshape") return PaddingOfReshape(call, shape);
  const Padding padding = Must(inputs.front().padding);
  if (op == "Split") {
    Require(call.Axis("axis", rank, 0) != padding.axis);
    return padding;
  }
  if (op == "Transpose") {
    const Dims order = CheckAxes(call.Ints("perm"), rank);
    return padding.At(
        order.empty() ? rank - 1 - padding.axis
                      : llvm::find(order, static_cast<int64_t>(padding.axis)) -
                            order.begin());
  }
  Require(op == "Squeeze" || op == "Unsqueeze");
  const Dims axes = call.IntsOrInput("axes", 1);
  Require(!axes.empty());
  return op == "Squeeze"
             ? padding.Without(CheckAxes(axes, call.Shape(0).size()))
             : padding.With(CheckAxes(axes, rank));
}

bool HasPlainOperands(const OnnxCall& call) {
  const Dims& scores = call.Shape(1);
  for (const size_t i : {0, 1, 3, 4}) {
    if (i > 1 && !call.Has(i)) continue;
    if (call.TypeOf(i) != DType::kF32) return false;
    if (i > 1 && ElementCount(call.Shape(i)) != 1) return false;
  }
  return call.Shape(0) == Dims{scores[0], scores[2], 4} &&
         (!call.Has(2) ||
          (call.TypeOf(2) == DType::kI64 && call.IsConstant(2))) &&
         call.site().sizing().exact();
}

}  // namespace

std::optional<OnnxValue> LowerSuppression(OnnxCall& call,
                                          Dimensions& dimensions) {
  if (call.result_count() != 1 || !call.Wants(0) || !HasPlainOperands(call)) {
    return {};
  }
  const OnnxValue sized = SizeResult(call, 0, dimensions, "");
  OnnxValue y =
      call.importer().Add(call.site().ResultName(0), sized.type, sized.shape);
  y.sizing = sized.sizing;
  SuppressionOptions options{
      .format = call.Flag("center_point_box") ? BoxFormat::kCenterAndSize
                                              : BoxFormat::kAnyCorners,
      .most_kept = call.Has(2) ? call.ConstantNumber(2).integer : 0,
      .failure = Format("it keeps more than {0} boxes; raise --dim {1}",
                        y.shape[0], y.sizing.axis)};
  if (call.Has(3)) options.overlap = ViewAs(call.In(3), {});
  if (call.Has(4)) options.least_score = ViewAs(call.In(4), {});
  RegionBuilder build(call.importer(), call.site().origin);
  SuppressBoxes(build, call.In(0), call.In(1), options, y.tensor);
  y.padding = {Select(y.tensor, 1, 0)};
  return y;
}

void FollowPadding(ModelImporter& importer, const Site& site,
                   OnnxValues& results) {
  if (llvm::none_of(site.inputs,
                    [](const auto& x) { return x && x->padding; })) {
    return;
  }
  const OnnxCall call(importer, site);
  const std::string reader =
      Format("{0} '{1}'", site.origin.op, site.origin.name);
  try {
    for (size_t i = 0; i < results.size(); ++i) {
      if (!site.Wants(i)) continue;
      results[i].padding = PaddingOfResult(call, results[i].shape);
      Require(results[i].padding->Fits(results[i].shape));
    }
  } catch (const Unsupported&) {
    throw PaddingMisread(reader);
  } catch (const DataDependent&) {
    throw PaddingMisread(reader);
  }
}

}  // namespace memplan::onnx

#include "planner/import/onnx/suppression.h"

#include <set>

#include "llvm/ADT/STLExtras.h"
#include "planner/build/suppression.h"

namespace memplan::onnx {
namespace {

// Whether an operand of a later node is an initializer, or the tensor of a
// Constant, whose integers pass the test.
bool IsConstantThat(OnnxCall& call, const std::string& name,
                    llvm::function_ref<bool(const Dims&)> passes) {
  const SourceGraph& graph = call.site().scope.graph();
  const SourceTensor* source = nullptr;
  if (graph.initializers.contains(name)) source = &graph.initializers.at(name);
  for (const SourceNode& node : graph.nodes) {
    if (node.origin.op != "Constant" || node.attributes.size() != 1 ||
        !llvm::is_contained(node.outputs, name)) {
      continue;
    }
    const Attribute& value = node.attributes.front();
    if (value.kind == Attribute::Kind::kInts) return passes(value.ints);
    if (!value.tensors.empty()) source = &value.tensors.front();
  }
  if (source == nullptr) return false;
  const OnnxValue value = call.importer().Weight(*source, name);
  if (value.type != DType::kI64) return false;
  Dims integers;
  for (const Scalar& each : call.importer().constants().Numbers(value.tensor)) {
    integers.push_back(each.integer);
  }
  return passes(integers);
}

// Whether the node's result is the true one followed by -1s, if its first input
// is. These are what exporters write to take the column of boxes.
bool KeepsPadding(OnnxCall& call, const SourceNode& node) {
  const std::string& op = node.origin.op;
  if (op == "Identity") return true;
  if (op == "Squeeze") return node.inputs.size() + node.attributes.size() > 1;
  if (op == "Gather") {
    return llvm::any_of(node.attributes, [](const Attribute& attribute) {
      return attribute.name == "axis" && attribute.ints == Dims{1};
    });
  }
  if (op != "Reshape" && op != "Slice") return false;
  const auto fits = [&](const Dims& integers) {
    if (op == "Reshape") return !integers.empty() && integers.front() == -1;
    return llvm::all_of(integers, [](int64_t each) { return each >= 0; });
  };
  return node.inputs.size() > 1 &&
         llvm::all_of(llvm::drop_begin(node.inputs), [&](const auto& name) {
           return name.empty() || IsConstantThat(call, name, fits);
         });
}

bool PaddingReachesOnlyOutputs(OnnxCall& call) {
  // It bounds the work.
  constexpr size_t kMaxPaddedValues = 16;
  std::set<std::string> padded = {call.site().node.outputs.front()};
  const auto is_padded = [&](const std::string& name) {
    return !name.empty() && padded.contains(name);
  };
  for (const SourceNode& node : call.site().scope.graph().nodes) {
    for (const Attribute& attribute : node.attributes) {
      for (const SourceGraph& graph : attribute.graphs) {
        if (llvm::any_of(graph.captures, is_padded)) return false;
      }
    }
    if (llvm::none_of(node.inputs, is_padded)) continue;
    if (padded.size() >= kMaxPaddedValues ||
        llvm::any_of(llvm::drop_begin(node.inputs), is_padded) ||
        !KeepsPadding(call, node)) {
      return false;
    }
    padded.insert(node.outputs.begin(), node.outputs.end());
  }
  return true;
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
  if (call.result_count() != 1 || !call.Wants(0) || !HasPlainOperands(call) ||
      !PaddingReachesOnlyOutputs(call)) {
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
  return y;
}

}  // namespace memplan::onnx

#include <algorithm>
#include <optional>

#include "llvm/ADT/STLExtras.h"
#include "planner/hosts/executorch/xnnpack_graph.h"
#include "schema/support/error.h"

namespace memplan::pte::xnnpack {
namespace {

// Each function gives nothing for operands that XNNPACK would refuse.
using MaybeShape = std::optional<Shape>;

MaybeShape Broadcast(llvm::ArrayRef<int64_t> a, llvm::ArrayRef<int64_t> b) {
  if (a.size() < b.size()) std::swap(a, b);
  Shape result(a.begin(), a.end());
  for (size_t i = 0; i < b.size(); ++i) {
    int64_t& size = result[a.size() - b.size() + i];
    if (size != b[i] && size != 1 && b[i] != 1) return std::nullopt;
    if (size == 1) size = b[i];
  }
  return result;
}

// Also sets the sizes of the node's matrices.
MaybeShape Multiplied(Node& node, const Shape& input, const Shape& weights) {
  const bool batched = node.kind == Kind::kMatmul;
  if (weights.size() < 2 || input.size() < (batched ? 2U : 1U)) {
    return std::nullopt;
  }
  const llvm::ArrayRef<int64_t> axes = weights;
  const int64_t rows =
      batched ? axes[axes.size() - 2] : CappedProduct(axes.drop_back());
  node.depth = node.depth_first ? rows : axes.back();
  node.width = node.depth_first ? axes.back() : rows;
  if (input.back() != node.depth) return std::nullopt;
  MaybeShape result = input;
  if (batched) {
    node.groups = CappedProduct(axes.drop_back(2));
    result = Broadcast(llvm::ArrayRef<int64_t>(input).drop_back(2),
                       axes.drop_back(2));
    if (result) result->append(input.end() - 2, input.end());
  }
  if (result) result->back() = node.width;
  return result;
}

MaybeShape Windowed(const Node& node, Shape shape) {
  if (shape.size() != 4) return std::nullopt;
  for (size_t i = 0; i < 2; ++i) {
    const Window& window = node.windows[i];
    int64_t& size = shape[i + 1];
    if (size == 0 || window.size == 0 || window.stride == 0)
      return std::nullopt;
    const int64_t reach = CappedProduct({window.size - 1, window.dilation}) + 1;
    if (node.kind == Kind::kTransposedConv) {
      size = std::max<int64_t>(CappedProduct({size - 1, window.stride}) +
                                   window.extra + reach - window.padding,
                               0);
    } else {
      size =
          std::max<int64_t>(size + window.padding - reach, 0) / window.stride +
          1;
    }
  }
  if (node.kind == Kind::kConv || node.kind == Kind::kTransposedConv) {
    shape[3] = CappedProduct({node.groups, node.width});
  }
  return shape;
}

MaybeShape Reshaped(Shape shape, int64_t elements) {
  if (auto* const open = llvm::find(shape, 0); open != shape.end()) {
    *open = 1;
    *open = elements / std::max<int64_t>(CappedProduct(shape), 1);
  }
  if (CappedProduct(shape) != elements) return std::nullopt;
  return shape;
}

// For the kinds that have one entry of `axes` for each axis.
MaybeShape AxisByAxis(const Node& node, const Shape& input) {
  if (node.axes.size() != input.size()) return std::nullopt;
  Shape result = input;
  for (size_t i = 0; i < input.size(); ++i) {
    if (node.kind == Kind::kPad) {
      result[i] += node.axes[i];
    } else if (node.kind == Kind::kTranspose) {
      if (node.axes[i] >= std::ssize(input)) return std::nullopt;
      result[i] = input[node.axes[i]];
    } else {
      if (node.sizes.size() != input.size()) return std::nullopt;
      result[i] = std::max<int64_t>(input[i] - node.axes[i], 0);
      if (node.sizes[i] != 0) result[i] = std::min(result[i], node.sizes[i]);
    }
  }
  return result;
}

MaybeShape Concatenated(const Graph& graph, const Node& node) {
  Shape result = graph.values[node.inputs[0]].shape;
  const int64_t axis = node.axes[0];
  for (const uint32_t input : llvm::drop_begin(node.inputs)) {
    const Shape& shape = graph.values[input].shape;
    if (shape.size() != result.size() || axis >= std::ssize(shape)) {
      return std::nullopt;
    }
    result[axis] += shape[axis];
  }
  return result;
}

MaybeShape ResultShape(const Graph& graph, Node& node) {
  const Shape& input = graph.values[node.inputs[0]].shape;
  Shape result = input;
  switch (node.kind) {
    case Kind::kUnary:
    case Kind::kClamp:
    case Kind::kCopy:
    case Kind::kSoftmax:
    case Kind::kQuantise:
      break;
    case Kind::kBinary:
    case Kind::kBound:
      return Broadcast(input, graph.values[node.inputs[1]].shape);
    case Kind::kLinear:
    case Kind::kMatmul:
      return Multiplied(node, input, graph.values[node.inputs[1]].shape);
    case Kind::kConv:
    case Kind::kTransposedConv:
    case Kind::kAveragePool:
    case Kind::kMaxPool:
    case Kind::kArgMaxPool:
      return Windowed(node, input);
    case Kind::kMean:
      if (input.size() < 3) return std::nullopt;
      result.erase(result.end() - 3, result.end() - 1);
      if (node.keeps_axes) result.insert(result.end() - 1, 2, 1);
      break;
    case Kind::kResize:
      if (input.size() != 4) return std::nullopt;
      llvm::copy(node.axes, result.begin() + 1);
      break;
    case Kind::kReshape:
      return Reshaped(node.axes, CappedProduct(input));
    case Kind::kPad:
    case Kind::kTranspose:
    case Kind::kSlice:
      return AxisByAxis(node, input);
    case Kind::kConcat:
      return Concatenated(graph, node);
  }
  return result;
}

}  // namespace

llvm::Error InferShapes(Graph& graph, std::span<const Shape> arguments) {
  for (Value& value : graph.values) {
    if (!value.argument || arguments.empty()) continue;
    if (*value.argument >= arguments.size()) {
      return BadInput("its call lacks argument {0}", *value.argument);
    }
    value.shape = arguments[*value.argument];
  }
  const auto too_large = [](int64_t size) { return size >= kTooManyBytes; };
  for (Node& node : graph.nodes) {
    const MaybeShape shape = ResultShape(graph, node);
    if (!shape) return BadInput("the shapes of a node's operands do not agree");
    if (too_large(CappedProduct(*shape)) || llvm::any_of(*shape, too_large)) {
      return BadInput("its sizes overflow");
    }
    for (const uint32_t output : node.outputs) {
      graph.values[output].shape = *shape;
    }
  }
  return llvm::Error::success();
}

}  // namespace memplan::pte::xnnpack

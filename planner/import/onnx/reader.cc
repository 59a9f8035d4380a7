#include "planner/import/onnx/reader.h"

#include <new>
#include <utility>

#include "planner/import/onnx/lower.h"
#include "planner/import/onnx/opaque.h"

namespace memplan::onnx {
namespace {

// An input that --dim names whole becomes a constant.
Value PinnedInput(const std::string& name, Type type, const Dims& shape,
                  int64_t number, Builder& builder) {
  const bool fits = type == DType::kI64 ||
                    (type == DType::kI32 && number <= INT32_MAX) ||
                    (type == DType::kBool && number <= 1);
  if (!fits || CheckedElementCount(shape) != 1) {
    Refuse("it is {0}, which --dim cannot set to {1}; name an axis, as in {2}",
           Describe({type, shape}), number, AxisName(name, 0));
  }
  return Value::Of(builder.Literal(name, type.dtype(), shape, {number}));
}

Value AddInput(const ValueInfo& input, Builder& builder,
               Dimensions& dimensions) {
  const Type type = Type::FromCode(input.type_code);
  if (!input.shape) Refuse("it has no shape; declare one in the model");
  Dims shape;
  for (const SourceExtent& extent : *input.shape) {
    const std::optional<int64_t> known =
        dimensions.Extent(input.name, shape.size(), extent);
    if (!known) Refuse("'{0}' has no value", extent.symbol);
    shape.push_back(*known);
  }
  if (const std::optional<int64_t> number = dimensions.Pinned(input.name)) {
    return PinnedInput(input.name, type, shape, *number, builder);
  }
  Value value = builder.Add(input.name, type, shape);
  builder.entry().inputs.push_back({input.name, Write(value.tensor)});
  return value;
}

Graph ReadGraph(const std::string& path, std::span<const DimBinding> dims) {
  const Model model = ParseModel(path);
  if (model.graph.outputs.empty()) Refuse("the graph has no outputs");
  for (const ValueInfo& input : model.graph.inputs) CheckIsTensor(input);
  Dimensions dimensions(model.graph, dims);
  Builder builder(path);
  const Frame frame{model.opsets};
  Scope scope(model.graph, frame);
  for (const ValueInfo& input : model.graph.inputs) {
    try {
      scope.Bind(input.name, AddInput(input, builder, dimensions));
    } catch (const Refusal& refusal) {
      Refuse("input '{0}': {1}", input.name, refusal.what());
    }
  }
  Lowerer lowerer(model, builder, dimensions);
  const std::vector<Value> outputs = lowerer.LowerGraph(scope);
  for (size_t i = 0; i < outputs.size(); ++i) {
    builder.entry().outputs.push_back(
        {model.graph.outputs[i], Read(outputs[i].tensor)});
  }
  Graph graph = std::move(builder).Finish();
  graph.dims = std::move(dimensions).Finish();
  graph.fingerprint = Fingerprint(model, graph.dims, lowerer.shapes_digest());
  return graph;
}

}  // namespace
}  // namespace memplan::onnx

namespace memplan {

llvm::Expected<Graph> ReadOnnx(const std::string& path,
                               std::span<const DimBinding> dims) {
  try {
    return onnx::ReadGraph(path, dims);
  } catch (const Refusal& refusal) {
    return BadInput("{0}", refusal.what());
  } catch (const std::bad_alloc&) {
    return EnvironmentFailure("out of memory while reading the graph");
  }
}

}  // namespace memplan

#include "planner/import/onnx/reader.h"

#include <utility>

#include "planner/import/common/dynamic_axes.h"
#include "planner/import/onnx/lower.h"
#include "planner/import/onnx/model.h"
#include "planner/import/onnx/suppression.h"

namespace memplan::onnx {
namespace {

// An input that --dim names whole becomes a constant.
OnnxValue PinnedInput(const std::string& name, Type type, const Dims& shape,
                      int64_t number, ModelImporter& importer) {
  const bool fits = type == DType::kI64 ||
                    (type == DType::kI32 && number <= INT32_MAX) ||
                    (type == DType::kBool && number <= 1);
  if (!fits || CheckedElementCount(shape) != 1) {
    Refuse("it is {0}, which --dim cannot set to {1}; name an axis, as in {2}",
           Describe({type, shape}), number, AxisName(name, 0));
  }
  return OnnxValue::Of(importer.Literal(name, type.dtype(), shape, {number}));
}

OnnxValue AddInput(const ValueInfo& input, ModelImporter& importer,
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
    return PinnedInput(input.name, type, shape, *number, importer);
  }
  OnnxValue value = importer.Add(input.name, type, shape);
  importer.entry().inputs.push_back({input.name, Write(value.tensor)});
  return value;
}

Graph LowerModel(const Model& model, const std::string& path,
                 std::span<const DimBinding> dims, KeptOpaque kept) {
  if (model.graph.outputs.empty()) Refuse("the graph has no outputs");
  for (const ValueInfo& input : model.graph.inputs) CheckIsTensor(input);
  Dimensions dimensions(model.graph, dims);
  ModelImporter importer(path);
  const Frame frame{model.opsets};
  Scope scope(model.graph, frame);
  for (const ValueInfo& input : model.graph.inputs) {
    try {
      scope.Bind(input.name, AddInput(input, importer, dimensions));
    } catch (const Refusal& refusal) {
      Refuse("input '{0}': {1}", input.name, refusal.what());
    }
  }
  Lowerer lowerer(model, importer, dimensions, kept);
  OnnxValues outputs;
  try {
    outputs = lowerer.LowerGraph(scope);
  } catch (const Refusal&) {
    // A guess at a missing bound may be to blame.
    dimensions.CheckNoneMissing();
    throw;
  }
  dimensions.CheckNoneMissing();
  for (size_t i = 0; i < outputs.size(); ++i) {
    // A sequence becomes the outputs `name.0`, `name.1` and so on.
    const std::string& name = model.graph.outputs[i];
    size_t item = 0;
    for (const OnnxValue& value : outputs[i].tensors()) {
      Port port{outputs[i].items ? Format("{0}.{1}", name, item++) : name,
                Read(value.tensor)};
      importer.MarkOutput(port, value.padding);
      importer.entry().outputs.push_back(std::move(port));
    }
  }
  if (importer.entry().outputs.empty())
    Refuse("its outputs are all empty sequences");
  Graph graph = std::move(importer).Finish();
  graph.dims = std::move(dimensions).Finish();
  graph.fingerprint = Fingerprint(model, graph.dims, lowerer.shapes_digest());
  graph.saved_weights = ListSavedWeights(model);
  graph.weights_hold_literals = true;
  return graph;
}

Graph ReadGraph(const std::string& path, std::span<const DimBinding> dims,
                KeptOpaque kept) {
  const Model model = ParseModel(path);
  try {
    return LowerModel(model, path, dims, kept);
  } catch (const PaddingMisread& reader) {
    kept.suppression = true;
    Graph graph = LowerModel(model, path, dims, kept);
    graph.notes.push_back(Format(
        "NonMaxSuppression does not run, since {0} would take the padding "
        "after the kept boxes for data; end the model before that, and do the "
        "rest in your own code.",
        reader.what()));
    return graph;
  }
}

}  // namespace
}  // namespace memplan::onnx

namespace memplan {

llvm::Expected<Graph> ReadOnnx(const std::string& path,
                               std::span<const DimBinding> dims) {
  return CatchRefusal([&] { return onnx::ReadGraph(path, dims, {}); });
}

llvm::Expected<Graph> ReadOnnxForOwnKernels(const std::string& path,
                                            std::span<const DimBinding> dims) {
  return CatchRefusal(
      [&] { return onnx::ReadGraph(path, dims, {.quantized = true}); });
}

llvm::Expected<std::vector<std::string>> OnnxDataFiles(
    const std::string& path) {
  return CatchRefusal([&] { return onnx::DataFiles(path); });
}

}  // namespace memplan

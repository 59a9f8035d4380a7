// Calls that do not lower to primitives, and values that only the file sizes.

#include <algorithm>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/common/origins.h"
#include "planner/import/common/scalar_json.h"
#include "planner/import/onnx/lower.h"
#include "planner/import/onnx/scope.h"

namespace memplan::onnx {
namespace {

// Long enough for most windows, and not 1, which exporters branch on.
constexpr int64_t kGuessedExtent = 16;

// Null for a tensor or a graph.
llvm::json::Value AttributeJson(const Attribute& attribute) {
  llvm::json::Array items;
  for (const int64_t integer : attribute.ints) items.push_back(integer);
  for (const double real : attribute.reals) items.push_back(ScalarJson(real));
  for (const std::string& text : attribute.texts) items.push_back(text);
  switch (attribute.kind) {
    case Attribute::Kind::kInt:
    case Attribute::Kind::kReal:
    case Attribute::Kind::kText:
      return items.front();
    case Attribute::Kind::kInts:
    case Attribute::Kind::kReals:
    case Attribute::Kind::kTexts:
      return items;
    default:
      return nullptr;
  }
}

// Without what may hold only for the exporter's example: the count that it
// found, or the length of its cache, be it a number or `past + 1`.
SourceExtent Trusted(SourceExtent extent, const std::string& op,
                     const std::optional<ExtentRange>& range,
                     bool dynamic_inputs) {
  if (!range) return extent;
  const bool cache = op == "com.microsoft.GroupQueryAttention";
  if (!cache || dynamic_inputs || extent.number < range->least ||
      extent.number > range->most) {
    extent.number.reset();
  }
  if (cache && llvm::StringRef(extent.symbol).contains('+'))
    extent.symbol.clear();
  return extent;
}

// ai.onnx.ml keeps its trees and coefficients in attributes. As operands they
// count among the weights.
void AppendParameters(OnnxCall& call, std::vector<Operand>& operands) {
  for (const auto& [name, bound] : call.site().attributes) {
    const Attribute& attribute = *bound.attribute;
    if (attribute.kind == Attribute::Kind::kTensor) {
      operands.push_back(Read(call.TensorAttribute(name).tensor));
    } else if (attribute.kind == Attribute::Kind::kInts) {
      operands.push_back(Read(call.List(DType::kI64, attribute.ints)));
    } else if (attribute.kind == Attribute::Kind::kReals) {
      operands.push_back(Read(call.List(DType::kF32, attribute.reals)));
    }
  }
}

}  // namespace

void CheckIsTensor(const ValueInfo& info) {
  if (info.other_kind.empty()) return;
  Refuse(
      "'{0}' is {1}, which has no fixed size; export the model with a tensor "
      "in its place",
      info.name, info.other_kind);
}

OnnxValue SizeResult(const OnnxCall& call, size_t index, Dimensions& dimensions,
                     const std::string& why) {
  const std::string& name = call.site().node.outputs[index];
  const ValueInfo* found = call.site().scope.Info(name);
  const ValueInfo info = found != nullptr ? *found : ValueInfo{name};
  OnnxValue value;
  if (const OnnxValue* declared = call.Declared(index)) {
    value = *declared;
  } else {
    CheckIsTensor(info);
    if (info.type_code != 0) value.type = Type::FromCode(info.type_code);
    if (info.type_code == 0 || !info.shape) {
      Refuse(
          "cannot size '{0}': {1}; add its type and shape to the graph's "
          "value_info",
          name, why);
    }
    value.shape.assign(info.shape->size(), kUnknownExtent);
  }
  const bool described = info.shape && info.shape->size() == value.shape.size();
  const std::optional<ExtentRange> range = call.DeclaredRange(index);
  std::vector<NamedAxis> missing;
  std::string doubt;
  for (size_t axis = 0; axis < value.shape.size(); ++axis) {
    int64_t& result = value.shape[axis];
    if (result != kUnknownExtent) continue;
    const SourceExtent extent =
        Trusted(described ? (*info.shape)[axis] : SourceExtent(),
                call.site().origin.op, range, dimensions.has_dynamic_inputs());
    Sizing sizing{Sizing::kStated, AxisName(info.name, axis)};
    // A flag comes before the file's number, which may be an example's.
    if (const auto known =
            dimensions.Extent(info.name, axis, {.symbol = extent.symbol})) {
      result = std::max(*known, range ? range->least : 0);
    } else if (extent.number && dimensions.contradicted().empty()) {
      result = *extent.number;
      if (!dimensions.has_dynamic_inputs()) continue;
    } else if (range) {
      result = range->most;
      sizing.kind = Sizing::kDerived;
    } else {
      if (extent.number) {
        doubt = Format(
            ", and value_info is out of date, since it is wrong about '{0}'",
            dimensions.contradicted());
      }
      missing.push_back({sizing.axis, extent.symbol});
      result = kGuessedExtent;
    }
    value.sizing.Merge(sizing);
  }
  if (!missing.empty()) {
    const std::string text =
        Format("cannot size '{0}': {1}", name, why + doubt);
    dimensions.AddMissing(AboutNode(call.site().origin, text), missing);
  }
  return value;
}

Node OpaqueStep(const OnnxCall& call, std::vector<Operand> operands,
                OriginId origin) {
  llvm::json::Object arguments;
  for (const auto& [name, bound] : call.site().attributes) {
    arguments[name] = AttributeJson(*bound.attribute);
  }
  Attributes attributes{
      .kernel = call.site().origin.op,
      .arguments = Format("{0}", llvm::json::Value(std::move(arguments)))};
  return {Op::kOpaque, std::move(attributes), std::move(operands), origin};
}

OnnxValues LowerOpaque(OnnxCall& call, Dimensions& dimensions, bool may_alias,
                       const std::string& why) {
  const Site& site = call.site();
  ModelImporter& importer = call.importer();
  std::vector<Operand> operands;
  const auto read = [&](const std::optional<OnnxValue>& value) {
    if (!value) return operands.push_back({});
    for (const OnnxValue& x : value->tensors())
      operands.push_back(Read(x.tensor));
  };
  for (const std::optional<OnnxValue>& input : site.inputs) read(input);
  for (const auto& [name, bound] : site.attributes) {
    for (const SourceGraph& graph : bound.attribute->graphs) {
      for (const std::string& captured : graph.captures) {
        read(bound.scope->Find(captured, importer));
      }
    }
  }
  may_alias &= llvm::any_of(operands, std::mem_fn(&Operand::present));
  OnnxValues results(call.result_count());
  for (size_t i = 0; i < results.size(); ++i) {
    operands.emplace_back();
    if (!call.Wants(i)) continue;
    const OnnxValue sized = SizeResult(call, i, dimensions, why);
    results[i] = importer.Add(site.ResultName(i), sized.type, sized.shape);
    results[i].sizing = sized.sizing;
    operands.back() = Write(results[i].tensor);
  }
  for (Operand& operand : operands) {
    operand.may_alias = may_alias && operand.present();
  }
  if (site.node.domain == "ai.onnx.ml") AppendParameters(call, operands);
  importer.entry().nodes.push_back(OpaqueStep(
      call, std::move(operands), importer.graph().AddOrigin(site.origin)));
  return results;
}

}  // namespace memplan::onnx

#include "planner/import/onnx/opaque.h"

#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/common/scalar_json.h"
#include "planner/import/onnx/scope.h"

namespace memplan::onnx {
namespace {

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

bool CountsItsData(const std::string& op) {
  return op == "NonZero" || op == "Unique" || op == "Compress" ||
         op == "NonMaxSuppression";
}

}  // namespace

void CheckIsTensor(const ValueInfo& info) {
  if (info.other_kind.empty()) return;
  Refuse(
      "'{0}' is {1}, which has no fixed size; export the model with a tensor "
      "in "
      "its place",
      info.name, info.other_kind);
}

Value SizeResult(const Call& call, size_t index, Dimensions& dimensions,
                 const std::string& why) {
  const std::string& name = call.site().node.outputs[index];
  const ValueInfo* found = call.site().scope.Info(name);
  const ValueInfo info = found != nullptr ? *found : ValueInfo{name};
  Value value;
  if (const Value* declared = call.Declared(index)) {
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
  // No one number bounds such a result for inputs of every size.
  const bool example =
      dimensions.has_dynamic_inputs() && CountsItsData(call.site().origin.op);
  std::string flags;
  std::string doubt;
  for (size_t axis = 0; axis < value.shape.size(); ++axis) {
    if (value.shape[axis] != kUnknownExtent) continue;
    const SourceExtent extent =
        described ? (*info.shape)[axis] : SourceExtent();
    // A flag comes before the file's number, which may be an example's.
    if (const auto known =
            dimensions.Extent(info.name, axis, {.symbol = extent.symbol})) {
      value.shape[axis] = *known;
    } else if (extent.number && !example && dimensions.contradicted().empty()) {
      value.shape[axis] = *extent.number;
    } else {
      if (extent.number && !example) {
        doubt = Format(
            ", and value_info is out of date, since it is wrong about '{0}'",
            dimensions.contradicted());
      }
      flags += Format(" --dim {0}=N", AxisName(info.name, axis));
      if (!extent.symbol.empty()) flags += Format(" ({0})", extent.symbol);
    }
  }
  if (!flags.empty()) {
    Refuse("cannot size '{0}': {1}; give an upper bound with{2}", name,
           why + doubt, flags);
  }
  return value;
}

Node OpaqueStep(const Call& call, std::vector<Operand> operands,
                OriginId origin) {
  llvm::json::Object arguments;
  for (const auto& [name, bound] : call.site().attributes) {
    arguments[name] = AttributeJson(*bound.attribute);
  }
  Node node{.operands = std::move(operands), .origin = origin};
  node.attributes.kernel = call.site().origin.op;
  node.attributes.arguments =
      Format("{0}", llvm::json::Value(std::move(arguments)));
  return node;
}

std::vector<Value> LowerOpaque(Call& call, Dimensions& dimensions,
                               bool may_alias, const std::string& why) {
  const Site& site = call.site();
  Builder& builder = call.builder();
  std::vector<Operand> operands;
  const auto read = [&](const std::optional<Value>& value) {
    operands.push_back(value ? Read(value->tensor) : Operand());
  };
  for (const std::optional<Value>& input : site.inputs) read(input);
  for (const auto& [name, bound] : site.attributes) {
    for (const SourceGraph& graph : bound.attribute->graphs) {
      for (const std::string& captured : graph.captures) {
        read(bound.scope->Find(captured, builder));
      }
    }
  }
  may_alias &= llvm::any_of(operands, std::mem_fn(&Operand::present));
  std::vector<Value> results(call.result_count());
  for (size_t i = 0; i < results.size(); ++i) {
    operands.emplace_back();
    if (!call.Wants(i)) continue;
    const Value sized = SizeResult(call, i, dimensions, why);
    results[i] = builder.Add(site.ResultName(i), sized.type, sized.shape);
    operands.back() = Write(results[i].tensor);
  }
  for (Operand& operand : operands) {
    operand.may_alias = may_alias && operand.present();
  }
  builder.entry().nodes.push_back(OpaqueStep(
      call, std::move(operands), builder.graph().AddOrigin(site.origin)));
  return results;
}

}  // namespace memplan::onnx

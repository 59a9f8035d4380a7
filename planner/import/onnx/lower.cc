#include "planner/import/onnx/lower.h"

#include <utility>

#include "planner/import/common/origins.h"
#include "planner/import/onnx/control_flow.h"
#include "planner/import/onnx/opaque.h"
#include "planner/import/onnx/rules.h"
#include "schema/limits.h"

namespace memplan::onnx {
namespace {

constexpr size_t kMaxGraphDepth = 64;
// Beyond the one for each byte of the file, which a graph without functions
// cannot exceed.
constexpr int64_t kInliningAllowance = 1 << 21;
constexpr int64_t kStepAllowance = 1 << 19;

// Already names the innermost node, so enclosing ones add nothing.
class NodeRefusal : public Refusal {
 public:
  using Refusal::Refusal;
};

// A function's nodes are put down to the place that calls it.
Origin OriginIn(const Frame& frame, const SourceNode& node) {
  if (frame.caller.name.empty()) return node.origin;
  Origin origin = frame.caller;
  origin.name += "/" + node.origin.name;
  origin.op = node.origin.op;
  return origin;
}

// Roughly the words that lowering it reads and keeps.
int64_t CostOf(const Site& site) {
  const SourceNode& node = site.node;
  const Origin& origin = site.origin;
  size_t text = origin.name.size() + origin.op.size() + origin.module.size() +
                origin.file.size() + origin.code.size();
  size_t items = 4 + node.attributes.size();
  for (const auto* names : {&node.inputs, &node.outputs}) {
    items += names->size();
    for (const std::string& name : *names)
      text += site.prefix.size() + name.size();
  }
  for (const auto& [name, bound] : site.attributes) {
    const Attribute& attribute = *bound.attribute;
    items +=
        attribute.ints.size() + attribute.reals.size() + attribute.texts.size();
    text += name.size();
    for (const std::string& each : attribute.texts) text += each.size();
    for (const SourceGraph& graph : attribute.graphs) {
      items += graph.captures.size() + graph.outputs.size();
    }
  }
  return static_cast<int64_t>(items + text / 32);
}

void CheckSupported(const Call& call) {
  const llvm::StringRef op = call.op();
  if (!call.site().node.domain.empty()) return;
  if ((op.contains("Sequence") && op != "ReverseSequence") ||
      op.contains("Optional")) {
    Refuse(
        "sequences and optionals have no fixed size; export the model with "
        "tensors in their place");
  }
  if (call.opset() < 7 && call.HasAttribute("broadcast") &&
      call.HasAttribute("axis")) {
    Refuse("opset {0} broadcasts in its own way; convert the model to opset 9",
           call.opset());
  }
}

}  // namespace

Lowerer::Lowerer(const Model& model, Builder& builder, Dimensions& dimensions)
    : model_(model),
      builder_(builder),
      dimensions_(dimensions),
      work_left_(model.size_bytes + kInliningAllowance) {}

Site Lowerer::MakeSite(const SourceNode& node, Scope& scope) {
  const Frame& frame = scope.frame();
  Site site{.node = node, .scope = scope, .origin = OriginIn(frame, node)};
  if (frame.opsets.contains(node.domain)) {
    site.opset = frame.opsets.at(node.domain);
  } else if (node.domain.empty()) {
    Refuse("the model imports no opset of the default domain");
  }
  for (const std::string& input : node.inputs) {
    site.inputs.push_back(scope.Find(input, builder_));
  }
  for (const Attribute& attribute : node.attributes) {
    if (attribute.reference.empty()) {
      site.attributes[attribute.name] = {&attribute, &scope};
    } else if (frame.attributes.contains(attribute.reference)) {
      site.attributes[attribute.name] =
          frame.attributes.at(attribute.reference);
    }
  }
  if (!frame.caller.name.empty()) site.prefix = frame.caller.name + "/";
  work_left_ -= CostOf(site);
  if (work_left_ < 0 ||
      builder_.step_count() > kStepAllowance + model_.size_bytes / 16) {
    Refuse("the model expands to too many steps");
  }
  return site;
}

std::vector<Value> Lowerer::Inline(const Site& site,
                                   const SourceFunction& function) {
  const SourceGraph& body = function.body;
  if (site.inputs.size() > body.inputs.size() ||
      site.node.outputs.size() > body.outputs.size()) {
    Refuse("it has more inputs or outputs than its function");
  }
  Frame frame{function.opsets, site.attributes, site.origin};
  frame.opsets.insert(model_.opsets.begin(), model_.opsets.end());
  Scope scope(body, frame);
  for (const Attribute& attribute : function.defaults) {
    frame.attributes.emplace(attribute.name,
                             BoundAttribute{&attribute, &scope});
  }
  for (size_t i = 0; i < body.inputs.size(); ++i) {
    scope.Bind(body.inputs[i].name,
               i < site.inputs.size() ? site.inputs[i] : std::nullopt);
  }
  // What the caller's graph says of a result may be all that sizes it.
  for (size_t i = 0; i < site.node.outputs.size(); ++i) {
    scope.SetOuterInfo(body.outputs[i], site.scope.Info(site.node.outputs[i]));
  }
  work_left_ -= std::ssize(body.inputs) + std::ssize(body.outputs) +
                std::ssize(frame.attributes) + std::ssize(frame.opsets);
  return LowerGraph(scope);
}

std::vector<Value> Lowerer::LowerNode(const Site& site) {
  const SourceNode& node = site.node;
  const auto function =
      model_.functions.find({node.domain, node.op, node.overload});
  if (function != model_.functions.end()) return Inline(site, function->second);

  Call call(builder_, site);
  CheckSupported(call);
  const auto found = Rules::All().find(node.origin.op);
  if (found == Rules::All().end()) {
    return LowerOpaque(call, dimensions_, /*may_alias=*/true,
                       "memplan does not know the operator");
  }
  const Rule& rule = found->second;
  if (!rule.lower) return LowerControlFlow(call, *this);
  std::string why = "memplan cannot infer it for these arguments";
  try {
    rule.lower(call);
    if (auto results = call.Commit()) return *std::move(results);
  } catch (const Unsupported&) {
    // The results that it has declared stand.
  } catch (const DataDependent& dependent) {
    why = Format("it depends on {0}", dependent.what());
  }
  return LowerOpaque(call, dimensions_, rule.support == Support::kView, why);
}

std::vector<Value> Lowerer::LowerGraph(Scope& scope) {
  if (++graph_depth_ > kMaxGraphDepth) {
    Refuse("functions and subgraphs nest deeper than {0}, or call themselves",
           kMaxGraphDepth);
  }
  for (const SourceNode& node : scope.graph().nodes) {
    try {
      const std::vector<Value> results = LowerNode(MakeSite(node, scope));
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        scope.Bind(node.outputs[i], results[i]);
        if (node.outputs[i].empty()) continue;
        shapes_.AddText(Describe(results[i]));
        // Elsewhere, a symbol's value may hold for one arm or call only.
        const ValueInfo* info = scope.Info(node.outputs[i]);
        if (info != nullptr && graph_depth_ == 1) {
          dimensions_.Learn(*info, results[i].shape);
        }
      }
    } catch (const NodeRefusal&) {
      throw;
    } catch (const Refusal& refusal) {
      throw NodeRefusal(
          AboutNode(OriginIn(scope.frame(), node), refusal.what()));
    }
  }
  --graph_depth_;
  std::vector<Value> outputs;
  for (const std::string& name : scope.graph().outputs) {
    std::optional<Value> value = scope.Find(name, builder_);
    if (!value) Refuse("output '{0}' has no value", name);
    outputs.push_back(*std::move(value));
  }
  return outputs;
}

VariableId Lowerer::LoopIndex(int64_t count) {
  const std::pair key(region_depth_, count);
  if (!loop_indices_.contains(key)) {
    if (loop_indices_.size() == kMaxVariables) {
      Refuse("the model has loops of more than {0} lengths", kMaxVariables);
    }
    loop_indices_[key] = builder_.graph().AddVariable(
        {.name = Format("index{0}", loop_indices_.size()), .count = count});
  }
  return loop_indices_[key];
}

void Lowerer::OpenRegion(Node opener) {
  if (++region_depth_ > kMaxRegionDepth) {
    Refuse("branches and loops nest deeper than {0}", kMaxRegionDepth);
  }
  builder_.entry().nodes.push_back(std::move(opener));
}

void Lowerer::CloseRegion(OriginId origin) {
  --region_depth_;
  builder_.entry().nodes.push_back({.op = Op::kEnd, .origin = origin});
}

}  // namespace memplan::onnx

#include "planner/import/onnx/lower.h"

#include <algorithm>
#include <set>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/SaveAndRestore.h"
#include "planner/import/common/origins.h"
#include "planner/import/onnx/control_flow.h"
#include "planner/import/onnx/rules.h"
#include "planner/import/onnx/suppression.h"
#include "schema/limits.h"

namespace memplan::onnx {
namespace {

constexpr size_t kMaxGraphDepth = 64;
// Beyond the one for each byte of the file, which a graph without functions
// cannot exceed.
constexpr int64_t kInliningAllowance = 1 << 21;
constexpr int64_t kStepAllowance = 1 << 19;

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

void CheckSupported(const OnnxCall& call) {
  const llvm::StringRef op = call.op();
  if (!call.site().node.domain.empty()) return;
  if (op.contains("Optional")) {
    Refuse(
        "optionals have no fixed size; export the model with tensors in their "
        "place");
  }
  if (call.opset() < 7 && call.HasAttribute("broadcast") &&
      call.HasAttribute("axis")) {
    Refuse("opset {0} broadcasts in its own way; convert the model to opset 9",
           call.opset());
  }
}

// Whether a constant that is computed from derived bounds is itself largest
// when they are.
bool RisesWithBounds(const Site& site, ModelImporter& importer) {
  constexpr llvm::StringLiteral kRising[] = {
      "Add",       "Cast",       "Ceil",
      "Concat",    "Constant",   "ConstantOfShape",
      "Expand",    "Flatten",    "Floor",
      "Identity",  "If",         "Loop",
      "Max",       "Min",        "ReduceMax",
      "ReduceMin", "ReduceProd", "ReduceSum",
      "Reshape",   "Shape",      "Size",
      "Split",     "Squeeze",    "Tile",
      "Transpose", "Unsqueeze"};
  const std::string& op = site.origin.op;
  const auto is_derived = [](const std::optional<OnnxValue>& x) {
    return x && x->sizing.kind == Sizing::kDerived;
  };
  const auto has_no_negative = [&](const std::optional<OnnxValue>& x) {
    return x && importer.constants().IsConstant(x->tensor) &&
           ElementCount(x->shape) <= static_cast<int64_t>(kMaxRank) &&
           llvm::none_of(importer.constants().Numbers(x->tensor),
                         [](const Scalar& number) { return number.real < 0; });
  };
  const auto others = llvm::drop_begin(site.inputs);
  if (op == "Mul") return llvm::all_of(site.inputs, has_no_negative);
  if (op == "Div" && !llvm::all_of(others, has_no_negative)) return false;
  if (op == "Sub" || op == "Div" || op == "Gather")
    return llvm::none_of(others, is_derived);
  if (op == "Where") return !is_derived(site.inputs.front());
  // Their own rules refuse a start that depends on data.
  return op == "Slice" || op == "Range" || llvm::is_contained(kRising, op);
}

// Exporters look for -1 in the shape of an Expand. No count is that.
bool SeeksMinusOnes(const Site& site, ModelImporter& importer,
                    const OnnxValue& result) {
  return site.origin.op == "Equal" &&
         ElementCount(result.shape) <= static_cast<int64_t>(kMaxRank) &&
         llvm::all_of(importer.constants().Numbers(site.inputs.back()->tensor),
                      [](const Scalar& number) { return number.real == -1; });
}

void InheritSizing(const Site& site, ModelImporter& importer,
                   OnnxValue& result) {
  if (site.inputs.empty()) return;
  const std::string& op = site.origin.op;
  // However much is scattered, the result has the shape of the data.
  const bool like_first = op.starts_with("Scatter") && site.inputs.front() &&
                          !result.items &&
                          !importer.constants().IsConstant(result.tensor);
  result.sizing.Merge(like_first ? site.inputs.front()->sizing : site.sizing());
  if (result.items) return;
  if (!importer.constants().IsConstant(result.tensor)) {
    if (result.sizing.derived()) result.sizing.kind = Sizing::kDerived;
    if (result.shape.empty()) result.sizing = {};
  } else if (!result.sizing.exact() && SeeksMinusOnes(site, importer, result)) {
    result.sizing = {};
  } else if (result.sizing.kind == Sizing::kDerived &&
             !RisesWithBounds(site, importer)) {
    result.sizing.kind = Sizing::kOpposed;
  }
}

// The flags that change the bounds at which the inputs are planned.
std::string AboutBounds(const Site& site) {
  std::set<std::string> flags;
  for (const std::optional<OnnxValue>& input : site.inputs) {
    if (!input || input->sizing.exact() || input->sizing.axis.empty()) continue;
    flags.insert(Format("--dim {0}=N", input->sizing.axis));
  }
  if (flags.empty()) return "";
  return "; a size that depends on data is planned at its upper bound, which "
         "you can set with " +
         llvm::join(flags, " ");
}

// The input with the most axes, which most results resemble.
OnnxValue StandIn(const Site& site) {
  return **std::ranges::max_element(site.inputs, {}, [](const auto& input) {
    return input ? std::ssize(input->shape) : -1;
  });
}

}  // namespace

Lowerer::Lowerer(const Model& model, ModelImporter& importer,
                 Dimensions& dimensions, KeptOpaque kept)
    : model_(model),
      importer_(importer),
      dimensions_(dimensions),
      kept_(kept),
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
    site.inputs.push_back(scope.Find(input, importer_));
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
  CheckWork();
  return site;
}

void Lowerer::CheckWork() const {
  if (work_left_ < 0 ||
      importer_.step_count() > kStepAllowance + model_.size_bytes / 16) {
    Refuse("the model expands to too many steps");
  }
}

OnnxValues Lowerer::Inline(const Site& site, const SourceFunction& function) {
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

OnnxValues Lowerer::LowerNode(const Site& site) {
  const SourceNode& node = site.node;
  const auto function =
      model_.functions.find({node.domain, node.op, node.overload});
  if (function != model_.functions.end()) return Inline(site, function->second);

  OnnxCall call(importer_, site);
  CheckSupported(call);
  const Rules::Rule* rule = AllRules().Find(node.origin.op);
  if (rule == nullptr) {
    importer_.Note(QuantizationAdvice(call));
    return LowerOpaque(call, dimensions_, /*may_alias=*/true,
                       "memplan does not know the operator");
  }

  if (!rule->lower) {
    return node.op == "If" ? LowerBranch(call, *this)
                           : LowerRepetition(call, *this);
  }
  std::string why = "memplan cannot infer it for these arguments";
  try {
    rule->lower(call);
    if (kept_.quantized && !QuantizationAdvice(call).empty())
      return LowerOpaque(call, dimensions_, /*may_alias=*/false, why);
    if (auto results = call.Commit()) return *std::move(results);
  } catch (const Unsupported&) {
    // The results that it has declared stand.
  } catch (const DataDependent& dependent) {
    why = Format("it depends on {0}", dependent.what());
  }
  if (node.op == "NonMaxSuppression" && graph_depth_ == 1 &&
      !kept_.suppression) {
    if (auto kept = LowerSuppression(call, dimensions_)) return {*kept};
  }
  importer_.Note(QuantizationAdvice(call));
  return LowerOpaque(call, dimensions_, rule->support == Support::kView, why);
}

// Goes past a node that a guessed extent may have broken, since later ones may
// lack bounds too.
OnnxValues Lowerer::LowerOrStandIn(const Site& site) {
  const bool exact = site.sizing().exact();
  const auto excused = [&] { return dimensions_.guessing() && !exact; };
  try {
    return LowerNode(site);
  } catch (const Misfit& misfit) {
    if (!excused()) {
      throw NodeMisfit(
          AboutNode(site.origin, misfit.what() + AboutBounds(site)), exact);
    }
  } catch (const Refusal&) {
    if (!excused()) throw;
  }
  return OnnxValues(site.node.outputs.size(), StandIn(site));
}

OnnxValues Lowerer::LowerGraph(Scope& scope) {
  const llvm::SaveAndRestore<size_t> depth(graph_depth_, graph_depth_ + 1);
  if (graph_depth_ > kMaxGraphDepth) {
    Refuse("functions and subgraphs nest deeper than {0}, or call themselves",
           kMaxGraphDepth);
  }
  for (const SourceNode& node : scope.graph().nodes) {
    try {
      const Site site = MakeSite(node, scope);
      OnnxValues results = LowerOrStandIn(site);
      FollowPadding(importer_, site, results);
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        if (node.outputs[i].empty()) continue;
        InheritSizing(site, importer_, results[i]);
        if (results[i].items) work_left_ -= std::ssize(*results[i].items);
        scope.Bind(node.outputs[i], results[i]);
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
  // An unrolled body may have no node to count its work.
  work_left_ -= 1 + std::ssize(scope.graph().outputs);
  CheckWork();
  OnnxValues outputs;
  for (const std::string& name : scope.graph().outputs) {
    std::optional<OnnxValue> value = scope.Find(name, importer_);
    if (!value) Refuse("output '{0}' has no value", name);
    if (value->padding && graph_depth_ > 1) {
      throw PaddingMisread("a branch, loop or function");
    }
    outputs.push_back(*std::move(value));
  }
  return outputs;
}

}  // namespace memplan::onnx

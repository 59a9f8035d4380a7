#include "planner/import/pt2/lower.h"

#include <algorithm>

#include "planner/import/common/origins.h"
#include "planner/import/pt2/collectives.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

// False, with the graph unchanged, if `lower` declines.
bool Attempt(const SourceNode& node, ProgramImporter& importer,
             llvm::function_ref<void(AtenCall&)> lower) {
  try {
    AtenCall call(importer, node);
    lower(call);
    call.Commit();
    return true;
  } catch (const Unsupported&) {
    return false;
  }
}

// The results, and then the arguments.
std::vector<ValueId> TensorsOf(const SourceNode& node) {
  std::vector<ValueId> tensors = node.results;
  for (const NamedArgument& named : node.arguments) {
    named.argument.CollectTensors(tensors);
  }
  return tensors;
}

bool TouchesComplex(const SourceNode& node, const Program& program) {
  return std::ranges::any_of(TensorsOf(node), [&](ValueId id) {
    return IsOfKind<DTypeKind::kComplex>(program.value(id).example.dtype);
  });
}

bool LowerByRule(const SourceNode& node, const Effects& effects,
                 ProgramImporter& importer) {
  if (node.space == "higher_order" && node.name == "auto_functionalized_v2") {
    return Attempt(node, importer, LowerFunctionalized);
  }
  // Other libraries' rules are only for their functional forms.
  if (node.space != "aten" && node.space != "prims" &&
      !effects.written.empty()) {
    return false;
  }
  const std::string functional = FunctionalName(node);
  const std::string prefixed = node.space.str() + "." + functional;
  llvm::StringRef name = node.space == "aten" ? functional : prefixed;
  const Rules::Rule* rule = ComplexRules().Find(name);
  if (rule == nullptr || !TouchesComplex(node, importer.program())) {
    rule = AllRules().Find(name);
  }
  const bool copies = rule == nullptr && name.consume_back("_copy");
  if (copies) rule = AllRules().Find(name);
  if (rule == nullptr || (copies && rule->support != Support::kView))
    return false;
  return Attempt(node, importer, [&](AtenCall& call) {
    if (copies) call.SetCopiesViews();
    const bool in_place = functional != node.name;
    if (!effects.returned.empty() &&
        !(rule->support == Support::kView && in_place)) {
      Require(effects.returned.size() == 1);
      const Tensor destination = call.In(static_cast<int>(effects.returned[0]));
      // PyTorch gives an `out=` of the wrong shape new storage.
      if (destination.shape == call.Expected().shape) {
        call.SetDestination(destination);
      }
    }
    rule->lower(call);
  });
}

// A primitive would take a bound for the size, and compute the wrong thing.
bool TouchesBounded(const SourceNode& node, const Program& program) {
  return std::ranges::any_of(
      TensorsOf(node), [&](ValueId id) { return program.value(id).bounded; });
}

// False unless all that is bounded is padded, and the rows stay apart.
bool LowerPadded(const SourceNode& node, const Effects& effects,
                 ProgramImporter& importer) {
  if (llvm::none_of(TensorsOf(node), [&](ValueId id) {
        return importer.PaddingOf(id).has_value();
      })) {
    return false;
  }
  try {
    AtenCall call(importer, node);
    const Padding padding = PaddingOfResults(call);
    for (const ValueId id : node.results) {
      Require(padding.Fits(importer.Example(id).shape));
    }
    if (node.name == "index_select") {
      // Unlike PyTorch's, it must take the padding's -1.
      call.Gather(SlicesAt(call.In(0), padding.axis, call.In("index")),
                  call.Result(), {.wrap_negative = true});
      call.Commit();
    } else {
      Require(LowerByRule(node, effects, importer));
    }
    for (const ValueId id : node.results) importer.SetPadding(id, padding);
    return true;
  } catch (const Unsupported&) {
    importer.Note(Format(
        "{0} would take the padding after the boxes that nms keeps for data, "
        "so it does not run; return its input and do that in your own code{1}.",
        node.target,
        node.name == "slice" ? ", or give the slice's own length as its bound"
                             : ""));
    return false;
  }
}

void LowerNode(const SourceNode& node, ProgramImporter& importer) {
  if (node.computes_number) return LowerNumber(node, importer);
  if (node.asserts && Attempt(node, importer, LowerAssertion)) return;
  if (LowerControlFlow(node, importer) || BindInnerWeight(node, importer))
    return;
  const bool collective = IsCollectiveSpace(node.space);
  if (collective &&
      (node.name == "wait_tensor" || node.name == "wait_tensors")) {
    if (Attempt(node, importer, LowerWait)) return;
    Refuse("it does not wait for a tensor; export the model again");
  }
  if (node.target == "torchvision.nms.default" &&
      Attempt(node, importer, LowerNms)) {
    return;
  }
  const Effects effects = EffectsOf(node);
  const bool bounded = TouchesBounded(node, importer.program());
  if ((bounded ? LowerPadded : LowerByRule)(node, effects, importer)) return;
  importer.Note(QuantizationAdvice(node));
  AtenCall call(importer, node);
  LowerOpaque(call, effects, /*mark_bounded=*/bounded && collective);
  call.Commit();
  // `cache[n.item()] = x` must still make the cache state.
  const Argument* self = call.Find(0);
  if (bounded && node.space == "aten" && !effects.fresh && self != nullptr &&
      self->is_tensor()) {
    for (const ValueId id : node.results) {
      importer.NoteView(importer.TensorOf(id).storage, call.In(0).storage);
    }
  }
}

}  // namespace

void LowerNodes(const SourceGraph& graph, ProgramImporter& importer) {
  if (!graph.objection.empty()) Refuse("{0}", graph.objection);
  for (const SourceNode& node : graph.nodes) {
    if (InlineWrapper(node, importer)) continue;
    try {
      LowerNode(node, importer);
    } catch (const Refusal& refusal) {
      throw Refusal(AboutNode(importer.OriginOf(node), refusal.what()));
    }
  }
}

const Rules& AllRules() {
  static const Rules all = {
      AddViewRules,        AddCopyRules,       AddFactoryRules,
      AddElementwiseRules, AddReductionRules,  AddNormRules,
      AddMatmulRules,      AddWindowRules,     AddIndexRules,
      AddLossRules,        AddDerivativeRules, AddNormBackwardRules,
      AddResizeRules,      AddRecurrentRules,  AddFourierRules,
      AddQuantizedRules};
  return all;
}

}  // namespace memplan::pt2

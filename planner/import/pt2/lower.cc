#include "planner/import/pt2/lower.h"

#include <algorithm>
#include <cmath>

#include "planner/build/suppression.h"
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

// torchvision's `nms`, padded to its bound. Whatever reads that is opaque.
void LowerNms(AtenCall& call) {
  const Tensor boxes = call.In(0);
  const Tensor scores = call.In(1);
  const Program& program = call.importer().program();
  Require(!program.value(call.Id(0)).bounded &&
          !program.value(call.Id(1)).bounded && scores.rank() == 1 &&
          boxes.shape == Dims{scores.shape[0], 4} &&
          boxes.dtype == scores.dtype &&
          (boxes.dtype == DType::kF32 || boxes.dtype == DType::kF64));
  const Tensor y = call.Result();
  Require(y.rank() == 1 && y.dtype == DType::kI64);
  double overlap = std::clamp(call.Number(2).real, -2.0, 2.0);
  // It compares in f64, so the threshold must not be rounded up.
  if (const auto rounded = static_cast<float>(overlap);
      boxes.dtype == DType::kF32 && rounded > overlap) {
    overlap = std::nextafter(rounded, -HUGE_VALF);
  }
  RegionBuilder build(call.importer(), call.importer().OriginOf(call.node()));
  SuppressBoxes(build, Unsqueeze(boxes, 0), Repeated(scores, 0, {1, 1}),
                {.overlap = overlap,
                 .failure = Format("it keeps more than {0} boxes; raise the "
                                   "bound that --dim gives",
                                   y.shape[0])},
                y);
}

// A primitive would take a bound for the size, and compute the wrong thing.
bool TouchesBounded(const SourceNode& node, const Program& program) {
  return std::ranges::any_of(
      TensorsOf(node), [&](ValueId id) { return program.value(id).bounded; });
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
  if (!bounded && LowerByRule(node, effects, importer)) return;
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

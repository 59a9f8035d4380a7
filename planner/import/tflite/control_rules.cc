// Resource variables, and the operators that enter subgraphs.

#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/tflite/rules.h"

namespace memplan::tflite {
namespace {

constexpr int kMaxUnrolledRounds = 4096;

void LowerHandle(OperatorCall& call) {
  Require(call.result_count() == 1);
  call.Give(Value{.resource = &call.importer().ResourceNamed(call.op())}, 0);
}

Resource& ResourceArg(OperatorCall& call) {
  Resource* const resource = call.ArgValue(0).resource;
  Require(resource != nullptr);
  return *resource;
}

// In the shape of `like`, which also sizes it on first use.
Tensor StateOf(OperatorCall& call, const TensorInfo& like) {
  Resource& resource = ResourceArg(call);
  if (!resource.state) {
    resource.state = call.importer().AddState(like);
    call.graph().storage(resource.state->storage).name = resource.name;
  }
  Require(resource.state->dtype == like.dtype);
  return ViewAs(*resource.state, like.shape);
}

void LowerAssignment(OperatorCall& call) {
  const bool is_first_use = !ResourceArg(call).state;
  const Tensor x = call.Arg(1);
  const Tensor state = StateOf(call, call.ArgInfo(1));
  if (!is_first_use || !call.importer().initializing() || !call.IsConstant(1) ||
      !CoversStorage(call.graph(), x)) {
    return call.Copy(x, state);
  }
  call.graph().storage(state.storage).contents =
      call.graph().storage(x.storage).contents;
}

// As a rule its subgraph only gives variables their first values, which takes
// no step.
void LowerCallOnce(OperatorCall& call) {
  ModelImporter& importer = call.importer();
  std::vector<Node>& nodes = importer.entry().nodes;
  const size_t first = nodes.size();
  const Tensor done =
      call.graph().AddTensor("called_once", DType::kBool, {}, Space::kState);
  if (!importer.in_main_subgraph()) Decline("it is not in the main subgraph");
  call.BeginIf(done);
  call.Else();
  const size_t body = nodes.size();
  importer.set_initializing(true);
  importer.Lower(call.op().callees[0], {});
  importer.set_initializing(false);
  const bool takes_steps = nodes.size() > body;
  call.Fill(done, true);
  call.End();
  if (!takes_steps) nodes.resize(first);
}

// A subgraph sees copies of variables, as they are when it is entered.
std::vector<Value> PassedValues(OperatorCall& call, size_t first) {
  std::vector<Value> values;
  for (size_t i = first; i < call.arg_count(); ++i) {
    Value& value = values.emplace_back(call.ArgValue(i));
    if (value.resource != nullptr) continue;
    value.tensor = call.Arg(i);
    if (call.ArgInfo(i).home == Home::kVariable) {
      value.tensor = call.importer().Snapshot(value.tensor, call.origin());
    }
  }
  return values;
}

void GiveAll(OperatorCall& call, const std::vector<Value>& values) {
  Require(values.size() == call.result_count());
  for (size_t i = 0; i < values.size(); ++i) call.Give(values[i], i);
}

// Nothing if only a run can tell.
std::optional<bool> KnownTruth(OperatorCall& call, const Tensor& condition) {
  Require(condition.dtype == DType::kBool &&
          ElementCount(condition.shape) == 1);
  ConstantFolder& constants = call.importer().constants();
  if (!constants.IsConstant(condition)) return std::nullopt;
  return constants.Numbers(condition).front().integer != 0;
}

void LowerIf(OperatorCall& call) {
  const std::vector<Value> inputs = PassedValues(call, 1);
  const std::vector<uint32_t>& arms = call.op().callees;
  if (const std::optional<bool> truth = KnownTruth(call, call.Arg(0))) {
    return GiveAll(call, call.importer().Lower(arms[*truth ? 0 : 1], inputs));
  }
  std::vector<Tensor> results;
  for (size_t i = 0; i < call.result_count(); ++i) {
    results.push_back(call.Result(i));
  }
  const auto lower_arm = [&](uint32_t arm) {
    const RegionBuilder::ArmStart start = call.Here();
    const std::vector<Value> outputs = call.importer().Lower(arm, inputs);
    Require(outputs.size() == results.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      Require(outputs[i].resource == nullptr &&
              outputs[i].tensor.dtype == results[i].dtype);
    }
    std::vector<Tensor> values;
    for (size_t i = 0; i < outputs.size(); ++i) {
      values.push_back(ViewAs(outputs[i].tensor, results[i].shape));
    }
    call.Yield(start, std::move(values), results);
  };
  call.BeginIf(ViewAs(call.Arg(0), {}));
  lower_arm(arms[0]);
  call.Else();
  lower_arm(arms[1]);
  call.End();
}

// Each round is lowered by itself, so a counter is a constant in it and can
// choose views.
void LowerWhile(OperatorCall& call) {
  ModelImporter& importer = call.importer();
  std::vector<Value> carried = PassedValues(call, 0);
  for (int round = 0; round <= kMaxUnrolledRounds; ++round) {
    const std::vector<Value> test =
        importer.Lower(call.op().callees[0], carried);
    Require(test.size() == 1 && test[0].resource == nullptr);
    const std::optional<bool> goes_on = KnownTruth(call, test[0].tensor);
    if (!goes_on) {
      Decline(
          "its number of rounds depends on data; convert the model with a "
          "fixed number");
    }
    if (!*goes_on) return GiveAll(call, carried);
    carried = importer.Lower(call.op().callees[1], carried);
    for (Value& value : carried) {
      if (value.resource == nullptr &&
          call.graph().storage(value.tensor.storage).space == Space::kState) {
        value.tensor = importer.Snapshot(value.tensor, call.origin());
      }
    }
  }
  Decline("it has more than {0} rounds", kMaxUnrolledRounds);
}

}  // namespace

void AddControlRules(Rules& rules) {
  rules.AddView("VAR_HANDLE", LowerHandle);
  rules.Add("READ_VARIABLE", [](OperatorCall& call) {
    call.Give(StateOf(call, call.ResultInfo()));
  });
  rules.Add("ASSIGN_VARIABLE", LowerAssignment);
  rules.Add("CALL_ONCE", LowerCallOnce);
  rules.Add("IF", LowerIf);
  rules.Add("WHILE", LowerWhile);
}

}  // namespace memplan::tflite

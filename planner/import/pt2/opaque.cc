#include "llvm/ADT/STLExtras.h"
#include "planner/import/common/scalar_json.h"
#include "planner/import/pt2/call.h"
#include "planner/import/pt2/collectives.h"
#include "planner/import/pt2/lower.h"

namespace memplan::pt2 {
namespace {

using Kind = Argument::Kind;

llvm::json::Value ToJson(const Argument& argument) {
  if (argument.kind == Kind::kNumber) return ScalarJson(argument.number);
  if (argument.kind == Kind::kText) return argument.text;
  if (argument.kind != Kind::kList) return nullptr;
  llvm::json::Array items;
  for (const Argument& item : argument.items) items.push_back(ToJson(item));
  return items;
}

Attributes OpaqueAttributes(const SourceNode& node, bool mark_bounded = false) {
  llvm::json::Object arguments;
  if (mark_bounded) arguments[kBoundedArgument] = true;
  for (size_t i = 0; i < node.arguments.size(); ++i) {
    const auto& [name, argument] = node.arguments[i];
    if (argument.kind == Kind::kDevice || argument.HasTensors()) continue;
    arguments[name.empty() ? std::to_string(i) : name.str()] = ToJson(argument);
  }
  return {.kernel = node.target.str(),
          .arguments = Format("{0}", llvm::json::Value(std::move(arguments)))};
}

// A None among tensors keeps its place as an absent operand.
void AddOperands(const ProgramImporter& importer, const Argument& argument,
                 Access access, std::vector<Operand>& operands) {
  if (argument.is_tensor()) {
    operands.push_back({importer.TensorOf(argument.value), access});
  }
  if (!argument.HasTensors()) return;
  for (const Argument& item : argument.items) {
    if (item.kind == Kind::kNone) operands.emplace_back();
    AddOperands(importer, item, access, operands);
  }
}

}  // namespace

void LowerOpaque(AtenCall& call, const Effects& effects, bool mark_bounded) {
  const SourceNode& node = call.node();
  const ProgramImporter& importer = call.importer();
  std::vector<Operand> operands;
  for (size_t i = 0; i < node.arguments.size(); ++i) {
    const bool written = llvm::is_contained(effects.written, i);
    AddOperands(importer, node.arguments[i].argument,
                written ? Access::kUpdate : Access::kRead, operands);
  }
  std::vector<ValueId> returned;
  for (const size_t i : effects.returned) {
    node.arguments[i].argument.CollectTensors(returned);
  }
  const size_t inputs = operands.size();
  for (size_t i = 0; i < call.result_count(); ++i) {
    // `resize_`, and `out=` given the wrong shape, may move the tensor.
    if (i < returned.size() &&
        importer.TensorOf(returned[i]).shape == call.Expected(i).shape) {
      call.Return(importer.TensorOf(returned[i]), i);
    } else {
      operands.push_back(Write(call.Result(i)));
    }
  }
  if ((!effects.fresh || !returned.empty()) && inputs > 0 &&
      operands.size() > inputs) {
    for (Operand& operand : operands) operand.may_alias = operand.present();
  }
  call.Emit(Op::kOpaque, OpaqueAttributes(node, mark_bounded),
            std::move(operands));
}

void LowerFunctionalized(AtenCall& call) {
  const std::vector<Tensor> bases = call.List("_all_bases");
  Require(bases.size() <= call.result_count());
  const size_t own_results = call.result_count() - bases.size();
  std::vector<Operand> operands;
  for (const auto& [name, argument] : call.node().arguments) {
    if (name == "_all_bases") continue;
    AddOperands(call.importer(), argument, Access::kRead, operands);
  }
  for (size_t i = 0; i < bases.size(); ++i) {
    const Tensor copy = call.Result(own_results + i);
    call.Copy(bases[i], copy);
    operands.push_back(Update(copy));
  }
  // PyTorch wraps only operators whose results are not views.
  for (size_t i = 0; i < own_results; ++i) {
    operands.push_back(Write(call.Result(i)));
  }
  Attributes attributes = OpaqueAttributes(call.node());
  attributes.kernel = call.importer().OriginOf(call.node()).op;
  call.Emit(Op::kOpaque, std::move(attributes), std::move(operands));
}

}  // namespace memplan::pt2

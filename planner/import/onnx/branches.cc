// If.

#include <algorithm>
#include <optional>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/onnx/control_flow.h"
#include "schema/limits.h"

namespace memplan::onnx {
namespace {

// The steps of one arm, kept apart until both arms' results are known.
struct Arm {
  const char* name = nullptr;
  std::vector<Node> steps;
  std::vector<Value> outputs;
  size_t first_storage = 0;
  // Why it cannot run at these sizes. It then has no steps and no outputs.
  std::string misfit;
};

std::vector<Value> Flattened(const std::vector<Value>& values) {
  std::vector<Value> tensors;
  for (const Value& value : values)
    llvm::append_range(tensors, value.tensors());
  return tensors;
}

// Whether one result can hold either.
bool CanJoin(const Value& a, const Value& b) {
  return !a.items == !b.items &&
         std::ranges::equal(
             a.tensors(), b.tensors(), [](const Value& x, const Value& y) {
               return x.type == y.type && x.shape.size() == y.shape.size();
             });
}

// Whether no extent of `b` is above that of `a`, which it can join.
bool Covers(const Value& a, const Value& b) {
  return std::ranges::equal(
      a.tensors(), b.tensors(), [](const Value& x, const Value& y) {
        return std::ranges::equal(x.shape, y.shape, std::greater_equal());
      });
}

class Branch : public Region {
 public:
  using Region::Region;

  std::vector<Value> Lower();

 private:
  Arm LowerArm(const char* name, bool may_misfit_at_bounds);
  Value JoinedResult(size_t index, const Value& first, const Value& second);
  std::vector<Value> JoinedResults(const Arm& first, const Arm& second);
  void AppendArm(Arm arm, const std::vector<Value>& results);
  void AppendFailure(const Arm& arm, const std::vector<Value>& results);
};

Arm Branch::LowerArm(const char* name, bool may_misfit_at_bounds) {
  const size_t begin = nodes_.size();
  Arm arm{.name = name, .first_storage = builder_.graph().storages.size()};
  try {
    arm.outputs = LowerBody(name, {}, call_.result_count());
  } catch (const NodeMisfit& misfit) {
    if (!misfit.certain() && !may_misfit_at_bounds) throw;
    arm.misfit = misfit.what();
    nodes_.resize(begin);
  }
  arm.steps = TakeStepsFrom(begin);
  return arm;
}

// Large enough for either arm's.
Value Branch::JoinedResult(size_t index, const Value& first,
                           const Value& second) {
  Value result;
  if (first.items) {
    std::vector<Value> items;
    for (const auto& [a, b] : llvm::zip(*first.items, *second.items)) {
      items.push_back(JoinedResult(index, a, b));
    }
    result = Value::Sequence(std::move(items));
  } else {
    Dims shape = first.shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      shape[axis] = std::max(shape[axis], second.shape[axis]);
    }
    result = AddResult(index, first.type, shape);
  }
  result.sizing.Merge(first.sizing);
  result.sizing.Merge(second.sizing);
  if (first.shape != second.shape) result.sizing.Merge({Sizing::kStated});
  return result;
}

std::vector<Value> Branch::JoinedResults(const Arm& first, const Arm& second) {
  if (!first.misfit.empty() && !second.misfit.empty()) {
    RefuseShapes("neither arm can have these sizes: {0}; {1}", first.misfit,
                 second.misfit);
  }
  const std::vector<Value>& a = (first.misfit.empty() ? first : second).outputs;
  const std::vector<Value>& b =
      (second.misfit.empty() ? second : first).outputs;
  std::vector<Value> results;
  for (size_t i = 0; i < a.size(); ++i) {
    if (!CanJoin(a[i], b[i])) {
      Refuse(
          "its arms give {0} and {1} as output {2}; make the condition a "
          "constant, or the types and ranks agree",
          Describe(a[i]), Describe(b[i]), i);
    }
    results.push_back(JoinedResult(i, a[i], b[i]));
  }
  return results;
}

// A run that takes the arm fails, as it does in ONNX Runtime: each result is
// looked up past the end of a table, in a step whose name says why.
void Branch::AppendFailure(const Arm& arm, const std::vector<Value>& results) {
  Origin origin = call_.site().origin;
  origin.name += Format(", whose {0} cannot have the planned sizes: {1}",
                        arm.name, arm.misfit);
  const OriginId id = builder_.graph().AddOrigin(std::move(origin));
  const Tensor past_end = call_.Literal(DType::kI64, {}, {1});
  for (const Value& result : results) {
    const Tensor& y = result.tensor;
    if (ElementCount(y.shape) == 0) continue;
    if (!IsComputeType(y.dtype) || y.rank() == kMaxRank) {
      EmitOpaque({Write(y)});
      continue;
    }
    Dims shape = y.shape;
    shape.push_back(1);
    nodes_.push_back(
        {.op = Op::kGather,
         .operands = {Read(*Broadcast(call_.Literal(y.dtype, {}, {0}), shape)),
                      Read(*Broadcast(past_end, y.shape)), Write(y)},
         .origin = id});
  }
}

void Branch::AppendArm(Arm arm, const std::vector<Value>& results) {
  if (!arm.misfit.empty()) {
    AppendFailure(arm, results);
    return;
  }
  arm.outputs = Flattened(arm.outputs);
  // An output that fills a storage of the arm's own is computed in the result.
  std::map<StorageId, StorageId> moved;
  for (size_t i = 0; i < results.size(); ++i) {
    const Tensor& x = arm.outputs[i].tensor;
    const Storage& storage = builder_.graph().storage(x.storage);
    const StorageId result = results[i].tensor.storage;
    if (Index(x.storage) >= arm.first_storage &&
        storage.space == Space::kArena && IsContiguous(x.layout()) &&
        HaveSameForm(arm.outputs[i], results[i]) && x.offset == 0 &&
        storage.size_bytes() == builder_.graph().storage(result).size_bytes()) {
      moved.emplace(x.storage, result);
    }
  }
  const auto move = [&](Tensor& x) {
    if (moved.contains(x.storage)) x.storage = moved[x.storage];
  };
  for (Node& step : arm.steps) {
    for (Operand& operand : step.operands) {
      if (operand.present()) move(operand.tensor);
    }
  }
  Append(std::move(arm.steps));
  for (size_t i = 0; i < results.size(); ++i) {
    Tensor& x = arm.outputs[i].tensor;
    const Tensor& y = results[i].tensor;
    move(x);
    if (!HaveSameForm(arm.outputs[i], results[i])) {
      EmitOpaque({Read(x), Write(y)});
    } else if (x.storage != y.storage) {
      Copy(*this, x, y);
    }
  }
}

std::vector<Value> Branch::Lower() {
  const Tensor condition =
      AsScalar(call_.ValueOf(0), DType::kBool, "condition");
  std::optional<bool> taken;
  if (builder_.IsConstant(condition)) {
    taken = builder_.Numbers(condition).front().integer != 0;
  }
  if (taken && call_.ValueOf(0).sizing.exact()) {
    return LowerBody(*taken ? "then_branch" : "else_branch", {},
                     call_.result_count());
  }
  const size_t begin = nodes_.size();
  lowerer_.OpenRegion(Opener(Op::kIf, {Read(condition)}));
  Arm first = LowerArm("then_branch", taken == false);
  Arm second = LowerArm("else_branch", taken == true);
  if (taken) {
    // The condition holds at the bounds, and smaller data may take the other
    // arm. That one counts too, unless it is written for other shapes or takes
    // no memory.
    Arm& own = *taken ? first : second;
    const Arm& other = *taken ? second : first;
    if (!own.misfit.empty()) throw NodeMisfit(own.misfit, /*certain=*/false);
    if (!std::ranges::equal(own.outputs, other.outputs, CanJoin) ||
        (other.steps.empty() &&
         std::ranges::equal(own.outputs, other.outputs, Covers))) {
      lowerer_.CloseRegion(origin_);
      nodes_.resize(begin);
      Append(std::move(own.steps));
      return own.outputs;
    }
  }
  std::vector<Value> results = JoinedResults(first, second);
  const std::vector<Value> tensors = Flattened(results);
  AppendArm(std::move(first), tensors);
  Emit(Op::kElse, {}, {});
  AppendArm(std::move(second), tensors);
  lowerer_.CloseRegion(origin_);
  return results;
}

}  // namespace

std::vector<Value> LowerBranch(Call& call, Lowerer& lowerer) {
  return Branch(call, lowerer).Lower();
}

}  // namespace memplan::onnx

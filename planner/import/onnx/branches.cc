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
  OnnxValues outputs;
  size_t first_storage = 0;
  // Why it cannot run at these sizes. It then has no steps and no outputs.
  std::string misfit;
};

OnnxValues Flattened(const OnnxValues& values) {
  OnnxValues tensors;
  for (const OnnxValue& value : values)
    llvm::append_range(tensors, value.tensors());
  return tensors;
}

// Whether one result can hold either.
bool CanJoin(const OnnxValue& a, const OnnxValue& b) {
  return !a.items == !b.items &&
         std::ranges::equal(a.tensors(), b.tensors(),
                            [](const OnnxValue& x, const OnnxValue& y) {
                              return x.type == y.type &&
                                     x.shape.size() == y.shape.size();
                            });
}

// Whether no extent of `b` is above that of `a`, which it can join.
bool Covers(const OnnxValue& a, const OnnxValue& b) {
  return std::ranges::equal(
      a.tensors(), b.tensors(), [](const OnnxValue& x, const OnnxValue& y) {
        return std::ranges::equal(x.shape, y.shape, std::greater_equal());
      });
}

class Branch : public Region {
 public:
  using Region::Region;

  OnnxValues Lower() {
    const Tensor condition =
        AsScalar(call_.ValueOf(0), DType::kBool, "condition");
    const std::optional<bool> taken = KnownTruth(condition);
    if (taken && call_.ValueOf(0).sizing.exact()) {
      return LowerBody(*taken ? "then_branch" : "else_branch", {},
                       call_.result_count());
    }
    const size_t begin = nodes_.size();
    BeginIf(condition);
    Arm first = LowerArm("then_branch", taken == false);
    Arm second = LowerArm("else_branch", taken == true);
    if (taken) {
      // The condition holds at the bounds, and smaller data may take the other
      // arm. That one counts too, unless it is written for other shapes or
      // takes no memory.
      Arm& own = *taken ? first : second;
      const Arm& other = *taken ? second : first;
      if (!own.misfit.empty())
        throw NodeMisfit(own.misfit, /*is_certain=*/false);
      if (!std::ranges::equal(own.outputs, other.outputs, CanJoin) ||
          (other.steps.empty() &&
           std::ranges::equal(own.outputs, other.outputs, Covers))) {
        End();
        nodes_.resize(begin);
        Append(std::move(own.steps));
        return own.outputs;
      }
    }
    OnnxValues results = JoinedResults(first, second);
    const OnnxValues tensors = Flattened(results);
    AppendArm(std::move(first), tensors);
    Else();
    AppendArm(std::move(second), tensors);
    End();
    return results;
  }

 private:
  Arm LowerArm(const char* name, bool may_misfit_at_bounds) {
    const size_t begin = nodes_.size();
    Arm arm{.name = name, .first_storage = importer_.graph().storages.size()};
    try {
      arm.outputs = LowerBody(name, {}, call_.result_count());
    } catch (const NodeMisfit& misfit) {
      if (!misfit.certain && !may_misfit_at_bounds) throw;
      arm.misfit = misfit.what();
      nodes_.resize(begin);
    }
    arm.steps = TakeStepsFrom(begin);
    return arm;
  }

  // Large enough for either arm's.
  OnnxValue JoinedResult(size_t index, const OnnxValue& first,
                         const OnnxValue& second) {
    OnnxValue result;
    if (first.items) {
      OnnxValues items;
      for (const auto& [a, b] : llvm::zip(*first.items, *second.items)) {
        items.push_back(JoinedResult(index, a, b));
      }
      result = OnnxValue::Sequence(std::move(items));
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

  OnnxValues JoinedResults(const Arm& first, const Arm& second) {
    if (!first.misfit.empty() && !second.misfit.empty()) {
      RefuseShapes("neither arm can have these sizes: {0}; {1}", first.misfit,
                   second.misfit);
    }
    const OnnxValues& a = (first.misfit.empty() ? first : second).outputs;
    const OnnxValues& b = (second.misfit.empty() ? second : first).outputs;
    OnnxValues results;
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
  void AppendFailure(const Arm& arm, const OnnxValues& results) {
    Origin failing = call_.site().origin;
    failing.name += Format(", whose {0} cannot have the planned sizes: {1}",
                           arm.name, arm.misfit);
    RegionBuilder build(importer_, std::move(failing));
    const Tensor past_end = call_.Literal(DType::kI64, {}, {1});
    for (const OnnxValue& result : results) {
      const Tensor& y = result.tensor;
      if (ElementCount(y.shape) == 0) continue;
      if (!IsComputeType(y.dtype) || y.rank() == kMaxRank) {
        EmitOpaque({Write(y)});
        continue;
      }
      const Dims shape = WithAxis(y.shape, y.rank(), 1);
      build.Gather({BroadcastTo(call_.Literal(y.dtype, {}, {0}), shape),
                    {BroadcastTo(past_end, y.shape)}},
                   y);
    }
  }

  void AppendArm(Arm arm, const OnnxValues& results) {
    if (!arm.misfit.empty()) return AppendFailure(arm, results);
    const ArmStart start{nodes_.size(), arm.first_storage};
    Append(std::move(arm.steps));
    const OnnxValues outputs = Flattened(arm.outputs);
    std::vector<Tensor> from;
    std::vector<Tensor> to;
    for (size_t i = 0; i < results.size(); ++i) {
      if (HaveSameForm(outputs[i], results[i])) {
        from.push_back(outputs[i].tensor);
        to.push_back(results[i].tensor);
      } else {
        EmitOpaque({Read(outputs[i].tensor), Write(results[i].tensor)});
      }
    }
    Yield(start, std::move(from), to);
  }
};

}  // namespace

OnnxValues LowerBranch(OnnxCall& call, Lowerer& lowerer) {
  return Branch(call, lowerer).Lower();
}

}  // namespace memplan::onnx

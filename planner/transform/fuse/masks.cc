#include "planner/transform/fuse/masks.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/transform/fuse/numbers.h"
#include "schema/attention_mask.h"

namespace memplan::fuse {
namespace {

using Kind = Mask::Kind;

constexpr double kNever = -std::numeric_limits<double>::infinity();
// A score replaced by this or less has no weight beside one that was kept.
constexpr double kNegligible = -1e4;
constexpr double kLowestHalf = -65504;

std::optional<Mask> Conditional(const Flow& flow, Value condition, bool keeps,
                                double fill, NodeList& bypassed) {
  const auto is_bool = [](const Value& x) {
    return !x.literal && x.elements.dtype == DType::kBool;
  };
  if (!is_bool(condition)) return std::nullopt;
  const std::optional<Formula> negation =
      flow.FormulaOf(condition, Function::kLogicalNot);
  if (!keeps && negation && is_bool(negation->arguments[0])) {
    bypassed.push_back(negation->node);
    return Mask{Kind::kKeeps, negation->arguments[0], fill};
  }
  return Mask{keeps ? Kind::kKeeps : Kind::kHides, std::move(condition), fill};
}

bool IsStrict(const Mask& mask) {
  return mask.kind != Kind::kAdds && mask.number == kNever;
}

Tensor CombineStrict(const std::vector<Mask>& masks, Preparation& steps) {
  std::optional<Tensor> kept;
  for (const Mask& mask : masks) {
    Tensor x = mask.x.elements;
    if (mask.kind == Kind::kHides) {
      x = steps.Map(Function::kLogicalNot, {x}, DType::kBool);
    }
    kept =
        kept ? steps.Map(Function::kLogicalAnd, {*kept, x}, DType::kBool) : x;
  }
  return *kept;
}

// f16 scores vanish beside the lowest f16, but the kernel's f32 ones would not.
Tensor Addend(const Mask& mask, Preparation& steps) {
  const Tensor& x = mask.x.elements;
  if (mask.dtype != DType::kF16) return x;
  const Tensor lowest =
      steps.Map(Function::kEq, {x, kLowestHalf}, DType::kBool);
  return steps.Map(Function::kWhere, {lowest, kReplacesScore, x}, DType::kF32);
}

// What the masks would make of scores of zero.
Tensor CombineAdditive(const std::vector<Mask>& masks, Preparation& steps) {
  const auto is_double = [](const Mask& x) { return x.dtype == DType::kF64; };
  const DType dtype =
      llvm::any_of(masks, is_double) ? DType::kF64 : DType::kF32;
  Preparation::Argument sum = 0.0;
  for (const Mask& mask : masks) {
    const Tensor& x = mask.x.elements;
    if (mask.kind == Kind::kKeeps) {
      sum = steps.Map(Function::kWhere, {x, sum, mask.number}, dtype);
    } else if (mask.kind == Kind::kHides) {
      sum = steps.Map(Function::kWhere, {x, mask.number, sum}, dtype);
    } else if (&mask == masks.data() && mask.number == 1 && IsFloat(x.dtype)) {
      sum = Addend(mask, steps);
    } else {
      sum = steps.Map(Function::kMulAdd,
                      {sum, Addend(mask, steps), mask.number}, dtype);
    }
  }
  return std::get<Tensor>(sum);
}

}  // namespace

Mask AddedMask(const Flow& flow, const Value& x, double weight, DType dtype,
               NodeList& bypassed) {
  NodeList passed;
  const std::optional<Formula> where =
      flow.FormulaOf(flow.BeforeCasts(x, passed), Function::kWhere);
  if (where && weight > 0 && IsFloat(flow.result(where->node).dtype)) {
    passed.push_back(where->node);
    const auto on = flow.Constant(where->arguments[1], Weights::kRead, passed);
    const auto off = flow.Constant(where->arguments[2], Weights::kRead, passed);
    if ((on == 0 && off == kNever) || (on == kNever && off == 0)) {
      if (std::optional<Mask> mask =
              Conditional(flow, where->arguments[0], on == 0, kNever, passed)) {
        bypassed.append(passed);
        return *std::move(mask);
      }
    }
  }
  return {Kind::kAdds, x, weight, dtype};
}

std::optional<Mask> ReplacingMask(const Flow& flow, const Formula& where,
                                  size_t slot, NodeList& bypassed) {
  if (slot == 0) return std::nullopt;
  const std::optional<double> fill =
      flow.Constant(where.arguments[3 - slot], Weights::kRead, bypassed);
  if (!fill) return std::nullopt;
  const DType dtype = flow.result(where.node).dtype;
  std::optional<Mask> mask = Conditional(flow, where.arguments[0], slot == 1,
                                         RoundedTo(dtype, *fill), bypassed);
  if (mask) mask->dtype = dtype;
  return mask;
}

Tensor Preparation::Map(Function function,
                        const std::vector<Argument>& arguments, DType dtype) {
  Node node{.op = Op::kElementwise};
  node.attributes.function = function;
  if (dtype == DType::kF64) node.attributes.compute = dtype;
  for (size_t slot = 0; slot < arguments.size(); ++slot) {
    if (const Tensor* x = std::get_if<Tensor>(&arguments[slot])) {
      node.operands.push_back(Read(*x));
    } else {
      node.attributes.literals.emplace_back(
          0, std::get<double>(arguments[slot]), static_cast<uint8_t>(slot));
    }
  }
  return Finish(std::move(node), dtype);
}

Tensor Preparation::Packed(const Tensor& x) {
  return Finish({.op = Op::kCopy, .operands = {Read(x)}}, x.dtype);
}

Tensor Preparation::Finish(Node node, DType dtype) {
  const Dims shape = node.operands.front().tensor.shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const auto repeats = [&](const Operand& x) {
      return x.tensor.strides[axis] == 0;
    };
    if (!llvm::all_of(node.operands, repeats)) continue;
    for (Operand& x : node.operands) x.tensor.shape[axis] = 1;
  }
  const Tensor& first = node.operands.front().tensor;
  const Tensor y = graph_.AddTensor(
      graph_.storage(first.storage).name + "_prepared", dtype, first.shape);
  largest_bytes_ =
      std::max(largest_bytes_, graph_.storage(y.storage).size_bytes());
  node.operands.push_back(Write(y));
  nodes_.push_back(std::move(node));
  return *Broadcast(y, shape);
}

std::optional<Operand> CombineMasks(std::vector<Mask> masks, const Dims& shape,
                                    Preparation& steps) {
  if (masks.empty()) return Operand();
  for (Mask& mask : masks) {
    mask.x.elements = *Reshape(mask.x.elements, shape);
    if (mask.kind == Kind::kAdds || mask.number <= kReplacesScore) continue;
    // Beside another mask, how the two compare would matter.
    if (masks.size() > 1 || !(mask.number <= kNegligible)) return std::nullopt;
    mask.number = kReplacesScore;
  }
  return Read(llvm::all_of(masks, IsStrict) ? CombineStrict(masks, steps)
                                            : CombineAdditive(masks, steps));
}

}  // namespace memplan::fuse

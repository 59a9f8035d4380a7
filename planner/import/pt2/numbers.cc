#include "planner/import/pt2/numbers.h"

#include "llvm/ADT/STLExtras.h"
#include "planner/build/builder.h"

namespace memplan::pt2 {
namespace {

using llvm::StringRef;

std::optional<Function> FunctionOf(StringRef target) {
  using enum Function;
  constexpr std::pair<const char*, Function> kFunctions[] = {
      {"_operator.add", kAdd},
      {"_operator.sub", kSub},
      {"_operator.mul", kMul},
      {"_operator.truediv", kDiv},
      {"_operator.floordiv", kDivFloor},
      {"_operator.mod", kRemainder},
      {"_operator.pow", kPow},
      {"_operator.neg", kNeg},
      {"_operator.abs", kAbs},
      {"_operator.eq", kEq},
      {"_operator.ne", kNe},
      {"_operator.lt", kLt},
      {"_operator.le", kLe},
      {"_operator.gt", kGt},
      {"_operator.ge", kGe},
      {"_operator.and_", kBitwiseAnd},
      {"_operator.or_", kBitwiseOr},
      {"_operator.xor", kBitwiseXor},
      {"_operator.lshift", kShiftLeft},
      {"_operator.rshift", kShiftRight},
      {"torch.sym_not", kLogicalNot},
      {"torch.sym_ite", kWhere},
      {"torch.sym_max", kMaximum},
      {"torch.sym_min", kMinimum},
      {"torch._sym_sqrt", kSqrt},
      {"math.floor", kFloor},
      {"math.ceil", kCeil}};
  for (const auto& [name, function] : kFunctions) {
    if (target == name) return function;
  }
  return {};
}

bool OnlyConverts(StringRef target) {
  constexpr const char* kTargets[] = {"aten.item.default",
                                      "aten._local_scalar_dense.default",
                                      "aten.is_nonzero.default",
                                      "_operator.pos",
                                      "torch.sym_float",
                                      "torch.sym_int",
                                      "math.trunc"};
  return llvm::is_contained(kTargets, target);
}

class NumberEmitter final : public Builder {
 public:
  NumberEmitter(ProgramImporter& importer, OriginId origin)
      : importer_(importer), origin_(origin) {}

  Tensor Temporary(DType dtype, const Dims& shape) override {
    Require(shape.empty());
    return importer_.AddNumber("number", dtype);
  }

  void Emit(Op op, Attributes attributes,
            std::vector<Operand> operands) override {
    Node node{op, std::move(attributes), std::move(operands), origin_};
    Require(op == Op::kOpaque || !SignatureFault(node));
    importer_.Append(std::move(node));
  }

 private:
  ProgramImporter& importer_;
  OriginId origin_;
};

void Compute(StringRef target, std::vector<Input> inputs, const Tensor& y,
             Builder& emitter) {
  if (OnlyConverts(target)) {
    Require(inputs.size() == 1 && std::holds_alternative<Tensor>(inputs[0]));
    emitter.Copy(ViewAs(std::get<Tensor>(inputs[0]), {}), y);
    return;
  }
  const auto is_real = [](const Input& input) {
    const Tensor* x = std::get_if<Tensor>(&input);
    return x != nullptr ? IsFloat(x->dtype) : std::get<Scalar>(input).is_real();
  };
  // Python has only doubles, where PyTorch would take an integer to a float.
  if (llvm::any_of(inputs, is_real)) {
    for (Input& input : inputs) {
      if (const Tensor* x = std::get_if<Tensor>(&input)) {
        input = emitter.Cast(*x, DType::kF64);
      }
    }
  }
  emitter.Map(Must(FunctionOf(target)), std::move(inputs), y);
}

}  // namespace

void LowerNumber(const SourceNode& node, ProgramImporter& importer) {
  const OriginId origin =
      importer.graph().AddOrigin(OriginOf(importer.program(), node));
  Leaves leaves;
  for (const NamedArgument& named : node.arguments) {
    named.argument.CollectLeaves(leaves);
  }
  std::vector<Input> inputs;
  std::vector<Operand> operands;
  for (const Argument* leaf : leaves) {
    if (leaf->kind == Argument::Kind::kNumber) {
      inputs.emplace_back(leaf->number);
    } else {
      operands.push_back(Read(importer.TensorOf(*leaf, origin)));
      inputs.emplace_back(operands.back().tensor);
    }
  }
  const Tensor y = importer.AddFor(node.outputs[0]);
  NumberEmitter emitter(importer, origin);
  try {
    Compute(node.target, std::move(inputs), y, emitter);
  } catch (const Unsupported&) {
    Attributes attributes;
    attributes.kernel = node.target.str();
    operands.push_back(Write(y));
    emitter.Emit(Op::kOpaque, std::move(attributes), std::move(operands));
  }
  importer.Bind(node.outputs[0], y);
}

}  // namespace memplan::pt2

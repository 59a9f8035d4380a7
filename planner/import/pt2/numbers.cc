// Numbers that only a run can tell, and assertions about them.

#include "llvm/ADT/STLExtras.h"
#include "planner/build/assertions.h"
#include "planner/build/builder.h"
#include "planner/build/region_builder.h"
#include "planner/import/pt2/lower.h"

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

class NumberBuilder final : public RegionBuilder {
 public:
  NumberBuilder(ProgramImporter& importer, const SourceNode& node)
      : RegionBuilder(importer, importer.OriginOf(node)), importer_(importer) {}

  Tensor Temporary(DType dtype, const Dims& shape) override {
    Require(shape.empty());
    return importer_.AddNumber("number", dtype);
  }

  void Emit(Op op, Attributes attributes,
            std::vector<Operand> operands) override {
    Require(op == Op::kOpaque || !SignatureFault({op, attributes, operands}));
    RegionBuilder::Emit(op, std::move(attributes), std::move(operands));
  }

 private:
  ProgramImporter& importer_;
};

void Compute(StringRef target, std::vector<Input> inputs, const Tensor& y,
             Builder& build) {
  if (OnlyConverts(target)) {
    Require(inputs.size() == 1 && std::holds_alternative<Tensor>(inputs[0]));
    return build.Copy(ViewAs(std::get<Tensor>(inputs[0]), {}), y);
  }
  const auto is_real = [](const Input& input) {
    const Tensor* x = std::get_if<Tensor>(&input);
    return x != nullptr ? IsFloat(x->dtype) : std::get<Scalar>(input).is_real();
  };
  // Python has only doubles, where PyTorch would take an integer to a float.
  if (llvm::any_of(inputs, is_real)) {
    for (Input& input : inputs) {
      if (const Tensor* x = std::get_if<Tensor>(&input)) {
        input = build.Cast(*x, DType::kF64);
      }
    }
  }
  build.Map(Must(FunctionOf(target)), std::move(inputs), y);
}

// Python raises for reals too. The steps are not a number's, which would be
// dropped because nothing reads them.
void AssertNumberDivisor(const SourceNode& node,
                         const std::vector<Input>& inputs,
                         ProgramImporter& importer) {
  using enum Function;
  const std::optional<Function> function = FunctionOf(node.target);
  if (function != kDiv && function != kDivFloor && function != kRemainder)
    return;
  Require(inputs.size() == 2);
  AtenCall call(importer, node);
  AssertNoZero(call, inputs[1], "division or remainder of a number by zero");
  call.Commit();
}

// 1 if the assertion fails, else 0.
void FindFailure(AtenCall& call, const Tensor& x, const Tensor& failed) {
  const std::string_view name = call.node().name;
  if (name.starts_with("_assert")) {
    return call.Map(Function::kLogicalNot, {ViewAs(x, {})}, failed);
  }
  const Tensor wrong = call.Temporary(DType::kBool, {});
  if (name == "_linalg_check_errors") {
    call.Reduce(Reduction::kAny, call.ReshapeOrCopy(x, {ElementCount(x.shape)}),
                {0}, wrong);
    return call.Copy(wrong, failed);
  }
  const int64_t least = call.Int("min", name.ends_with("size") ? 0 : INT64_MIN);
  call.Map(Function::kLt, {x, least}, wrong);
  call.Map(Function::kGt, {x, call.Int("max", INT64_MAX)}, failed);
  call.Map(Function::kLogicalOr, {wrong, failed}, failed);
}

}  // namespace

void LowerNumber(const SourceNode& node, ProgramImporter& importer) {
  NumberBuilder build(importer, node);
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
      operands.push_back(Read(importer.TensorOf(*leaf, build.origin())));
      inputs.emplace_back(operands.back().tensor);
    }
  }
  const Tensor y = importer.AddFor(node.outputs[0]);

  try {
    AssertNumberDivisor(node, inputs, importer);
    Compute(node.target, std::move(inputs), y, build);
  } catch (const Unsupported&) {
    operands.push_back(Write(y));
    build.Emit(Op::kOpaque, {.kernel = node.target.str()}, std::move(operands));
  }
  importer.Bind(node.outputs[0], y);
}

bool IsAssertion(const SourceNode& node) {
  const std::string_view name = node.name;
  return node.space == "aten" && node.results.empty() &&
         !node.arguments.empty() &&
         (name == "_assert_async" || name == "_assert_scalar" ||
          name == "_linalg_check_errors" ||
          name.starts_with("sym_constrain_range"));
}

void LowerAssertion(AtenCall& call) {
  ProgramImporter& importer = call.importer();
  const SourceNode& node = call.node();
  const Tensor x =
      importer.TensorOf(node.arguments[0].argument,
                        importer.graph().AddOrigin(importer.OriginOf(node)));
  const Tensor failed = call.Temporary(DType::kI32, {});
  FindFailure(call, x, failed);
  const llvm::StringRef text =
      call.Text("assert_msg", call.Text("api_name", ""));
  std::string failure = "the model's assertion failed";
  if (!text.empty()) failure += ": " + text.str();
  FailIf(call, failed, std::move(failure));
}

}  // namespace memplan::pt2

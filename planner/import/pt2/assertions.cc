#include "planner/import/pt2/assertions.h"

#include "planner/ir/steps.h"

namespace memplan::pt2 {
namespace {

// 1 if the assertion fails, else 0.
void FindFailure(Call& call, const Tensor& x, const Tensor& failed) {
  const std::string_view name = call.node().name;
  if (name.starts_with("_assert")) {
    return Map(call, Function::kLogicalNot, {Must(Reshape(x, {}))}, failed);
  }
  const Tensor wrong = call.Temporary(DType::kBool, {});
  if (name == "_linalg_check_errors") {
    Reduce(call, Reduction::kAny,
           ReshapeOrCopy(call, x, {ElementCount(x.shape)}), {0}, wrong);
    return Copy(call, wrong, failed);
  }
  const int64_t least = call.Int("min", name.ends_with("size") ? 0 : INT64_MIN);
  Map(call, Function::kLt, {x, least}, wrong);
  Map(call, Function::kGt, {x, call.Int("max", INT64_MAX)}, failed);
  Map(call, Function::kLogicalOr, {wrong, failed}, failed);
}

}  // namespace

bool IsAssertion(const SourceNode& node) {
  const std::string_view name = node.name;
  return node.space == "aten" && node.results.empty() &&
         !node.arguments.empty() &&
         (name == "_assert_async" || name == "_assert_scalar" ||
          name == "_linalg_check_errors" ||
          name.starts_with("sym_constrain_range"));
}

// It gathers from a table of one element, which the index 1 lies outside.
void LowerAssertion(Call& call) {
  Builder& builder = call.builder();
  const SourceNode& node = call.node();
  const Tensor x = builder.TensorOf(
      node.arguments[0].argument,
      builder.graph().AddOrigin(OriginOf(builder.program(), node)));
  const Tensor failed = call.Temporary(DType::kI32, {});
  FindFailure(call, x, failed);
  const llvm::StringRef text =
      call.Text("assert_msg", call.Text("api_name", ""));
  Attributes attributes;
  attributes.arguments = "the model's assertion failed";
  if (!text.empty()) attributes.arguments += ": " + text.str();
  call.Emit(Op::kGather, std::move(attributes),
            {Read(Unsqueeze(failed, 0)), Read(failed),
             Write(call.Temporary(failed.dtype, {}))});
}

}  // namespace memplan::pt2

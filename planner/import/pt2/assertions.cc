#include "planner/build/builder.h"
#include "planner/import/pt2/lower.h"

namespace memplan::pt2 {
namespace {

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

bool IsAssertion(const SourceNode& node) {
  const std::string_view name = node.name;
  return node.space == "aten" && node.results.empty() &&
         !node.arguments.empty() &&
         (name == "_assert_async" || name == "_assert_scalar" ||
          name == "_linalg_check_errors" ||
          name.starts_with("sym_constrain_range"));
}

// It gathers from a table of one element, which the index 1 lies outside.
void LowerAssertion(AtenCall& call) {
  ProgramImporter& importer = call.importer();
  const SourceNode& node = call.node();
  const Tensor x = importer.TensorOf(
      node.arguments[0].argument,
      importer.graph().AddOrigin(OriginOf(importer.program(), node)));
  const Tensor failed = call.Temporary(DType::kI32, {});
  FindFailure(call, x, failed);
  const llvm::StringRef text =
      call.Text("assert_msg", call.Text("api_name", ""));
  std::string failure = "the model's assertion failed";
  if (!text.empty()) failure += ": " + text.str();
  call.Gather({Unsqueeze(failed, 0), {failed}},
              call.Temporary(failed.dtype, {}), {.failure = failure});
}

}  // namespace memplan::pt2

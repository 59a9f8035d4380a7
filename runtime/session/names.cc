#include "runtime/session/names.h"

#include <algorithm>

#include "llvm/Support/JSON.h"
#include "llvm/Support/Path.h"
#include "runtime/core/plan.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// Its codes compare equal to those of EnvironmentFailure or of BadInput.
class RuntimeCategory final : public std::error_category {
  const char* name() const noexcept override { return "memplan"; }
  std::string message(int code) const override { return std::to_string(code); }
  std::error_condition default_error_condition(
      int value) const noexcept override {
    const auto code = static_cast<Code>(value);
    return code == Code::kBackendFailed || code == Code::kRankLost
               ? std::errc::io_error
               : std::errc::invalid_argument;
  }
};

const RuntimeCategory kRuntimeCategory;

// A format that adds the remedy to the runtime's message.
const char* WordingOf(Code code) {
  switch (code) {
    case Code::kNotAPlan:
      return "{0}; make one with `memplan plan MODEL -o PLAN`";
    case Code::kNewerFormat:
      return "{0}; upgrade memplan, or plan the model again";
    case Code::kDamagedPlan:
      return "the plan is damaged: {0}";
    case Code::kWrongWeights:
      return "{0}; write both with `memplan plan MODEL -o PLAN --weights-out "
             "FILE`";
    case Code::kNoKernel:
      return "{0}; an opaque operator is planned from its shapes, but runs "
             "only "
             "where an embedder supplies a kernel";
    default:
      return "{0}";
  }
}

}  // namespace

std::string Printable(std::string_view text) {
  std::string clean(text);
  if (!llvm::json::isUTF8(clean)) clean = llvm::json::fixUTF8(clean);
  std::ranges::replace_if(
      clean, [](unsigned char c) { return c < ' ' || c == 0x7f; }, ' ');
  return clean;
}

std::string Names::Operator(uint32_t step) const {
  const fb::Step& found = program_.steps[step];
  if (found.op() == Op::kOpaque) {
    return Printable(program_.AttributesOf(found).kernel()->string_view());
  }
  std::string op = Text(OriginOf(step).op());
  return op.empty() ? std::string(OpName(found.op())) : op;
}

std::string Names::SourceLine(uint32_t step) const {
  const fb::Origin& origin = OriginOf(step);
  const std::string file = Text(origin.file());
  if (file.empty()) return "";
  // The Windows style takes both kinds of separator.
  return Format(
      "{0}:{1}",
      llvm::sys::path::filename(file, llvm::sys::path::Style::windows),
      origin.line());
}

std::string Names::Step(uint32_t step) const {
  std::string about = Operator(step);
  if (const std::string name = Text(OriginOf(step).name()); !name.empty()) {
    about += " '" + name + "'";
  }
  if (const std::string line = SourceLine(step); !line.empty()) {
    about += " at " + line;
  }
  return Format("step {0} ({1})", step, about);
}

std::string Names::Failure(const Status& status) const {
  return Step(*status.step) + ": " + Printable(MessageOf(status, program_));
}

llvm::Error ToError(const Status& status, const Names* names) {
  if (status.ok()) return llvm::Error::success();
  std::string message = status.message;
  if (status.step) {
    message = names != nullptr ? names->Failure(status)
                               : Format("step {0}: {1}", *status.step, message);
  }
  return llvm::make_error<llvm::StringError>(
      Format(WordingOf(status.code), message),
      std::error_code(static_cast<int>(status.code), kRuntimeCategory));
}

Code CodeOf(std::error_code code) {
  if (code.category() == kRuntimeCategory)
    return static_cast<Code>(code.value());
  return code == std::errc::io_error ? Code::kBackendFailed
                                     : Code::kBadArgument;
}

}  // namespace memplan

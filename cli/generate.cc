
#include <utility>

#include "cli/commands.h"
#include "cli/execution.h"
#include "cli/token_text.h"
#include "profiler/verify/verify.h"
#include "runtime/serve/generation.h"
#include "runtime/serve/token_inputs.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// `source` names the flag or the file.
llvm::Error AddPrompts(const std::string& source, llvm::StringRef text,
                       bool is_file, const DecodePlan& plan,
                       GenerationRequest& request) {
  auto lists = ParseIdLists(text, is_file);
  if (!lists) return WithContext(source, lists.takeError());
  if (lists->empty()) {
    return BadInput("{0}: it has no token ids; give numbers such as 1,2,3",
                    source);
  }
  for (TypedIds& list : *lists) {
    MEMPLAN_RETURN_IF_ERROR(WithContext(
        Format("prompt {0} ({1}{2})", request.prompts.size(), source,
               is_file ? Format(", line {0}", list.line) : ""),
        plan.CheckPrompt(list.ids)));
    request.prompts.push_back(std::move(list.ids));
  }
  return llvm::Error::success();
}

llvm::Error AddStopTokens(llvm::StringRef text, const DecodePlan& plan,
                          GenerationRequest& request) {
  MEMPLAN_ASSIGN_OR_RETURN(const auto lists, ParseIdLists(text, false));
  for (const TypedIds& list : lists) {
    for (const int64_t id : list.ids) {
      MEMPLAN_RETURN_IF_ERROR(CheckTokenId(id, plan.vocabulary_size));
      request.stop_tokens.push_back(id);
    }
  }
  return llvm::Error::success();
}

llvm::Expected<GenerationRequest> ParseGenerationRequest(
    const Flags& flags, const DecodePlan& plan) {
  GenerationRequest request;
  MEMPLAN_ASSIGN_OR_RETURN(
      request.max_new_tokens,
      ParseCountFromOne("--max-new-tokens", flags.max_new_tokens.value_or("")));
  for (const std::string& text : flags.stop_tokens) {
    MEMPLAN_RETURN_IF_ERROR(
        WithContext("--stop", AddStopTokens(text, plan, request)));
  }
  for (const std::string& text : flags.prompts) {
    MEMPLAN_RETURN_IF_ERROR(AddPrompts("--prompt", text, false, plan, request));
  }
  if (flags.prompts_file) {
    MEMPLAN_ASSIGN_OR_RETURN(const InputFile file,
                             InputFile::Open(*flags.prompts_file));
    MEMPLAN_RETURN_IF_ERROR(
        AddPrompts(file.path(), file.text(), true, plan, request));
  }
  if (request.prompts.empty()) {
    return BadInput("there is no prompt; add --prompt 1,2,3 or --prompts FILE");
  }
  return request;
}

void ReportGeneration(const DecodePlan& plan, const Generation& generation,
                      Report& report) {
  constexpr const char* kReasons[] = {"", "stop_token", "max_new_tokens",
                                      "cache_full"};
  llvm::json::Array outputs;
  std::vector<std::string> notes;
  for (const Completion& completion : generation.completions) {
    if (completion.stopped_by == StopReason::kCacheFull) {
      notes.push_back(
          Format("prompt {0} stopped because the cache, which holds {1} "
                 "tokens, is full; plan with a larger --seq",
                 outputs.size(), plan.cache_length));
    }
    outputs.push_back(llvm::json::Object{
        {"tokens", llvm::json::Array(completion.tokens)},
        {"stopped_by", kReasons[static_cast<size_t>(completion.stopped_by)]},
        {"lane", completion.lane},
        {"row", completion.row}});
    report.text += Format(
        "{0:$[,]}\n",
        llvm::make_range(completion.tokens.begin(), completion.tokens.end()));
  }
  report.json["outputs"] = std::move(outputs);
  report.json["prefill_calls"] = generation.prefill.calls;
  report.json["prefill_seconds"] = generation.prefill.seconds;
  report.json["decode_calls"] = generation.decode.calls;
  report.json["decode_seconds"] = generation.decode.seconds;
  ReportNotes(notes, report);
}

}  // namespace

llvm::Error GenerateCommand(const Flags& flags, Execution& execution,
                            Report& report) {
  auto plan = DecodePlan::Of(execution.plan);
  if (!plan) return WithContext(flags.files[0], plan.takeError());
  MEMPLAN_ASSIGN_OR_RETURN(const GenerationRequest request,
                           ParseGenerationRequest(flags, *plan));
  report.options["max_new_tokens"] = request.max_new_tokens;
  report.options["stop"] = llvm::json::Array(request.stop_tokens);
  MEMPLAN_RETURN_IF_ERROR(LoadWeights(flags, execution));
  if (ReportFindings(flags.files[0], Verify(execution.plan), report)) {
    return llvm::Error::success();
  }
  return WithEngine(execution, [&](Engine& engine) -> llvm::Error {
    Decoder decoder(*plan, engine);
    MEMPLAN_ASSIGN_OR_RETURN(const Generation generation,
                             GenerateGreedily(request, decoder));
    ReportGeneration(*plan, generation, report);
    return llvm::Error::success();
  });
}

}  // namespace memplan

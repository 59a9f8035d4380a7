#include "runtime/serve/decode_plan.h"

#include <algorithm>
#include <string>
#include <utility>

#include "runtime/serve/token_inputs.h"
#include "schema/decoder_ports.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

llvm::Error NotADecodePlan() {
  return BadInput(
      "this plan has no KV cache to generate with; plan a Hugging Face folder "
      "with `memplan plan FOLDER --mode decode`");
}

llvm::Expected<DecodeEntryPoint> FindDecodeEntryPoint(const Plan& plan,
                                                      const std::string& name) {
  MEMPLAN_ASSIGN_OR_RETURN(const Interface entry,
                           DescribeEntryPoint(plan, name));
  const auto ids = FindWholePort(entry.inputs, decoder_ports::kInputIds);
  const auto positions = FindWholePort(entry.inputs, decoder_ports::kPositions);
  const auto lengths = FindWholePort(entry.inputs, decoder_ports::kLengths);
  const auto next_ids = FindWholePort(entry.outputs, decoder_ports::kNextIds);
  if (!ids || !positions || !lengths || !next_ids) return NotADecodePlan();
  const std::vector<int64_t>& shape = entry.inputs[*ids].shape;
  if (shape.size() != 2 || ElementCount(shape) == 0 ||
      entry.inputs[*ids].dtype != DType::kI64) {
    return NotADecodePlan();
  }
  const auto prompt_lengths =
      FindWholePort(entry.inputs, decoder_ports::kPromptLengths);
  for (const WholePort* port :
       {&entry.inputs[*positions], &entry.inputs[*lengths],
        &entry.inputs[prompt_lengths.value_or(*lengths)],
        &entry.outputs[*next_ids]}) {
    if (port->dtype != DType::kI64 || port->shape != std::vector{shape[0]})
      return NotADecodePlan();
  }
  return DecodeEntryPoint{entry,          *ids,      *positions, *lengths,
                          prompt_lengths, *next_ids, shape[0],   shape[1]};
}

llvm::Error FindPieces(const Plan& plan, DecodePlan& found) {
  const std::vector<std::string> names = EntryPointNames(plan);
  if (std::ranges::count(names, decoder_ports::kClear) == 0)
    return llvm::Error::success();
  MEMPLAN_ASSIGN_OR_RETURN(Interface clear,
                           DescribeEntryPoint(plan, decoder_ports::kClear));
  if (clear.inputs.size() != 1) return NotADecodePlan();
  const int64_t replicas = ElementCount(clear.inputs[0].shape);
  if (replicas == 0 || found.prefill.rows % replicas != 0)
    return NotADecodePlan();
  found.clear = std::move(clear);
  for (const std::string& name : names) {
    if (!name.starts_with(decoder_ports::kPiecePrefix)) continue;
    MEMPLAN_ASSIGN_OR_RETURN(found.pieces.emplace_back(),
                             FindDecodeEntryPoint(plan, name));
    if (found.pieces.back().rows != replicas) return NotADecodePlan();
  }
  if (found.prefill.rows == replicas) found.pieces.push_back(found.prefill);
  return llvm::Error::success();
}

}  // namespace

llvm::Expected<DecodePlan> DecodePlan::Of(const Plan& plan) {
  const auto cache_length = NumericSetting(plan, "seq");
  if (!cache_length ||
      std::ranges::count(EntryPointNames(plan), decoder_ports::kDecode) == 0)
    return NotADecodePlan();
  DecodePlan found{.lanes = CountLanes(plan),
                   .stages = NumericSetting(plan, "pp").value_or(1),
                   .cache_length = *cache_length};
  MEMPLAN_ASSIGN_OR_RETURN(found.prefill,
                           FindDecodeEntryPoint(plan, decoder_ports::kPrefill));
  MEMPLAN_ASSIGN_OR_RETURN(found.decode,
                           FindDecodeEntryPoint(plan, decoder_ports::kDecode));
  const auto vocabulary_size = VocabularySize(found.decode.interface);
  if (found.prefill.rows != found.decode.rows || !vocabulary_size)
    return NotADecodePlan();
  found.vocabulary_size = *vocabulary_size;
  const Program first = plan.program(0);
  if (const auto refill = plan.FindScalar(first, decoder_ports::kRefillAfter))
    found.refill_after = first.variables[*refill].count();
  MEMPLAN_RETURN_IF_ERROR(FindPieces(plan, found));
  return found;
}

llvm::Error DecodePlan::CheckPrompt(std::span<const int64_t> prompt) const {
  if (prompt.empty()) return BadInput("a prompt needs at least one token id");
  if (std::ssize(prompt) > cache_length) {
    return BadInput(
        "its {0} tokens do not fit the cache, which holds {1}; shorten it, or "
        "plan with a larger --seq",
        prompt.size(), cache_length);
  }
  for (const int64_t id : prompt) {
    MEMPLAN_RETURN_IF_ERROR(CheckTokenId(id, vocabulary_size));
  }
  return llvm::Error::success();
}

}  // namespace memplan

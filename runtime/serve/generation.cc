#include "runtime/serve/generation.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "runtime/comm/clock.h"
#include "runtime/serve/token_inputs.h"
#include "schema/decoder_ports.h"
#include "schema/support/digest.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

llvm::Error NotADecodePlan() {
  return BadInput(
      "this plan has no KV cache to generate with; plan a Hugging Face folder "
      "with `memplan plan FOLDER --mode decode`");
}

llvm::Expected<DecodeEntryPoint> FindDecodeEntryPoint(const Plan& plan,
                                                      const char* name) {
  MEMPLAN_ASSIGN_OR_RETURN(const Interface entry,
                           DescribeEntryPoint(plan, name));
  const auto ids = FindWholePort(entry.inputs, decoder_ports::kInputIds);
  const auto positions = FindWholePort(entry.inputs, decoder_ports::kPositions);
  const auto lengths = FindWholePort(entry.inputs, decoder_ports::kLengths);
  const auto next_ids = FindWholePort(entry.outputs, decoder_ports::kNextIds);
  if (!ids || !positions || !lengths || !next_ids) return NotADecodePlan();
  const std::vector<int64_t>& shape = entry.inputs[*ids].shape;
  const WholePort& next = entry.outputs[*next_ids];
  if (shape.size() != 2 || ElementCount(shape) == 0 ||
      next.dtype != DType::kI64 || next.shape != std::vector{shape[0]}) {
    return NotADecodePlan();
  }
  const auto prompt_lengths =
      FindWholePort(entry.inputs, decoder_ports::kPromptLengths);
  return DecodeEntryPoint{entry,          *ids,      *positions, *lengths,
                          prompt_lengths, *next_ids, shape[0],   shape[1]};
}

// Lanes take turns. In its turn a lane receives the tokens of its last turn,
// gives free rows to waiting prompts, and calls `prefill` for the rows that are
// still in their prompts and `decode` for the others. Nothing depends on time,
// so all ranks decide alike. A pipeline's stage goes on to the next lane while
// later stages are still at work on this one:
//
//   stage 0   A B A B
//   stage 1     A B A B
//
// A row that decodes could join a prefill call, but its rounding would then
// depend on its neighbours.
class LaneScheduler {
 public:
  LaneScheduler(const DecodePlan& plan, const GenerationRequest& request,
                Runner& runner)
      : plan_(plan), request_(request), runner_(runner) {}

  llvm::Expected<Generation> Run() {
    const int64_t prompts = std::ssize(request_.prompts);
    const int64_t rows = plan_.decode.rows;
    result_.completions.resize(prompts);
    // Enough to keep every stage busy. Beyond that, full lanes take fewer
    // calls.
    const int64_t needed = (prompts + rows - 1) / rows;
    lanes_.assign(std::min(plan_.lanes, std::max(plan_.stages, needed)),
                  {.rows = std::vector<std::optional<Row>>(rows)});
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t lane = 0; lane < std::ssize(lanes_); ++lane)
        Admit(lane, row);
    }
    while (finished_ < prompts) {
      for (int64_t lane = 0; lane < std::ssize(lanes_); ++lane) {
        MEMPLAN_RETURN_IF_ERROR(ReceiveTokens(lanes_[lane]));
        for (int64_t row = 0; row < rows; ++row) Admit(lane, row);
        MEMPLAN_RETURN_IF_ERROR(Feed(plan_.prefill, lane, result_.prefill));
        MEMPLAN_RETURN_IF_ERROR(Feed(plan_.decode, lane, result_.decode));
      }
    }
    return std::move(result_);
  }

 private:
  struct Row {
    size_t prompt = 0;
    // How many of its tokens the cache holds.
    int64_t position = 0;
  };

  // A call whose `next_ids` these rows wait for.
  struct Awaited {
    const DecodeEntryPoint* entry = nullptr;
    std::vector<int64_t> rows;
  };

  struct Lane {
    std::vector<std::optional<Row>> rows;
    std::vector<Awaited> awaited;
  };

  void Admit(int64_t lane, int64_t row) {
    std::optional<Row>& place = lanes_[lane].rows[row];
    if (place || admitted_ == request_.prompts.size()) return;
    place = Row{admitted_};
    result_.completions[admitted_++] = {.lane = lane, .row = row};
  }

  // The row's tokens that this entry point has yet to take.
  std::span<const int64_t> Unfed(const Row& row,
                                 const DecodeEntryPoint& entry) const {
    const std::span<const int64_t> made =
        result_.completions[row.prompt].tokens;
    if (&entry == &plan_.decode) return made.empty() ? made : made.last(1);
    if (!made.empty()) return {};
    return std::span(request_.prompts[row.prompt]).subspan(row.position);
  }

  llvm::Error Feed(const DecodeEntryPoint& entry, int64_t lane,
                   CallTally& tally) {
    std::vector<int64_t> ids(entry.rows * entry.width);
    std::vector<int64_t> positions(entry.rows);
    std::vector<int64_t> lengths(entry.rows);
    std::vector<int64_t> prompt_lengths(entry.rows);
    Awaited awaited{&entry};
    for (int64_t i = 0; i < entry.rows; ++i) {
      std::optional<Row>& row = lanes_[lane].rows[i];
      if (!row) continue;
      const std::span<const int64_t> unfed = Unfed(*row, entry);
      if (unfed.empty()) continue;
      lengths[i] = std::min(std::ssize(unfed), entry.width);
      std::ranges::copy(unfed.first(lengths[i]), &ids[i * entry.width]);
      positions[i] = row->position;
      prompt_lengths[i] = std::ssize(request_.prompts[row->prompt]);
      row->position += lengths[i];
      if (lengths[i] == std::ssize(unfed)) awaited.rows.push_back(i);
    }
    if (std::ranges::max(lengths) == 0) return llvm::Error::success();

    std::vector<Array> inputs(entry.interface.inputs.size());
    inputs[entry.ids] = ArrayOf(DType::kI64, {entry.rows, entry.width}, ids);
    inputs[entry.positions] = ArrayOf(DType::kI64, {entry.rows}, positions);
    inputs[entry.lengths] = ArrayOf(DType::kI64, {entry.rows}, lengths);
    if (entry.prompt_lengths) {
      inputs[*entry.prompt_lengths] =
          ArrayOf(DType::kI64, {entry.rows}, prompt_lengths);
    }
    const double start = comm::NowSeconds();
    MEMPLAN_RETURN_IF_ERROR(runner_.Call(entry.interface, inputs, lane));
    ++tally.calls;
    tally.seconds += comm::NowSeconds() - start;
    if (awaited.rows.empty()) return llvm::Error::success();
    lanes_[lane].awaited.push_back(std::move(awaited));
    return runner_.Share(entry.interface.outputs[entry.next_ids]);
  }

  llvm::Error ReceiveTokens(Lane& lane) {
    for (const Awaited& call : std::exchange(lane.awaited, {})) {
      const Interface& interface = call.entry->interface;
      MEMPLAN_ASSIGN_OR_RETURN(
          const Array array,
          runner_.Receive(interface, interface.outputs[call.entry->next_ids]));
      const std::vector<int64_t> next_ids = ElementsAs<int64_t>(array);
      std::vector<std::byte> ends(lane.rows.size());
      for (const int64_t i : call.rows) {
        ends[i] = static_cast<std::byte>(Append(*lane.rows[i], next_ids[i]));
      }
      // Only rank 0 knows what the caller has answered.
      MEMPLAN_RETURN_IF_ERROR(runner_.peers().Broadcast(ends));
      for (const int64_t i : call.rows) {
        if (ends[i] == std::byte{0}) continue;
        lane.rows[i].reset();
        ++finished_;
      }
    }
    return llvm::Error::success();
  }

  // Returns whether that ends the request.
  bool Append(const Row& row, int64_t token) {
    Completion& completion = result_.completions[row.prompt];
    completion.tokens.push_back(token);
    if (std::ranges::count(request_.stop_tokens, token) > 0) {
      completion.stopped_by = StopReason::kStopToken;
    } else if (std::ssize(completion.tokens) >= request_.max_new_tokens) {
      completion.stopped_by = StopReason::kMaxNewTokens;
    } else if (row.position >= plan_.cache_length) {
      completion.stopped_by = StopReason::kCacheFull;
    }
    const bool wants_more = runner_.peers().rank() != 0 || !request_.on_token ||
                            request_.on_token(row.prompt, completion);
    return !wants_more || completion.stopped_by != StopReason::kNone;
  }

  const DecodePlan& plan_;
  const GenerationRequest& request_;
  Runner& runner_;
  std::vector<Lane> lanes_;
  size_t admitted_ = 0;
  int64_t finished_ = 0;
  Generation result_;
};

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

llvm::Expected<Generation> GenerateGreedily(const DecodePlan& plan,
                                            const GenerationRequest& request,
                                            Engine& engine) {
  Digest digest;
  const auto add = [&](std::span<const int64_t> ids) {
    digest.AddNumber(std::ssize(ids));
    for (const int64_t id : ids) digest.AddNumber(id);
  };
  digest.AddNumber(request.max_new_tokens);
  add(request.stop_tokens);
  for (const std::vector<int64_t>& prompt : request.prompts) add(prompt);
  MEMPLAN_RETURN_IF_ERROR(
      engine.ranks().CheckAgreement(digest.value(), "prompts or limits"));
  return engine.Compute<Generation>([&](Runner& runner) {
    return LaneScheduler(plan, request, runner).Run();
  });
}

}  // namespace memplan

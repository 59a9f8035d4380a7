#include "profiler/ranks/generation.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "profiler/measure/step_timer.h"
#include "profiler/ranks/token_inputs.h"
#include "schema/digest.h"
#include "schema/error.h"

namespace memplan {
namespace {

// Where a decode plan's entry point has each of its ports.
struct DecodePorts {
  // Nothing unless all are there, and as planner/import/hf/decoder.h has them.
  static std::optional<DecodePorts> Of(const Interface& entry) {
    const auto ids = FindWholePort(entry.inputs, "input_ids");
    const auto positions = FindWholePort(entry.inputs, "positions");
    const auto lengths = FindWholePort(entry.inputs, "lengths");
    const auto next_ids = FindWholePort(entry.outputs, "next_ids");
    if (!ids || !positions || !lengths || !next_ids) return std::nullopt;
    const std::vector<int64_t>& shape = entry.inputs[*ids].shape;
    const WholePort& next = entry.outputs[*next_ids];
    if (shape.size() != 2 || ElementCount(shape) == 0 ||
        next.dtype != DType::kI64 || next.shape != std::vector{shape[0]}) {
      return std::nullopt;
    }
    return DecodePorts{&entry,   &next,
                       *ids,     *positions,
                       *lengths, shape[0],
                       shape[1], FindWholePort(entry.inputs, "prompt_lengths")};
  }

  const Interface* entry = nullptr;
  const WholePort* next_ids = nullptr;
  uint32_t ids = 0;
  uint32_t positions = 0;
  uint32_t lengths = 0;
  int64_t rows = 0;
  // The most tokens that a call takes for one row.
  int64_t width = 0;
  std::optional<uint32_t> prompt_lengths;
};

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
                const DecodePorts& prefill, const DecodePorts& decode,
                Runner& runner)
      : plan_(plan),
        request_(request),
        prefill_(prefill),
        decode_(decode),
        runner_(runner) {}

  llvm::Expected<Generation> Run() {
    const int64_t prompts = std::ssize(request_.prompts);
    result_.completions.resize(prompts);
    // Enough to keep every stage busy. Beyond that, full lanes take fewer
    // calls.
    const int64_t needed = (prompts + plan_.rows - 1) / plan_.rows;
    lanes_.assign(std::min(plan_.lanes, std::max(plan_.stages, needed)),
                  {.rows = std::vector<std::optional<Row>>(plan_.rows)});
    for (int64_t row = 0; row < plan_.rows; ++row) {
      for (int64_t lane = 0; lane < std::ssize(lanes_); ++lane)
        Admit(lane, row);
    }
    while (finished_ < prompts) {
      for (int64_t lane = 0; lane < std::ssize(lanes_); ++lane) {
        MEMPLAN_RETURN_IF_ERROR(ReceiveTokens(lanes_[lane]));
        for (int64_t row = 0; row < plan_.rows; ++row) Admit(lane, row);
        MEMPLAN_RETURN_IF_ERROR(Feed(prefill_, lane, result_.prefill));
        MEMPLAN_RETURN_IF_ERROR(Feed(decode_, lane, result_.decode));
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
    const DecodePorts* ports = nullptr;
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
                                 const DecodePorts& ports) const {
    const std::span<const int64_t> made =
        result_.completions[row.prompt].tokens;
    if (&ports == &decode_) return made.empty() ? made : made.last(1);
    if (!made.empty()) return {};
    return std::span(request_.prompts[row.prompt]).subspan(row.position);
  }

  llvm::Error Feed(const DecodePorts& ports, int64_t lane, CallTally& tally) {
    std::vector<int64_t> ids(ports.rows * ports.width);
    std::vector<int64_t> positions(ports.rows);
    std::vector<int64_t> lengths(ports.rows);
    std::vector<int64_t> prompt_lengths(ports.rows);
    Awaited awaited{&ports};
    for (int64_t i = 0; i < ports.rows; ++i) {
      std::optional<Row>& row = lanes_[lane].rows[i];
      if (!row) continue;
      const std::span<const int64_t> unfed = Unfed(*row, ports);
      if (unfed.empty()) continue;
      lengths[i] = std::min(std::ssize(unfed), ports.width);
      std::ranges::copy(unfed.first(lengths[i]), &ids[i * ports.width]);
      positions[i] = row->position;
      prompt_lengths[i] = std::ssize(request_.prompts[row->prompt]);
      row->position += lengths[i];
      if (lengths[i] == std::ssize(unfed)) awaited.rows.push_back(i);
    }
    if (std::ranges::max(lengths) == 0) return llvm::Error::success();

    std::vector<Array> inputs(ports.entry->inputs.size());
    inputs[ports.ids] = ArrayOfIntegers({ports.rows, ports.width}, ids);
    inputs[ports.positions] = ArrayOfIntegers({ports.rows}, positions);
    inputs[ports.lengths] = ArrayOfIntegers({ports.rows}, lengths);
    if (ports.prompt_lengths) {
      inputs[*ports.prompt_lengths] =
          ArrayOfIntegers({ports.rows}, prompt_lengths);
    }
    const Stopwatch watch;
    MEMPLAN_RETURN_IF_ERROR(runner_.Call(*ports.entry, inputs, lane));
    ++tally.calls;
    tally.seconds += watch.seconds();
    if (awaited.rows.empty()) return llvm::Error::success();
    lanes_[lane].awaited.push_back(std::move(awaited));
    return runner_.Share(*ports.next_ids);
  }

  llvm::Error ReceiveTokens(Lane& lane) {
    for (const Awaited& call : std::exchange(lane.awaited, {})) {
      MEMPLAN_ASSIGN_OR_RETURN(
          const Array array,
          runner_.Receive(*call.ports->entry, *call.ports->next_ids));
      const std::vector<int64_t> next_ids = IntegersOf(array);
      for (const int64_t i : call.rows) {
        std::optional<Row>& row = lane.rows[i];
        if (!row || !Append(*row, next_ids[i])) continue;
        row.reset();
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
    } else {
      return false;
    }
    return true;
  }

  const DecodePlan& plan_;
  const GenerationRequest& request_;
  const DecodePorts& prefill_;
  const DecodePorts& decode_;
  Runner& runner_;
  std::vector<Lane> lanes_;
  size_t admitted_ = 0;
  int64_t finished_ = 0;
  Generation result_;
};

llvm::Error NotADecodePlan() {
  return BadInput(
      "this plan has no KV cache to generate with; plan a Hugging Face folder "
      "with `memplan plan FOLDER --mode decode`");
}

}  // namespace

llvm::Expected<DecodePlan> DecodePlan::Of(const Plan& plan) {
  const auto cache_length = NumericSetting(plan, "seq");
  if (!cache_length || std::ranges::count(EntryPointNames(plan), "decode") == 0)
    return NotADecodePlan();
  DecodePlan found{.lanes = CountLanes(plan),
                   .stages = NumericSetting(plan, "pp").value_or(1),
                   .cache_length = *cache_length};
  MEMPLAN_ASSIGN_OR_RETURN(found.prefill, DescribeEntryPoint(plan, "prefill"));
  MEMPLAN_ASSIGN_OR_RETURN(found.decode, DescribeEntryPoint(plan, "decode"));
  const auto prefill = DecodePorts::Of(found.prefill);
  const auto decode = DecodePorts::Of(found.decode);
  const auto vocabulary_size = VocabularySize(found.decode);
  if (!prefill || !decode || prefill->rows != decode->rows || !vocabulary_size)
    return NotADecodePlan();
  found.rows = decode->rows;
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

llvm::Error AgreeOnRequest(const GenerationRequest& request, Peers& peers) {
  Digest digest;
  const auto add = [&](std::span<const int64_t> ids) {
    digest.AddNumber(std::ssize(ids));
    for (const int64_t id : ids) digest.AddNumber(id);
  };
  digest.AddNumber(request.max_new_tokens);
  add(request.stop_tokens);
  for (const std::vector<int64_t>& prompt : request.prompts) add(prompt);
  return AgreeWithFirstRank(digest.value(), "prompts or limits", peers);
}

llvm::Expected<Generation> GenerateGreedily(const DecodePlan& plan,
                                            const GenerationRequest& request,
                                            Runner& runner) {
  const auto prefill = DecodePorts::Of(plan.prefill);
  const auto decode = DecodePorts::Of(plan.decode);
  if (!prefill || !decode) return NotADecodePlan();
  return LaneScheduler(plan, request, *prefill, *decode, runner).Run();
}

}  // namespace memplan

#include "runtime/serve/generation.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "schema/support/digest.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// Lanes take turns. In its turn a lane receives the tokens of its last turn,
// gives free rows to waiting prompts, and feeds a piece to each row that is
// still in its prompt and a token to each other. Nothing depends on time,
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
  LaneScheduler(Decoder& decoder, const GenerationRequest& request,
                Runner& runner)
      : decoder_(decoder),
        plan_(decoder.plan()),
        request_(request),
        runner_(runner) {}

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
        MEMPLAN_RETURN_IF_ERROR(Feed(Phase::kPrefill, lane, result_.prefill));
        MEMPLAN_RETURN_IF_ERROR(Feed(Phase::kDecode, lane, result_.decode));
      }
    }
    return std::move(result_);
  }

 private:
  struct Row {
    size_t prompt = 0;
    // How many of its tokens the cache holds.
    int64_t position = 0;
    // What prefill takes, until the token after it has come.
    std::vector<int64_t> to_prefill;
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
    place = Row{admitted_, 0, request_.prompts[admitted_]};
    result_.completions[admitted_++] = {.lane = lane, .row = row};
  }

  // The row's tokens that this phase has yet to take.
  std::span<const int64_t> Unfed(const Row& row, Phase phase) const {
    if (row.to_prefill.empty() != (phase == Phase::kDecode)) return {};
    return phase == Phase::kDecode
               ? std::span(result_.completions[row.prompt].tokens).last(1)
               : std::span(row.to_prefill).subspan(row.position);
  }

  llvm::Error Feed(Phase phase, int64_t lane, CallTally& tally) {
    std::vector<std::optional<Row>>& rows = lanes_[lane].rows;
    std::vector<RowTokens> unfed;
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      if (const std::optional<Row>& row = rows[i]) {
        unfed.push_back({i, row->position, Unfed(*row, phase),
                         std::ssize(row->to_prefill)});
      }
    }
    const auto await = [&](const DecodeEntryPoint& entry,
                           std::span<const int64_t> done) {
      lanes_[lane].awaited.push_back({&entry, {done.begin(), done.end()}});
      return runner_.Share(entry.interface.outputs[entry.next_ids]);
    };
    MEMPLAN_RETURN_IF_ERROR(
        decoder_.Feed(runner_, phase, lane, unfed, tally, await));
    for (const RowTokens& fed : unfed) rows[fed.row]->position = fed.position;
    return llvm::Error::success();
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
        const int64_t token = next_ids[i / decoder_.RowsPerPlace(*call.entry)];
        ends[i] = static_cast<std::byte>(Append(*lane.rows[i], token));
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
  bool Append(Row& row, int64_t token) {
    Completion& completion = result_.completions[row.prompt];
    completion.tokens.push_back(token);
    if (std::ranges::count(request_.stop_tokens, token) > 0) {
      completion.stopped_by = StopReason::kStopToken;
    } else if (std::ssize(completion.tokens) >= request_.max_new_tokens) {
      completion.stopped_by = StopReason::kMaxNewTokens;
    } else if (row.position >= plan_.cache_length) {
      completion.stopped_by = StopReason::kCacheFull;
    }
    row.to_prefill.clear();
    if (row.position == plan_.refill_after) {
      row.position = 0;
      row.to_prefill = request_.prompts[row.prompt];
      llvm::append_range(row.to_prefill, completion.tokens);
    }
    const bool wants_more = runner_.peers().rank() != 0 || !request_.on_token ||
                            request_.on_token(row.prompt, completion);
    return !wants_more || completion.stopped_by != StopReason::kNone;
  }

  Decoder& decoder_;
  const DecodePlan& plan_;
  const GenerationRequest& request_;
  Runner& runner_;
  std::vector<Lane> lanes_;
  size_t admitted_ = 0;
  int64_t finished_ = 0;
  Generation result_;
};

}  // namespace

llvm::Expected<Generation> GenerateGreedily(const GenerationRequest& request,
                                            Decoder& decoder) {
  Engine& engine = decoder.engine();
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
    return LaneScheduler(decoder, request, runner).Run();
  });
}

}  // namespace memplan

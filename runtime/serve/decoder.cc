#include "runtime/serve/decoder.h"

#include <algorithm>
#include <map>
#include <utility>

#include "runtime/comm/clock.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// Every call reads all the weights, which takes about as long as computing so
// many tokens.
constexpr int64_t kCpuCallCost = 8;
constexpr int64_t kGpuCallCost = 256;

// A call for the whole batch is at its worst with one short prompt, and a call
// for each row when all are full. This chooses the milder of the two.
bool PrefersPieces(const DecodePlan& plan, int64_t call_cost) {
  if (plan.pieces.empty()) return false;
  const auto cost = [&](int64_t tokens) {
    return static_cast<double>(call_cost + tokens);
  };
  const int64_t batch = plan.prefill.rows / plan.pieces[0].rows;
  const double together = cost(batch * plan.prefill.width);
  return together / cost(plan.pieces[0].width) >=
         static_cast<double>(batch) * cost(plan.prefill.width) / together;
}

// Whether a row of one's outputs is like a row of the other's.
bool GivesSameRows(const DecodeEntryPoint& a, const DecodeEntryPoint& b) {
  return std::ranges::equal(a.interface.outputs, b.interface.outputs,
                            [&](const WholePort& x, const WholePort& y) {
                              return !x.absent && !y.absent &&
                                     SizeBytes(x) / a.rows ==
                                         SizeBytes(y) / b.rows;
                            });
}

}  // namespace

Decoder::Decoder(DecodePlan plan, Engine& engine)
    : plan_(std::move(plan)),
      engine_(&engine),
      call_cost_(engine.session().device().is_host() ? kCpuCallCost
                                                     : kGpuCallCost),
      in_pieces_(PrefersPieces(plan_, call_cost_)),
      filled_(engine.ranks().numbers().size()) {
  AssumeFilled(0);
}

void Decoder::AssumeFilled(int64_t positions) {
  for (std::vector<int64_t>& of_rank : filled_)
    of_rank.assign(plan_.lanes * plan_.decode.rows, positions);
}

std::span<int64_t> Decoder::Filled(const Runner& runner, int64_t lane) {
  const uint32_t local = runner.peers().rank() - engine_->ranks().numbers()[0];
  return std::span(filled_[local])
      .subspan(lane * plan_.decode.rows, plan_.decode.rows);
}

int64_t Decoder::CostOf(int64_t tokens, size_t kinds) const {
  const int64_t width = plan_.pieces[kinds - 1].width;
  const int64_t padded = DivideUp(tokens, width) * (call_cost_ + width);
  if (kinds == 1) return padded;
  return std::min(padded, tokens / width * (call_cost_ + width) +
                              CostOf(tokens % width, kinds - 1));
}

const DecodeEntryPoint& Decoder::NextPiece(int64_t tokens) const {
  if (!in_pieces_) return plan_.prefill;
  size_t kinds = plan_.pieces.size();
  while (kinds > 1 && CostOf(tokens, kinds - 1) <= CostOf(tokens, kinds))
    --kinds;
  return plan_.pieces[kinds - 1];
}

llvm::Error Decoder::ClearIfNew(Runner& runner, int64_t lane,
                                const RowTokens& tokens) {
  int64_t& filled = Filled(runner, lane)[tokens.row];
  if (!plan_.clear || tokens.position > 0 || filled == 0)
    return llvm::Error::success();
  const std::vector<int64_t>& shape = plan_.clear->inputs[0].shape;
  std::vector<int64_t> lengths(ElementCount(shape));
  const int64_t batch = plan_.decode.rows / std::ssize(lengths);
  lengths[tokens.row / batch] = filled;
  const Array input = ArrayOf(DType::kI64, shape, lengths);
  MEMPLAN_RETURN_IF_ERROR(runner.Call(*plan_.clear, {&input, 1}, lane,
                                      {.row = tokens.row % batch}));
  filled = 0;
  return llvm::Error::success();
}

llvm::Expected<std::vector<int64_t>> Decoder::CallWith(
    Runner& runner, const DecodeEntryPoint& entry, int64_t lane,
    std::span<RowTokens* const> rows) {
  std::vector<int64_t> ids(entry.rows * entry.width);
  std::vector<int64_t> positions(entry.rows);
  std::vector<int64_t> lengths(entry.rows);
  std::vector<int64_t> prompt_lengths(entry.rows);
  std::vector<int64_t> done;
  for (RowTokens* tokens : rows) {
    const int64_t place = tokens->row / RowsPerPlace(entry);
    const int64_t length = std::min(std::ssize(tokens->ids), entry.width);
    std::ranges::copy(tokens->ids.first(length), &ids[place * entry.width]);
    positions[place] = tokens->position;
    lengths[place] = length;
    prompt_lengths[place] = tokens->prompt_length;
    tokens->position += length;
    tokens->ids = tokens->ids.subspan(length);
    if (tokens->ids.empty()) done.push_back(tokens->row);
    int64_t& filled = Filled(runner, lane)[tokens->row];
    filled = std::max(filled, tokens->position);
  }
  std::vector<Array> inputs(entry.interface.inputs.size());
  inputs[entry.ids] = ArrayOf(DType::kI64, {entry.rows, entry.width}, ids);
  inputs[entry.positions] = ArrayOf(DType::kI64, {entry.rows}, positions);
  inputs[entry.lengths] = ArrayOf(DType::kI64, {entry.rows}, lengths);
  if (entry.prompt_lengths) {
    inputs[*entry.prompt_lengths] =
        ArrayOf(DType::kI64, {entry.rows}, prompt_lengths);
  }
  MEMPLAN_RETURN_IF_ERROR(
      runner.Call(entry.interface, inputs, lane,
                  {.row = rows[0]->row % RowsPerPlace(entry),
                   .cleared = plan_.clear.has_value()}));
  return done;
}

llvm::Error Decoder::Feed(Runner& runner, Phase phase, int64_t lane,
                          std::span<RowTokens> rows, CallTally& tally,
                          OnRowsDone on_done) {
  struct Group {
    const DecodeEntryPoint* entry = nullptr;
    std::vector<RowTokens*> rows;
  };
  // The rows that can share a call, by its row scalar and its width.
  std::map<std::pair<int64_t, int64_t>, Group> groups;
  for (RowTokens& tokens : rows) {
    if (tokens.ids.empty()) continue;
    const DecodeEntryPoint& entry = phase == Phase::kDecode
                                        ? plan_.decode
                                        : NextPiece(std::ssize(tokens.ids));
    Group& group = groups[{tokens.row % RowsPerPlace(entry), entry.width}];
    group.entry = &entry;
    group.rows.push_back(&tokens);
  }
  for (const auto& [key, group] : groups) {
    const double start = comm::NowSeconds();
    for (const RowTokens* tokens : group.rows) {
      if (phase == Phase::kPrefill)
        MEMPLAN_RETURN_IF_ERROR(ClearIfNew(runner, lane, *tokens));
    }
    MEMPLAN_ASSIGN_OR_RETURN(const std::vector<int64_t> done,
                             CallWith(runner, *group.entry, lane, group.rows));
    ++tally.calls;
    tally.seconds += comm::NowSeconds() - start;
    if (!done.empty()) MEMPLAN_RETURN_IF_ERROR(on_done(*group.entry, done));
  }
  return llvm::Error::success();
}

bool Decoder::Serves(const Interface& interface) const {
  if (!plan_.clear) return false;
  if (interface.name == plan_.decode.interface.name) return true;
  // No piece gives the logits of all its tokens.
  return interface.name == plan_.prefill.interface.name &&
         std::ranges::all_of(plan_.pieces, [&](const DecodeEntryPoint& piece) {
           return GivesSameRows(piece, plan_.prefill);
         });
}

llvm::Expected<Outputs> Decoder::Call(const Interface& interface,
                                      std::span<const Array> inputs,
                                      int64_t lane) {
  const bool prefills = interface.name == plan_.prefill.interface.name;
  const DecodeEntryPoint& whole = prefills ? plan_.prefill : plan_.decode;
  const auto column = [&](uint32_t port) {
    return ElementsAs<int64_t>(inputs[port]);
  };
  const std::vector<int64_t> ids = column(whole.ids);
  const std::vector<int64_t> positions = column(whole.positions);
  const std::vector<int64_t> lengths = column(whole.lengths);
  const std::vector<int64_t> prompt_lengths =
      column(whole.prompt_lengths.value_or(whole.lengths));
  std::vector<RowTokens> given;
  for (int64_t row = 0; row < whole.rows; ++row) {
    if (lengths[row] == 0) continue;
    given.push_back(
        {row, positions[row],
         std::span(ids).subspan(row * whole.width, lengths[row]),
         std::max(prompt_lengths[row], positions[row] + lengths[row])});
  }
  return engine_->Compute<Outputs>(
      [&](Runner& runner) -> llvm::Expected<Outputs> {
        Outputs outputs;
        for (const WholePort& port : interface.outputs) {
          if (runner.peers().rank() == 0) outputs.emplace_back(ZerosFor(port));
        }
        const auto collect = [&](const DecodeEntryPoint& entry,
                                 std::span<const int64_t> done) -> llvm::Error {
          MEMPLAN_ASSIGN_OR_RETURN(const Outputs parts,
                                   runner.Gather(entry.interface));
          for (size_t i = 0; i < outputs.size(); ++i) {
            const int64_t bytes = std::ssize(parts[i]->bytes) / entry.rows;
            for (const int64_t row : done) {
              std::copy_n(
                  parts[i]->bytes.begin() + row / RowsPerPlace(entry) * bytes,
                  bytes, outputs[i]->bytes.begin() + row * bytes);
            }
          }
          return llvm::Error::success();
        };
        std::vector<RowTokens> rows = given;
        for (CallTally tally; !rows.empty();) {
          MEMPLAN_RETURN_IF_ERROR(
              Feed(runner, prefills ? Phase::kPrefill : Phase::kDecode, lane,
                   rows, tally, collect));
          std::erase_if(rows,
                        [](const RowTokens& row) { return row.ids.empty(); });
        }
        return outputs;
      });
}

}  // namespace memplan

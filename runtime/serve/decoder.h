// Feeds tokens to the caches of a decode plan, by the calls that cost least.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "runtime/serve/decode_plan.h"
#include "runtime/session/runner.h"

namespace memplan {

enum class Phase : uint8_t { kPrefill, kDecode };

// Tokens that one of a lane's rows has yet to take, from `position` on.
struct RowTokens {
  int64_t row = 0;
  int64_t position = 0;
  std::span<const int64_t> ids;
  int64_t prompt_length = 0;
};

// Of this rank's calls in one phase.
struct CallTally {
  int64_t calls = 0;
  double seconds = 0;
};

// It remembers how far each row is filled, and clears only that for a new
// request. So it must hear of all else that changes the caches. Borrows the
// engine, whose caches must be empty at first.
class Decoder {
 public:
  // Comes after a call, with the rows whose last tokens were in it.
  using OnRowsDone = llvm::function_ref<llvm::Error(const DecodeEntryPoint&,
                                                    std::span<const int64_t>)>;

  Decoder(DecodePlan plan, Engine& engine);

  const DecodePlan& plan() const { return plan_; }
  Engine& engine() const { return *engine_; }

  // Row r of a lane has the place r / RowsPerPlace in the entry point's ports.
  int64_t RowsPerPlace(const DecodeEntryPoint& entry) const {
    return plan_.decode.rows / entry.rows;
  }

  // Every rank calls it alike. Gives each row that has tokens one call's worth,
  // and moves it on by those. Which entry point takes them does not depend on
  // the other rows, and so nor does their rounding.
  llvm::Error Feed(Runner& runner, Phase phase, int64_t lane,
                   std::span<RowTokens> rows, CallTally& tally,
                   OnRowsDone on_done);

  // Whether Call stands in for this entry point.
  bool Serves(const Interface& interface) const;
  // As Engine::Call, for inputs that have passed CheckTokenInputs.
  llvm::Expected<Outputs> Call(const Interface& interface,
                               std::span<const Array> inputs, int64_t lane);

  // Tells it that all rows have now had at most so many tokens.
  void AssumeFilled(int64_t positions);

 private:
  const DecodeEntryPoint& NextPiece(int64_t tokens) const;
  // Of feeding the tokens through the `kinds` narrowest pieces.
  int64_t CostOf(int64_t tokens, size_t kinds) const;
  std::span<int64_t> Filled(const Runner& runner, int64_t lane);
  llvm::Error ClearIfNew(Runner& runner, int64_t lane, const RowTokens& tokens);
  // Returns the rows that have no tokens left.
  llvm::Expected<std::vector<int64_t>> CallWith(
      Runner& runner, const DecodeEntryPoint& entry, int64_t lane,
      std::span<RowTokens* const> rows);

  DecodePlan plan_;
  Engine* engine_;
  // What a call costs beside its tokens, in tokens.
  int64_t call_cost_;
  bool in_pieces_;
  // For each rank here, [lanes, rows]. Each rank's thread keeps its own.
  std::vector<std::vector<int64_t>> filled_;
};

}  // namespace memplan

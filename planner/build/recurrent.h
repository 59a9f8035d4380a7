// LSTM, GRU and plain recurrent layers, as loops of products and formulas.
#pragma once

#include <array>
#include <functional>
#include <optional>

#include "planner/build/pointwise.h"
#include "planner/build/region_builder.h"

namespace memplan {

enum class Cell : uint8_t { kPlain, kGru, kLstm };

constexpr int64_t GateCount(Cell cell) {
  if (cell == Cell::kPlain) return 1;
  return cell == Cell::kGru ? 3 : 4;
}

// A formula of at most three functions.
using GateActivation = std::function<Pointwise(const Pointwise&)>;

inline GateActivation ActivationOf(Function function) {
  return [function](const Pointwise& x) { return Pointwise(function, {x}); };
}

// One direction of one layer. It has G gates of H units, takes I numbers a
// step and gives O, which is H unless it has a projection.
struct RecurrentLayer {
  Cell cell = Cell::kPlain;
  // [G * H, I] and [G * H, O], and a bias of [G * H] for each.
  Tensor input_weight;
  Tensor hidden_weight;
  OptionalTensor input_bias;
  OptionalTensor hidden_bias;
  // Where each gate lies among the G. An LSTM has input, forget, candidate and
  // output, and a GRU reset, update and candidate.
  std::array<int64_t, 4> places = {0, 1, 2, 3};
  // A plain cell has only the candidate's, and only an LSTM has the output's.
  GateActivation gate = ActivationOf(Function::kSigmoid);
  GateActivation candidate = ActivationOf(Function::kTanh);
  GateActivation output = ActivationOf(Function::kTanh);
  // Bounds the arguments of the first two.
  std::optional<double> clip;
  bool reversed = false;

  // Of a GRU: whether the reset gate scales the state, or else its product.
  bool resets_first = false;

  // Of an LSTM. The peepholes are [3 * H], in the places of their gates.
  OptionalTensor peepholes;
  // [O, H]
  OptionalTensor projection;
  // Whether the forget gate is 1 less the input gate.
  bool coupled = false;
};

// Of T steps and a batch of B.
struct RecurrentOperands {
  // [T, B, I] and [T, B, O].
  Tensor x;
  OptionalTensor y;
  // [B]. Past its length a sequence keeps its state, and its y is zero. One of
  // length 0 ends with a state of zeros.
  OptionalTensor lengths;
  // [B, O], and an LSTM's [B, H]. They hold the first state, and get the last.
  Tensor hidden;
  OptionalTensor memory;
};

// `regions` only supplies the indices of the loops; all steps go to `build`.
void Recur(Builder& build, RegionBuilder& regions, const RecurrentLayer& layer,
           const RecurrentOperands& operands);

}  // namespace memplan

// Recurrent layers and their cells.

#include <utility>

#include "planner/build/recurrent.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

RecurrentLayer LayerOf(const AtenCall& call, Cell cell) {
  RecurrentLayer layer{.cell = cell};
  if (call.node().name.contains("relu")) {
    layer.candidate = ActivationOf(Function::kRelu);
  }
  return layer;
}

// The results from `first` on, each starting as a copy of its part of `hx`.
std::vector<Tensor> StartStates(AtenCall& call, Cell cell, size_t first) {
  std::vector<Tensor> states =
      cell == Cell::kLstm ? call.List("hx") : std::vector{call.In("hx")};
  Require(states.size() == (cell == Cell::kLstm ? 2U : 1U));
  for (Tensor& state : states) {
    const Tensor result = call.Result(first++);
    call.Copy(std::exchange(state, result), result);
  }
  return states;
}

void LowerCell(AtenCall& call, Cell cell) {
  RecurrentLayer layer = LayerOf(call, cell);
  layer.input_weight = call.In("w_ih");
  layer.hidden_weight = call.In("w_hh");
  layer.input_bias = call.OptionalIn("b_ih");
  layer.hidden_bias = call.OptionalIn("b_hh");
  const std::vector<Tensor> states = StartStates(call, cell, 0);
  RecurrentOperands operands{.x = Unsqueeze(call.In(0), 0),
                             .hidden = states[0]};
  if (cell == Cell::kLstm) operands.memory = states[1];
  RegionBuilder regions(call.importer(), {});
  Recur(call, regions, layer, operands);
}

void LowerLayers(AtenCall& call, Cell cell) {
  const int64_t layers = call.Int("num_layers");
  const int64_t directions = call.Flag("bidirectional") ? 2 : 1;
  // Packed sequences have a batch for each step, and dropout is random.
  Require(!call.Has("batch_sizes") &&
          (!call.Flag("train") || call.Real("dropout", 0) == 0 || layers == 1));
  const std::vector<Tensor> weights = call.List("params");
  const std::vector<Tensor> states = StartStates(call, cell, 1);
  Require(layers > 0 && layers <= std::ssize(weights));
  for (const Tensor& state : states) {
    Require(state.rank() == 3 && state.shape[0] == layers * directions);
  }
  const int64_t outputs = states[0].shape[2];
  const bool biased = call.Flag("has_biases");
  const bool projects = outputs != states.back().shape[2];
  Require(std::ssize(weights) ==
          layers * directions * ((biased ? 4 : 2) + (projects ? 1 : 0)));
  const auto steps_first = [&](const Tensor& t) {
    Require(t.rank() == 3);
    return call.Flag("batch_first") ? Transpose(t, 0, 1) : t;
  };
  Tensor x = steps_first(call.In(0));
  const Tensor result = steps_first(call.Result());
  Require(result.shape[2] == directions * outputs);

  RegionBuilder regions(call.importer(), {});
  auto weight = weights.begin();
  for (int64_t depth = 0; depth < layers; ++depth) {
    const Tensor y =
        depth + 1 == layers ? result : call.Temporary(x.dtype, result.shape);
    for (int64_t direction = 0; direction < directions; ++direction) {
      RecurrentLayer layer = LayerOf(call, cell);
      layer.reversed = direction == 1;
      layer.input_weight = *weight++;
      layer.hidden_weight = *weight++;
      if (biased) {
        layer.input_bias = *weight++;
        layer.hidden_bias = *weight++;
      }
      if (projects) layer.projection = *weight++;
      const int64_t place = depth * directions + direction;
      RecurrentOperands operands{.x = x,
                                 .y = Slice(y, 2, direction * outputs, outputs),
                                 .hidden = Select(states[0], 0, place)};
      if (cell == Cell::kLstm) operands.memory = Select(states[1], 0, place);
      Recur(call, regions, layer, operands);
    }
    x = y;
  }
}

}  // namespace

void AddRecurrentRules(Rules& rules) {
  rules.Add("rnn_tanh rnn_relu", LowerLayers, Cell::kPlain);
  rules.Add("gru", LowerLayers, Cell::kGru);
  rules.Add("lstm", LowerLayers, Cell::kLstm);
  rules.Add("rnn_tanh_cell rnn_relu_cell", LowerCell, Cell::kPlain);
  rules.Add("gru_cell", LowerCell, Cell::kGru);
  rules.Add("lstm_cell", LowerCell, Cell::kLstm);
}

}  // namespace memplan::pt2

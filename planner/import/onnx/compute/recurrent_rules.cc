// RNN, GRU and LSTM.

#include <algorithm>

#include "planner/build/recurrent.h"
#include "planner/import/onnx/compute/quantized.h"

namespace memplan::onnx {
namespace {

// `hidden_axis` is that of the recurrence weight which has the hidden size.
void DeclareRecurrent(OnnxCall& call, size_t hidden_axis) {
  const Dims& x = RankedShape(call, 0, 3, 3);
  const int64_t hidden = RankedShape(call, 2, 3, 3)[hidden_axis];
  const int64_t directions = call.Text("direction") == "bidirectional" ? 2 : 1;
  const bool batch_first = call.Flag("layout");
  call.DeclareShape(batch_first ? Dims{x[0], x[1], directions, hidden}
                                : Dims{x[0], directions, x[1], hidden});
  for (const size_t state : {1, 2}) {
    call.Declare(state, call.TypeOf(0),
                 batch_first ? Dims{x[0], directions, hidden}
                             : Dims{directions, x[1], hidden});
  }
}

struct NamedGateActivation {
  const char* name;
  Pointwise (*formula)(const Pointwise& x, double alpha, double beta);
  // How many of alpha and beta it takes.
  size_t parameters = 0;
  // Runtimes disagree on the defaults that are absent here.
  std::array<std::optional<double>, 2> defaults = {};
};

template <Function kFunction>
Pointwise OfValue(const Pointwise& x, double /*alpha*/, double /*beta*/) {
  return {kFunction, {x}};
}

template <Function kFunction>
Pointwise OfValueAndAlpha(const Pointwise& x, double alpha, double /*beta*/) {
  return {kFunction, {x, alpha}};
}

constexpr NamedGateActivation kGateActivations[] = {
    {"Relu", OfValue<Function::kRelu>},
    {"Tanh", OfValue<Function::kTanh>},
    {"Sigmoid", OfValue<Function::kSigmoid>},
    {"LeakyRelu", OfValueAndAlpha<Function::kLeakyRelu>, 1, {0.01F}},
    {"Elu", OfValueAndAlpha<Function::kElu>, 1, {1}},
    {"Affine", [](const Pointwise& x, double a, double b) { return a * x + b; },
     2},
    {"ThresholdedRelu",
     [](const Pointwise& x, double a, double) { return Choose(a < x, x, 0); },
     1},
    {"ScaledTanh",
     [](const Pointwise& x, double a, double b) {
       return a * Pointwise(Function::kTanh, {b * x});
     },
     2},
    {"HardSigmoid",
     [](const Pointwise& x, double a, double b) {
       return Pointwise(Function::kClamp, {a * x + b, 0, 1});
     },
     2,
     {0.2F, 0.5}},
    {"Softsign",
     [](const Pointwise& x, double, double) {
       return x / (1 + Pointwise(Function::kAbs, {x}));
     }},
    {"Softplus", [](const Pointwise& x, double, double) {
       return Pointwise(Function::kSoftplus, {x, 1, 40});
     }}};

// Each that takes an alpha or a beta uses up the next of that list.
std::vector<GateActivation> ReadActivations(const OnnxCall& call) {
  std::vector<GateActivation> activations;
  if (call.TextCount("activations") == 0) return activations;
  const std::array lists = {call.Reals("activation_alpha"),
                            call.Reals("activation_beta")};
  std::array<size_t, 2> used = {};
  for (const llvm::StringRef name :
       call.site().attributes.at("activations").attribute->texts) {
    const auto* row = llvm::find_if(kGateActivations, [&](const auto& each) {
      return name.equals_insensitive(each.name);
    });
    Require(row != std::end(kGateActivations));
    std::array<double, 2> values = {};
    for (size_t i = 0; i < row->parameters; ++i) {
      values[i] = used[i] < lists[i].size() ? lists[i][used[i]++]
                                            : Must(row->defaults[i]);
    }
    activations.emplace_back([row, values](const Pointwise& x) {
      return row->formula(x, values[0], values[1]);
    });
  }
  return activations;
}

enum RecurrentInput : uint8_t {
  kSequence,
  kInputWeight,
  kHiddenWeight,
  kBiases,
  kLengths,
  kFirstHidden,
  kFirstMemory,
  kPeepholes
};

// A quantised weight is transposed. From input 8 on come the scales and zero
// points of both, for each direction and perhaps for each output.
Tensor ReadWeight(OnnxCall& call, size_t input, bool quantized) {
  const Dims& shape = RankedShape(call, input, 3, 3);
  if (!quantized) return call.In(input);
  const auto list = [&](size_t at) {
    const Tensor x = call.In(at);
    Require(x.rank() == 1 || x.rank() == 2);
    return Unsqueeze(x.rank() == 1 ? Unsqueeze(x, 1) : x, 1);
  };
  const Tensor reals = call.Temporary(call.TypeOf(0).dtype(), shape);
  DequantizeAffine(call, call.In(input),
                   {list(6 + 2 * input), list(7 + 2 * input)}, reals);
  return Transpose(reals, 1, 2);
}

RecurrentLayer ReadLayer(const OnnxCall& call, Cell cell,
                         const std::array<Tensor, 2>& weights,
                         int64_t direction, int64_t directions) {
  const auto own = [&](size_t input, size_t rank) {
    if (RankedShape(call, input, rank, rank)[0] != directions) {
      RefuseShapes("input {0} must have an item for each of {1} directions",
                   input, directions);
    }
    const bool is_weight = input == kInputWeight || input == kHiddenWeight;
    return Select(is_weight ? weights[input - kInputWeight] : call.In(input), 0,
                  direction);
  };
  RecurrentLayer layer{
      .cell = cell,
      .input_weight = own(kInputWeight, 3),
      .hidden_weight = own(kHiddenWeight, 3),
      .reversed = direction == 1 || call.Text("direction") == "reverse",
      .resets_first = !call.Flag("linear_before_reset"),
      .coupled = call.Flag("input_forget")};
  if (call.Has(kBiases)) {
    const Tensor both = own(kBiases, 2);
    const int64_t half = Divide(both.shape[0], 2);
    layer.input_bias = Slice(both, 0, 0, half);
    layer.hidden_bias = Slice(both, 0, half, half);
  }
  if (call.Has(kPeepholes)) layer.peepholes = own(kPeepholes, 2);
  if (call.HasAttribute("clip")) layer.clip = call.Real("clip");
  Require(layer.clip.value_or(1) > 0);

  std::vector slots = {&layer.candidate};
  if (cell == Cell::kGru) {
    layer.places = {1, 0, 2};
    slots = {&layer.gate, &layer.candidate};
  } else if (cell == Cell::kLstm) {
    layer.places = {0, 2, 3, 1};
    slots = {&layer.gate, &layer.candidate, &layer.output};
  }
  const std::vector<GateActivation> given = ReadActivations(call);
  if (given.empty()) return layer;
  // RNN's default names two, whatever the direction.
  Require(given.size() == slots.size() * directions ||
          (cell == Cell::kPlain && given.size() == 2));
  for (size_t i = 0; i < slots.size(); ++i) {
    *slots[i] = given[direction * slots.size() + i];
  }
  return layer;
}

void LowerRecurrent(OnnxCall& call, Cell cell) {
  const bool quantized = call.op() == "DynamicQuantizeLSTM";
  DeclareRecurrent(call, quantized ? 1 : 2);
  const std::array weights = {ReadWeight(call, kInputWeight, quantized),
                              ReadWeight(call, kHiddenWeight, quantized)};
  const llvm::StringRef way = call.Text("direction", "forward");
  const int64_t directions = way == "bidirectional" ? 2 : 1;
  if (directions == 1 && way != "forward" && way != "reverse") {
    Refuse("its direction must be forward, reverse or bidirectional");
  }
  const int64_t units = weights[1].shape[2];
  if (call.Int("hidden_size", units) != units) {
    RefuseShapes("its hidden_size is {0}, and its weights have {1}",
                 call.Int("hidden_size"), units);
  }
  const bool batch_first = call.Flag("layout");
  const auto batch_second = [&](const Tensor& t) {
    Require(t.rank() == 3);
    return batch_first ? Transpose(t, 0, 1) : t;
  };
  const Tensor x = batch_second(call.In(kSequence));
  const auto start_state = [&](size_t input, size_t result) {
    Tensor state =
        call.Wants(result)
            ? batch_second(call.Result(result))
            : call.Temporary(x.dtype, {directions, x.shape[1], units});
    if (call.Has(input)) {
      call.Copy(batch_second(call.In(input)), state);
    } else {
      call.Fill(state, 0);
    }
    return state;
  };
  const Tensor hidden = start_state(kFirstHidden, 1);
  OptionalTensor memory;
  if (cell == Cell::kLstm) memory = start_state(kFirstMemory, 2);

  RegionBuilder regions(call.importer(), {});
  for (int64_t direction = 0; direction < directions; ++direction) {
    RecurrentOperands operands{.x = x,
                               .lengths = call.OptionalIn(kLengths),
                               .hidden = Select(hidden, 0, direction)};
    if (memory) operands.memory = Select(*memory, 0, direction);
    if (call.Wants(0)) {
      operands.y =
          batch_second(Select(call.Result(), batch_first ? 2 : 1, direction));
    }
    Recur(call, regions, ReadLayer(call, cell, weights, direction, directions),
          operands);
  }
}

}  // namespace

void AddRecurrentRules(Rules& rules) {
  rules.Add("RNN", LowerRecurrent, Cell::kPlain);
  rules.Add("GRU", LowerRecurrent, Cell::kGru);
  rules.Add("LSTM com.microsoft.DynamicQuantizeLSTM", LowerRecurrent,
            Cell::kLstm);
}

}  // namespace memplan::onnx

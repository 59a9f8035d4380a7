#include "planner/build/recurrent.h"

#include <algorithm>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "planner/build/assertions.h"

namespace memplan {
namespace {

// The inputs of several steps are multiplied by their weight at once, so that
// it is read less often. More rows than this gain little.
constexpr int64_t kChunkRows = 32;
// Such a product is at most this many times smaller than x and y together.
constexpr int64_t kChunkShare = 4;

class Recurrence {
 public:
  Recurrence(Builder& build, RegionBuilder& regions,
             const RecurrentLayer& layer, const RecurrentOperands& operands)
      : build_(build), regions_(regions), layer_(layer), operands_(operands) {
    Require(x().rank() == 3 && IsFloat(x().dtype) &&
            ElementCount(x().shape) > 0 && layer.hidden_weight.rank() == 2);
    batch_ = x().shape[1];
    units_ = layer.hidden_weight.shape[0] / GateCount(layer.cell);
    width_ = units_ * GateCount(layer.cell);
    CheckShapes();
  }

  void Run() {
    const int64_t length = x().shape[0];
    bias_ = layer_.input_bias;
    // A GRU's reset gate comes between its two biases.
    if (layer_.hidden_bias && layer_.cell != Cell::kGru) {
      bias_ = bias_ ? build_.Apply(Function::kAdd,
                                   {*bias_, *layer_.hidden_bias}, x().dtype)
                    : layer_.hidden_bias;
    }
    if (operands_.lengths) MarkActiveSteps(*operands_.lengths);

    const int64_t affordable =
        length * (x().shape[2] + hidden().shape[1]) / kChunkShare / width_;
    const int64_t steps = std::clamp<int64_t>(
        std::min(kChunkRows / batch_, affordable), 1, length);
    const int64_t rest = length % steps;
    RunChunks(layer_.reversed ? rest : 0, length / steps, steps);
    if (rest > 0) RunChunks(layer_.reversed ? 0 : length - rest, 1, rest);

    if (!operands_.lengths) return;
    for (const OptionalTensor& state :
         {OptionalTensor(hidden()), operands_.memory}) {
      if (state)
        Choose(Select(*active_, 0, 0), *state, 0).Store(build_, *state);
    }
  }

 private:
  // Gives the item along the first axis that an iteration sees.
  using Pick = llvm::function_ref<Tensor(const Tensor&)>;

  // What one step, or a run of them, has of each sequence.
  struct Items {
    Tensor x;
    OptionalTensor y;
    OptionalTensor active;

    Items Each(Pick pick) const {
      return {pick(x), y ? pick(*y) : y, active ? pick(*active) : active};
    }
  };

  const Tensor& x() const { return operands_.x; }
  const Tensor& hidden() const { return operands_.hidden; }

  void CheckShapes() const {
    const int64_t outputs = layer_.hidden_weight.shape[1];
    const auto check = [&](const OptionalTensor& tensor, const Dims& shape) {
      Require(!tensor ||
              (tensor->shape == shape && tensor->dtype == x().dtype));
    };
    Require(units_ > 0 && (layer_.projection || outputs == units_) &&
            operands_.memory.has_value() == (layer_.cell == Cell::kLstm));
    check(layer_.input_weight, {width_, x().shape[2]});
    check(layer_.hidden_weight, {width_, outputs});
    check(layer_.input_bias, {width_});
    check(layer_.hidden_bias, {width_});
    check(layer_.peepholes, {3 * units_});
    check(layer_.projection, {outputs, units_});
    check(operands_.y, {x().shape[0], batch_, outputs});
    check(hidden(), {batch_, outputs});
    check(operands_.memory, {batch_, units_});
  }

  void MarkActiveSteps(const Tensor& lengths) {
    const int64_t length = x().shape[0];
    Require(lengths.shape == Dims{batch_} && !IsFloat(lengths.dtype) &&
            !layer_.projection);
    const Tensor fits = build_.Temporary(DType::kBool, lengths.shape);
    IsWithin(lengths, 0, length + 1).StoreExact(build_, fits);
    AssertNoZero(build_, fits,
                 "a sequence's length is negative, or longer than the input");
    active_ = build_.Apply(Function::kLt,
                           {build_.Iota({length, 1, 1}), Unsqueeze(lengths, 1)},
                           DType::kBool);
  }

  // In the layer's direction.
  void Loop(int64_t count, llvm::function_ref<void(Pick)> body) {
    if (count == 1)
      return body([](const Tensor& t) { return Select(t, 0, 0); });
    const VariableId index = regions_.LoopIndex(count, open_loops_++);
    build_.Emit(Op::kLoop, {.variable = Index(index)}, {});
    body([&](const Tensor& t) {
      return Select(layer_.reversed ? Reverse(t, 0) : t, 0, index);
    });
    build_.Emit(Op::kEnd, {}, {});
    --open_loops_;
  }

  void RunChunks(int64_t first, int64_t chunks, int64_t steps) {
    const Items all =
        Items{x(), operands_.y, active_}.Each([&](const Tensor& t) {
          return ViewAs(Slice(t, 0, first, chunks * steps),
                        {chunks, steps, batch_, t.shape[2]});
        });
    Loop(chunks, [&](Pick pick_chunk) {
      Items chunk = all.Each(pick_chunk);
      const Tensor sums = build_.Temporary(x().dtype, {steps, batch_, width_});
      Linear(chunk.x, layer_.input_weight, bias_, sums);
      chunk.x = sums;
      Loop(steps, [&](Pick pick_step) { Step(chunk.Each(pick_step)); });
    });
  }

  // Its x is what the input adds to each gate.
  void Step(const Items& step) {
    if (layer_.cell == Cell::kGru) {
      StepGru(step);
    } else {
      Linear(hidden(), layer_.hidden_weight, step.x, step.x);
      if (layer_.cell == Cell::kLstm) {
        StepLstm(step);
      } else {
        Advance(step, hidden(), layer_.candidate(Clipped(step.x)));
      }
    }
    if (!step.y) return;
    if (!step.active) return build_.Copy(hidden(), *step.y);
    Choose(*step.active, hidden(), 0).Store(build_, *step.y);
  }

  void StepLstm(const Items& step) {
    enum Role : uint8_t { kInput, kForget, kCandidate, kOutput };
    const Tensor& memory = *operands_.memory;
    const auto gate = [&](Role role) -> Pointwise {
      Pointwise sum = GateOf(step.x, role);
      if (layer_.peepholes && role != kCandidate) {
        sum = sum + Pointwise(memory) * GateOf(*layer_.peepholes, role);
      }
      Pointwise value =
          (role == kCandidate ? layer_.candidate : layer_.gate)(Clipped(sum));
      // With these, one chain may be too short for all the gates.
      if (layer_.peepholes || layer_.clip) return Stored(value);
      return value;
    };
    const Pointwise input = gate(kInput);
    const Pointwise forget = layer_.coupled ? 1 - input : gate(kForget);
    Advance(step, memory, forget * memory + input * gate(kCandidate));
    const Pointwise result = gate(kOutput) * layer_.output(memory);
    if (!layer_.projection) return Advance(step, hidden(), result);
    Linear(Stored(result), *layer_.projection, {}, hidden());
  }

  void StepGru(const Items& step) {
    enum Role : uint8_t { kReset, kUpdate, kCandidate };
    const auto multiply = [&](const Tensor& state, int64_t first,
                              int64_t gates) {
      const auto rows = [&](const Tensor& t) {
        return Slice(t, 0, first * units_, gates * units_);
      };
      const OptionalTensor& bias = layer_.hidden_bias;
      Tensor product = build_.Temporary(x().dtype, {batch_, gates * units_});
      Linear(state, rows(layer_.hidden_weight), bias ? rows(*bias) : bias,
             product);
      return product;
    };
    Require(layer_.places[kCandidate] == 2);
    const Tensor sums = multiply(hidden(), 0, layer_.resets_first ? 2 : 3);
    const auto gate = [&](Role role) {
      return layer_.gate(
          Clipped(Pointwise(GateOf(step.x, role)) + GateOf(sums, role)));
    };
    const Tensor recalled =
        layer_.resets_first ? multiply(Stored(gate(kReset) * hidden()), 2, 1)
                            : Stored(gate(kReset) * GateOf(sums, kCandidate));
    const Pointwise candidate = layer_.candidate(
        Clipped(Pointwise(GateOf(step.x, kCandidate)) + recalled));
    Advance(step, hidden(), candidate + gate(kUpdate) * (hidden() - candidate));
  }

  void Linear(const Tensor& input, const Tensor& weight,
              const OptionalTensor& bias, const Tensor& y) {
    build_.Product(input, Transpose(weight, 0, 1), y, {.bias = bias});
  }

  Tensor GateOf(const Tensor& gates, size_t role) const {
    return Slice(gates, gates.rank() - 1, layer_.places[role] * units_, units_);
  }

  Pointwise Clipped(const Pointwise& sum) const {
    if (!layer_.clip) return sum;
    return {Function::kClamp, {sum, -*layer_.clip, *layer_.clip}};
  }

  Tensor Stored(const Pointwise& value) {
    Tensor stored = build_.Temporary(x().dtype, {batch_, units_});
    value.Store(build_, stored);
    return stored;
  }

  void Advance(const Items& step, const Tensor& state, const Pointwise& next) {
    (step.active ? Choose(*step.active, next, state) : next)
        .Store(build_, state);
  }

  Builder& build_;
  RegionBuilder& regions_;
  const RecurrentLayer& layer_;
  const RecurrentOperands& operands_;
  int64_t batch_ = 0;
  int64_t units_ = 0;
  // Of all the gates.
  int64_t width_ = 0;
  // What is added to the input's product.
  OptionalTensor bias_;
  // [T, B, 1]: whether a step lies within its sequence.
  OptionalTensor active_;
  size_t open_loops_ = 0;
};

}  // namespace

void Recur(Builder& build, RegionBuilder& regions, const RecurrentLayer& layer,
           const RecurrentOperands& operands) {
  Recurrence(build, regions, layer, operands).Run();
}

}  // namespace memplan

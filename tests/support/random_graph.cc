#include "tests/support/random_graph.h"

#include <random>
#include <string>

#include "tests/support/builder.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

class Generator {
 public:
  explicit Generator(uint32_t seed) : random_(seed), regions_(seed % 2 == 1) {}

  RandomGraph Make() {
    std::vector<Array> inputs;
    for (const char* name : {"x", "y"}) {
      values_.push_back(b_.Input(name, RandomShape()));
      Floats numbers(ElementCount(values_.back().shape));
      for (float& number : numbers) number = static_cast<float>(Below(9) - 4);
      inputs.push_back(ToArray(numbers, values_.back().shape));
    }
    values_.push_back(b_.Stored("weight", {4, 4}, Space::kWeight));
    state_ = b_.Stored("state", {4, 4}, Space::kState);
    values_.push_back(state_);
    AddSteps(25, 0);
    for (int i = 0; i < 4; ++i) b_.Output(Pick());
    b_.Output(values_.back());
    b_.Output(state_);
    return {b_.graph, inputs};
  }

 private:
  int64_t Below(size_t n) { return static_cast<int64_t>(random_() % n); }
  Dims RandomShape() { return {2 * (1 + Below(4)), 2 * (1 + Below(4))}; }
  Tensor Pick() { return values_[Below(values_.size())]; }
  Tensor New(const Dims& shape, DType dtype = DType::kF32) {
    return b_.New("t" + std::to_string(b_.graph.storages.size()), shape, dtype);
  }

  // Some view of this shape of some value.
  Tensor ViewShaped(const Dims& shape) {
    Tensor x = Pick();
    if (Below(2) == 0) x = Transpose(x, 0, 1);
    for (size_t axis = 0; axis < 2; ++axis) {
      const int64_t count = x.shape[axis] >= shape[axis] ? shape[axis] : 1;
      x = Slice(x, axis, Below(x.shape[axis] - count + 1), count);
    }
    return *Broadcast(x, shape);
  }

  Tensor PartOf(Tensor x) {
    const size_t axis = Below(2);
    const int64_t step = 1 + Below(2);
    const int64_t start = Below(x.shape[axis]);
    const int64_t most = (x.shape[axis] - start + step - 1) / step;
    return Slice(x, axis, start, 1 + Below(most), step);
  }

  // y = f(a, b), through temporaries where y overlaps them unsafely.
  void Compute(Tensor a, Tensor b, const Tensor& y) {
    constexpr Function kFunctions[] = {Function::kAdd, Function::kSub,
                                       Function::kMaximum};
    for (Tensor* x : {&a, &b}) {
      if (!MayOverlap(*x, y) || SameElements(*x, y)) continue;
      const Tensor copy = New(x->shape);
      b_.Copy(*x, copy);
      *x = copy;
    }
    b_.Apply(kFunctions[Below(3)], {a, b}, y);
  }

  void Mutate(const Tensor& y) {
    if (b_.graph.storage(y.storage).space == Space::kWeight) return;
    Compute(y, ViewShaped(y.shape), y);
  }

  Tensor ComputeNew(const Dims& shape) {
    Tensor y = New(shape);
    const Tensor a = ViewShaped(shape);
    Compute(a, ViewShaped(shape), y);
    return y;
  }

  // As an export writes it: a changed copy, other work, then the write-back.
  void UpdateStateFunctionally(int depth) {
    Tensor target = Below(2) == 0 ? state_ : PartOf(state_);
    if (Below(3) == 0) target = Transpose(target, 0, 1);
    const Tensor next = New(target.shape);
    if (Below(2) == 0) {
      b_.Copy(target, next);
      Mutate(PartOf(next));
    } else {
      Compute(Below(2) == 0 ? target : ViewShaped(target.shape),
              ViewShaped(target.shape), next);
    }
    values_.push_back(next);
    AddSteps(Below(3), depth + 1);
    b_.Copy(next, target);
  }

  // What a body makes is not visible after it, but for its result.
  void AddBody(int depth, const Tensor& result) {
    const size_t visible = values_.size();
    AddSteps(1 + Below(4), depth + 1);
    const Tensor a = ViewShaped(result.shape);
    Compute(a, ViewShaped(result.shape), result);
    values_.resize(visible);
  }

  void AddLoop(int depth) {
    const Tensor rows = New({2 + Below(2), 4});
    const VariableId index = b_.Loop(rows.shape[0]);
    AddBody(depth, Unsqueeze(Select(rows, 0, index), 0));
    b_.Add(Op::kEnd);
    values_.push_back(rows);
  }

  void AddBranch(int depth) {
    const Tensor condition = New({1, 1}, DType::kBool);
    const Tensor a = ViewShaped({1, 1});
    b_.Apply(Function::kLt, {a, ViewShaped({1, 1})}, condition);
    const Tensor result = New(RandomShape());
    b_.Add(Op::kIf, {Read(condition)});
    AddBody(depth, result);
    b_.Add(Op::kElse);
    AddBody(depth, result);
    b_.Add(Op::kEnd);
    values_.push_back(result);
  }

  void AddSteps(int64_t count, int depth) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t choice = Below(depth >= 3 ? 8 : regions_ ? 11 : 9);
      if (choice < 3) values_.push_back(ComputeNew(RandomShape()));
      if (choice == 3) values_.push_back(Transpose(Pick(), 0, 1));
      if (choice == 4 || choice == 5) values_.push_back(PartOf(Pick()));
      if (choice == 6 || choice == 7) Mutate(PartOf(Pick()));
      if (choice == 8) UpdateStateFunctionally(depth);
      if (choice == 9) AddLoop(depth);
      if (choice == 10) AddBranch(depth);
    }
  }

  std::mt19937 random_;
  bool regions_;
  Builder b_;
  // All of rank 2, and written in full.
  std::vector<Tensor> values_;
  Tensor state_;
};

}  // namespace

RandomGraph MakeRandomGraph(uint32_t seed) { return Generator(seed).Make(); }

Graph MakeTwoStreamGraph(uint32_t seed) {
  std::mt19937 random(seed);
  Builder b;
  struct Value {
    Tensor tensor;
    std::optional<uint8_t> stream;
  };
  std::vector<Value> values = {{b.Input("x", {16})}};
  uint32_t events = 0;
  for (int i = 0; i < 24; ++i) {
    const Value source = values[values.size() - 1 -
                                random() % std::min<size_t>(values.size(), 5)];
    const uint8_t stream = random() % 2;
    if (source.stream && source.stream != stream) {
      b.stream = *source.stream;
      b.Record(events);
      b.stream = stream;
      b.Wait(events++);
    }
    b.stream = stream;
    const Dims shape = {16 * static_cast<int64_t>(1 + random() % 4)};
    values.push_back({b.New("t" + std::to_string(i), shape), stream});
    b.Copy(*Broadcast(Slice(source.tensor, 0, 0, 1), shape),
           values.back().tensor);
  }
  b.Output(values.back().tensor);
  return b.graph;
}

}  // namespace memplan

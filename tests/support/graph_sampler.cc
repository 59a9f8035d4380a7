#include "tests/support/graph_sampler.h"

#include <string>

#include "tests/support/test_plan.h"

namespace memplan {

RandomGraph GraphSampler::Make() {
  for (const char* name : {"x", "y"}) {
    values_.push_back(AddInput(name, RandomShape()));
  }
  values_.push_back(b_.Stored("weight", {4, 4}, Space::kWeight));
  state_ = b_.Stored("state", {4, 4}, Space::kState);
  values_.push_back(state_);
  AddSteps(25, 0);
  for (int i = 0; i < 4; ++i) b_.Output(Pick());
  b_.Output(values_.back());
  b_.Output(state_);
  return {b_.graph, inputs_};
}

Tensor GraphSampler::AddInput(const char* name, const Dims& shape) {
  Floats numbers(ElementCount(shape));
  for (float& number : numbers) number = static_cast<float>(Below(9) - 4);
  inputs_.push_back(ToArray(numbers, shape));
  return b_.Input(name, shape);
}

Tensor GraphSampler::New(const Dims& shape, DType dtype) {
  return b_.New("t" + std::to_string(b_.graph.storages.size()), shape, dtype);
}

Tensor GraphSampler::ViewShaped(const Dims& shape) {
  Tensor x = Pick();
  if (Below(2) == 0) x = Transpose(x, 0, 1);
  for (size_t axis = 0; axis < 2; ++axis) {
    const int64_t count = x.shape[axis] >= shape[axis] ? shape[axis] : 1;
    x = Slice(x, axis, Below(x.shape[axis] - count + 1), count);
  }
  return *Broadcast(x, shape);
}

Tensor GraphSampler::PartOf(Tensor x) {
  const size_t axis = Below(2);
  const int64_t step = 1 + Below(2);
  const int64_t start = Below(x.shape[axis]);
  const int64_t most = (x.shape[axis] - start + step - 1) / step;
  return Slice(x, axis, start, 1 + Below(most), step);
}

void GraphSampler::Compute(Tensor a, Tensor b, const Tensor& y) {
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

void GraphSampler::Mutate(const Tensor& y) {
  if (b_.graph.storage(y.storage).space == Space::kWeight) return;
  Compute(y, ViewShaped(y.shape), y);
}

Tensor GraphSampler::ComputeNew(const Dims& shape) {
  Tensor y = New(shape);
  const Tensor a = ViewShaped(shape);
  Compute(a, ViewShaped(shape), y);
  return y;
}

void GraphSampler::UpdateStateFunctionally(int depth) {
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

void GraphSampler::AddBody(int depth, const Tensor& result) {
  const size_t visible = values_.size();
  AddSteps(1 + Below(4), depth + 1);
  const Tensor a = ViewShaped(result.shape);
  Compute(a, ViewShaped(result.shape), result);
  values_.resize(visible);
}

void GraphSampler::AddLoop(int depth) {
  const Tensor rows = New({2 + Below(2), 4});
  const VariableId index = b_.Loop(rows.shape[0]);
  AddBody(depth, Unsqueeze(Select(rows, 0, index), 0));
  b_.Add(Op::kEnd);
  values_.push_back(rows);
}

void GraphSampler::AddBranch(int depth) {
  const Tensor condition = New({1, 1}, DType::kBool);
  b_.Apply(Function::kLt, {Comparand(), Comparand()}, condition);
  const Tensor result = New(RandomShape());
  b_.Add(Op::kIf, {Read(condition)});
  AddBody(depth, result);
  b_.Add(Op::kElse);
  AddBody(depth, result);
  b_.Add(Op::kEnd);
  values_.push_back(result);
}

void GraphSampler::AddSteps(int64_t count, int depth) {
  for (int64_t i = 0; i < count; ++i) {
    if (MaybeAddMotif(depth)) continue;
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

}  // namespace memplan

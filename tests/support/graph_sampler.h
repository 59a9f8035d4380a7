// Draws the steps of MakeRandomGraph. A subclass may weave in its own.
#pragma once

#include <random>
#include <vector>

#include "tests/support/random_graph.h"
#include "tests/support/test_graph.h"

namespace memplan {

class GraphSampler {
 public:
  explicit GraphSampler(uint32_t seed)
      : random_(seed), regions_(seed % 2 == 1) {}
  virtual ~GraphSampler() = default;

  RandomGraph Make();

 protected:
  // Called before each step; true if it took the step's place. Only what is
  // made at depth 0 is sure to exist at the end.
  virtual bool MaybeAddMotif(int /*depth*/) { return false; }
  // One side of a branch's comparison.
  virtual Tensor Comparand() { return ViewShaped({1, 1}); }

  int64_t Below(size_t n) { return static_cast<int64_t>(random_() % n); }
  Dims RandomShape() { return {2 * (1 + Below(4)), 2 * (1 + Below(4))}; }
  Tensor Pick() { return values_[Below(values_.size())]; }
  Tensor AddInput(const char* name, const Dims& shape);
  Tensor New(const Dims& shape, DType dtype = DType::kF32);
  // Some view of this shape of some value.
  Tensor ViewShaped(const Dims& shape);
  Tensor PartOf(Tensor x);
  void Mutate(const Tensor& y);
  Tensor ComputeNew(const Dims& shape);
  void AddSteps(int64_t count, int depth);

  TestGraph b_;
  // All of rank 2, and written in full.
  std::vector<Tensor> values_;

 private:
  // y = f(a, b), through temporaries where y overlaps them unsafely.
  void Compute(Tensor a, Tensor b, const Tensor& y);
  // As an export writes it: a changed copy, other work, then the write-back.
  void UpdateStateFunctionally(int depth);
  // What a body makes is not visible after it, but for its result.
  void AddBody(int depth, const Tensor& result);
  void AddLoop(int depth);
  void AddBranch(int depth);

  std::mt19937 random_;
  bool regions_;
  std::vector<Array> inputs_;
  Tensor state_;
};

}  // namespace memplan

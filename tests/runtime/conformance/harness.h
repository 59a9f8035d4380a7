// The fixture of the conformance suite: seeded operands, and one step run on a
// device under guard.
#pragma once

#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "tests/runtime/conformance/device.h"
#include "tests/runtime/conformance/tensor.h"

namespace memplan::conformance {

using Attributes = fb::AttributesT;

struct Operand {
  Tensor tensor;
  Access access;
};

inline Operand In(const Tensor& tensor) { return {tensor, Access::kRead}; }
inline Operand Out(const Tensor& tensor) { return {tensor, Access::kWrite}; }
inline Operand InOut(const Tensor& tensor) { return {tensor, Access::kUpdate}; }

class Conformance : public testing::TestWithParam<const Device*> {
 protected:
  void SetUp() override;

  // Runs a step and leaves its results in the operands. It runs twice, at
  // different addresses and with different rubbish in the workspace. The test
  // fails if the runs differ in any bit, or change a byte that is not an
  // element of a result.
  Code TryRun(Op op, const Attributes& attributes,
              const std::vector<Operand>& operands);
  void Run(Op op, const Attributes& attributes,
           const std::vector<Operand>& operands);

  // Both ends included.
  int64_t Between(int64_t low, int64_t high);
  bool OneIn(int64_t n) { return Between(1, n) == 1; }
  DType AnyFloat();
  DType AnyInteger();  // Not bool.
  DType AnyNumber() { return OneIn(2) ? AnyFloat() : AnyInteger(); }
  // Mostly small, and sometimes zero.
  int64_t AnyExtent() { return OneIn(16) ? 0 : Between(1, 5); }
  Dims AnyShape(int64_t least_rank, int64_t most_rank);

  // In a random layout: dense, or permuted, reversed and with gaps.
  Tensor Output(DType dtype, const Dims& shape);
  // The same with random values.
  Tensor Filled(DType dtype, const Dims& shape, double low = -2,
                double high = 2);
  // The same, but it may also repeat elements.
  Tensor Input(DType dtype, const Dims& shape, double low = -2,
               double high = 2);
  Tensor Randomised(Tensor tensor, double low = -2, double high = 2);
  Tensor Maybe(const Tensor& tensor) { return OneIn(3) ? Tensor{} : tensor; }

 private:
  Dims AnyStrides(const Dims& shape, bool may_repeat);

  // Its sequence, unlike the standard distributions', is the same everywhere.
  std::mt19937_64 random_{2024};
};

}  // namespace memplan::conformance

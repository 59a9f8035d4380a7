#pragma once

#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "planner/transform/rewrite.h"
#include "tests/support/test_graph.h"

namespace memplan {

inline constexpr int64_t kTestAlignment = 4;

// Both must verify, and give equal outputs in two calls. Inputs are f32.
void ExpectSameOutputs(const Graph& before, const Graph& after);

// The names of the first entry point's primitives, with spaces between.
std::string Steps(const Graph& graph);

// Into a new tensor.
Tensor Cloned(TestGraph& b, const Tensor& x);
Tensor Multiplied(TestGraph& b, const Tensor& left, const Tensor& right);

void AddOpaque(TestGraph& b, std::vector<Operand> operands);

}  // namespace memplan

// Takes tokens to the ranks that have their experts, and the results back.
//
// Any token may choose any rank, so each rank has room for all its peers'
// tokens. A token goes to a rank once, however many experts it has there, and
// has a slot for each that it could have.
#pragma once

#include <cstdint>
#include <string>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "planner/ir/tensor.h"

namespace memplan::models {

class DecoderBuilder;

struct RoutedRows {
  // [rows, hidden].
  Tensor x;
  // [rows, slots]. A slot whose choice is no expert's number is empty.
  Tensor choices;
  Tensor weights;
};

// `tokens` choose among `experts`, each at most once. `apply` gives the sum
// over each row's slots, for rows that choose among this rank's experts. The
// result has the shape of tokens.x, and is left to be summed over the
// tensor-parallel ranks.
Tensor DispatchToExperts(DecoderBuilder& build, const std::string& module,
                         int64_t experts, const RoutedRows& tokens,
                         llvm::function_ref<Tensor(const RoutedRows&)> apply);

}  // namespace memplan::models

// What marks a training graph, and how its operators return their gradients.
#pragma once

#include <optional>

#include "planner/import/pt2/call.h"

namespace memplan::pt2 {

// Whether its signature names gradients, it has a backward operator, or it
// returns only a loss and tensors that are shaped like its weights and inputs.
bool ComputesGradients(const Program& program);

// Gives a joint graph's parameters and gradients their roles, once all values
// are bound.
void MarkTrainingRoles(ProgramImporter& importer);

// Where to write result `position` of a backward operator, counting those that
// are None. Nothing if `output_mask` does not ask for it.
std::optional<Tensor> WantedGradient(AtenCall& call, size_t position);

}  // namespace memplan::pt2

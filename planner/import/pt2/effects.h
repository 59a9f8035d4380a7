// What a file does not say about an operator: which arguments it writes, and
// whether its results can be views.
#pragma once

#include <string>
#include <vector>

#include "planner/import/pt2/program.h"

namespace memplan::pt2 {

// "add" for `add_`, and "__and__" for `__iand__`.
std::string FunctionalName(const SourceNode& node);

struct Effects {
  // Positions among the node's arguments.
  std::vector<size_t> written;
  // Those of them that it returns, in the order of its results.
  std::vector<size_t> returned;
  // Whether its other results are certain to have storage of their own.
  bool fresh = false;
};

// Exact for ATen; guessed from the name and arguments for other operators.
Effects EffectsOf(const SourceNode& node);

}  // namespace memplan::pt2

// What readers say when --dim flags do not fit a model.
#pragma once

#include <span>
#include <string>

#include "planner/ir/graph.h"

namespace memplan {

struct NamedAxis {
  std::string name;    // "input_ids.1"
  std::string symbol;  // May be empty.
};

// "input_ids.0 (batch), input_ids.1", or "none".
std::string ListAxes(std::span<const NamedAxis> axes);

[[noreturn]] void RefuseUnknownDim(const DimBinding& binding,
                                   std::span<const NamedAxis> all);

// Lists them all, with the flags to add.
[[noreturn]] void RefuseUnbound(std::span<const NamedAxis> unbound);

[[noreturn]] void RefuseContradiction(const DimBinding& binding,
                                      const DimBinding& earlier,
                                      const std::string& symbol);

}  // namespace memplan

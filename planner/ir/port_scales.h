// What the integers of a quantised model's inputs and outputs stand for.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace memplan {

// The real numbers (value - zero_point) * scale. The scale is finite.
struct PortScale {
  float scale = 1;
  int64_t zero_point = 0;
};

// By position. Nothing for a port that has no scale, or several.
struct PortScales {
  std::vector<std::optional<PortScale>> inputs;
  std::vector<std::optional<PortScale>> outputs;
};

}  // namespace memplan

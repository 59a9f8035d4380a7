#pragma once

#include <cstdint>

namespace memplan {

// What a complete search knows so far about a capacity.
enum class Answer : uint8_t { kOpen, kFits, kImpossible };

}  // namespace memplan

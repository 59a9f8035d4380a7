// Families with recurrent mixers.
#include "planner/import/hf/family_reader.h"

namespace memplan::hf {

std::span<const Family> HybridFamilies() { return {}; }

}  // namespace memplan::hf

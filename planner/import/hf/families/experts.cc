// Transformers with mixtures of experts.
#include "planner/import/hf/family_reader.h"

namespace memplan::hf {

std::span<const Family> ExpertFamilies() { return {}; }

}  // namespace memplan::hf

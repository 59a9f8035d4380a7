// Families with latent attention.
#include "planner/import/hf/family_reader.h"

namespace memplan::hf {

std::span<const Family> LatentFamilies() { return {}; }

}  // namespace memplan::hf

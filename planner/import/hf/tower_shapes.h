// How many values the towers and projectors of each multimodal model have, as
// transformers saves them. All of this throws a Refusal.
#pragma once

#include "planner/import/hf/json_fields.h"

namespace memplan::hf {

// Counts are doubles, which cannot overflow, and are exact for any model that
// can be planned.
struct TowerSizes {
  // The whole model's config.
  const JsonField& root;
  // The decoder's hidden size.
  double text;
};

double CountQwen2VlTower(const TowerSizes& model);
double CountQwen25VlTower(const TowerSizes& model);
double CountQwen3VlTower(const TowerSizes& model);
double CountQwen35Tower(const TowerSizes& model);
double CountGlm4vTower(const TowerSizes& model);
double CountGemma3Tower(const TowerSizes& model);
double CountGemma4Towers(const TowerSizes& model);
double CountLlama4Tower(const TowerSizes& model);
double CountKimiTower(const TowerSizes& model);
double CountLlavaTower(const TowerSizes& model);
double CountMistral3Tower(const TowerSizes& model);

}  // namespace memplan::hf

// Chooses the stretches to cut. Each copy of an operator adds to the tail, so
// the least head is not the least arena: it tries many limits on the head, and
// finds for each the tilings that add least to the tail and to the arithmetic.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "planner/hosts/tflite_micro/rewrite/division.h"

namespace memplan::tflite {

struct Tiling {
  // In the order of their operators.
  std::vector<std::shared_ptr<const Division>> divisions;
  int64_t peak_bytes = 0;
  Toll toll;

  // The arena, less the tail of the model as it is.
  int64_t estimate_bytes() const { return peak_bytes + toll.tail_bytes; }
};

// Borrows the survey. Its tilings point into it.
class TilingSearch {
 public:
  // `most_ratio` bounds the added arithmetic, as a share of the model's.
  TilingSearch(const Survey& survey, double most_ratio);

  // The first is the model as it is. Its work is bounded and counted.
  std::vector<Tiling> Run();

  Draft DraftFor(const Tiling& tiling) const;
  // A sentence for each division.
  std::vector<std::string> Describe(const Tiling& tiling) const;
  // A sentence on why no tiling is smaller than this, the smallest. It has no
  // sizes, since the search knows neither offsets nor overlaps.
  std::string Obstacle(const Tiling& tiling);

 private:
  struct Choices {
    std::optional<Stretch> stretch;
    std::map<Style, Divider> dividers;
  };
  // By position among the operators: the tilings of those before it.
  using Fronts = std::vector<std::vector<Tiling>>;

  std::string NameOf(uint32_t op) const;
  bool IsSquare(uint32_t begin, uint32_t end) const;
  void AddStyles(Choices& choices, const std::vector<Style>& styles);
  Choices& ChoicesFor(uint32_t begin, uint32_t end, size_t axis);
  void Offer(const Tiling& before,
             const std::shared_ptr<const Division>& division,
             std::vector<Tiling>& front) const;
  void TryStretch(uint32_t begin, uint32_t end, int64_t limit_bytes,
                  Fronts& fronts);
  void TryStretchesFrom(uint32_t begin, int64_t limit_bytes, Fronts& fronts);
  Fronts Within(int64_t limit_bytes);
  void Descend(int64_t from_bytes, int64_t to_bytes, double factor,
               std::vector<Tiling>& found);

  const Survey& survey_;
  double most_ratio_;
  double most_multiply_adds_;
  std::map<std::tuple<uint32_t, uint32_t, size_t>, Choices> choices_;
  int64_t work_ = 0;
};

}  // namespace memplan::tflite

// Divides a stretch into stripes that keep the head within a limit.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "planner/hosts/tflite_micro/rewrite/stripe.h"

namespace memplan::tflite {

// Its stripes run one after another, and their results are then joined.
struct Division {
  struct Cut {
    // In units. It begins where the last one ended.
    int64_t end = 0;
    // Before it runs, a SLICE takes the rows that later stripes need from each
    // dying source, which then frees the others.
    bool sheds = false;
  };

  const Stretch* stretch = nullptr;
  Style style;
  std::vector<Cut> cuts;
  // Both are estimates. The toll is what it adds to that of the stretch.
  int64_t peak_bytes = 0;
  Toll toll;
};

void Emit(const Survey& survey, const Division& division, Sketch& sketch);

// Those to try on any stretch, and on one that has proved useful with so many
// groups. A list may repeat a style.
std::vector<Style> FirstStyles(const Survey& survey, const Stretch& stretch);
std::vector<Style> FinerStyles(const Survey& survey, const Stretch& stretch,
                               int64_t groups);

// For one style. It borrows the survey and the stretch, and remembers what it
// has worked out.
class Divider {
 public:
  Divider(const Survey& survey, const Stretch& stretch, const Style& style,
          double most_multiply_adds);

  // Takes each stripe as thick as it can be. Null if even the thinnest is too
  // large, or if they add too much arithmetic. Adds to `work` the operators
  // that it has had to try.
  std::shared_ptr<const Division> Within(int64_t limit_bytes, int64_t& work);

 private:
  struct StripeCost {
    // With its rows of the sources and its results.
    int64_t peak_bytes = 0;
    // Those rows: as far as they are copies, and of the dying sources.
    int64_t copied_bytes = 0;
    int64_t dying_bytes = 0;
    int64_t result_bytes = 0;
    Toll toll;
    int64_t weight_parts = 0;
  };
  // Between two stripes.
  struct Progress {
    int64_t unit = 0;
    int64_t result_bytes = 0;
    int64_t dying_bytes = 0;
    bool has_shed = false;
  };

  Toll SliceToll() const;
  const StripeCost& CostOf(RowRange units);
  int64_t PeakOf(const Progress& at, Division::Cut cut);
  std::optional<Division::Cut> Thickest(const Progress& at,
                                        int64_t limit_bytes);
  std::optional<Division> Divide(int64_t limit_bytes);

  const Survey& survey_;
  const Stretch& stretch_;
  Style style_;
  double most_multiply_adds_;
  int64_t dying_bytes_ = 0;
  Toll own_toll_;
  // A stripe stands for all that are as thick and touch the same edges.
  std::map<std::tuple<bool, bool, int64_t>, StripeCost> costs_;
  int64_t work_ = 0;
  std::shared_ptr<const Division> last_;
  int64_t last_limit_bytes_ = -1;
};

}  // namespace memplan::tflite

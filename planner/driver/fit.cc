#include "planner/driver/fit.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "planner/driver/layout.h"
#include "planner/driver/varied.h"
#include "schema/error.h"

namespace memplan {
namespace {

// Memory usually grows faster than in proportion, so a straight line through
// small values overshoots. This keeps the guess within reason.
constexpr double kMostGrowth = 4096;

// Searches the positions of the allowed values.
class FitSearch {
 public:
  FitSearch(std::span<const InputFile> files, const Varied& varied,
            PlanOptions options)
      : files_(files),
        varied_(varied),
        limits_(options),
        options_(std::move(options)) {
    options_.capacity.reset();
    if (!varied.is_setting) options_.dims.push_back({varied.name});
    fitted_.dimension = varied.name;
  }

  llvm::Expected<Fitted> Run() && {
    while (high_.position - low_.position > 1) {
      MEMPLAN_RETURN_IF_ERROR(Try(Guess()));
    }
    return std::move(fitted_);
  }

 private:
  struct Point {
    int64_t position = -1;
    // Bytes over the capacity. Nothing if it was not planned.
    std::optional<double> excess;
  };

  // By how much the fullest rank misses the limits; at most 0 if all fit.
  int64_t Excess(const Planned& planned) const {
    int64_t excess = std::numeric_limits<int64_t>::min();
    for (const ArenaLayout& layout : planned.layouts) {
      excess = std::max(excess, layout.placement.total_bytes -
                                    ArenaRoom(layout.stored, limits_).value());
      if (layout.placement.overflows) excess = std::max<int64_t>(excess, 1);
    }
    return excess;
  }

  // Where the line through two points meets the capacity.
  static double Crossing(const Point& a, const Point& b) {
    return static_cast<double>(a.position) -
           *a.excess * static_cast<double>(b.position - a.position) /
               (*b.excess - *a.excess);
  }

  int64_t Guess() {
    if (low_.position < 0) return 0;
    const auto low = static_cast<double>(low_.position);
    const auto high = static_cast<double>(high_.position);
    // Halves the range's ratio while that is large, and then its width.
    double guess =
        high > 4 * (low + 1) ? std::sqrt((low + 1) * high) : (low + high) / 2;
    const bool bracketed = fitted_.next || !fitted_.refusal.empty();
    if (!bracketed) {
      guess = 16 * (low + 1);
      if (earlier_.excess && *low_.excess > *earlier_.excess) {
        guess = std::clamp(Crossing(earlier_, low_) + 1, low + low / 8,
                           kMostGrowth * (low + 1));
      }
    } else if (high_.excess && high <= 4 * (low + 1) && ++lines_ % 4 != 0) {
      // Every fourth guess still halves, in case memory grows in jumps.
      guess = Crossing(low_, high_);
    }
    return std::clamp(static_cast<int64_t>(std::min(guess, high)),
                      low_.position + 1, high_.position - 1);
  }

  llvm::Error Try(int64_t position) {
    const int64_t value = varied_.At(position);
    if (varied_.is_setting) {
      options_.settings[varied_.name] = std::to_string(value);
    } else {
      options_.dims.back().value = value;
    }
    ++fitted_.trials;
    llvm::Expected<Planned> planned = PlanFiles(files_, options_);
    if (!planned) {
      llvm::Error error = planned.takeError();
      if (position == 0) return error;
      MEMPLAN_ASSIGN_OR_RETURN(fitted_.refusal, RefusalIn(std::move(error)));
      fitted_.next.reset();
      high_ = {position};
      return llvm::Error::success();
    }
    const Point point{position, static_cast<double>(Excess(*planned))};
    const bool fits = *point.excess <= 0;
    // An end that stays put pulls the line less and less (the Illinois rule).
    Point& other = fits ? high_ : low_;
    if (fits == last_fitted_ && lines_ > 0 && other.excess) *other.excess /= 2;
    last_fitted_ = fits;
    if (fits) {
      earlier_ = std::exchange(low_, point);
    } else {
      high_ = point;
      fitted_.refusal.clear();
    }
    (fits ? fitted_.largest : fitted_.next) = Trial{value, std::move(*planned)};
    return llvm::Error::success();
  }

  std::span<const InputFile> files_;
  const Varied& varied_;
  PlanOptions limits_;
  PlanOptions options_;
  Fitted fitted_;
  // The last that fits, the one that did before it, and the first that does
  // not.
  Point low_;
  Point earlier_;
  Point high_{varied_.count()};
  bool last_fitted_ = false;
  int lines_ = 0;
};

}  // namespace

llvm::Expected<Fitted> Fit(std::span<const InputFile> files,
                           const std::string& vary, PlanOptions options) {
  if (options.time_limit_seconds) {
    return BadInput(
        "`fit` plans many times and must be repeatable; leave out "
        "--time-limit");
  }
  // Ranks are exported alike, so the first speaks for all.
  MEMPLAN_ASSIGN_OR_RETURN(const Varied varied,
                           FindVaried(files[0], vary, options));
  return FitSearch(files, varied, std::move(options)).Run();
}

}  // namespace memplan

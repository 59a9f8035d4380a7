#include "planner/driver/fit.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <span>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "planner/driver/formats.h"
#include "planner/driver/layout.h"
#include "planner/import/common/dynamic_axes.h"
#include "planner/import/hf/config.h"
#include "planner/ir/unbound.h"
#include "planner/models/recipe.h"
#include "planner/parallel/pipeline.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// The dimension that is varied, and the values that the model allows of it.
struct Varied {
  // As `--dim` takes it, or a configuration's setting.
  std::string name;
  bool is_setting = false;
  // The least value, which need not be in step with the rest.
  int64_t first = 1;
  Progression rest;

  int64_t count() const {
    return rest.least > rest.most ? 1
                                  : 2 + (rest.most - rest.least) / rest.step;
  }
  int64_t At(int64_t position) const {
    return position == 0 ? first : rest.least + (position - 1) * rest.step;
  }
};

// The message of bad input. Any other error stays one.
llvm::Expected<std::string> RefusalIn(llvm::Error error) {
  std::string message;
  MEMPLAN_RETURN_IF_ERROR(llvm::handleErrors(
      std::move(error),
      [&](std::unique_ptr<llvm::ErrorInfoBase> info) -> llvm::Error {
        if (info->convertToErrorCode() != std::errc::invalid_argument) {
          return {std::move(info)};
        }
        message = info->message();
        return llvm::Error::success();
      }));
  return message;
}

// A model may take only multiples of some number, and shows that by refusing
// the others. This is the largest such number that is found.
constexpr int kLongestGap = 256;
// More than any memory holds, and safe to do arithmetic on.
constexpr int64_t kMaxValue = int64_t{1} << 48;

llvm::Expected<std::vector<OpenAxis>> UnboundAxes(
    const InputFile& file, const InputFormat& format,
    std::span<const DimBinding> dims) {
  if (format.read_graph == nullptr) {
    return BadInput(
        "its sizes are fixed; `fit` takes a .pt2 or .onnx model with a dynamic "
        "dimension, or a Hugging Face configuration");
  }
  std::vector<OpenAxis> axes;
  MEMPLAN_RETURN_IF_ERROR(llvm::handleErrors(
      format.read_graph(file.path(), dims).takeError(),
      [&](const UnboundDimensions& unbound) { axes = unbound.axes(); }));
  if (!axes.empty()) return axes;
  return dims.empty()
             ? BadInput(
                   "it has no dynamic dimension to vary; export it with "
                   "dynamic_shapes, or for ONNX with named axes")
             : BadInput(
                   "--dim has bound every dynamic dimension; leave out the one "
                   "to vary");
}

// Exporters rename dimensions, so the usual words go by their place.
const char* UsualAxis(llvm::StringRef word) {
  if (word.equals_insensitive("batch")) return ".0";
  if (word.equals_insensitive("seq") || word.equals_insensitive("context")) {
    return ".1";
  }
  return nullptr;
}

// The axes that `batch` or `seq` could mean, one for each symbol. A symbol that
// is called so comes before any place.
std::vector<OpenAxis> Meanings(std::vector<OpenAxis> axes, const char* place) {
  const auto is_called = [&](const OpenAxis& axis) {
    return llvm::StringRef(axis.symbol)
        .lower()
        .starts_with(llvm::StringRef(place) == ".0" ? "batch" : "seq");
  };
  const bool called = llvm::any_of(axes, is_called);
  std::set<std::string> seen;
  std::erase_if(axes, [&](const OpenAxis& axis) {
    return !(called ? is_called(axis) : axis.name.ends_with(place)) ||
           !seen.insert(axis.symbol.empty() ? axis.name : axis.symbol).second;
  });
  return axes;
}

llvm::Expected<Varied> Resolve(const std::vector<OpenAxis>& axes,
                               const std::string& vary) {
  std::vector<NamedAxis> names;
  for (const OpenAxis& axis : axes) {
    if (axis.name == vary) return Varied{.name = vary, .rest = axis.extents};
    if (axis.symbol == vary) {
      return Varied{.name = vary, .rest = axis.symbol_values};
    }
    names.push_back({axis.name, axis.symbol});
  }
  if (const char* place = UsualAxis(vary)) {
    const std::vector<OpenAxis> meanings = Meanings(axes, place);
    if (meanings.size() == 1) {
      return Varied{.name = meanings[0].name, .rest = meanings[0].extents};
    }
  }
  return BadInput(
      "--vary {0} is not one of its dimensions without a --dim, which are: {1}",
      vary, ListAxes(names));
}

// The first three values that the file reads with, or as many as there are.
llvm::Expected<std::vector<int64_t>> FirstAllowed(
    const InputFile& file, const InputFormat& format, const Varied& varied,
    std::vector<DimBinding> dims) {
  const Progression& values = varied.rest;
  std::vector<int64_t> allowed;
  std::string refusal;
  int64_t& value = dims.emplace_back(DimBinding{varied.name}).value;
  int gap = 0;
  for (value = values.least;
       value <= values.most && allowed.size() < 3 && gap++ < kLongestGap;
       value += values.step) {
    llvm::Error error = format.read_graph(file.path(), dims).takeError();
    if (error.isA<UnboundDimensions>()) return error;
    if (error) {
      MEMPLAN_ASSIGN_OR_RETURN(refusal, RefusalIn(std::move(error)));
    } else {
      allowed.push_back(value);
      gap = 0;
    }
  }
  if (allowed.empty()) {
    return BadInput("no value of {0} from {1} to {2} is allowed: {3}",
                    varied.name, values.least, value - values.step, refusal);
  }
  return allowed;
}

llvm::Expected<Varied> FindSetting(const InputFile& file,
                                   const std::string& vary,
                                   const PlanOptions& options) {
  const std::string name = vary == "context" ? "seq" : vary;
  if (name != "batch" && name != "seq" && name != "lanes" &&
      name != "microbatches") {
    return BadInput(
        "--vary takes batch, seq, lanes or microbatches for a configuration, "
        "not '{0}'",
        vary);
  }
  if (options.settings.contains(name)) {
    return BadInput("--vary {0} finds the value of --{1}; leave that flag out",
                    vary, name);
  }
  Varied varied{.name = name, .is_setting = true};
  varied.rest.least = 2;
  varied.rest.most = kMaxValue;
  MEMPLAN_ASSIGN_OR_RETURN(const hf::Config config,
                           hf::ReadConfig(file.text()));
  if (name == "seq") {
    varied.rest.most = config.LongestSequence();
  } else if (name == "microbatches") {
    MEMPLAN_ASSIGN_OR_RETURN(const models::Recipe recipe,
                             models::ResolveRecipe(config, options.settings));
    varied.rest.most = kMaxMicrobatches;
    // By then the first stage has been full while it held gradients, in a pass
    // that is not the last. Longer steps repeat that, and are slow to plan.
    if (recipe.schedule == PipelineSchedule::k1F1B) {
      varied.rest.most = std::min(recipe.pp + 2, varied.rest.most);
    }
  }
  return varied;
}

// The options must bind all the other dimensions.
llvm::Expected<Varied> FindVaried(const InputFile& file,
                                  const std::string& vary,
                                  const PlanOptions& options) {
  MEMPLAN_ASSIGN_OR_RETURN(const InputFormat* format, FormatOf(file));
  if (format->takes_settings) return FindSetting(file, vary, options);
  MEMPLAN_ASSIGN_OR_RETURN(const auto axes,
                           UnboundAxes(file, *format, options.dims));
  MEMPLAN_ASSIGN_OR_RETURN(Varied varied, Resolve(axes, vary));
  Progression& rest = varied.rest;
  rest.most = std::min(rest.most, kMaxValue);
  MEMPLAN_ASSIGN_OR_RETURN(const auto allowed,
                           FirstAllowed(file, *format, varied, options.dims));
  varied.first = allowed[0];
  rest.least = allowed.size() > 1 ? allowed[1] : allowed[0] + rest.step;
  if (allowed.size() > 2) rest.step = allowed[2] - allowed[1];
  return varied;
}

// Memory usually grows faster than in proportion, so a straight line through
// small values overshoots. This keeps the guess within reason.
constexpr double kMaxGrowth = 4096;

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
                           kMaxGrowth * (low + 1));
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
  MEMPLAN_ASSIGN_OR_RETURN(
      const Varied varied,
      WithContext(files[0].path(), FindVaried(files[0], vary, options)));
  return FitSearch(files, varied, std::move(options)).Run();
}

}  // namespace memplan

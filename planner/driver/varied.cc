#include "planner/driver/varied.h"

#include <algorithm>
#include <set>
#include <span>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "planner/driver/formats.h"
#include "planner/import/common/dynamic_axes.h"
#include "planner/import/hf/config.h"
#include "planner/models/recipe.h"
#include "planner/parallel/pipeline.h"
#include "schema/error.h"

namespace memplan {
namespace {

// A model may take only multiples of some number, and shows that by refusing
// the others. This is the largest such number that is found.
constexpr int kLongestGap = 256;
// More than any memory holds, and safe to do arithmetic on.
constexpr int64_t kMostValue = int64_t{1} << 48;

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
  varied.rest.most = kMostValue;
  MEMPLAN_ASSIGN_OR_RETURN(const hf::Config config,
                           hf::ReadConfig(file.text()));
  if (name == "seq") {
    varied.rest.most = config.rope.LongestSequence();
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

llvm::Expected<Varied> FindIn(const InputFile& file, const std::string& vary,
                              const PlanOptions& options) {
  MEMPLAN_ASSIGN_OR_RETURN(const InputFormat* format, FormatOf(file));
  if (format->takes_settings) return FindSetting(file, vary, options);
  MEMPLAN_ASSIGN_OR_RETURN(const auto axes,
                           UnboundAxes(file, *format, options.dims));
  MEMPLAN_ASSIGN_OR_RETURN(Varied varied, Resolve(axes, vary));
  Progression& rest = varied.rest;
  rest.most = std::min(rest.most, kMostValue);
  MEMPLAN_ASSIGN_OR_RETURN(const auto allowed,
                           FirstAllowed(file, *format, varied, options.dims));
  varied.first = allowed[0];
  rest.least = allowed.size() > 1 ? allowed[1] : allowed[0] + rest.step;
  if (allowed.size() > 2) rest.step = allowed[2] - allowed[1];
  return varied;
}

}  // namespace

llvm::Expected<Varied> FindVaried(const InputFile& file,
                                  const std::string& vary,
                                  const PlanOptions& options) {
  llvm::Expected<Varied> varied = FindIn(file, vary, options);
  if (!varied) return WithContext(file.path(), varied.takeError());
  return varied;
}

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

}  // namespace memplan

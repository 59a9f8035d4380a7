#include "planner/import/pt2/dimensions.h"

#include <algorithm>
#include <functional>

#include "planner/import/common/dynamic_axes.h"

namespace memplan::pt2 {
namespace {

// An axis that depends on one symbol. torch.export allows `a * symbol + b`.
struct Dimension {
  const DynamicAxis* axis = nullptr;
  std::string symbol;

  std::optional<int64_t> ExtentAt(int64_t value) const {
    const auto extent = Evaluate(axis->expression, {{symbol, value}}).value;
    return extent ? std::optional(extent->integer) : std::nullopt;
  }

  int64_t Solve(int64_t extent) const {
    // Extents rise with the symbol, so bisect.
    int64_t low = 0;
    int64_t high = INT64_MAX;
    while (low < high) {
      const int64_t middle = low + (high - low) / 2;
      if (ExtentAt(middle).value_or(INT64_MAX) < extent) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    if (ExtentAt(low) != extent) {
      Refuse(
          "--dim {0}={1}: the export does not allow that size; the next is {2}",
          axis->name, extent, ExtentAt(low).value_or(INT64_MAX));
    }
    return low;
  }
};

// The axis by which each symbol is known to the user: the first that is the
// symbol itself, or else the first derived from it.
std::vector<Dimension> Representatives(std::vector<Dimension> all) {
  std::ranges::stable_partition(all, [](const Dimension& dimension) {
    return IsSymbol(dimension.axis->expression);
  });
  std::set<std::string> seen;
  std::erase_if(all, [&](const Dimension& dimension) {
    return !seen.insert(dimension.symbol).second;
  });
  return all;
}

std::vector<NamedAxis> Named(std::span<const Dimension> dimensions) {
  std::vector<NamedAxis> axes;
  for (const Dimension& dimension : dimensions) {
    axes.push_back({dimension.axis->name, dimension.symbol});
  }
  return axes;
}

using Ranges = std::map<std::string, SymbolRange>;

SymbolRange RangeOf(const Ranges& ranges, const std::string& symbol) {
  const auto found = ranges.find(symbol);
  SymbolRange range = found == ranges.end() ? SymbolRange() : found->second;
  // PyTorch records 2 for dimensions that it runs at 1 as well.
  if (range.least == 2) range.least = 1;
  return range;
}

void CheckRange(const DimBinding& binding, int64_t value, SymbolRange range,
                const Dimension& dimension) {
  if (value >= range.least && value <= range.most) return;
  const bool low = value < range.least;
  int64_t limit = low ? range.least : range.most;
  if (binding.name != dimension.symbol) {
    limit = dimension.ExtentAt(limit).value_or(limit);
  }
  Refuse(
      "--dim {0}={1} is outside the exported range, which is at {2} {3}; "
      "change it, or export with a wider torch.export.Dim",
      binding.name, binding.value, low ? "least" : "most", limit);
}

OpenAxis Opened(const Dimension& dimension, SymbolRange range) {
  const int64_t least = std::clamp<int64_t>(range.least, 1, INT64_MAX - 1);
  const int64_t first = dimension.ExtentAt(least).value_or(1);
  const int64_t second = dimension.ExtentAt(least + 1).value_or(first);
  return {dimension.axis->name,
          dimension.symbol,
          {first, first >= 0 && second > first ? second - first : 1,
           dimension.ExtentAt(range.most).value_or(INT64_MAX)},
          {least, 1, range.most}};
}

}  // namespace

BoundDimensions BindDimensions(std::span<const DynamicAxis> axes,
                               const std::map<std::string, SymbolRange>& ranges,
                               std::span<const DimBinding> given) {
  std::vector<Dimension> all;
  for (const DynamicAxis& axis : axes) {
    const std::set<std::string> symbols = Evaluate(axis.expression, {}).unbound;
    if (symbols.size() == 1) all.push_back({&axis, *symbols.begin()});
  }

  BoundDimensions bound;
  std::map<std::string, const DimBinding*> bound_by;
  // Extents that other flags may already decide, and that need not decide their
  // symbols: `n // 2`, or `a + b`.
  const auto derived = [&](const DimBinding& binding) {
    const auto axis = std::ranges::find(axes, binding.name, &DynamicAxis::name);
    return axis == axes.end() || IsSymbol(axis->expression) ? nullptr : &*axis;
  };
  const auto is_decided = [&](const DimBinding& binding) {
    const DynamicAxis* axis = derived(binding);
    if (axis == nullptr) return false;
    const auto extent = Evaluate(axis->expression, bound.symbols).value;
    if (extent && extent->integer != binding.value) {
      Refuse(
          "--dim {0}={1} contradicts the other dimensions, which make it {2}",
          binding.name, binding.value, extent->integer);
    }
    return extent.has_value();
  };
  std::vector<DimBinding> ordered(given.begin(), given.end());
  std::ranges::stable_partition(ordered, std::not_fn(derived));
  for (const DimBinding& binding : ordered) {
    if (is_decided(binding)) continue;
    const auto named = std::ranges::find_if(all, [&](const Dimension& each) {
      return each.symbol == binding.name || each.axis->name == binding.name;
    });
    if (named == all.end()) {
      if (derived(binding) != nullptr) continue;
      RefuseUnknownDim(binding, Named(all));
    }
    const std::string& symbol = named->symbol;
    const int64_t value =
        symbol == binding.name ? binding.value : named->Solve(binding.value);
    CheckRange(binding, value, RangeOf(ranges, symbol), *named);
    const DimBinding* first = bound_by.emplace(symbol, &binding).first->second;
    if (bound.symbols.emplace(symbol, value).first->second != value) {
      RefuseContradiction(binding, *first, symbol);
    }
  }
  std::vector<Dimension> unbound;
  std::vector<OpenAxis> open;
  for (const Dimension& dimension : all) {
    if (bound.symbols.contains(dimension.symbol)) continue;
    unbound.push_back(dimension);
    open.push_back(Opened(dimension, RangeOf(ranges, dimension.symbol)));
  }
  if (!open.empty())
    throw UnboundRefusal(Named(Representatives(unbound)), open);
  std::ranges::for_each(ordered, is_decided);
  for (const Dimension& dimension : Representatives(all)) {
    const auto extent = dimension.ExtentAt(bound.symbols[dimension.symbol]);
    if (!extent) Refuse("the size of {0} overflows", dimension.axis->name);
    bound.axes.push_back({dimension.axis->name, *extent});
  }
  return bound;
}

}  // namespace memplan::pt2

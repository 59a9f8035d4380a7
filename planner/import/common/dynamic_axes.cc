#include "planner/import/common/dynamic_axes.h"

#include <utility>

#include "llvm/ADT/StringExtras.h"

namespace memplan {
namespace {

std::string AskFor(std::span<const NamedAxis> unbound) {
  std::string flags;
  for (const NamedAxis& axis : unbound) {
    flags += Format(" --dim {0}=N", axis.name);
  }
  return Format("dynamic dimensions have no value: {0}; add{1}",
                ListAxes(unbound), flags);
}

}  // namespace

std::string ListAxes(std::span<const NamedAxis> axes) {
  std::vector<std::string> names;
  for (const NamedAxis& axis : axes) {
    names.push_back(axis.symbol.empty()
                        ? axis.name
                        : Format("{0} ({1})", axis.name, axis.symbol));
  }
  return names.empty() ? "none" : llvm::join(names, ", ");
}

void RefuseUnknownDim(const DimBinding& binding,
                      std::span<const NamedAxis> all) {
  Refuse("--dim {0}: no such dynamic dimension; the model has {1}",
         binding.name, ListAxes(all));
}

UnboundRefusal::UnboundRefusal(std::span<const NamedAxis> listed,
                               std::vector<OpenAxis> all)
    : Refusal(AskFor(listed)), axes(std::move(all)) {}

void RefuseContradiction(const DimBinding& binding, const DimBinding& earlier,
                         const std::string& symbol) {
  Refuse("--dim {0}={1} contradicts --dim {2}={3}: both set {4}", binding.name,
         binding.value, earlier.name, earlier.value, symbol);
}

}  // namespace memplan

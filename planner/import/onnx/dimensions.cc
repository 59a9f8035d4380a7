#include "planner/import/onnx/dimensions.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "planner/import/common/python_expression.h"
#include "planner/ir/refusal.h"

namespace memplan::onnx {
namespace {

// The extent that a formula such as "past + 1" names. Nothing if a symbol has
// no value, or the result is not a count.
std::optional<int64_t> EvaluateFormula(
    llvm::StringRef text,
    llvm::function_ref<std::optional<int64_t>(llvm::StringRef)> lookup) {
  constexpr size_t kMaxFormulaLength = 512;
  if (text.size() > kMaxFormulaLength) return {};
  const MaybeNumber value = EvaluatePython(
      text, [&](llvm::StringRef symbol, PythonTokens&) -> MaybeNumber {
        return lookup(symbol);
      });
  if (!value || value->dtype != DType::kI64 || value->integer < 0) return {};
  return value->integer;
}

// Whether a flag might be meant for a result or a whole input, which shows only
// once the nodes are lowered.
bool MayBindLater(const SourceGraph& graph, const std::string& name) {
  const std::string value = llvm::StringRef(name).rsplit('.').first.str();
  for (const SourceNode& node : graph.nodes) {
    if (llvm::is_contained(node.outputs, value)) return true;
  }
  for (const auto& [key, info] : graph.infos) {
    if (info.shape &&
        std::ranges::count(*info.shape, name, &SourceExtent::symbol) > 0) {
      return true;
    }
  }
  return std::ranges::count(graph.inputs, name, &ValueInfo::name) > 0;
}

}  // namespace

std::string AxisName(const std::string& value, size_t axis) {
  return Format("{0}.{1}", value, axis);
}

Dimensions::Dimensions(const SourceGraph& graph,
                       std::span<const DimBinding> given)
    : given_(given) {
  for (const DimBinding& binding : given) {
    if (binding.value < 0) {
      Refuse("--dim {0}={1} is negative", binding.name, binding.value);
    }
  }
  for (const ValueInfo& input : graph.inputs) {
    for (size_t axis = 0; input.shape && axis < input.shape->size(); ++axis) {
      const SourceExtent& extent = (*input.shape)[axis];
      if (extent.number) continue;
      axes_.push_back({AxisName(input.name, axis), extent.symbol});
      BindSymbol(axes_.back());
    }
  }
  CheckAllBound(graph);
}

const DimBinding* Dimensions::Use(const std::string& name) {
  const DimBinding* first = nullptr;
  for (const DimBinding& binding : given_) {
    if (binding.name != name) continue;
    if (first == nullptr) first = &binding;
    if (binding.value != first->value)
      RefuseContradiction(binding, *first, name);
    used_.insert(name);
  }
  return first;
}

void Dimensions::BindSymbol(const NamedAxis& axis) {
  for (const DimBinding* binding : {Use(axis.key()), Use(axis.name)}) {
    if (binding == nullptr) continue;
    const DimBinding& first =
        *bound_.emplace(axis.key(), binding).first->second;
    if (binding->value != first.value)
      RefuseContradiction(*binding, first, axis.key());
  }
}

std::optional<int64_t> Dimensions::ValueOfSymbol(llvm::StringRef symbol) {
  const std::string name = symbol.str();
  if (bound_.contains(name)) return bound_[name]->value;
  if (const DimBinding* binding = Use(name)) {
    ++flags_read_;
    return binding->value;
  }
  return learned_.contains(name) ? learned_[name] : std::nullopt;
}

void Dimensions::CheckAllBound(const SourceGraph& graph) {
  std::set<std::string> symbols;
  for (const NamedAxis& axis : axes_) symbols.insert(axis.symbol);
  std::set<std::string> seen;
  std::vector<NamedAxis> unbound;
  for (const NamedAxis& axis : axes_) {
    if (!seen.insert(axis.key()).second) continue;
    if (bound_.contains(axis.key())) {
      recorded_.push_back({axis.name, bound_[axis.key()]->value});
      continue;
    }
    // A formula over the other axes needs no flag of its own.
    bool derived = true;
    bool waits = false;
    const std::optional<int64_t> value =
        EvaluateFormula(axis.symbol, [&](llvm::StringRef symbol) {
          const std::optional<int64_t> known = ValueOfSymbol(symbol);
          derived &= symbol != axis.symbol && symbols.contains(symbol.str());
          waits |= !known;
          return known;
        });
    if (!value && !(derived && waits)) unbound.push_back(axis);
    if (value && !derived) recorded_.push_back({axis.name, *value});
  }
  if (unbound.empty()) return;
  for (const DimBinding& binding : given_) {
    if (!used_.contains(binding.name) && !MayBindLater(graph, binding.name)) {
      RefuseUnknownDim(binding, axes_);
    }
  }
  std::vector<OpenAxis> open;
  for (const NamedAxis& axis : unbound)
    open.push_back({axis.name, axis.symbol});
  throw UnboundRefusal(unbound, std::move(open));
}

std::optional<int64_t> Dimensions::Extent(const std::string& name, size_t axis,
                                          const SourceExtent& extent) {
  if (extent.number) return extent.number;
  // A flag that a formula has already read may bind its first axis only now.
  const auto uses = [&] { return used_.size() + bound_.size() + flags_read_; };
  const size_t uses_before = uses();
  const NamedAxis named{AxisName(name, axis), extent.symbol};
  BindSymbol(named);
  std::optional<int64_t> value = ValueOfSymbol(named.key());
  if (!value) {
    value = EvaluateFormula(extent.symbol, [&](llvm::StringRef symbol) {
      return ValueOfSymbol(symbol);
    });
  }
  if (value && uses() > uses_before &&
      std::ranges::count(recorded_, named.name, &DimBinding::name) == 0) {
    recorded_.push_back({named.name, *value});
  }
  return value;
}

std::optional<int64_t> Dimensions::Pinned(const std::string& input) {
  // A symbol of the same name comes first.
  const DimBinding* binding = used_.contains(input) ? nullptr : Use(input);
  if (binding == nullptr) return {};
  recorded_.push_back(*binding);
  return binding->value;
}

void Dimensions::Learn(const ValueInfo& info, const Dims& shape) {
  if (!info.shape || info.shape->size() != shape.size()) return;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const auto& [number, symbol] = (*info.shape)[axis];
    if (number && number != shape[axis] && contradicted_.empty() &&
        !guessing()) {
      contradicted_ = info.name;
    }
    if (symbol.empty()) continue;
    std::optional<int64_t>& known =
        learned_.emplace(symbol, shape[axis]).first->second;
    if (known != shape[axis]) known.reset();
  }
}

void Dimensions::AddMissing(std::string why, std::span<const NamedAxis> axes) {
  const size_t length = missing_flags_.size();
  for (const NamedAxis& axis : axes) {
    // One flag binds all axes of a symbol, and a name in each call or arm.
    if (!missing_keys_.insert(axis.key()).second) continue;
    missing_flags_ += Format(" --dim {0}=N", axis.name);
    if (!axis.symbol.empty())
      why += Format(" ({0} is '{1}')", axis.name, axis.symbol);
  }
  if (missing_flags_.size() > length) missing_.push_back(std::move(why));
}

void Dimensions::CheckNoneMissing() const {
  if (missing_.empty()) return;
  Refuse("{0}; give {1} with{2}", llvm::join(missing_, "; "),
         missing_keys_.size() == 1 ? "an upper bound" : "upper bounds",
         missing_flags_);
}

std::vector<DimBinding> Dimensions::Finish() && {
  for (const DimBinding& binding : given_) {
    if (!used_.contains(binding.name)) RefuseUnknownDim(binding, axes_);
  }
  return std::move(recorded_);
}

}  // namespace memplan::onnx

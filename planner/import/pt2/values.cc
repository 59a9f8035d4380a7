#include "planner/import/pt2/values.h"

#include <algorithm>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "schema/limits.h"

namespace memplan::pt2 {
namespace {

using llvm::StringRef;

// PyTorch calls these u0, u1 and so on.
bool DependsOnData(StringRef symbol) {
  return symbol.consume_front("u") && !symbol.empty() &&
         llvm::all_of(symbol, llvm::isDigit);
}

// Stands for no minimum, and leaves room to multiply.
constexpr int64_t kLowestNumber = INT32_MIN;

std::string LayoutFault(const Tensor& x) {
  if (x.rank() > kMaxRank) {
    return Format("has {0} axes, over the limit of {1}", x.rank(), kMaxRank);
  }
  if (x.strides.size() != x.rank()) return "has the wrong number of strides";
  const auto in_range = [](int64_t n) { return n >= 0 && n <= kMaxBytes; };
  if (!CheckedExtent(x.layout()) || !in_range(x.offset) ||
      !std::ranges::all_of(x.strides, in_range) ||
      ElementCount(x.shape) > kMaxBytes / ElementBytes(x.dtype)) {
    return Format("has a size that is negative or overflows: {0}, strides {1}",
                  FormatShape(x.shape), FormatShape(x.strides));
  }
  return {};
}

}  // namespace

std::optional<DType> DTypeOf(int64_t code) {
  using enum DType;
  constexpr std::pair<int64_t, DType> kCodes[] = {
      {1, kU8},          {2, kI8},          {3, kI16},         {4, kI32},
      {5, kI64},         {6, kF16},         {7, kF32},         {8, kF64},
      {9, kComplex32},   {10, kComplex64},  {11, kComplex128}, {12, kBool},
      {13, kBF16},       {28, kU16},        {29, kF8E4M3FN},   {30, kF8E5M2},
      {31, kF8E4M3FNUZ}, {32, kF8E5M2FNUZ}, {33, kF8E8M0},     {34, kU32},
      {35, kU64}};
  for (const auto& [known, dtype] : kCodes) {
    if (known == code) return dtype;
  }
  return {};
}

std::vector<DimBinding> ValueParser::Bind(std::span<const DynamicAxis> axes,
                                          Json range_constraints,
                                          std::span<const DimBinding> given) {
  for (const Json field : range_constraints.Fields()) {
    SymbolRange& range = ranges_[field.key().str()];
    if (DependsOnData(field.key())) range.least = kLowestNumber;
    if (const auto least = field.Find("min_val")) range.least = least->Int();
    if (const auto most = field.Find("max_val")) range.most = most->Int();
  }
  std::vector<DimBinding> exact;
  for (const DimBinding& binding : given) {
    if (!DependsOnData(binding.name) ||
        llvm::any_of(axes, [&](const DynamicAxis& axis) {
          return axis.name == binding.name;
        })) {
      exact.push_back(binding);
      continue;
    }
    const SymbolRange range =
        ranges_.try_emplace(binding.name, SymbolRange{.least = kLowestNumber})
            .first->second;
    if (binding.value < range.least || binding.value > range.most) {
      const bool low = binding.value < range.least;
      Refuse("--dim {0}={1} is outside the exported range, which is at {2} {3}",
             binding.name, binding.value, low ? "least" : "most",
             low ? range.least : range.most);
    }
    const auto bound =
        bounds_.try_emplace(binding.name, range.least, binding.value).first;
    if (bound->second.second != binding.value) {
      Refuse("--dim {0}={1} contradicts --dim {0}={2}", binding.name,
             binding.value, bound->second.second);
    }
  }
  BoundDimensions bound = BindDimensions(axes, ranges_, exact);
  symbols_ = std::move(bound.symbols);
  for (const auto& [symbol, range] : bounds_) {
    bound.axes.push_back({symbol, range.second});
  }
  return std::move(bound.axes);
}

void ValueParser::Settle(Json size, int64_t value) {
  const std::optional<Json> expression = size.Find("as_expr");
  if (!expression || !IsSymbol((*expression)["expr_str"].Text())) return;
  const std::set<std::string>& unbound = Exact(*expression).unbound;
  if (unbound.empty()) return;
  symbols_[*unbound.begin()] = value;
  evaluations_.clear();
}

void ValueParser::BindLayout(Json metadata) {
  const std::vector<Json> sizes = metadata["sizes"].Items();
  const std::vector<Json> strides = metadata["strides"].Items();
  if (sizes.size() != strides.size() || sizes.size() > kMaxRank) return;
  // The example's strides give only the order of the axes.
  std::vector<std::pair<int64_t, size_t>> order;
  for (size_t axis = sizes.size(); axis-- > 0;) {
    std::optional<Json> example = strides[axis];
    if (const auto symbolic = example->Find("as_expr")) {
      example = symbolic->Find("hint");
    }
    order.emplace_back(example ? example->Choice().Int() : INT64_MAX, axis);
  }
  std::ranges::stable_sort(order, {}, &std::pair<int64_t, size_t>::first);
  int64_t span = 1;
  for (const auto& [example, axis] : order) {
    Settle(strides[axis], span);
    SourceValue ignored;
    int64_t reach = 0;
    if (__builtin_mul_overflow(ParseSize(sizes[axis], ignored),
                               ParseSize(strides[axis], ignored), &reach)) {
      reach = INT64_MAX;
    }
    span = std::max(span, reach);
  }
  // Last, since it can be the symbol of a stride that was equal to it.
  Settle(metadata["storage_offset"], 0);
}

const Evaluation& ValueParser::Exact(Json expression) {
  const StringRef text = expression["expr_str"].Text();
  const auto [entry, added] = evaluations_.try_emplace(text);
  if (added) entry->second = Evaluate(text, symbols_);
  return entry->second;
}

int64_t ValueParser::ParseSize(Json size, SourceValue& value) {
  const Json choice = size.Choice();
  if (choice.key() != "as_expr") return choice.Int();
  const Evaluation& exact = Exact(choice);
  if (exact.value) {
    if (exact.value->is_real() &&
        exact.value->real != std::trunc(exact.value->real)) {
      value.fault = "has a fractional size; choose other values for --dim";
    }
    return exact.value->integer;
  }
  value.bounded = true;
  const Evaluation most =
      Evaluate(choice["expr_str"].Text(), symbols_, bounds_);
  if (most.value) return std::max<int64_t>(most.value->integer, 0);
  value.fault =
      most.unbound.empty() ? "has a size that " + most.fault : kDataFault;
  return 0;
}

SourceValue ValueParser::Parse(StringRef name, Json metadata) {
  SourceValue value{.name = name};
  Tensor& example = value.example;
  for (const Json size : metadata["sizes"].Items()) {
    example.shape.push_back(ParseSize(size, value));
  }
  for (const Json stride : metadata["strides"].Items()) {
    example.strides.push_back(ParseSize(stride, value));
  }
  example.offset = ParseSize(metadata["storage_offset"], value);
  // Bounds on strides need not describe any layout.
  if (value.bounded && CheckedElementCount(example.shape)) {
    example.strides = ContiguousStrides(example.shape);
    example.offset = 0;
  }
  value.device = metadata["device"]["type"].Text().str();
  if (const auto index = metadata["device"].Find("index")) {
    value.device += ":" + std::to_string(index->Int());
  }
  const std::optional<DType> dtype = DTypeOf(metadata["dtype"].Int());
  example.dtype = dtype.value_or(DType::kU8);
  if (!dtype) {
    value.fault = Format("has the unknown dtype {0}; update memplan",
                         metadata["dtype"].Int());
  } else if (metadata["layout"].Int() != kStridedLayout) {
    value.fault = "is sparse or not strided; export it as a dense tensor";
  } else if (value.fault.empty()) {
    value.fault = LayoutFault(example);
  }
  if (value.bounded) NoteSymbols(metadata, value);
  return value;
}

void ValueParser::NoteSymbols(Json metadata, SourceValue& value) {
  std::vector<Json> sizes = metadata["sizes"].Items();
  llvm::append_range(sizes, metadata["strides"].Items());
  sizes.push_back(metadata["storage_offset"]);
  for (const Json size : sizes) {
    const std::optional<Json> expression = size.Find("as_expr");
    if (!expression) continue;
    for (const std::string& symbol : Exact(*expression).unbound) {
      in_layouts_.insert(symbol);
      if (DependsOnData(symbol) || value.fault != kDataFault) continue;
      value.fault = Format(
          "has a size, stride or offset ({0}) that no input's shape gives; "
          "export with contiguous example inputs",
          symbol);
    }
  }
}

std::string ValueParser::Finish() const {
  for (const auto& [symbol, range] : bounds_) {
    if (in_layouts_.contains(symbol)) continue;
    Refuse("--dim {0}: no such dynamic dimension; no size depends on it",
           symbol);
  }
  std::string flags;
  for (const std::string& symbol : in_layouts_) {
    if (bounds_.contains(symbol) || symbols_.contains(symbol)) continue;
    flags += Format(" --dim {0}=N", symbol);
    const auto range = ranges_.find(symbol);
    if (range != ranges_.end() && range->second.most < INT64_MAX) {
      flags += Format(" (at most {0})", range->second.most);
    }
  }
  return Format(
      "; to plan for the worst case, give upper bounds with{0}; to run it, use "
      "a form with fixed sizes, such as torch.where in place of a boolean "
      "index, or index_select and index_copy_ in place of a slice at a "
      "position held in a tensor",
      flags);
}

}  // namespace memplan::pt2

// Turns a file's symbolic descriptions of tensors and numbers into values.
#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "planner/import/pt2/dimensions.h"
#include "planner/import/pt2/json.h"
#include "planner/import/pt2/program.h"

namespace memplan::pt2 {

std::optional<DType> DTypeOf(int64_t code);

inline constexpr int64_t kStridedLayout = 7;

class ValueParser {
 public:
  // Returns what a plan records of `given`.
  std::vector<DimBinding> Bind(std::span<const DynamicAxis> axes,
                               Json range_constraints,
                               std::span<const DimBinding> given);

  // An input whose example had gaps can have symbols of their own for its
  // strides and offset. Inputs are laid out densely, which settles those.
  void BindLayout(Json metadata);

  // Gives `size` this value, if it is a symbol that has none.
  void Settle(Json size, int64_t value);

  // Bounds do not count: a number is known exactly or not at all.
  const Evaluation& Exact(Json expression);

  SourceValue Parse(llvm::StringRef name, Json metadata);

  // Refuses a bound that no value needed. Returns Program::data_remedy.
  std::string Finish() const;

 private:
  int64_t ParseSize(Json size, SourceValue& value);
  void NoteSymbols(Json metadata, SourceValue& value);

  SymbolValues symbols_;
  // Of the symbols that depend on data, those that --dim bounds.
  SymbolBounds bounds_;
  std::map<std::string, SymbolRange> ranges_;
  // The symbols without an exact value that some tensor's layout has.
  std::set<std::string> in_layouts_;
  llvm::StringMap<Evaluation> evaluations_;
};

// Refuses sizes that make one of the export's guards false, as PyTorch does.
// `program` was parsed from `root`.
void CheckGuards(Json root, const Program& program);

}  // namespace memplan::pt2

// Turns the user's --dim flags into extents.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "planner/import/common/dynamic_axes.h"
#include "planner/import/onnx/model.h"

namespace memplan::onnx {

class Dimensions {
 public:
  // Refuses to leave an axis of an input without a value.
  Dimensions(const SourceGraph& graph, std::span<const DimBinding> given);

  // Axis `axis` of the value `name`, of which the file says `extent`. Nothing
  // if neither the file nor a flag tells.
  std::optional<int64_t> Extent(const std::string& name, size_t axis,
                                const SourceExtent& extent);

  // The value of a flag that names a whole input.
  std::optional<int64_t> Pinned(const std::string& input);

  // Takes the values of the symbols in `info` from a shape that was computed.
  void Learn(const ValueInfo& info, const Dims& shape);

  // A value whose computed shape has contradicted a number in `value_info`, or
  // else empty. The file's other numbers may then be those of an example too.
  const std::string& contradicted() const { return contradicted_; }

  bool has_dynamic_inputs() const { return !axes_.empty(); }

  // Notes that `axes` need flags, and why. Lowering goes on with a guess, to
  // find the other bounds that are missing, and its graph is then thrown away.
  void AddMissing(std::string why, std::span<const NamedAxis> axes);
  bool guessing() const { return !missing_.empty(); }
  // Refuses, with all that were noted.
  void CheckNoneMissing() const;

  // Flags that bind the same again, as `value.axis`. Refuses a flag that
  // nothing has used.
  std::vector<DimBinding> Finish() &&;

 private:
  const DimBinding* Use(const std::string& name);
  void BindSymbol(const NamedAxis& axis);
  std::optional<int64_t> ValueOfSymbol(llvm::StringRef symbol);
  void CheckAllBound(const SourceGraph& graph);

  std::span<const DimBinding> given_;
  std::set<std::string> used_;
  // How often a flag has given a symbol that only formulas mention. No axis
  // stands for such a symbol, so each extent that it decides is recorded.
  size_t flags_read_ = 0;
  // The dynamic axes of the inputs.
  std::vector<NamedAxis> axes_;
  std::map<std::string, const DimBinding*> bound_;
  // Nothing for a symbol that the file uses for different extents.
  std::map<std::string, std::optional<int64_t>> learned_;
  std::vector<DimBinding> recorded_;
  std::string contradicted_;
  // A reason for each result, and the flags that they ask for.
  std::vector<std::string> missing_;
  std::string missing_flags_;
  std::set<std::string> missing_keys_;
};

// "x.1".
std::string AxisName(const std::string& value, size_t axis);

}  // namespace memplan::onnx

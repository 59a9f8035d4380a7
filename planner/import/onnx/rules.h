// The operators that the reader knows, a file a family.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "planner/import/onnx/call.h"

namespace memplan::onnx {

enum class Support : uint8_t {
  kView,     // Runs, and as a rule makes no step and no bytes.
  kRuns,     // Lowers to primitives; some types or attributes may stay opaque.
  kPlanned,  // Only its results are sized: an opaque step.
};

using Lowering = std::function<void(Call&)>;

struct Rule {
  Support support = Support::kRuns;
  // Empty for control flow, which the reader lowers itself.
  Lowering lower;
};

// Operators are named "Add" in the default domain and "com.microsoft.Gelu" in
// others. `names` are separated by spaces. Where a call stays opaque, only the
// results of a kView or of an unknown operator are taken for possible views.
class Rules {
 public:
  void Add(llvm::StringRef names, const Lowering& lower);
  void AddView(llvm::StringRef names, const Lowering& lower);
  void AddPlanned(llvm::StringRef names, const Lowering& lower);

  // In the order of their names.
  static const std::map<std::string, Rule>& All();

 private:
  void Insert(llvm::StringRef names, const Rule& rule);

  std::map<std::string, Rule> rules_;
};

// Identity, Dropout, Reshape, Flatten, Squeeze, Unsqueeze, Transpose, Slice,
// Split, Expand, BitCast.
void AddViewRules(Rules& rules);
// Cast, CastLike, Concat*, Tile, Pad, CenterCropPad, Trilu, DepthToSpace,
// SpaceToDepth, ReverseSequence.
void AddCopyRules(Rules& rules);
// Gather*, Scatter*, TensorScatter, OneHot, Compress, NonZero, Unique.
void AddIndexRules(Rules& rules);
// Constant, ConstantOfShape, Shape, Size, Range, EyeLike, Random*, Bernoulli,
// Multinomial.
void AddFactoryRules(Rules& rules);
// Sequence*, SplitToSequence.
void AddSequenceRules(Rules& rules);
// Everything that does arithmetic, Where included: the files in compute/.
void AddComputeRules(Rules& rules);

}  // namespace memplan::onnx

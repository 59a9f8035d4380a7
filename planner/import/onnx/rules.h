// The operators that the reader knows, a file a family.
#pragma once

#include "planner/import/common/rule_table.h"
#include "planner/import/onnx/call.h"

namespace memplan::onnx {

// Operators are named "Add" in the default domain and "com.microsoft.Gelu" in
// others. Where a call stays opaque, only the results of a kView or of an
// unknown operator are taken for possible views. Control flow, which the reader
// lowers itself, has empty rules.
using Rules = RuleTable<OnnxCall>;

const Rules& AllRules();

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
void AddElementwiseRules(Rules& rules);
void AddReductionRules(Rules& rules);
void AddNormRules(Rules& rules);
void AddMatmulRules(Rules& rules);
void AddWindowRules(Rules& rules);
void AddAttentionRules(Rules& rules);
void AddResizeRules(Rules& rules);
void AddQuantizedRules(Rules& rules);
void AddPlannedRules(Rules& rules);
void AddClassicalRules(Rules& rules);

}  // namespace memplan::onnx

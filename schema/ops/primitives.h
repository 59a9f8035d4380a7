// What each primitive takes and does: the facts that readers, the verifier and
// the kernels share. A struct names its operands and says how it uses them, and
// its row in op_table, at the end, has the rest.
//
// Any operand may have any strides. Nothing broadcasts or moves an axis
// implicitly: readers do both with views. 16-bit floats are computed and
// accumulated in f32. Names in backquotes are Attributes fields.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <type_traits>

#include "schema/functions.h"
#include "schema/ops/traits.h"
#include "schema/table.h"

namespace memplan {

using fb::Pooling;
using fb::Reduction;
using fb::Space;

// Casts when the types differ, as PyTorch does. Any type copies to itself.
struct CopyOp : OpBase {
  enum Operand : int { kX, kY, kCount };
  static constexpr OperandRule kRules[] = {In(kX, kInPlace), Out(kY)};
  static OpCheck Check;
};

// Element i, in C order, is `literals`[0], plus i * `literals`[1] if given.
struct FillOp : OpBase {
  enum Operand : int { kY, kCount };
  static constexpr OperandRule kRules[] = {Out(kY)};
  static OpCheck Check;
};

// Each of `literals` is the argument at its slot, and the inputs fill the other
// slots in order. Arguments are cast to `compute` (f32, f64 or i64) and
// `function`'s result to the last operand's type. Predicates give 0 or 1.
// kRound rounds halves to even; kMinimum, kMaximum, kClamp and kRelu propagate
// NaN; kRemainder has the sign of b and kFmod that of a. Integers wrap, and
// their division by zero gives 0.
struct ElementwiseOp : OpBase {
  enum Operand : int { kInputs, kCount };
  static constexpr OperandRule kRules[] = {In(kInputs, kVariadic | kInPlace),
                                           Out(kLast)};
  static OpCheck Check;
};

// Several elementwise operations in one step. Values are numbered: the inputs,
// then `literals`, then the results of `links`, each of which uses earlier
// ones. All are held in `compute`. A link's result is rounded to its `dtype`,
// as if it had been stored and read again, and the last one's is written.
struct ChainOp : ElementwiseOp {
  static OpCheck Check;
};
inline constexpr size_t kMaxChainInputs = 6;
inline constexpr size_t kMaxChainLiterals = 10;
inline constexpr size_t kMaxChainLinks = 16;

// Applies `reduction` over the last `axes` axes of x; y has the others. kArgMax
// and kArgMin give the first such position, in C order. kVariance divides by
// the count less `correction`.
struct ReduceOp : OpBase {
  enum Operand : int { kX, kY, kCount };
  static constexpr OperandRule kRules[] = {In(kX), Out(kY)};
  static OpCheck Check;
};

constexpr bool IsSumOrProduct(Reduction reduction) {
  return reduction == Reduction::kSum || reduction == Reduction::kProd;
}

// The inclusive running kSum or kProd along the last axis.
struct ScanOp : CopyOp {
  static OpCheck Check;
};

// x[...,N] -> values[...,K] indices[...,K]
// The K largest elements of each line if `reduction` is kMax, or the smallest
// if kMin, in that order, and their places (i64). NaN is larger than all, and
// of equal elements the earlier comes first.
struct TopKOp : OpBase {
  enum Operand : int { kX, kValues, kIndices, kCount };
  static constexpr OperandRule kRules[] = {In(kX), Out(kValues), Out(kIndices)};
  static OpCheck Check;
};

// Along the last axis; its logarithm if `log`. If `safe`, a row that is all
// -inf gives zeros.
struct SoftmaxOp : CopyOp {
  static OpCheck Check;
};

// Over the last `axes` axes: layer norm if `centered`, else RMS norm, with
// `epsilon`. Weight and bias have x's shape, mean and rstd its other axes.
struct NormOp : OpBase {
  enum Operand : int { kX, kWeight, kBias, kY, kMean, kRstd, kCount };
  static constexpr OperandRule kRules[] = {
      In(kX, kInPlace), In(kWeight, kOptional), In(kBias, kOptional),
      Out(kY),          Out(kMean, kOptional),  Out(kRstd, kOptional)};
  static OpCheck Check;
};

// x and y are [N,C,...] and the others [C]. Normalises by mean and variance,
// with `epsilon`, and reports the statistics that it used. If `training` it
// uses the batch's own, and updates mean and variance (unbiased), if it has
// them, by `momentum`.
struct BatchNormOp : OpBase {
  enum Operand : int {
    kX,
    kWeight,
    kBias,
    kMean,
    kVariance,
    kY,
    kUsedMean,
    kUsedRstd,
    kCount
  };
  static constexpr OperandRule kRules[] = {
      In(kX, kInPlace),
      In(kWeight, kOptional),
      In(kBias, kOptional),
      In(kMean, kOptional | kRunningStatistic),
      In(kVariance, kOptional | kRunningStatistic),
      Out(kY),
      Out(kUsedMean, kOptional),
      Out(kUsedRstd, kOptional)};
  static OpCheck Check;
};

// Both kinds of product, kMatmul and kConv, may have these:
// - An addend, of y's shape and type, which joins the sum. Without one, y is
//   the last operand.
// - An activation: `links` and `literals`, as of a kChain that computes in f32
//   and runs in place on y afterwards. y may be left unrounded before it.
// - A `packed` right operand or weight, as schema/panels.h describes.
// A product with any of them has only f32 and 16-bit float operands.
struct ProductOp : OpBase {
  static constexpr size_t kAddend = 4;
};

// y[...,M,N] = `alpha` * a[...,M,K] @ b[...,K,N] + `beta` * bias[...,M,N].
// a and b have one type.
struct MatmulOp : ProductOp {
  enum Operand : int { kA, kB, kBias, kY, kCount };
  static constexpr OperandRule kRules[] = {
      In(kA), In(kB), In(kBias, kOptional | kInPlace), Out(kY),
      In(kLast, kVariadic | kInPlace)};
  static OpCheck Check;
};

// x[T,S,K] w[E,K,N] choices[T,S] bias[E,N] -> y[T,S,N]
// Each row is multiplied by the one matrix that its choice (i64) names, and
// gains that matrix's bias. A choice outside [0, E) gives zeros, whatever the
// row holds. x and w have one type.
struct RoutedMatmulOp : OpBase {
  enum Operand : int { kX, kW, kChoices, kBias, kY, kCount };
  static constexpr OperandRule kRules[] = {In(kX), In(kW), In(kChoices),
                                           In(kBias, kOptional), Out(kY)};
  static OpCheck Check;
};

// x[N,C,...] weight[O,C/groups,...] bias[O] -> y[N,O,...]
// One to three spatial axes, each with `strides`, `dilations`, `pads_before`
// and `pads_after`, in `groups` groups. If `transposed`, weight is
// [C,O/groups,...] and the pads are cropped from y; a negative pad after adds
// to it. `winograd` allows a method with fewer multiplications, whose rounding
// errors are relative to the largest values near an output.
struct ConvOp : ProductOp {
  enum Operand : int { kX, kWeight, kBias, kY, kCount };
  static constexpr OperandRule kRules[] = {In(kX), In(kWeight),
                                           In(kBias, kOptional), Out(kY),
                                           In(kLast, kVariadic | kInPlace)};
  static OpCheck Check;
};

// Of x[N,C,...], with `window` and the attributes of a convolution. y may be
// one longer than the pads allow (PyTorch's ceil_mode). kAverage divides by the
// part of the window within the padded input, kAverageInside by the part within
// the input. kAdaptiveAverage has no attributes. For kMax, the indices (i64)
// are each first maximum's place in its plane, in C order. Integers of 8 or 16
// bits have no indices, and their averages round halves away from zero.
struct PoolOp : OpBase {
  enum Operand : int { kX, kY, kIndices, kCount };
  static constexpr OperandRule kRules[] = {In(kX), Out(kY),
                                           Out(kIndices, kOptional)};
  static OpCheck Check;
};

// A kConv of quantised values: x is i8, u8 or i16, the weight i8 or kI4x2, and
// the bias i32, or i32 or i64 if x is i16. A kI4x2 weight has half as many
// elements along its axis of input channels, and is not transposed. Each output
// is
//
//   bias + the sum of (x - `input_offset`) * (weight - weight_zero)
//
// in 32 bits, wrapping, or in 64 if x is i16.
// Where a window leaves x, x is `padding`; in a
// transposed one, taps that meet no element add nothing. An i32 y takes that
// sum, and has no multipliers. Any other takes it times the output's scale,
// multipliers[O] (i32) and shifts[O] (i8): an f32 y unrounded, and one of x's
// types by `rounding`, plus `zero_point`, within `lowest` and `highest`.
// weight_zeros[O] is i8. An i8 weight may be `packed`.
struct IntegerConvOp : OpBase {
  enum Operand : int {
    kX,
    kWeight,
    kBias,
    kY,
    kMultipliers,
    kShifts,
    kWeightZeros,
    kCount
  };
  static constexpr OperandRule kRules[] = {In(kX),
                                           In(kWeight),
                                           In(kBias, kOptional),
                                           Out(kY),
                                           In(kMultipliers, kOptional),
                                           In(kShifts, kOptional),
                                           In(kWeightZeros, kOptional)};
  static OpCheck Check;
};

// Elementwise arithmetic on one or two quantised inputs of up to 32 bits.
// `scalings` has an entry for each input and then one for the result. Inputs
// lose their zero points. One input, or the product of two (`function` kMul),
// is then the value. For kAdd and kSub each is first shifted left by `headroom`
// and scaled. The result is the value scaled, plus its zero point, within
// `lowest` and `highest`. With kFloat, only the result is rounded.
struct RescaleOp : ElementwiseOp {
  static OpCheck Check;
};

// Any function of an i8 or u8: y is element number x, taken as unsigned, of the
// 256 of y's type that the bytes of `entries` hold. That type has up to 32
// bits.
struct LookupOp : CopyOp {
  static OpCheck Check;
};

// A softmax along the last axis of an i8 or u8, in TFLite's fixed point.
// `entries`[d] is the exponential, in units of 2^-31, of an element that is d
// below its row's largest. y is i8, u8 or i16, and spans 0 to 1 with its range.
struct IntegerSoftmaxOp : CopyOp {
  static OpCheck Check;
};

inline constexpr size_t kTableEntries = 256;

// q[B,H,L,D] k[B,G,S,D] v[B,G,S,E] mask[B,H,L,S]
//   -> y[B,H,L,E] log_sum_exp[B,H,L]
// softmax(`alpha` * q @ k^T + mask) @ v, where head h reads group h / (H/G).
// A bool mask keeps its true places, whatever the other scores are; for `safe`,
// see kReplacesScore. If `causal`, query i sees keys 0 to i. A row that sees
// nothing has -inf as its log-sum-exp (f32). `guard` says which rows are zeros
// rather than NaN. With a `soft_cap` c, a score s becomes c * tanh(s / c)
// before the mask joins it.
struct AttentionOp : OpBase {
  enum Operand : int { kQ, kK, kV, kMask, kY, kLogSumExp, kCount };
  static constexpr OperandRule kRules[] = {In(kQ),  In(kK),
                                           In(kV),  In(kMask, kOptional),
                                           Out(kY), Out(kLogSumExp, kOptional)};
  static OpCheck Check;
};

// q[B,G,L,D] k[B,G,L,D] v[B,H,L,E] decays[B,H,L] strengths[B,H,L]
//   -> y[B,H,L,E] state[B,H,D,E]
// Head h reads group h / (H/G), and takes its tokens in order:
//
//   state *= decay, and a decay of 0 clears even infinities and NaN
//   u = strength * (v - k @ state), or v without strengths
//   state += outer(k, u)
//   y = `alpha` * q @ state
//
// With strengths this is the gated delta rule, and without them Mamba-2's.
struct LinearAttentionOp : OpBase {
  enum Operand : int { kQ, kK, kV, kDecays, kStrengths, kY, kState, kCount };
  static constexpr OperandRule kRules[] = {
      In(kQ),  In(kK),       In(kV), In(kDecays), In(kStrengths, kOptional),
      Out(kY), InOut(kState)};
  static OpCheck Check;
};

// table[P...,N1..Nk] index1[P...] .. indexk[P...] -> y[P...]
// y[p] = table[p, index1[p], .., indexk[p]]. Indices are i32 or i64, count from
// the end if negative and `wrap_negative`, and fail the run if out of range. An
// embedding is a table with zero strides over the ids' axes.
struct GatherOp : OpBase {
  enum Operand : int { kTable, kIndices, kCount };
  static constexpr OperandRule kRules[] = {In(kTable), In(kIndices, kVariadic),
                                           Out(kLast)};
  static OpCheck Check;
};

// The mirror of a gather, which updates the table, its last operand. Adds if
// `accumulate`; else, of values with the same destination, any one wins.
struct ScatterOp : OpBase {
  enum Operand : int { kValues, kIndices, kCount };
  static constexpr OperandRule kRules[] = {In(kValues), In(kIndices, kVariadic),
                                           InOut(kLast, kMayRepeat)};
  static OpCheck Check;
};

// k[B,G,L,D] v[B,G,L,E] slots[B,L] keeps[B,L] -> keys[B,G,S,D] values[B,G,S,E]
// Updates one cache or two. Where keeps (bool) holds, a token's rows are copied
// to its slot (i64), which fails the run if it is out of range. Of a batch's
// tokens with the same slot, any one wins each element.
struct CacheWriteOp : OpBase {
  enum Operand : int { kK, kV, kSlots, kKeeps, kKeys, kValues, kCount };
  static constexpr OperandRule kRules[] = {
      In(kK),     In(kV, kOptional), In(kSlots),
      In(kKeeps), InOut(kKeys),      InOut(kValues, kOptional)};
  static OpCheck Check;
};

// The backward forms take the gradient g of the forward result, with the
// forward step's attributes, and give the gradients of its operands.

struct SoftmaxBackwardOp : OpBase {
  enum Operand : int { kG, kY, kDx, kCount };
  static constexpr OperandRule kRules[] = {In(kG, kInPlace), In(kY, kInPlace),
                                           Out(kDx)};
  static OpCheck Check;
};

// Mean is present if `centered`.
struct NormBackwardOp : OpBase {
  enum Operand : int { kG, kX, kWeight, kMean, kRstd, kDx, kCount };
  static constexpr OperandRule kRules[] = {
      In(kG, kInPlace),     In(kX, kInPlace), In(kWeight, kOptional),
      In(kMean, kOptional), In(kRstd),        Out(kDx)};
  static OpCheck Check;
};

// For the averages. That of kMax is a scatter.
struct PoolBackwardOp : OpBase {
  enum Operand : int { kG, kDx, kCount };
  static constexpr OperandRule kRules[] = {In(kG), Out(kDx)};
  static OpCheck Check;
};

// The gradient dw[E,K,N] of a kRoutedMatmul's matrices. That of x is another
// kRoutedMatmul.
struct RoutedMatmulBackwardOp : OpBase {
  enum Operand : int { kG, kX, kChoices, kDw, kCount };
  static constexpr OperandRule kRules[] = {In(kG), In(kX), In(kChoices),
                                           Out(kDw)};
  static OpCheck Check;
};

struct AttentionBackwardOp : OpBase {
  enum Operand : int {
    kG,
    kQ,
    kK,
    kV,
    kMask,
    kY,
    kLogSumExp,
    kDq,
    kDk,
    kDv,
    kCount
  };
  static constexpr OperandRule kRules[] = {
      In(kG), In(kQ),         In(kK),   In(kV),   In(kMask, kOptional),
      In(kY), In(kLogSumExp), Out(kDq), Out(kDk), Out(kDv)};
  static OpCheck Check;
};

// Every member of the group that `communicator` names takes a transfer
// together. Its operands are contiguous, of any shape, and it stands outside
// regions. All members get the same bits from a reduction, which is kSum, kMax
// or kMin. The step's stream is busy until this member's part is done.

// The operands of the collectives, and the check of kAllGather: y is the
// members' x, one after another. x may be this member's part of y.
struct CollectiveOp : ReduceOp {
  static OpCheck Check;
};

// Applies `reduction` across the members' x.
struct AllReduceOp : CopyOp {
  static OpCheck Check;
};

// y is this member's equal part of what an all-reduce would give. It may be
// that part of x.
struct ReduceScatterOp : CollectiveOp {
  static OpCheck Check;
};

// x and y have an equal part for each member. Part j of member i's x becomes
// part i of member j's y.
struct AllToAllOp : CollectiveOp {
  static OpCheck Check;
};

// Sends its inputs and receives its results. Operand i goes to, or comes from,
// the member `peers`[i] places further on, counting round the group. All make
// progress together. Messages from one member to another match in order, in
// type and in size.
struct ExchangeOp : OpBase {
  enum Operand : int { kSent, kCount };
  static constexpr OperandRule kRules[] = {In(kSent, kVariadic),
                                           Out(kLast, kVariadic)};
  static OpCheck Check;
};

// kLoop  body  kEnd runs the body for each value of `variable`. It updates, in
// name only, each buffer that holds a value before the loop and is written in
// the body. A region sits on one stream and holds no events.
struct LoopOp : OpBase {
  enum Operand : int { kCarried, kCount };
  static constexpr OperandRule kRules[] = {
      InOut(kCarried, kVariadic | kMayRepeat)};
};

// kIf  body  [kElse  body]  kEnd. The condition is one bool; without it,
// `variable` != 0.
struct IfOp : OpBase {
  enum Operand : int { kCondition, kCount };
  static constexpr OperandRule kRules[] = {In(kCondition, kVariadic)};
  static OpCheck Check;
};

// Steps after a kWait on its stream follow the steps before the kRecord of
// `event` on its stream. An event is recorded once, and before any wait. The
// wait reads, in name only, the operands of the transfers that it waits for, so
// that they are live for as long as those may be under way.
struct WaitOp : OpBase {
  enum Operand : int { kHeld, kCount };
  static constexpr OperandRule kRules[] = {In(kHeld, kVariadic)};
};

namespace op_table {

using enum fb::Op;
inline constexpr OpKind kPure = OpKind::kPure;
inline constexpr OpKind kControl = OpKind::kControl;
inline constexpr OpKind kTransfer = OpKind::kTransfer;

inline constexpr OpTraits kRows[] = {
    // Runs the embedder's kernel named `kernel`, on any operands. `arguments`
    // holds the operator's other arguments as JSON.
    {kOpaque, "opaque", OpKind::kOpaque, Features::kOpaque, {}, nullptr},
    {kLoop, "loop", kControl, Features::kRegions, LoopOp::kRules, nullptr},
    OpRow<IfOp>(kIf, "if", kControl, Features::kRegions),
    {kElse, "else", kControl, Features::kRegions, {}, nullptr},
    {kEnd, "end", kControl, Features::kRegions, {}, nullptr},
    {kRecord, "record", kControl, Features::kStreams, {}, nullptr},
    {kWait, "wait", kControl, Features::kStreams, WaitOp::kRules, nullptr},
    OpRow<CopyOp>(kCopy, "copy", kPure, Features::NONE),
    OpRow<FillOp>(kFill, "fill", kPure, Features::NONE),
    OpRow<ElementwiseOp>(kElementwise, "elementwise", kPure, Features::NONE),
    OpRow<ReduceOp>(kReduce, "reduce", kPure, Features::NONE),
    OpRow<ScanOp>(kScan, "scan", kPure, Features::NONE),
    OpRow<SoftmaxOp>(kSoftmax, "softmax", kPure, Features::NONE),
    OpRow<NormOp>(kNorm, "norm", kPure, Features::NONE),
    OpRow<BatchNormOp>(kBatchNorm, "batch_norm", kPure, Features::NONE),
    OpRow<MatmulOp>(kMatmul, "matmul", kPure, Features::NONE),
    OpRow<ConvOp>(kConv, "conv", kPure, Features::NONE),
    OpRow<PoolOp>(kPool, "pool", kPure, Features::NONE),
    OpRow<AttentionOp>(kAttention, "attention", kPure, Features::NONE),
    OpRow<GatherOp>(kGather, "gather", kPure, Features::NONE),
    OpRow<ScatterOp>(kScatter, "scatter", kPure, Features::NONE),
    OpRow<ChainOp>(kChain, "chain", kPure, Features::kChains),
    OpRow<SoftmaxBackwardOp>(kSoftmaxBackward, "softmax_backward", kPure,
                             Features::kBackward),
    OpRow<NormBackwardOp>(kNormBackward, "norm_backward", kPure,
                          Features::kBackward),
    OpRow<PoolBackwardOp>(kPoolBackward, "pool_backward", kPure,
                          Features::kBackward),
    OpRow<AttentionBackwardOp>(kAttentionBackward, "attention_backward", kPure,
                               Features::kBackward),
    OpRow<AllReduceOp>(kAllReduce, "all_reduce", kTransfer,
                       Features::kDistribution),
    OpRow<CollectiveOp>(kAllGather, "all_gather", kTransfer,
                        Features::kDistribution),
    OpRow<ReduceScatterOp>(kReduceScatter, "reduce_scatter", kTransfer,
                           Features::kDistribution),
    OpRow<ExchangeOp>(kExchange, "exchange", kTransfer,
                      Features::kDistribution),
    OpRow<CacheWriteOp>(kCacheWrite, "cache_write", kPure,
                        Features::kCacheWrites),
    OpRow<TopKOp>(kTopK, "top_k", kPure, Features::kTopK),
    OpRow<IntegerConvOp>(kIntegerConv, "integer_conv", kPure,
                         Features::kQuantization),
    OpRow<RescaleOp>(kRescale, "rescale", kPure, Features::kQuantization),
    OpRow<LookupOp>(kLookup, "lookup", kPure, Features::kQuantization),
    OpRow<IntegerSoftmaxOp>(kIntegerSoftmax, "integer_softmax", kPure,
                            Features::kQuantization),
    OpRow<RoutedMatmulOp>(kRoutedMatmul, "routed_matmul", kPure,
                          Features::kRoutedProducts),
    OpRow<RoutedMatmulBackwardOp>(kRoutedMatmulBackward,
                                  "routed_matmul_backward", kPure,
                                  Features::kRoutedProducts),
    OpRow<LinearAttentionOp>(kLinearAttention, "linear_attention", kPure,
                             Features::kLinearAttention),
    OpRow<AllToAllOp>(kAllToAll, "all_to_all", kTransfer, Features::kAllToAll),
};
static_assert(CoversInOrder(kRows, &OpTraits::op));

}  // namespace op_table

// One field of the primitive's row.
template <auto Field>
constexpr const auto& OpTrait(Op op) {
  return LookUp<op_table::kRows, Field>(op);
}

constexpr std::string_view OpName(Op op) {
  return OpTrait<&OpTraits::name>(op);
}
constexpr OpKind KindOf(Op op) { return OpTrait<&OpTraits::kind>(op); }
constexpr Features FeatureOf(Op op) { return OpTrait<&OpTraits::feature>(op); }

constexpr bool IsControl(Op op) { return KindOf(op) == OpKind::kControl; }
constexpr bool Communicates(Op op) { return KindOf(op) == OpKind::kTransfer; }
constexpr bool IsBackward(Op op) {
  return FeatureOf(op) == Features::kBackward ||
         op == Op::kRoutedMatmulBackward;
}
constexpr bool OpensRegion(Op op) { return op == Op::kLoop || op == Op::kIf; }
constexpr bool IsEvent(Op op) { return op == Op::kRecord || op == Op::kWait; }

// Such steps are never dropped, repeated or changed, and keep their order.
constexpr bool HasEffects(Op op) {
  return KindOf(op) == OpKind::kOpaque || Communicates(op);
}

// Operands after a variadic one get its rule, and an opaque step's an empty
// one.
constexpr OperandRule RuleOf(Op op, size_t operand) {
  for (const OperandRule& rule : OpTrait<&OpTraits::operands>(op)) {
    if (rule.position == operand || rule.Has(OperandRule::kVariadic))
      return rule;
  }
  return {};
}

// Whether the operand at `input` and the first result may have the same
// elements. No other overlap is ever safe, except those that kAllGather and
// kReduceScatter name.
constexpr bool IsInPlaceSafe(Op op, size_t input) {
  return RuleOf(op, input).Has(OperandRule::kInPlace);
}

// What is wrong with a primitive's operands or attributes, if anything. Kernels
// rely on this check and repeat none of it. Each layout must have passed
// CheckedExtent.
OpFault SignatureFault(Op op, const fb::Attributes& attributes,
                       std::span<const OperandLayout> operands);

// A FlatBuffers vector as a span; an absent one is empty.
template <typename T>
  requires std::is_arithmetic_v<T>
std::span<const T> AsSpan(const flatbuffers::Vector<T>* vector) {
  static_assert(FLATBUFFERS_LITTLEENDIAN);
  if (vector == nullptr) return {};
  return {vector->data(), vector->size()};
}

template <typename T>
std::span<const T> AsSpan(const flatbuffers::Vector<const T*>* vector) {
  if (vector == nullptr) return {};
  return {reinterpret_cast<const T*>(vector->Data()), vector->size()};
}

}  // namespace memplan

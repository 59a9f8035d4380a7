// What each primitive takes and does: the facts that readers, the verifier and
// the kernels share.
//
// Operands are listed in order; `?` marks one that may be absent and `->`
// precedes those written. Any operand may have any strides. Nothing broadcasts
// or moves an axis implicitly: readers do both with views. 16-bit floats are
// computed and accumulated in f32. Names in backquotes are Attributes fields.
//
// kCopy   x -> y
//   Casts when the types differ, as PyTorch does. Any type copies to itself.
// kFill   -> y
//   Element i, in C order, is `literals`[0], plus i * `literals`[1] if given.
// kElementwise   x... -> y
//   Each of `literals` is the argument at its slot, and the operands fill the
//   other slots in order. Arguments are cast to `compute` (f32, f64 or i64)
//   and `function`'s result to y's type. Predicates give 0 or 1. kRound rounds
//   halves to even; kMinimum, kMaximum, kClamp and kRelu propagate NaN;
//   kRemainder has the sign of b and kFmod that of a. Integers wrap, and their
//   division by zero gives 0.
// kChain   x... -> y
//   Several elementwise operations in one step. Values are numbered: the
//   operands, then `literals`, then the results of `links`, each of which uses
//   earlier ones. All are held in `compute`. A link's result is rounded to its
//   `dtype`, as if it had been stored and read again, and y is the last one's.
// kReduce   x -> y
//   Applies `reduction` over the last `axes` axes of x; y has the others.
//   kArgMax and kArgMin give the first such position, in C order. kVariance
//   divides by the count less `correction`.
// kScan   x -> y
//   The inclusive running kSum or kProd along the last axis.
// kSoftmax   x -> y
//   Along the last axis; its logarithm if `log`. If `safe`, a row that is all
//   -inf gives zeros.
// kNorm   x weight? bias? -> y mean? rstd?
//   Over the last `axes` axes: layer norm if `centered`, else RMS norm, with
//   `epsilon`. Weight and bias have x's shape, mean and rstd its other axes.
// kBatchNorm   x[N,C,...] weight[C]? bias[C]? mean[C]? variance[C]?
//              -> y batch_mean[C]? batch_rstd[C]?
//   Normalises by mean and variance, with `epsilon`, and writes those that it
//   used to batch_mean and batch_rstd. If `training` it uses the batch's own,
//   and updates mean and variance (unbiased) by `momentum`.
// kMatmul   a[...,M,K] b[...,K,N] bias[...,M,N]? -> y[...,M,N]
//   y = `alpha` * a @ b + `beta` * bias. a and b have one type.
// kConv   x[N,C,...] weight[O,C/groups,...] bias[O]? -> y[N,O,...]
//   One to three spatial axes, each with `strides`, `dilations`, `pads_before`
//   and `pads_after`, in `groups` groups. If `transposed`, weight is
//   [C,O/groups,...] and the pads are cropped from y; a negative pad after adds
//   to it.
// kPool   x[N,C,...] -> y[N,C,...] indices?
//   One to three spatial axes with `window` and the attributes of kConv. y may
//   be one longer than the pads allow (PyTorch's ceil_mode). kAverage divides
//   by the part of the window within the padded input, kAverageInside by the
//   part within the input. kAdaptiveAverage has no attributes. For kMax,
//   `indices` (i64) is each first maximum's place in its plane, in C order.
// kAttention   q[B,H,L,D] k[B,G,S,D] v[B,G,S,E] mask[B,H,L,S]?
//              -> y[B,H,L,E] log_sum_exp[B,H,L]?
//   softmax(`alpha` * q @ k^T + mask) @ v, where head h reads group h / (H/G).
//   A bool mask keeps its true places, whatever the other scores are; for
//   `safe`, see kReplacesScore. If `causal`, query i sees keys 0 to i. A row
//   that sees nothing has -inf as its log-sum-exp (f32). `guard` says which
//   rows are zeros rather than NaN.
// kGather   table[P...,N1..Nk] index1[P...] .. indexk[P...] -> y[P...]
//   y[p] = table[p, index1[p], .., indexk[p]]. Indices are i32 or i64, count
//   from the end if negative and `wrap_negative`, and fail the run if out of
//   range. An embedding is a table with zero strides over the ids' axes.
// kScatter   values[P...] index1[P...] .. indexk[P...] -> table[P...,N1..Nk]
//   The mirror of kGather, which updates table. Adds if `accumulate`; else,
//   of values with the same destination, any one wins.
// kCacheWrite   k[B,G,L,D] v[B,G,L,E]? slots[B,L] keeps[B,L]
//               -> keys[B,G,S,D] values[B,G,S,E]?
//   Updates one cache or two. Where `keeps` (bool) holds, a token's rows are
//   copied to its slot (i64), which fails the run if it is out of range. Of a
//   batch's tokens with the same slot, any one wins each element.
//
// The backward forms take the gradient g of the forward result, with the
// forward step's attributes, and give the gradients of its operands.
//
// kSoftmaxBackward   g y -> dx
// kNormBackward   g x weight? mean? rstd -> dx
//   Mean is present if `centered`.
// kPoolBackward   g -> dx
//   For the averages. That of kMax is a kScatter.
// kAttentionBackward   g q k v mask? y log_sum_exp -> dq dk dv
//
// Every member of the group that `communicator` names takes these steps
// together. Their operands are contiguous, of any shape, and stand outside
// regions. All members get the same bits from a reduction, which is kSum, kMax
// or kMin. The step's stream is busy until this member's part is done.
//
// kAllReduce   x -> y
//   Applies `reduction` across the members' x.
// kAllGather   x -> y
//   y is the members' x, one after another. x may be this member's part of y.
// kReduceScatter   x -> y
//   y is this member's equal part of what kAllReduce would give. It may be that
//   part of x.
// kExchange   sent... -> received...
//   Operand i goes to, or comes from, the member `peers`[i] places further on,
//   counting round the group. All make progress together. Messages from one
//   member to another match in order, in type and in size.
//
// kOpaque   anything
//   Runs the embedder's kernel named `kernel`. `arguments` holds the
//   operator's other arguments as JSON.
// kLoop carried...  body  kEnd
//   Runs the body for each value of `variable`. It updates, in name only, each
//   buffer that holds a value before the loop and is written in the body.
// kIf condition?  body  [kElse  body]  kEnd
//   The condition is one bool; without it, `variable` != 0.
//   A region sits on one stream and holds no events.
// kRecord, kWait held...

//   Steps after a kWait on its stream follow the steps before the kRecord of
//   `event` on its stream. An event is recorded once, and before any wait. The
//   wait reads, in name only, the operands of the transfers that it waits for,
//   so that they are live for as long as those may be under way.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include "schema/layout.h"
#include "schema/plan_generated.h"

namespace memplan {

using fb::Access;
using fb::Function;
using fb::Op;
using fb::Pooling;
using fb::Reduction;
using fb::Space;

// Lower case, such as "matmul".
std::string_view OpName(Op op);

// Regions and events, which the executor handles without a kernel.
constexpr bool IsControl(Op op) { return op >= Op::kLoop && op <= Op::kWait; }

constexpr bool Reads(Access access) {
  return access == Access::kRead || access == Access::kUpdate;
}

constexpr bool Writes(Access access) {
  return access == Access::kWrite || access == Access::kUpdate;
}

constexpr bool IsBackward(Op op) {
  return op >= Op::kSoftmaxBackward && op <= Op::kAttentionBackward;
}

constexpr bool Communicates(Op op) {
  return op >= Op::kAllReduce && op <= Op::kExchange;
}

// Such steps are never dropped, repeated or changed, and keep their order.
constexpr bool HasEffects(Op op) {
  return op == Op::kOpaque || Communicates(op);
}

// Of a kChain.
inline constexpr size_t kMaxChainInputs = 6;
inline constexpr size_t kMaxChainLiterals = 10;
inline constexpr size_t kMaxChainLinks = 16;

size_t Arity(Function function);

// Whether `compute` may be kI64, and whether it may be kF32 or kF64.
bool TakesIntegers(Function function);
bool TakesFloats(Function function);

// Whether every backend gives the right answer when the operand at `input` and
// the first result have the same elements. No other overlap is ever safe,
// except those that kAllGather and kReduceScatter name.
bool IsInPlaceSafe(Op op, size_t input);

struct OperandLayout : Layout {
  Access access = Access::kAbsent;

  bool present() const { return access != Access::kAbsent; }
};

// What is wrong with a primitive's operands or attributes, if anything. Kernels
// rely on this check and repeat none of it. Each layout must have passed
// CheckedExtent.
std::optional<const char*> SignatureFault(
    Op op, const fb::Attributes& attributes,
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

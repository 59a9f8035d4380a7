// The typed builder, through which readers and models make their graphs. A
// caller says what an operator means; the builder knows which primitives
// compute it, and what their operands are.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "planner/build/views.h"
#include "planner/ir/graph.h"
#include "planner/ir/scalar.h"

namespace memplan {

using Input = std::variant<Tensor, Scalar>;
using OptionalTensor = std::optional<Tensor>;

// Absent without a tensor.
Operand Optional(const OptionalTensor& x, Access access = Access::kRead);

// The number as PyTorch converts it for a tensor of the type.
Scalar Convert(Scalar number, DType dtype);

Node FillNode(const Tensor& y, Scalar value, std::optional<Scalar> step = {});

// y = alpha * a @ b + beta * bias. The bias broadcasts.
struct MatmulOptions {
  OptionalTensor bias;
  double alpha = 1;
  double beta = 1;
};

// How a window slides, with one value for each spatial axis.
struct WindowOptions {
  // Only of a pool: a convolution's is that of its weight.
  std::vector<int64_t> size;
  std::vector<int64_t> strides;
  std::vector<int64_t> dilations;
  std::vector<int64_t> pads_before;
  std::vector<int64_t> pads_after;
};

struct ConvOptions {
  WindowOptions window;
  OptionalTensor bias;
  int64_t groups = 1;
  bool transposed = false;
};

struct AttentionOptions {
  // Broadcasts to [B, H, L, S]. A bool keeps its true places, and any other
  // type is added to the scores.
  OptionalTensor mask;
  // [B, H, L]. Attention writes it, and AttentionBackward reads it.
  OptionalTensor log_sum_exp;
  // By default 1 / sqrt(D).
  std::optional<double> scale;
  bool causal = false;
  // See AttentionOp. Fusion sets them to keep the meaning of the model's steps.
  bool safe = false;
  fb::RowGuard guard = fb::RowGuard::kHidden;
  // Marks attention over keys that lie on a ring of ranks, for ExpandRings.
  std::optional<int64_t> ring_window;
  // Whether that window is a chunk: a query sees the keys of its own.
  bool ring_chunks = false;
  // [H]: a score more for each query, of a key whose value is zeros.
  OptionalTensor ring_sinks;
  // See AttentionOp. 0 is none.
  double soft_cap = 0;
};

struct LinearAttentionOptions {
  Tensor decays;
  OptionalTensor strengths;
  double scale = 1;
};

struct RopeOptions {
  // Whether a pair is two neighbours, or one element from each half of a head.
  bool interleaved = false;
  // With signed sines: whether to take one step, or one for each product.
  bool fused = true;
  // Where to write the result, which is otherwise a temporary.
  OptionalTensor result;
};

struct NormOptions {
  // How many of the last axes it normalises over.
  size_t axes = 1;
  // A layer norm if set, else an RMS norm.
  bool centered = false;
  double epsilon = 0;
  // They broadcast to x.
  OptionalTensor weight;
  OptionalTensor bias;
  // One element for each row. Norm writes them, and NormBackward reads them.
  OptionalTensor mean;
  OptionalTensor rstd;
};

// Each tensor has one element for each channel.
struct BatchNormOptions {
  OptionalTensor weight;
  OptionalTensor bias;
  OptionalTensor running_mean;
  OptionalTensor running_variance;
  double epsilon = 0;
  // Uses the batch's statistics, and updates the running ones by `momentum`.
  bool training = false;
  double momentum = 0;
  // Where to write the statistics that it used.
  OptionalTensor mean;
  OptionalTensor rstd;
};

struct SoftmaxOptions {
  bool log = false;
  // A row that is all -inf gives zeros.
  bool safe = false;
};

struct IndexOptions {
  // A negative index counts from the end.
  bool wrap_negative = false;
  // Of a scatter: adds to what is there.
  bool accumulate = false;
  // What a run reports if an index is out of range.
  std::string failure;
};

// kSymmetric is kReflect with the edge repeated.
enum class PadMode : uint8_t {
  kConstant,
  kReflect,
  kSymmetric,
  kReplicate,
  kCircular
};

struct PadOptions {
  // One for each axis. A negative pad crops.
  Dims before;
  Dims after;
  PadMode mode = PadMode::kConstant;
  Input value = Scalar(0);
  // Whether the padding is made only of the elements that cropping leaves.
  bool crops_first = true;
};

// Methods write their result to `y`, to which elementwise inputs broadcast.
// They throw Unsupported for what the primitives do not allow. A subclass says
// where temporaries and steps go.
class Builder {
 public:
  virtual ~Builder() = default;

  // A contiguous tensor that the source model does not name.
  virtual Tensor Temporary(DType dtype, const Dims& shape) = 0;
  // For the methods below, and for steps that have none, such as opaque ones.
  virtual void Emit(Op op, Attributes attributes,
                    std::vector<Operand> operands) = 0;

  // Elementwise steps (builder.cc). For formulas, see Pointwise.

  void Copy(const Tensor& x, const Tensor& y);
  // `x` itself if it has the type, else a temporary.
  Tensor Cast(const Tensor& x, DType dtype);
  // A view if the strides allow one, else a temporary. For reading only.
  Tensor ReshapeOrCopy(const Tensor& x, const Dims& shape);
  // A number becomes a temporary of rank 0.
  Tensor ToTensor(const Input& x, DType dtype);
  // For the steps that lead to `y`: itself, unless it is a 16-bit float.
  Tensor WideScratch(const Tensor& y);
  // value, value + step, and so on, in C order.
  void Fill(const Tensor& y, Scalar value, std::optional<Scalar> step = {});
  // The same as an i64 temporary.
  Tensor Iota(const Dims& shape, int64_t first = 0, int64_t step = 1);
  // y = function(inputs...), with PyTorch's type promotion.
  void Map(Function function, std::vector<Input> inputs, const Tensor& y);
  // The same into a temporary of the shape that the inputs broadcast to.
  Tensor Apply(Function function, std::vector<Input> inputs, DType dtype);
  // y = mask ? value : otherwise, in y's type whatever that of `value`.
  void MaskedFill(const Tensor& mask, const Input& value,
                  const Input& otherwise, const Tensor& y);
  void Clamp(const Tensor& x, const std::optional<Input>& low,
             const std::optional<Input>& high, const Tensor& y);

  // Reductions and normalisations (reductions.cc). A reduction's `y` may keep
  // the reduced axes with extent 1.

  void Reduce(Reduction reduction, const Tensor& x,
              llvm::ArrayRef<int64_t> axes, const Tensor& y,
              double correction = 0);
  void LogSumExp(const Tensor& x, const Dims& axes, const Tensor& y);
  // The running sum or product.
  void Scan(Reduction reduction, const Tensor& x, size_t axis, const Tensor& y);
  // As many of the largest or smallest as `values` has along the axis, sorted.
  void TopK(const Tensor& x, size_t axis, bool largest, const Tensor& values,
            const Tensor& indices);
  void Softmax(const Tensor& x, size_t axis, const Tensor& y,
               SoftmaxOptions options = {});
  void SoftmaxBackward(const Tensor& g, const Tensor& y, size_t axis,
                       const Tensor& dx, SoftmaxOptions options = {});
  void Norm(const Tensor& x, const Tensor& y, const NormOptions& options);
  void NormBackward(const Tensor& g, const Tensor& x, const Tensor& dx,
                    const NormOptions& options);
  // Of [N, C, ...]. Weight and bias have an element for each channel or for
  // each group, and `axes` and `centered` are ignored.
  void GroupNorm(const Tensor& x, int64_t groups, const Tensor& y,
                 NormOptions options);
  void BatchNorm(const Tensor& x, const Tensor& y,
                 const BatchNormOptions& options);

  // Products, windows and attention (contractions.cc).

  // Of matrices, whose batch axes broadcast to those of `y`.
  void Matmul(const Tensor& a, const Tensor& b, const Tensor& y,
              const MatmulOptions& options = {});
  // By NumPy's rules for `@`, which also take vectors. The bias may have any
  // type, and if beta is 0 not even a NaN in it reaches the result.
  void Product(Tensor a, Tensor b, Tensor y, MatmulOptions options = {});
  // x[T, S, K], w[E, K, N] and choices[T, S] give y[T, S, N]. x broadcasts.
  void RoutedMatmul(const Tensor& x, const Tensor& w, const Tensor& choices,
                    const Tensor& y, const OptionalTensor& bias = {});
  void RoutedMatmulBackward(const Tensor& g, const Tensor& x,
                            const Tensor& choices, const Tensor& dw);
  void Conv(const Tensor& x, const Tensor& weight, const Tensor& y,
            const ConvOptions& options);
  void Pool(Pooling pooling, const Tensor& x, const Tensor& y,
            const WindowOptions& window, const OptionalTensor& indices = {});
  void PoolBackward(Pooling pooling, const Tensor& g, const Tensor& dx,
                    const WindowOptions& window);
  // q[B, H, L, D], k[B, G, S, D] and v[B, G, S, E] give y[B, H, L, E].
  void Attention(const Tensor& q, const Tensor& k, const Tensor& v,
                 const Tensor& y, const AttentionOptions& options = {});
  struct Qkv {
    Tensor q;
    Tensor k;
    Tensor v;
  };
  void AttentionBackward(const Tensor& g, const Qkv& inputs, const Tensor& y,
                         const Qkv& gradients, const AttentionOptions& options);
  // See LinearAttentionOp.
  void LinearAttention(const Qkv& inputs, const Tensor& state, const Tensor& y,
                       const LinearAttentionOptions& options);
  // Rotary position embedding: turns the pairs along the last axis of `x`. The
  // tables broadcast to [..., 1, pairs]. The sines may instead be signed, as
  // [..., 2, pairs] with the first row negated, which saves a step.
  Tensor Rope(const Tensor& x, const Tensor& cosines, const Tensor& sines,
              const RopeOptions& options = {});

  // Steps that only move elements (copies.cc).

  // Parts without elements are skipped, whatever their shape.
  void Concat(llvm::ArrayRef<Tensor> parts, size_t axis, const Tensor& y);
  void Pad(Tensor x, const Tensor& y, const PadOptions& options);
  // Stretches each axis of `x` to that of `y`, a whole multiple, by repeating
  // each element if `interleave` and else the whole axis.
  void Repeat(Tensor x, const Tensor& y, bool interleave);
  // As triu or tril: keeps one side of the diagonal, and zeroes the other.
  void Triangle(const Tensor& x, bool upper, const Input& diagonal, Tensor y);
  // Ones on the diagonal, and zeros elsewhere.
  void Eye(const Tensor& y, int64_t diagonal = 0);
  void Gather(const Places& places, const Tensor& y,
              const IndexOptions& options = {});
  void Scatter(const Tensor& values, const Places& places,
               const IndexOptions& options = {});
  // Copies rows[B, G, L, D] to cache[B, G, S, D], each token to its place in
  // slots[B, L] where keeps[B, L] holds. One step serves one cache or two.
  struct CacheRows {
    Tensor rows;
    Tensor cache;
  };
  void CacheWrite(const Tensor& slots, const Tensor& keeps,
                  const CacheRows& first,
                  const std::optional<CacheRows>& second = {});
};

}  // namespace memplan

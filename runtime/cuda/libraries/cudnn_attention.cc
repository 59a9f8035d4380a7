// kAttention and kAttentionBackward without a mask or a soft cap. cuDNN picks
// its fused kernels by recognising the operations below, so their form is not
// free.

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "runtime/cuda/libraries/cudnn_graph.h"
#include "runtime/cuda/libraries/libraries.h"
#include "runtime/math/operands.h"
#include "schema/limits.h"

namespace memplan::cuda {
namespace {

using Value = CudnnGraph::Value;

// The operands of a kAttentionBackward. A kAttention has those from kQ on.
using Role = AttentionBackwardOp::Operand;
using enum AttentionBackwardOp::Operand;

// Earlier ones give wrong gradients unless the keys are a multiple of 128.
constexpr size_t kOldestCudnn = 91600;
// Fewer are faster with their keys split, which our kernel does.
constexpr int64_t kLeastQueries = 64;

class Operands {
 public:
  explicit Operands(const Call& call)
      : operands_(call.operands), first_(call.op == Op::kAttention ? kQ : kG) {}

  bool backward() const { return first_ == kG; }
  const TensorRef& operator[](Role role) const {
    return operands_[role - first_];
  }
  // Those of 16 bits, in the order in which graphs bind them.
  std::span<const Role> matrices() const {
    static constexpr Role kAll[] = {kQ, kK, kV, kY, kG, kDq, kDk, kDv};
    return std::span(kAll).first(backward() ? 8 : 4);
  }

 private:
  std::span<const TensorRef> operands_;
  int first_;
};

bool Suits(const Call& call) {
  const Operands o(call);
  const DType dtype = o[kQ].dtype;
  const auto has_aligned_rows = [&](Role role) {
    const TensorRef& x = o[role];
    constexpr int64_t kPiece = kBufferAlignment / 2;
    for (size_t axis = 0; axis < 3; ++axis) {
      if (x.shape[axis] > 1 &&
          (x.strides[axis] <= 0 || x.strides[axis] % kPiece != 0)) {
        return false;
      }
    }
    return x.dtype == dtype && x.strides[3] == 1 && x.shape[3] % kPiece == 0 &&
           x.shape[3] <= 128 && ExpectedAlignment(x) == kBufferAlignment &&
           FitsInt(Extent(x).size());
  };
  // The deterministic gradient stores those of all scores. Ours stores none.
  const bool gradients_fit =
      ElementCount(o[kQ].shape.first(3)) <=
      kLibraryWorkspaceBytes / ElementBytes(dtype) / o[kK].shape[2];
  // The kernels scale after taking the maximum.
  const auto alpha = static_cast<float>(call.attributes->alpha());
  return (dtype == DType::kBF16 || dtype == DType::kF16) &&
         !o[kMask].present() && call.attributes->soft_cap() == 0 &&
         call.attributes->guard() != fb::RowGuard::kNans &&
         o[kQ].shape[2] >= kLeastQueries && o[kK].shape[2] >= kLeastQueries &&
         alpha > 0 && std::isfinite(alpha) &&
         (gradients_fit || !o.backward()) &&
         std::ranges::all_of(o.matrices(), has_aligned_rows) &&
         cudnnGetVersion() >= kOldestCudnn;
}

class AttentionWriter {
 public:
  AttentionWriter(CudnnGraph& graph, const Call& call)
      : graph_(graph), call_(call), o_(call) {
    for (const Role role : o_.matrices()) {
      const TensorRef& x = o_[role];
      CudnnLayout layout = CudnnLayout::Packed(
          CudnnTypeOf(x.dtype), {x.shape.begin(), x.shape.end()});
      for (size_t axis = 0; axis < 3; ++axis) {
        if (layout.shape[axis] > 1) layout.strides[axis] = x.strides[axis];
      }
      const bool flips = role == kK || (role == kV && o_.backward());
      of_[role] = graph.Bound(flips ? layout.Transposed(2, 3) : layout);
    }
    if (o_[kLogSumExp].present()) of_[kLogSumExp] = graph.Bound(PerQuery(1));
    alpha_ = graph.Number(static_cast<float>(call.attributes->alpha()));
  }

  void Forward() {
    const Value scores = Masked(Scores());
    const Value peaks = graph_.Reduce(CUDNN_REDUCE_TENSOR_MAX, scores,
                                      graph_.Virtual(PerQuery(1)));
    const Value odds =
        Map(CUDNN_POINTWISE_EXP, {Map(CUDNN_POINTWISE_SUB, {scores, peaks})});
    const Value sums = graph_.Reduce(CUDNN_REDUCE_TENSOR_ADD, odds,
                                     graph_.Virtual(PerQuery(1)));
    if (o_[kLogSumExp].present()) {
      graph_.Pointwise(CUDNN_POINTWISE_ADD,
                       {peaks, Map(CUDNN_POINTWISE_LOG, {sums})},
                       of_[kLogSumExp]);
    }
    const Value weights = graph_.Pointwise(CUDNN_POINTWISE_DIV, {odds, sums},
                                           Narrow(odds.layout));
    graph_.Matmul(weights, of_[kV], of_[kY]);
  }

  // dq comes straight from a product, which asks for the deterministic kernels.
  void Backward() {
    const Value means = graph_.Pointwise(
        CUDNN_POINTWISE_MUL,
        {graph_.Reduce(
             CUDNN_REDUCE_TENSOR_ADD,
             graph_.Pointwise(CUDNN_POINTWISE_MUL, {of_[kG], of_[kY]},
                              graph_.Virtual(PerQuery(o_[kY].shape[3]))),
             graph_.Virtual(PerQuery(1))),
         graph_.Number(1)},
        graph_.Bound(PerQuery(1)));
    const Value weights =
        Map(CUDNN_POINTWISE_EXP,
            {Masked(Map(CUDNN_POINTWISE_SUB, {Scores(), of_[kLogSumExp]}))});
    SumOverQueries(weights, of_[kG], of_[kDv]);
    const Value gains =
        graph_.Matmul(of_[kG], of_[kV], graph_.Virtual(weights.layout));
    const Value d_scores =
        Map(CUDNN_POINTWISE_MUL,
            {Map(CUDNN_POINTWISE_MUL,
                 {Map(CUDNN_POINTWISE_SUB, {gains, means}), weights}),
             alpha_});
    SumOverQueries(d_scores, of_[kQ], of_[kDk]);
    CudnnLayout keys = of_[kK].layout.Transposed(2, 3);
    keys.type = CUDNN_DATA_FLOAT;
    graph_.Matmul(d_scores, graph_.Reshape(of_[kK], graph_.Virtual(keys)),
                  of_[kDq]);
  }

 private:
  CudnnLayout PerQuery(int64_t columns,
                       cudnnDataType_t type = CUDNN_DATA_FLOAT) const {
    const std::vector<int64_t>& q = of_[kQ].layout.shape;
    return CudnnLayout::Packed(type, {q[0], q[1], q[2], columns});
  }

  Value Narrow(CudnnLayout layout) {
    layout.type = of_[kQ].layout.type;
    return graph_.Virtual(std::move(layout));
  }

  Value Map(cudnnPointwiseMode_t mode, const std::vector<Value>& inputs) {
    return graph_.Pointwise(mode, inputs, graph_.Virtual(inputs[0].layout));
  }

  Value Scores() {
    return Map(CUDNN_POINTWISE_MUL,
               {graph_.Matmul(of_[kQ], of_[kK],
                              graph_.Virtual(PerQuery(o_[kK].shape[2]))),
                alpha_});
  }

  Value Masked(const Value& scores) {
    if (!call_.attributes->causal()) return scores;
    const int64_t keys = o_[kK].shape[2];
    const auto index = [&](int64_t axis) {
      return graph_.Pointwise(CUDNN_POINTWISE_GEN_INDEX, {scores},
                              graph_.Virtual(PerQuery(keys, CUDNN_DATA_INT32)),
                              axis);
    };
    const Value seen =
        graph_.Pointwise(CUDNN_POINTWISE_CMP_GE, {index(2), index(3)},
                         graph_.Virtual(PerQuery(keys, CUDNN_DATA_BOOLEAN)));
    return Map(CUDNN_POINTWISE_BINARY_SELECT,
               {scores, graph_.Number(-INFINITY), seen});
  }

  // y = factors^T @ x, summed over the heads of each group.
  void SumOverQueries(const Value& factors, const Value& x, const Value& y) {
    const Value flipped =
        graph_.Reshape(factors, Narrow(factors.layout.Transposed(2, 3)));
    std::vector<int64_t> shape = y.layout.shape;
    if (shape[1] == x.layout.shape[1]) {
      graph_.Matmul(flipped, x, y);
      return;
    }
    shape[1] = x.layout.shape[1];
    const Value each = graph_.Matmul(
        flipped, x, graph_.Virtual(CudnnLayout::Packed(y.layout.type, shape)));
    graph_.Reduce(CUDNN_REDUCE_TENSOR_ADD, each, y);
  }

  CudnnGraph& graph_;
  const Call& call_;
  Operands o_;
  std::array<Value, kCount> of_;
  Value alpha_;
};

// The workspace holds the log-sum-exps in C order, for a gradient as many more
// numbers, and then the library's own.
class AttentionStep final : public LibraryStep {
 public:
  AttentionStep(cudnnHandle_t library, const Call& call) : graph_(library) {
    const Operands o(call);
    AttentionWriter writer(graph_, call);
    o.backward() ? writer.Backward() : writer.Forward();
    if (!o[kLogSumExp].present()) return;
    sums_bytes_ =
        RoundUp(ElementCount(o[kLogSumExp].shape) * int64_t{sizeof(float)},
                kWorkspaceAlignment);
    own_bytes_ = sums_bytes_ * (o.backward() ? 2 : 1);
  }

  bool Build() {
    return graph_.Build(
               {.compiles = true,
                .workspace_bytes = kLibraryWorkspaceBytes - own_bytes_}) !=
           CudnnGraph::Outcome::kRefused;
  }

  int64_t workspace_bytes() const override {
    return own_bytes_ + graph_.workspace_bytes();
  }

  bool Accepts(const Call& call) const noexcept override {
    const Operands o(call);
    return std::ranges::all_of(o.matrices(), [&](Role role) {
      return ActualAlignment(o[role]) == kBufferAlignment;
    });
  }

  Status Launch(const Call& call,
                const Context& context) const noexcept override {
    const Operands o(call);
    const auto q = o[kQ].shape;
    const std::array<int64_t, 3> strides = {q[1] * q[2], q[2], 1};
    TensorRef sums = o[kLogSumExp];
    sums.strides = strides;
    sums.data = context.workspace.data();
    if (o.backward())
      MEMPLAN_TRY(CopyBetween(call, o[kLogSumExp], sums, context));
    std::array<std::byte*, kCount> addresses{};
    auto* next = addresses.data();
    for (const Role role : o.matrices()) *next++ = o[role].data;
    if (sums.present()) *next++ = sums.data;
    if (o.backward()) *next++ = sums.data + sums_bytes_;
    MEMPLAN_TRY(graph_.Launch({addresses.data(), next}, sums.data + own_bytes_,
                              context.stream));
    if (o.backward() || !sums.present()) return {};
    return CopyBetween(call, sums, o[kLogSumExp], context);
  }

 private:
  CudnnGraph graph_;
  int64_t sums_bytes_ = 0;
  int64_t own_bytes_ = 0;
};

}  // namespace

Status PrepareAttention(const Call& call, Cudnn& library,
                        std::unique_ptr<LibraryStep>& step) {
  if (!Suits(call)) return {};
  MEMPLAN_TRY(Open(library));
  auto candidate = std::make_unique<AttentionStep>(library.get(), call);
  if (candidate->Build()) step = std::move(candidate);
  return {};
}

}  // namespace memplan::cuda

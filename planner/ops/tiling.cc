#include "planner/transform/tile/work_axes.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "schema/limits.h"

namespace memplan {
namespace {

constexpr int kWhole = -1;
constexpr int64_t kEfficientRows = 128;
constexpr int64_t kEfficientChannels = 16;

// With the axes before `last` taken into it, if one stride steps through all.
std::optional<Tensor> Folded(const Tensor& x, size_t last) {
  Dims shape = x.shape;
  for (size_t i = 0; i < last; ++i) shape[last] *= std::exchange(shape[i], 1);
  return Reshape(x, shape);
}

class AxisList {
 public:
  explicit AxisList(const Node& node) : node_(node) {}

  std::vector<WorkAxis> Find() && {
    const size_t rank = Shape(0).size();
    const Attributes& attributes = node_.attributes;
    switch (node_.op) {
      case Op::kFill:
        // A counting fill starts again in each slice.
        if (attributes.literals.size() == 1) AddLeading(rank);
        break;
      case Op::kCopy:
      case Op::kElementwise:
      case Op::kChain:
        AddLeading(rank);
        break;
      case Op::kScan:
      case Op::kSoftmax:
      case Op::kSoftmaxBackward:
        AddLeading(rank - 1);
        break;
      case Op::kNorm:
      case Op::kNormBackward:
        AddLeading(rank - attributes.axes);
        break;
      case Op::kReduce:
        AddReduce(rank - attributes.axes);
        break;
      case Op::kGather:
      case Op::kScatter:
        AddLeading(Shape(1).size());
        break;
      case Op::kCacheWrite:
        AddShared(0, {.extent = Shape(0)[0], .splittable = true});
        break;
      case Op::kMatmul:
        AddMatmul(static_cast<int>(rank) - 2);
        break;
      case Op::kConv:
        AddConv();
        break;
      case Op::kBatchNorm:
        AddBatchNorm();
        break;
      case Op::kPool:
      case Op::kPoolBackward:
        AddShared(0, {Shape(0)[0]});
        AddShared(1, {Shape(0)[1]});
        break;
      case Op::kAttention:
        AddAttention(/*keys=*/1);
        // A causal step counts its queries from 0.
        if (!attributes.causal) {
          Add({2, kWhole, kWhole, 2, 2, 2},
              {.extent = Shape(0)[2], .efficient_extent = kEfficientRows});
        }
        break;
      case Op::kAttentionBackward:
        AddAttention(/*keys=*/2);
        break;
      default:
        break;
    }
    return std::move(axes_);
  }

 private:
  const Dims& Shape(size_t operand) const {
    return node_.operands[operand].tensor.shape;
  }

  void Add(llvm::ArrayRef<int> of_operand, WorkAxis axis) {
    if (axis.extent < 2) return;
    for (size_t i = 0; i < of_operand.size(); ++i) {
      const Operand& operand = node_.operands[i];
      const bool sliced = operand.present() && of_operand[i] != kWhole;
      axis.of_operand.push_back(sliced ? std::optional<uint8_t>(of_operand[i])
                                       : std::nullopt);
      axis.splittable &= operand.tensor.rank() < kMaxRank;
    }
    axes_.push_back(std::move(axis));
  }

  void AddShared(size_t index, WorkAxis axis) {
    Add(llvm::SmallVector<int, 8>(node_.operands.size(),
                                  static_cast<int>(index)),
        std::move(axis));
  }

  // The first `count` axes, which all operands have.
  void AddLeading(size_t count) {
    for (size_t i = 0; i < count; ++i) {
      AddShared(i, {.extent = Shape(0)[i], .splittable = true});
    }
    AddFolded(count);
  }

  // As many of the first `count` axes as every operand can see as one.
  void AddFolded(size_t count) {
    for (size_t last = count; last-- > 1;) {
      int64_t extent = 1;
      for (size_t i = 0; i <= last; ++i) extent *= Shape(0)[i];
      const auto first = Shape(0).begin();
      if (*std::max_element(first, first + last + 1) == extent) return;
      if (llvm::all_of(node_.operands, [&](const Operand& operand) {
            return !operand.present() || Folded(operand.tensor, last);
          })) {
        return AddShared(
            last, {.extent = extent, .splittable = true, .folded = true});
      }
    }
  }

  // Partial sums that were stored in fewer bits would lose accuracy.
  bool CanSum() const {
    const DType dtype = node_.operands.back().tensor.dtype;
    return dtype == DType::kF32 || dtype == DType::kF64;
  }

  void AddReduce(size_t kept) {
    AddLeading(kept);
    if (node_.attributes.reduction != Reduction::kSum || !CanSum()) return;
    for (size_t i = kept; i < Shape(0).size(); ++i) {
      Add({static_cast<int>(i), kWhole},
          {.extent = Shape(0)[i], .summed = true});
    }
  }

  void AddMatmul(int m) {
    const int n = m + 1;
    AddLeading(m);
    Add({m, kWhole, m, m}, {.extent = Shape(3)[m],
                            .splittable = true,
                            .efficient_extent = kEfficientRows});
    Add({kWhole, n, n, n}, {.extent = Shape(3)[n],
                            .splittable = true,
                            .efficient_extent = kEfficientRows});
    if (!CanSum()) return;
    Add({n, m, kWhole, kWhole}, {.extent = Shape(0)[n],
                                 .summed = true,
                                 .efficient_extent = kEfficientRows});
  }

  void AddConv() {
    const Attributes& attributes = node_.attributes;
    Add({0, kWhole, kWhole, 0}, {Shape(0)[0]});
    if (attributes.groups > 1) {
      Add({1, 0, 0, 1}, {.extent = attributes.groups, .counts_groups = true});
      return;
    }
    const int outputs = attributes.transposed ? 1 : 0;
    Add({kWhole, outputs, 0, 1},
        {.extent = Shape(3)[1], .efficient_extent = kEfficientChannels});
    if (CanSum()) {
      Add({1, 1 - outputs, kWhole, kWhole},
          {.extent = Shape(0)[1],
           .summed = true,
           .efficient_extent = kEfficientChannels});
    }
    for (int i = 2; i < static_cast<int>(Shape(0).size()); ++i) {
      const bool pointwise = Shape(1)[i] == 1 &&
                             attributes.strides[i - 2] == 1 &&
                             attributes.pads_before[i - 2] == 0 &&
                             attributes.pads_after[i - 2] == 0;
      if (pointwise) Add({i, kWhole, kWhole, i}, {Shape(0)[i]});
    }
  }

  void AddBatchNorm() {
    Add({1, 0, 0, 0, 0, 1, 0, 0}, {Shape(0)[1]});
    if (node_.attributes.training) return;
    for (int i = 0; i < static_cast<int>(Shape(0).size()); ++i) {
      if (i == 1) continue;
      Add({i, kWhole, kWhole, kWhole, kWhole, i, kWhole, kWhole},
          {Shape(0)[i]});
    }
  }

  void AddAttention(size_t keys) {
    AddShared(0, {Shape(keys)[0]});
    AddShared(1, {Shape(keys)[1]});
  }

  const Node& node_;
  std::vector<WorkAxis> axes_;
};

}  // namespace

Tensor OperandAlong(const Node& node, const WorkAxis& axis, size_t operand) {
  const Tensor& x = node.operands[operand].tensor;
  return axis.folded ? Folded(x, axis.of_operand[operand].value()).value() : x;
}

std::vector<WorkAxis> WorkAxes(const Node& node) {
  const bool empty = llvm::any_of(node.operands, [](const Operand& operand) {
    return operand.present() && ElementCount(operand.tensor.shape) == 0;
  });
  if (HasEffects(node.op) || IsControl(node.op) || empty) return {};
  return AxisList(node).Find();
}

}  // namespace memplan

// Matrix products.

#include <algorithm>
#include <utility>

#include "planner/ops/family.h"

namespace memplan::ops {
namespace {

// cuBLASLt strides over one batch axis; the others take a call each.
constexpr int64_t kFewLibraryCalls = 16;

double MatmulFlops(const Node& node) {
  using enum MatmulOp::Operand;
  const auto depth = static_cast<double>(node.tensor(kA).shape.back());
  return (2 * depth + EpilogueFlops(node)) * ElementsOf(node.tensor(kY));
}

void TileMatmul(const Node& node, Tiling& tiling) {
  using enum MatmulOp::Operand;
  const Dims& y = node.tensor(kY).shape;
  const size_t rows = y.size() - 2;
  const size_t columns = rows + 1;
  tiling.AddLeading(rows);
  for (const auto& [factor, i] :
       {std::pair(kA, rows), std::pair(kB, columns)}) {
    std::vector<Tiling::Cut> cuts = {{factor, i}};
    for (int k = kBias; k < std::ssize(node.operands); ++k)
      cuts.push_back({k, i});
    tiling.Add(cuts, {.extent = y[i],
                      .splittable = true,
                      .efficient_extent = kEfficientRows});
  }
  if (HasEpilogue(node)) return;
  tiling.Add({{kA, columns}, {kB, rows}},
             {.extent = node.tensor(kA).shape[columns],
              .summed = true,
              .efficient_extent = kEfficientRows});
}

std::optional<ScaledBias> TakeMatmulBias(Node& node) {
  const Operand bias = std::exchange(node.operands[MatmulOp::kBias], {});
  if (!bias.present() || node.attributes.beta == 0) return std::nullopt;
  return ScaledBias{bias.tensor, node.attributes.beta};
}

void AccumulateMatmul(Node& node) {
  node.operands[MatmulOp::kBias] = Read(node.tensor(MatmulOp::kY));
  node.attributes.beta = 1;
}

Features MatmulFeatures(const Node& node) {
  using enum MatmulOp::Operand;
  const bool accumulates = node.operands[kBias].present() &&
                           MayOverlap(node.tensor(kBias), node.tensor(kY));
  return ProductFeatures(node) |
         (accumulates ? Features::kAccumulation : Features::NONE);
}

// Both backends run batches that share b, and whose rows follow on, as one
// product, which is faster and rounds differently.
bool IsOneTallProduct(const Node& node, size_t operand, const Tensor& view) {
  constexpr size_t kB = MatmulOp::kB;
  for (size_t i = 0; i < node.operands.size(); ++i) {
    if (!node.operands[i].present()) continue;
    const Tensor& x = i == operand ? view : node.tensor(i);
    if (i != kB && MergedExtents(x, 0, x.rank() - 1).size() > 1) return false;
    for (size_t axis = 0; i == kB && axis + 2 < x.rank(); ++axis) {
      if (x.shape[axis] > 1 && x.strides[axis] != 0) return false;
    }
  }
  return true;
}

int64_t LibraryCalls(const Tensor& x) {
  Dims batches = MergedExtents(x, 0, x.rank() - 2);
  if (!batches.empty()) batches.pop_back();
  return ElementCount(batches);
}

bool MatmulTakes(const Node& node, size_t operand, const Tensor& view) {
  const Tensor& old = node.tensor(operand);
  return KeepsRows(node, operand, view) &&
         IsBlasMatrix(view) == IsBlasMatrix(old) &&
         LibraryCalls(view) <= std::max(LibraryCalls(old), kFewLibraryCalls) &&
         IsOneTallProduct(node, operand, view) ==
             IsOneTallProduct(node, operand, old);
}

Tensor Swapped(const Tensor& x) {
  return Transpose(x, x.rank() - 2, x.rank() - 1);
}

// The product adds the earlier gradient itself.
void ContributeProduct(Gradients& grads, const Tensor& x, Tensor a, Tensor b,
                       double alpha) {
  if (!grads.Wants(x)) return;
  if (!CoversStorage(grads.out().graph(), x)) {
    return grads.Contribute(x, [&](const Tensor& part) {
      grads.out().Matmul(a, b, part, {.alpha = alpha});
    });
  }
  Tensor sum = grads.Mirror(x);
  std::optional<Tensor> earlier = grads.Of(x);
  grads.Set(x.storage, sum.storage);
  // Libraries want the result's rows to be contiguous.
  if (sum.strides.back() != 1) {
    a = Swapped(std::exchange(b, Swapped(a)));
    sum = Swapped(sum);
    if (earlier) earlier = Swapped(*earlier);
  }
  grads.out().Matmul(a, b, sum, {.bias = earlier, .alpha = alpha});
}

// The weight's comes first, so that the input's saved value can die.
void MatmulGradient(Node& node, const Tensor& result, Gradients& grads) {
  using enum MatmulOp::Operand;
  const Tensor& a = node.tensor(kA);
  const Tensor& b = node.tensor(kB);
  if (node.operands[kBias].present()) {
    Require(node.attributes.beta == 1);
    grads.PassOn(node.tensor(kBias), result);
  }
  const Tensor g = grads.out().Cast(result, a.dtype);
  ContributeProduct(grads, b, Swapped(a), g, node.attributes.alpha);
  ContributeProduct(grads, a, g, Swapped(b), node.attributes.alpha);
}

}  // namespace

double EpilogueFlops(const Node& product) {
  return OneIfPresent(product, MatmulOp::kBias) +
         (product.operands.size() > ProductOp::kAddend ? 1 : 0) +
         LinkFlops(product);
}

bool HasEpilogue(const Node& product) {
  return product.operands.size() > ProductOp::kAddend ||
         !product.attributes.links.empty();
}

Features ProductFeatures(const Node& product) {
  return FunctionFeatures(product) |
         (HasEpilogue(product) ? Features::kEpilogues : Features::NONE) |
         (product.attributes.packed ? Features::kPackedWeights
                                    : Features::NONE);
}

OpRules Rules(For<Op::kMatmul>) {
  return {.flops = MatmulFlops,
          .tiling = TileMatmul,
          .take_bias = TakeMatmulBias,
          .accumulate = AccumulateMatmul,
          .takes_layout = MatmulTakes,
          .takes_rows_in_any_order = Always,
          .gradient = MatmulGradient,
          .features = MatmulFeatures};
}

}  // namespace memplan::ops

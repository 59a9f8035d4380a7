// Finds the products whose result goes to one step and no other.
#pragma once

#include <optional>
#include <vector>

#include "planner/analysis/use_lists.h"
#include "planner/ir/graph.h"

namespace memplan::speed {

// Both kinds of product have their operands in these places.
inline constexpr size_t kProductWeight = ConvOp::kWeight;
inline constexpr size_t kProductBias = ConvOp::kBias;
inline constexpr size_t kProductResult = ConvOp::kY;
static_assert(kProductWeight == MatmulOp::kB &&
              kProductBias == MatmulOp::kBias &&
              kProductResult == MatmulOp::kY);

inline bool IsProduct(const Node& node) {
  return node.op == Op::kConv || node.op == Op::kMatmul;
}

// Of floats or of integers, which have x, the weight and y in the same places.
inline bool IsConvolution(const Node& node) {
  return node.op == Op::kConv || node.op == Op::kIntegerConv;
}

// The axis of its result along which the weight's outputs lie.
inline size_t ChannelAxis(const Node& product) {
  return product.op == Op::kConv ? 1 : product.tensor(MatmulOp::kY).rank() - 1;
}

// Whether it is well formed, and writes over nothing that it has yet to read.
bool CanRun(const Node& node);

// A product that could write its reader's result itself, where it stands.
struct Handoff {
  uint32_t product = 0;
  // The same elements, as the product writes them and as the reader reads them.
  Tensor written;
  Tensor read;
  // The reader's, in the product's shape.
  Tensor result;

  // An operand of the reader in the product's shape, if strides can say it.
  std::optional<Tensor> InProductOrder(const Tensor& x) const;
  // The same as a vector, if it varies only along the axis `channels`.
  std::optional<Tensor> PerChannel(const Tensor& x, size_t channels) const;
};

// Describes the entry point as it was, and borrows its nodes.
class Handoffs {
 public:
  Handoffs(const Graph& graph, const EntryPoint& entry);

  // For a reader that takes each element of `operand` to the same one of
  // `result`. The other values that it reads are ready when the product runs.
  std::optional<Handoff> Find(uint32_t reader, size_t operand,
                              size_t result) const;

 private:
  // The latest use before that node that may touch `x`.
  std::optional<Use> LastTouch(const Tensor& x, uint32_t before) const;
  bool IsOnlyReader(uint32_t product, uint32_t reader, StorageId id) const;

  const Graph& graph_;
  const std::vector<Node>& nodes_;
  const UseLists uses_;
  // By node: how many control nodes have come so far.
  std::vector<uint32_t> stretches_;
};

// Erases the nodes that are marked.
void EraseNodes(std::vector<Node>& nodes, const std::vector<bool>& erased);

}  // namespace memplan::speed

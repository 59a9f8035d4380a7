#include "planner/transform/speed/handoffs.h"

#include <algorithm>

#include "llvm/ADT/STLExtras.h"
#include "planner/ir/relocation.h"

namespace memplan::speed {
namespace {

// Past so many uses of other parts of a storage, one is taken to overlap.
constexpr int kMaxUsesPassed = 64;

bool KeepsAdjacent(const Tensor& before, const Tensor& after) {
  for (size_t axis = 0; axis < before.rank(); ++axis) {
    if (before.shape[axis] > 1 && before.strides[axis] == 1 &&
        after.strides[axis] != 1) {
      return false;
    }
  }
  return true;
}

}  // namespace

bool CanRun(const Node& node) {
  for (size_t i = 0; i < node.operands.size(); ++i) {
    if (Reads(node.operands[i].access) && ClobbersInput(node, i)) return false;
  }
  return !SignatureFault(node);
}

std::optional<Tensor> Handoff::InProductOrder(const Tensor& x) const {
  if (SameElements(written, read)) return x;
  Tensor place = x;
  place.dtype = read.dtype;
  std::optional<Tensor> moved = Relocation(read, place).Apply(written);
  if (moved) {
    moved->dtype = x.dtype;
    moved->terms = x.terms;
  }
  return moved;
}

std::optional<Tensor> Handoff::PerChannel(const Tensor& x,
                                          size_t channels) const {
  std::optional<Tensor> vector = InProductOrder(x);
  if (!vector) return std::nullopt;
  for (size_t axis = vector->rank(); axis-- > 0;) {
    if (axis == channels) continue;
    if (vector->shape[axis] > 1 && vector->strides[axis] != 0) {
      return std::nullopt;
    }
    vector = Select(*vector, axis, 0);
  }
  return vector;
}

Handoffs::Handoffs(const Graph& graph, const EntryPoint& entry)
    : graph_(graph), nodes_(entry.nodes), uses_(graph, entry) {
  uint32_t stretch = 0;
  for (const Node& node : nodes_) {
    stretch += IsControl(node.op) ? 1 : 0;
    stretches_.push_back(stretch);
  }
}

std::optional<Use> Handoffs::LastTouch(const Tensor& x, uint32_t before) const {
  const std::span<const Use> all = uses_.of(x.storage);
  auto use = std::ranges::lower_bound(all, before, {}, &Use::node);
  for (int passed = 0; use != all.begin(); ++passed) {
    --use;
    if (passed == kMaxUsesPassed) return Use{use->node};
    if (MayOverlap(nodes_[use->node].tensor(use->operand), x)) return *use;
  }
  return std::nullopt;
}

bool Handoffs::IsOnlyReader(uint32_t product, uint32_t reader,
                            StorageId id) const {
  return uses_.IsPrivate(id) && llvm::all_of(uses_.of(id), [&](const Use& use) {
           return use.node == (Writes(use.access) ? product : reader);
         });
}

std::optional<Handoff> Handoffs::Find(uint32_t reader, size_t operand,
                                      size_t result) const {
  const Node& node = nodes_[reader];
  const Tensor& x = node.tensor(operand);
  const Tensor& y = node.tensor(result);
  if (HasEmptyOperand(node) || x.dtype != y.dtype || !IsFloat(x.dtype) ||
      uses_.MayAlias(x.storage) || uses_.MayAlias(y.storage)) {
    return std::nullopt;
  }
  const std::optional<Use> write = LastTouch(x, reader);
  if (!write || write->access != Access::kWrite) return std::nullopt;
  const uint32_t at = write->node;
  const Node& product = nodes_[at];
  // Nothing can join a sum that has already passed through an activation.
  if (!IsProduct(product) || !product.attributes.links.empty() ||
      HasEmptyOperand(product) || product.stream != node.stream ||
      stretches_[at] != stretches_[reader]) {
    return std::nullopt;
  }
  Handoff handoff{at, product.tensor(kProductResult), x};
  if (handoff.written.dtype != x.dtype ||
      !(SameElements(handoff.written, x) ||
        (CoversStorage(graph_, handoff.written) && CoversStorage(graph_, x)))) {
    return std::nullopt;
  }
  if (!SameElements(x, y)) {
    const std::optional<Use> touch = LastTouch(y, reader);
    if ((touch && touch->node > at) || !IsOnlyReader(at, reader, x.storage)) {
      return std::nullopt;
    }
  }
  for (const Operand& other : node.operands) {
    if (Reads(other.access) && !SameElements(other.tensor, x) &&
        uses_.IsWrittenIn(other.tensor.storage, at, reader)) {
      return std::nullopt;
    }
  }
  const std::optional<Tensor> moved = handoff.InProductOrder(y);
  // A convolution can also write the planes of an output port.
  if (!moved || !(KeepsAdjacent(handoff.written, *moved) ||
                  (product.op == Op::kConv && IsContiguous(moved->layout())))) {
    return std::nullopt;
  }
  handoff.result = *moved;
  return handoff;
}

void EraseNodes(std::vector<Node>& nodes, const std::vector<bool>& erased) {
  std::vector<Node> kept;
  kept.reserve(nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!erased[i]) kept.push_back(std::move(nodes[i]));
  }
  nodes = std::move(kept);
}

}  // namespace memplan::speed

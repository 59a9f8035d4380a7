#include "planner/build/graph_importer.h"

#include <algorithm>
#include <numeric>

#include "llvm/ADT/StringMap.h"
#include "planner/build/affine.h"
#include "planner/build/node_writer.h"
#include "planner/ir/visit.h"
#include "schema/limits.h"

namespace memplan {
namespace {

// Without gaps, and with the axes in the order of those of `like`.
Dims DenseStrides(const Tensor& like) {
  if (ElementCount(like.shape) == 0 || Compact(like).shape != like.shape) {
    return ContiguousStrides(like.shape);
  }
  if (IsDense(like.layout())) return like.strides;
  Dims order(like.rank());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {},
                           [&](int64_t axis) { return like.strides[axis]; });
  Dims strides(like.rank());
  int64_t stride = 1;
  for (const int64_t axis : order) {
    strides[axis] = stride;
    stride *= like.shape[axis];
  }
  return strides;
}

void DropUnused(Graph& graph) {
  std::vector<std::optional<StorageId>> renumbered(graph.storages.size());
  std::vector<Storage> kept;
  ForEachTensor(graph, [&](Tensor& tensor) {
    std::optional<StorageId>& id = renumbered[Index(tensor.storage)];
    if (!id) {
      id = static_cast<StorageId>(kept.size());
      kept.push_back(std::move(graph.storage(tensor.storage)));
    }
    tensor.storage = *id;
  });
  graph.storages = std::move(kept);
}

// Subgraphs reuse their parent's names. Weights choose first, since theirs are
// the keys of the weights file.
void MakeNamesDistinct(std::vector<Storage>& storages) {
  llvm::StringMap<int> uses;
  for (const bool arena : {false, true}) {
    for (Storage& storage : storages) {
      if ((storage.space == Space::kArena) != arena) continue;
      while (const int earlier = uses[storage.name]++) {
        storage.name += "." + std::to_string(earlier);
      }
    }
  }
}

}  // namespace

Tensor GraphImporter::AddLike(std::string name, const Tensor& like,
                              Space space) {
  const std::optional<int64_t> count = CheckedElementCount(like.shape);
  if (!count || *count > kMaxBytes / ElementBytes(like.dtype)) {
    Refuse("the size of '{0}', {1}, overflows", name, FormatShape(like.shape));
  }
  Tensor tensor =
      graph_.AddTensor(std::move(name), like.dtype, like.shape, space);
  tensor.strides = DenseStrides(like);
  return tensor;
}

bool GraphImporter::IsInside(const Tensor& x) const {
  const std::optional<ByteRange> extent = CheckedExtent(x.layout());
  return extent && extent->begin >= 0 &&
         extent->end <= graph_.storage(x.storage).size_bytes();
}

Tensor GraphImporter::Snapshot(const Tensor& x, OriginId origin) {
  const Tensor source = Compact(x);
  const Tensor copy =
      AddLike(graph_.storage(x.storage).name + ".before", source);
  Append({.op = Op::kCopy,
          .operands = {Read(source), Write(copy)},
          .origin = origin});
  return *Broadcast(copy, x.shape);
}

void GraphImporter::MarkOutput(Port& output,
                               const std::optional<Padding>& padding) {
  const Tensor x = output.operand.tensor;
  if (!padding || x.storage == padding->marks.storage ||
      ElementCount(x.shape) == 0 || !IsComputeType(x.dtype)) {
    return;
  }
  NodeWriter build(graph_, entry().nodes);
  build.set_origin(graph_.AddOrigin({.name = output.name, .op = "padding"}));
  const Tensor marks = ListAlong(padding->marks, padding->axis, x.rank());
  const bool has_sign = x.dtype != DType::kBool && x.dtype != DType::kU8;
  output.operand.tensor = build.Temporary(x.dtype, x.shape);
  build.MaskedFill(build.Apply(Function::kLt, {marks, 0}, DType::kBool),
                   Scalar(has_sign ? -1 : 0), x, output.operand.tensor);
}

void GraphImporter::Note(std::string sentence) {
  if (!sentence.empty() && std::ranges::count(graph_.notes, sentence) == 0) {
    graph_.notes.push_back(std::move(sentence));
  }
}

Graph GraphImporter::Finish() && {
  DropUnused(graph_);
  MakeNamesDistinct(graph_.storages);
  int64_t total_bytes = 0;
  for (const Storage& storage : graph_.storages) {
    total_bytes += storage.size_bytes();
    if (total_bytes > kMaxBytes) {
      Refuse("the total size of its tensors overflows at '{0}'", storage.name);
    }
  }
  return std::move(graph_);
}

}  // namespace memplan

#include "planner/driver/parked_nodes.h"

#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringMap.h"

namespace memplan {
namespace {

constexpr size_t kMinNodesToPark = 20'000;

// The items of a vector, by bytes that tell them apart.
template <typename T>
class DistinctItems {
 public:
  explicit DistinctItems(std::vector<T>& items) : items_(items) {}

  uint32_t Add(const T& item, const void* key, size_t key_bytes) {
    const auto [found, is_new] =
        indices_.try_emplace({static_cast<const char*>(key), key_bytes},
                             static_cast<uint32_t>(items_.size()));
    if (is_new) items_.push_back(item);
    return found->second;
  }

 private:
  std::vector<T>& items_;
  llvm::StringMap<uint32_t> indices_;
};

uint32_t AddShape(const Tensor& x, DistinctItems<Tensor>& shapes) {
  llvm::SmallVector<int64_t, 16> key = {static_cast<int64_t>(x.dtype),
                                        std::ssize(x.shape)};
  llvm::append_range(key, x.shape);
  llvm::append_range(key, x.strides);
  for (const Term& term : x.terms)
    key.append({Index(term.variable), term.stride});
  return shapes.Add(x, key.data(), key.size_in_bytes());
}

}  // namespace

ParkedNodes::ParkedNodes(Graph& graph) {
  size_t count = 0;
  for (const EntryPoint& entry : graph.entry_points)
    count += entry.nodes.size();
  if (count < kMinNodesToPark) return;
  nodes_.reserve(count);
  DistinctItems attributes(attributes_);
  DistinctItems shapes(shapes_);
  flatbuffers::FlatBufferBuilder key;
  for (EntryPoint& entry : graph.entry_points) {
    node_counts_.push_back(entry.nodes.size());
    for (const Node& node : std::exchange(entry.nodes, {})) {
      key.Clear();
      key.Finish(fb::Attributes::Pack(key, &node.attributes));
      nodes_.push_back({attributes.Add(node.attributes, key.GetBufferPointer(),
                                       key.GetSize()),
                        static_cast<uint32_t>(node.operands.size()),
                        node.origin, node.op, node.stream});
      for (const auto& [x, access, version, may_alias] : node.operands) {
        operands_.push_back({x.offset, x.storage, AddShape(x, shapes), version,
                             access, may_alias});
      }
    }
  }
  operands_.shrink_to_fit();
}

void ParkedNodes::Restore(Graph& graph) const {
  auto node = nodes_.begin();
  auto operand = operands_.begin();
  for (size_t i = 0; i < node_counts_.size(); ++i) {
    std::vector<Node>& restored = graph.entry_points[i].nodes;
    restored.reserve(node_counts_[i]);
    for (; restored.size() < node_counts_[i]; ++node) {
      std::vector<Operand> operands;
      operands.reserve(node->operand_count);
      for (; operands.size() < node->operand_count; ++operand) {
        Tensor x = shapes_[operand->shape];
        x.storage = operand->storage;
        x.offset = operand->offset;
        operands.push_back({std::move(x), operand->access, operand->version,
                            operand->may_alias});
      }
      restored.push_back({node->op, attributes_[node->attributes],
                          std::move(operands), node->origin, node->stream});
    }
  }
}

}  // namespace memplan

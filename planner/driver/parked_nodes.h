// Keeps the nodes of a long graph in little memory while nothing reads them.
#pragma once

#include <cstdint>
#include <vector>

#include "planner/ir/graph.h"

namespace memplan {

// A long graph repeats a few attributes and shapes many times. Holding each of
// them once takes about a tenth of the memory.
class ParkedNodes {
 public:
  ParkedNodes() = default;
  // Takes the graph's nodes away, unless they are too few to matter.
  explicit ParkedNodes(Graph& graph);

  // Gives them back to that graph, or to a copy of it.
  void Restore(Graph& graph) const;

  size_t size() const { return nodes_.size(); }

 private:
  struct ParkedOperand {
    int64_t offset;
    StorageId storage;
    // Indexes `shapes_`.
    uint32_t shape;
    uint32_t version;
    Access access;
    bool may_alias;
  };

  struct ParkedNode {
    // Indexes `attributes_`.
    uint32_t attributes;
    uint32_t operand_count;
    OriginId origin;
    Op op;
    uint8_t stream;
  };

  // For each entry point.
  std::vector<size_t> node_counts_;
  std::vector<ParkedNode> nodes_;
  std::vector<ParkedOperand> operands_;
  std::vector<Attributes> attributes_;
  // Their storages and offsets mean nothing.
  std::vector<Tensor> shapes_;
};

}  // namespace memplan

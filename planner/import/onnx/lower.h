// Walks a graph's nodes and lowers each to steps.
#pragma once

#include <string>
#include <vector>

#include "planner/import/onnx/call.h"
#include "planner/import/onnx/dimensions.h"
#include "planner/import/onnx/scope.h"
#include "schema/digest.h"

namespace memplan::onnx {

// Already names the innermost node, so enclosing ones add nothing.
class NodeRefusal : public Refusal {
 public:
  using Refusal::Refusal;
};

// That of a Misfit.
class NodeMisfit : public NodeRefusal {
 public:
  NodeMisfit(const std::string& message, bool certain)
      : NodeRefusal(message), certain_(certain) {}

  // False if the shapes were only bounds, within which the node may yet run.
  bool certain() const { return certain_; }

 private:
  bool certain_;
};

class Lowerer {
 public:
  Lowerer(const Model& model, Builder& builder, Dimensions& dimensions);

  Builder& builder() { return builder_; }
  Dimensions& dimensions() { return dimensions_; }

  // The scope's inputs must be bound. Gives the graph's outputs.
  std::vector<Value> LowerGraph(Scope& scope);

  // Of the type and shape of every result so far.
  uint64_t shapes_digest() const { return shapes_.value(); }

  // An index for a loop that opens at the present depth.
  VariableId LoopIndex(int64_t count);
  // Appends a kIf or kLoop, and its kEnd.
  void OpenRegion(Node opener);
  void CloseRegion(OriginId origin);

 private:
  Site MakeSite(const SourceNode& node, Scope& scope);
  void CheckWork() const;
  std::vector<Value> LowerNode(const Site& site);
  std::vector<Value> LowerOrStandIn(const Site& site);
  std::vector<Value> Inline(const Site& site, const SourceFunction& function);

  const Model& model_;
  Builder& builder_;
  Dimensions& dimensions_;
  Digest shapes_;
  size_t graph_depth_ = 0;
  size_t region_depth_ = 0;
  // Functions that call functions can describe more nodes than fit in memory.
  int64_t work_left_ = 0;
  // By depth and count.
  std::map<std::pair<size_t, int64_t>, VariableId> loop_indices_;
};

}  // namespace memplan::onnx

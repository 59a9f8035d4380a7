// Walks a graph's nodes and lowers each to steps.
#pragma once

#include <string>

#include "planner/import/onnx/call.h"
#include "planner/import/onnx/dimensions.h"
#include "planner/import/onnx/scope.h"
#include "schema/support/digest.h"

namespace memplan::onnx {

// Already names the innermost node, so enclosing ones add nothing.
class NodeRefusal : public Refusal {
 public:
  using Refusal::Refusal;
};

// That of a Misfit.
struct NodeMisfit : NodeRefusal {
  NodeMisfit(const std::string& message, bool is_certain)
      : NodeRefusal(message), certain(is_certain) {}

  // False if the shapes were only bounds, within which the node may yet run.
  bool certain;
};

// The operators that stay one opaque step, though they could run.
struct KeptOpaque {
  bool suppression = false;
  bool quantized = false;
};

class Lowerer {
 public:
  Lowerer(const Model& model, ModelImporter& importer, Dimensions& dimensions,
          KeptOpaque kept);

  ModelImporter& importer() { return importer_; }
  Dimensions& dimensions() { return dimensions_; }

  // The scope's inputs must be bound. Gives the graph's outputs.
  OnnxValues LowerGraph(Scope& scope);

  // Of the type and shape of every result so far.
  uint64_t shapes_digest() const { return shapes_.value(); }

 private:
  Site MakeSite(const SourceNode& node, Scope& scope);
  void CheckWork() const;
  OnnxValues LowerNode(const Site& site);
  OnnxValues LowerOrStandIn(const Site& site);
  OnnxValues Inline(const Site& site, const SourceFunction& function);

  const Model& model_;
  ModelImporter& importer_;
  Dimensions& dimensions_;
  KeptOpaque kept_;
  Digest shapes_;
  size_t graph_depth_ = 0;

  // Functions that call functions can describe more nodes than fit in memory.
  int64_t work_left_ = 0;
};

// Refuses what is not a tensor.
void CheckIsTensor(const ValueInfo& info);

// A result's type and shape, without a tensor: what the rule has declared,
// completed from --dim, `value_info` and its range. If they do not suffice, the
// shape is a guess, and `dimensions` notes `why` the rule could not tell.
OnnxValue SizeResult(const OnnxCall& call, size_t index, Dimensions& dimensions,
                     const std::string& why);

// A step that an embedder's kernel for the call's operator would run.
Node OpaqueStep(const OnnxCall& call, std::vector<Operand> operands,
                OriginId origin);

// The whole call as one such step. Gives its results.
OnnxValues LowerOpaque(OnnxCall& call, Dimensions& dimensions, bool may_alias,
                       const std::string& why);

}  // namespace memplan::onnx

// Operators with subgraphs: If, Loop, Scan and SequenceMap.
#pragma once

#include <vector>

#include "planner/build/region_builder.h"
#include "planner/import/onnx/lower.h"

namespace memplan::onnx {

OnnxValues LowerBranch(OnnxCall& call, Lowerer& lowerer);
// Loop, Scan or SequenceMap.
OnnxValues LowerRepetition(OnnxCall& call, Lowerer& lowerer);

// One node of control flow. Its own steps are never folded: they write storages
// that have several writers.
class Region : public RegionBuilder {
 public:
  Region(OnnxCall& call, Lowerer& lowerer);

 protected:
  const BoundAttribute& FindBody(const char* attribute) const;
  OnnxValues LowerBody(const char* attribute, const OnnxValues& inputs,
                       size_t output_count);
  OnnxValue AddResult(size_t index, Type type, const Dims& shape) {
    return importer_.Add(call_.site().ResultName(index), type, shape);
  }
  // Nothing unless the condition is a constant.
  std::optional<bool> KnownTruth(const Tensor& condition);
  void EmitOpaque(std::vector<Operand> operands);
  std::vector<Node> TakeStepsFrom(size_t begin);
  void Append(std::vector<Node> steps);

  OnnxCall& call_;
  Lowerer& lowerer_;
  ModelImporter& importer_;
  std::vector<Node>& nodes_;
};

// `what` names it in the refusal of another type or size.
Tensor AsScalar(const OnnxValue& value, DType dtype, const char* what);

bool HaveSameForm(const OnnxValue& a, const OnnxValue& b);

}  // namespace memplan::onnx

// Operators with subgraphs: If, Loop, Scan and SequenceMap.
#pragma once

#include <utility>
#include <vector>

#include "planner/import/onnx/lower.h"

namespace memplan::onnx {

std::vector<Value> LowerBranch(Call& call, Lowerer& lowerer);
// Loop, Scan or SequenceMap.
std::vector<Value> LowerRepetition(Call& call, Lowerer& lowerer);

// One node of control flow. Its own steps are never folded: they write storages
// that have several writers.
class Region : public Emitter {
 public:
  Region(Call& call, Lowerer& lowerer);

  Tensor Temporary(DType dtype, const Dims& shape) override {
    return call_.Temporary(dtype, shape);
  }

  void Emit(Op op, Attributes attributes,
            std::vector<Operand> operands) override {
    nodes_.push_back({op, std::move(attributes), std::move(operands), origin_});
  }

 protected:
  const BoundAttribute& FindBody(const char* attribute) const;
  std::vector<Value> LowerBody(const char* attribute,
                               const std::vector<Value>& inputs,
                               size_t output_count);
  Value AddResult(size_t index, Type type, const Dims& shape);
  void EmitOpaque(std::vector<Operand> operands);
  std::vector<Node> TakeStepsFrom(size_t begin);
  void Append(std::vector<Node> steps);
  Node Opener(Op op, std::vector<Operand> operands = {}) const {
    return {.op = op, .operands = std::move(operands), .origin = origin_};
  }

  Call& call_;
  Lowerer& lowerer_;
  Builder& builder_;
  std::vector<Node>& nodes_;
  OriginId origin_;
};

// `what` names it in the refusal of another type or size.
Tensor AsScalar(const Value& value, DType dtype, const char* what);

bool HaveSameForm(const Value& a, const Value& b);

}  // namespace memplan::onnx

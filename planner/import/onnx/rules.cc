#include "planner/import/onnx/rules.h"

namespace memplan::onnx {

void AddControlRules(Rules& rules) {
  rules.Insert("If Loop Scan SequenceMap", {});
}

const Rules& AllRules() {
  static const Rules all = {
      AddControlRules,     AddViewRules,      AddCopyRules,
      AddIndexRules,       AddFactoryRules,   AddSequenceRules,
      AddElementwiseRules, AddReductionRules, AddNormRules,
      AddMatmulRules,      AddWindowRules,    AddAttentionRules,
      AddResizeRules,      AddQuantizedRules, AddPlannedRules,
      AddClassicalRules,   AddRecurrentRules, AddFourierRules,
      AddLowBitRules};
  return all;
}

const Dims& RankedShape(const OnnxCall& call, size_t input, size_t least,
                        size_t most) {
  const Dims& shape = call.Shape(input);
  if (shape.size() < least || shape.size() > most) {
    RefuseShapes("input {0} has rank {1}, and must have rank {2} {3}", input,
                 shape.size(), shape.size() < least ? "at least" : "at most",
                 shape.size() < least ? least : most);
  }
  return shape;
}

Dims AxesOrAll(const Dims& given, size_t rank) {
  return given.empty() ? AxesFrom(0, rank) : CheckAxes(given, rank);
}

int64_t Divide(int64_t whole, int64_t parts) {
  if (parts <= 0 || whole % parts != 0) {
    RefuseShapes("an extent of {0} does not divide into {1} parts", whole,
                 parts);
  }
  return whole / parts;
}

void DeclareLikeInput(OnnxCall& call) { call.DeclareShape(call.Shape(0)); }

Tensor ResultLikeInput(OnnxCall& call) {
  return call.ResultOfShape(call.Shape(0));
}

Type TypeAttribute(const OnnxCall& call, llvm::StringRef name, Type fallback) {
  const int64_t code = call.Int(name, 0);
  return code == 0 ? fallback : Type::FromCode(code);
}

void GatherRows(OnnxCall& call, const Tensor& table, const Tensor& ids,
                const Tensor& y) {
  Require(table.rank() == 2 && y.rank() > 0);
  const auto rows = llvm::ArrayRef<int64_t>(y.shape).drop_back();
  call.Gather(SlicesAt(table, 0, BroadcastTo(ids, rows)), y);
}

}  // namespace memplan::onnx

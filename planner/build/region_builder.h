// Branches and loops.
#pragma once

#include <vector>

#include "planner/build/builder.h"
#include "planner/build/graph_importer.h"

namespace memplan {

// Writes the steps of one operator of control flow straight to the graph, which
// it borrows. The reader lowers the bodies in between.
class RegionBuilder : public Builder {
 public:
  RegionBuilder(GraphImporter& importer, Origin origin);
  RegionBuilder(const RegionBuilder&) = delete;
  RegionBuilder& operator=(const RegionBuilder&) = delete;
  // A refusal may leave regions open, and a reader may go on after one.
  ~RegionBuilder() override { importer_.region_depth_ = outer_depth_; }

  OriginId origin() const { return origin_; }
  Tensor Temporary(DType dtype, const Dims& shape) override;
  void Emit(Op op, Attributes attributes,
            std::vector<Operand> operands) override;

  // An index that no open loop has, nor the `unopened` ones that will lie
  // between those and its own.
  VariableId LoopIndex(int64_t count, size_t unopened = 0);
  void BeginLoop(VariableId index) {
    Begin(Op::kLoop, {.variable = Index(index)}, {});
  }
  void BeginIf(const Tensor& condition) {
    Begin(Op::kIf, {}, {Read(condition)});
  }
  void Else() { Emit(Op::kElse, {}, {}); }
  void End();

  // Gives each of `carried` its next value. All change at once: one's next
  // value may be another's present one.
  void Carry(std::vector<Tensor> next, llvm::ArrayRef<Tensor> carried);

  // Where the steps and the storages of a branch's arm begin.
  struct ArmStart {
    size_t node = 0;
    size_t storage = 0;
  };
  ArmStart Here() const;
  // Ends an arm, leaving each of `values` in the result of the same position,
  // shape and type, which must be dense, and a storage of its own that the arm
  // has not used. Where a value is all of a storage that the arm made, the
  // arm's steps write the result in its place; other values are copied. Tensors
  // of the arm that the caller holds are void afterwards.
  void Yield(ArmStart arm, std::vector<Tensor> values,
             llvm::ArrayRef<Tensor> results);

 private:
  void Begin(Op op, Attributes attributes, std::vector<Operand> operands);

  GraphImporter& importer_;
  OriginId origin_;
  size_t outer_depth_;
};

// The slice of `x` along `axis` that an iteration sees.
Tensor SliceOfIteration(const Tensor& x, size_t axis, VariableId index);

}  // namespace memplan

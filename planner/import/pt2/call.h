// One call of an operator, as the rule that lowers it sees it.
#pragma once

#include <optional>
#include <vector>

#include "planner/build/builder.h"
#include "planner/import/pt2/importer.h"

namespace memplan::pt2 {

// An argument's name, or its position. Defaults are left out of the file, so
// only required arguments have a fixed position.
struct Key {
  Key(int index) : position(index) {}
  Key(const char* text) : name(text) {}

  int position = 0;
  const char* name = nullptr;
};

// A rule is written for the functional form of its operator: it reads the
// arguments and writes Result(). The same rule serves `op_` and `out=`, where
// Commit moves the result onto the destination.
//
// Any method throws Unsupported if the call is not as the rule assumes. Nothing
// reaches the graph before Commit.
class AtenCall : public Builder {
 public:
  AtenCall(ProgramImporter& importer, const SourceNode& node);

  const SourceNode& node() const { return node_; }
  ProgramImporter& importer() { return importer_; }

  // Null if the argument is left out or None.
  const Argument* Find(Key key) const;
  bool Has(Key key) const { return Find(key) != nullptr; }

  ValueId Id(Key key) const { return Get(key, Argument::Kind::kTensor).value; }
  Tensor In(Key key) const { return importer_.TensorOf(Id(key)); }
  // The layout that the argument had when it was exported.
  const Tensor& Example(Key key) const { return importer_.Example(Id(key)); }
  OptionalTensor OptionalIn(Key key) const {
    return Has(key) ? std::optional(In(key)) : std::nullopt;
  }
  std::vector<OptionalTensor> OptionalList(Key key) const;
  std::vector<Tensor> List(Key key) const;
  Input TensorOrNumber(Key key) const;
  Scalar Number(Key key, std::optional<Scalar> fallback = {}) const {
    return fallback && !Has(key) ? *fallback
                                 : Get(key, Argument::Kind::kNumber).number;
  }
  int64_t Int(Key key, std::optional<int64_t> fallback = {}) const {
    return fallback && !Has(key) ? *fallback : Number(key).integer;
  }
  double Real(Key key, double fallback) const {
    return Number(key, fallback).real;
  }
  bool Flag(Key key, bool fallback = false) const {
    return Number(key, fallback).real != 0;
  }
  llvm::StringRef Text(Key key, llvm::StringRef fallback) const {
    return Has(key) ? Get(key, Argument::Kind::kText).text : fallback;
  }
  // A single integer counts as a list of one; an absent list is empty.
  Dims Ints(Key key) const;
  size_t Axis(Key key, size_t rank, std::optional<int64_t> fallback = {}) const;

  size_t result_count() const { return results_.size(); }
  // The file's account of a result.
  const Tensor& Expected(size_t index = 0) const;
  // Where to write a result.
  Tensor Result(size_t index = 0);
  // Where to write result `position` of a backward operator, counting those
  // that are None. Nothing if `output_mask` does not ask for it.
  OptionalTensor Gradient(size_t position);
  // Copies the first argument to the result, which the rule goes on to update.
  // The copy vanishes from an in-place form.
  Tensor CopyOfSelf();
  // Makes a view the result, or copies it there for a `*_copy` operator.
  void Return(const Tensor& view, size_t index = 0);
  // For the few operators that PyTorch too computes through a hidden tensor.
  Tensor Temporary(DType dtype, const Dims& shape) override;

  void Emit(Op op, Attributes attributes,
            std::vector<Operand> operands) override;

  void SetDestination(Tensor destination);
  void SetCopiesViews() { copies_views_ = true; }
  bool copies_views() const { return copies_views_; }
  // The result is a copy where PyTorch has a view of `x`, which is right only
  // while neither is written.
  void SetStandsInFor(const Tensor& x) { stands_in_for_ = x.storage; }
  void Commit();

 private:
  const Argument& Get(Key key, Argument::Kind kind) const;
  void MoveOntoDestination(OriginId origin);

  ProgramImporter& importer_;
  const SourceNode& node_;
  std::vector<OptionalTensor> results_;
  std::vector<Node> nodes_;
  OptionalTensor destination_;
  std::optional<StorageId> stands_in_for_;
  bool copies_views_ = false;
};

}  // namespace memplan::pt2

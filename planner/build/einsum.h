// einsum, as views, sums and matrix products from left to right.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "llvm/ADT/StringRef.h"
#include "planner/build/builder.h"

namespace memplan {

class Einsum {
 public:
  struct Labelled {
    Tensor tensor;
    std::string labels;
  };

  // Throws Unsupported if the equation does not fit the operands.
  Einsum(llvm::StringRef equation, const std::vector<Tensor>& operands);

  Dims ResultShape() const { return Shape(result_); }
  // The result, if it only rearranges the one operand.
  std::optional<Tensor> View() const;
  // `y` has ResultShape().
  void Lower(Builder& build, const Tensor& y) const;

 private:
  using Labels = std::string;

  void AddOperand(Labelled operand);
  Dims Shape(const Labels& labels) const;
  Tensor Arrange(const Labelled& x, const Labels& labels) const;
  Labels Longest(const Labels& labels) const;
  Labelled Temporary(Builder& build, const Labels& labels, DType dtype) const;
  void SumInto(Builder& build, const Labelled& x, const Labelled& y) const;
  Labelled SumUnneeded(Builder& build, const Labelled& x, const Labels& needed,
                       DType dtype) const;
  void Multiply(Builder& build, Labelled a, Labelled b,
                const Labelled& y) const;

  std::vector<Labelled> operands_;
  Labels result_;
  std::map<char, int64_t> extents_;
};

}  // namespace memplan

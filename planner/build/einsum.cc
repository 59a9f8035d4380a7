#include "planner/build/einsum.h"

#include <algorithm>
#include <map>
#include <string>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "schema/limits.h"

namespace memplan {
namespace {

// One letter an axis. The axes of an ellipsis get the codes below 'A', counted
// from its end so that they broadcast.
using Labels = std::string;

struct Labelled {
  Tensor tensor;
  Labels labels;
};

bool Has(const Labels& labels, char label) {
  return labels.find(label) != Labels::npos;
}

Labels Expand(llvm::StringRef term, size_t rank) {
  const auto [before, after] = term.split("...");
  Require(llvm::all_of(before, llvm::isAlpha) &&
          llvm::all_of(after, llvm::isAlpha));
  Labels labels = before.str();
  const size_t named = before.size() + after.size();
  Require(term.contains("...") ? named <= rank : named == rank);
  for (size_t code = rank - named; code > 0; --code) {
    labels += static_cast<char>(code);
  }
  return labels + after.str();
}

// The distinct labels that pass the test, in order.
Labels Filter(const Labels& labels, llvm::function_ref<bool(char)> keep) {
  Labels kept;
  for (const char label : labels) {
    if (!Has(kept, label) && keep(label)) kept += label;
  }
  return kept;
}

Labels Within(const Labels& labels, const Labels& others) {
  return Filter(labels, [&](char label) { return Has(others, label); });
}

Labels Without(const Labels& labels, const Labels& others) {
  return Filter(labels, [&](char label) { return !Has(others, label); });
}

class EinsumLowering {
 public:
  EinsumLowering(Builder& build, llvm::StringRef equation,
                 llvm::ArrayRef<Tensor> operands)
      : build_(build) {
    std::string compact = equation.str();
    std::erase(compact, ' ');
    auto [terms, result] = llvm::StringRef(compact).split("->");
    std::string implicit = "...";
    for (char label = 'A'; label <= 'z'; ++label) {
      if (terms.count(label) == 1) implicit += label;
    }
    if (compact.find("->") == std::string::npos) result = implicit;
    for (const Tensor& tensor : operands) {
      const auto [term, rest] = terms.split(',');
      terms = rest;
      operands_.push_back({tensor, Expand(term, tensor.rank())});
      for (const auto& [label, extent] :
           llvm::zip(operands_.back().labels, tensor.shape)) {
        int64_t& known = extents_.emplace(label, 1).first->second;
        Require(extent == 1 || known == 1 || known == extent);
        if (extent != 1) known = extent;
      }
    }
    Require(!operands_.empty() && terms.empty());
    size_t rank = result.size();
    if (result.contains("...")) {
      rank -= llvm::StringRef("...").size();
      for (const auto& entry : extents_) rank += entry.first < 'A' ? 1 : 0;
    }
    result_ = Expand(result, rank);
    for (const char label : result_) {
      Require(extents_.contains(label) && llvm::count(result_, label) == 1);
    }
  }

  OptionalTensor Lower(llvm::function_ref<Tensor(const Dims&)> result) {
    Labelled left = operands_.front();
    if (operands_.size() == 1 && Without(left.labels, result_).empty()) {
      return Arrange(left, result_);
    }
    const Labelled y{result(Shape(result_)), result_};
    dtype_ = y.tensor.dtype;
    if (operands_.size() == 1) SumInto(left, y);
    for (size_t i = 1; i < operands_.size(); ++i) {
      Labels needed = result_;
      for (const Labelled& later : llvm::drop_begin(operands_, i + 1)) {
        needed += later.labels;
      }
      const Labelled& right = operands_[i];
      const Labelled product =
          i + 1 == operands_.size()
              ? y
              : Temporary(Within(left.labels + right.labels, needed));
      const Labelled a = SumUnneeded(left, needed + right.labels);
      const Labelled b = SumUnneeded(right, needed + left.labels);
      Multiply(a, b, product);
      left = product;
    }
    return {};
  }

 private:
  Labelled Temporary(const Labels& labels) const {
    return {build_.Temporary(dtype_, Shape(labels)), labels};
  }

  Dims Shape(const Labels& labels) const {
    Dims shape;
    for (const char label : labels) shape.push_back(extents_.at(label));
    Require(shape.size() <= kMaxRank && CheckedElementCount(shape));
    return shape;
  }

  // Broadcasts along the labels that `x` lacks, and takes the diagonal of those
  // that it repeats.
  Tensor Arrange(const Labelled& x, const Labels& labels) const {
    Tensor view = x.tensor;
    view.shape = Shape(labels);
    view.strides.assign(labels.size(), 0);
    for (size_t axis = 0; axis < x.labels.size(); ++axis) {
      if (x.tensor.shape[axis] == 1) continue;
      Require(Has(labels, x.labels[axis]));
      view.strides[labels.find(x.labels[axis])] += x.tensor.strides[axis];
    }
    return view;
  }

  void SumInto(const Labelled& x, const Labelled& y) const {
    const Labels all = y.labels + Without(x.labels, y.labels);
    build_.Reduce(Reduction::kSum, Arrange(x, all),
                  AxesFrom(y.labels.size(), all.size()), y.tensor);
  }

  Labelled SumUnneeded(const Labelled& x, const Labels& needed) const {
    if (Without(x.labels, needed).empty()) return x;
    Labelled sum = Temporary(Within(x.labels, needed));
    SumInto(x, sum);
    return sum;
  }

  // The longest of the labels, or none: the others become batch axes.
  Labels Longest(const Labels& labels) const {
    if (labels.empty()) return {};
    return {std::ranges::max(labels, {},
                             [&](char label) { return extents_.at(label); })};
  }

  void Multiply(Labelled a, Labelled b, const Labelled& y) const {
    const Labels inner = Without(a.labels, y.labels);
    if (inner.empty()) {
      return build_.Map(Function::kMul,
                        {Arrange(a, y.labels), Arrange(b, y.labels)}, y.tensor);
    }
    a.tensor = build_.Cast(a.tensor, dtype_);
    b.tensor = build_.Cast(b.tensor, dtype_);
    const Labels row = Longest(Without(y.labels, b.labels));
    const Labels column = Longest(Without(y.labels, a.labels));
    const Labels batch = Without(y.labels, row + column);
    const auto matrices = [&](const Labelled& x, const Labels& first,
                              const Labels& second) {
      Tensor view = Arrange(x, batch + first + second);
      Dims shape = Shape(batch);
      shape.append({ElementCount(Shape(first)), ElementCount(Shape(second))});
      // A copy, if one is needed, leaves out the broadcast.
      Dims compact = shape;
      for (size_t axis = 0; axis < batch.size(); ++axis) {
        if (!Has(x.labels, batch[axis])) view.shape[axis] = compact[axis] = 1;
      }
      return BroadcastTo(build_.ReshapeOrCopy(view, compact), shape);
    };
    const Tensor left = matrices(a, row, inner);
    const Tensor right = matrices(b, inner, column);
    build_.Matmul(left, right, matrices(y, row, column));
  }

  Builder& build_;
  std::vector<Labelled> operands_;
  Labels result_;
  DType dtype_{};
  std::map<char, int64_t> extents_;
};

}  // namespace

OptionalTensor Einsum(Builder& build, llvm::StringRef equation,
                      llvm::ArrayRef<Tensor> operands,
                      llvm::function_ref<Tensor(const Dims&)> result) {
  return EinsumLowering(build, equation, operands).Lower(result);
}

}  // namespace memplan

// einsum, as views, sums and matrix products from left to right.

#include <algorithm>
#include <map>
#include <string>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "planner/import/pt2/emit.h"
#include "planner/import/pt2/rules.h"
#include "schema/limits.h"

namespace memplan::pt2 {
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

class Einsum {
 public:
  explicit Einsum(Call& call) : call_(call) {
    std::string equation = call.Text("equation", "").str();
    std::erase(equation, ' ');
    auto [terms, result] = llvm::StringRef(equation).split("->");
    std::string implicit = "...";
    for (char label = 'A'; label <= 'z'; ++label) {
      if (terms.count(label) == 1) implicit += label;
    }
    if (equation.find("->") == std::string::npos) result = implicit;
    result_ = Expand(result, call.Expected().rank());
    for (const Tensor& tensor : call.List("tensors")) {
      const auto [term, rest] = terms.split(',');
      terms = rest;
      AddOperand({tensor, Expand(term, tensor.rank())});
    }
    Require(!operands_.empty() && terms.empty());
    for (const char label : result_) Require(extents_.contains(label));
    Require(Shape(result_) == call.Expected().shape);
  }

  void Lower() {
    Labelled left = operands_.front();
    if (operands_.size() == 1) {
      if (Without(left.labels, result_).empty()) {
        call_.Return(Arrange(left, result_));
      } else {
        SumInto(left, {call_.Result(), result_});
      }
      return;
    }
    for (size_t i = 1; i < operands_.size(); ++i) {
      Labels needed = result_;
      for (const Labelled& later : llvm::drop_begin(operands_, i + 1)) {
        needed += later.labels;
      }
      const Labelled& right = operands_[i];
      const Labelled product =
          i + 1 == operands_.size()
              ? Labelled{call_.Result(), result_}
              : Temporary(Within(left.labels + right.labels, needed));
      const Labelled a = SumUnneeded(left, needed + right.labels);
      const Labelled b = SumUnneeded(right, needed + left.labels);
      Multiply(a, b, product);
      left = product;
    }
  }

 private:
  static Labels Within(const Labels& labels, const Labels& others) {
    return Filter(labels, [&](char label) { return Has(others, label); });
  }

  static Labels Without(const Labels& labels, const Labels& others) {
    return Filter(labels, [&](char label) { return !Has(others, label); });
  }

  void AddOperand(Labelled operand) {
    for (size_t axis = 0; axis < operand.labels.size(); ++axis) {
      const int64_t extent = operand.tensor.shape[axis];
      int64_t& known = extents_.emplace(operand.labels[axis], 1).first->second;
      Require(extent == 1 || known == 1 || known == extent);
      if (extent != 1) known = extent;
    }
    operands_.push_back(std::move(operand));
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

  Labelled Temporary(const Labels& labels) {
    return {call_.Temporary(call_.Expected().dtype, Shape(labels)), labels};
  }

  void SumInto(const Labelled& x, const Labelled& y) {
    const Labels all = y.labels + Without(x.labels, y.labels);
    Dims axes;
    for (size_t axis = y.labels.size(); axis < all.size(); ++axis) {
      axes.push_back(static_cast<int64_t>(axis));
    }
    Reduce(call_, Reduction::kSum, Arrange(x, all), axes, y.tensor);
  }

  Labelled SumUnneeded(const Labelled& x, const Labels& needed) {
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

  void Multiply(Labelled a, Labelled b, const Labelled& y) {
    const Labels inner = Without(a.labels, y.labels);
    if (inner.empty()) {
      return Map(call_, Function::kMul,
                 {Arrange(a, y.labels), Arrange(b, y.labels)}, y.tensor);
    }
    a.tensor = Cast(call_, a.tensor, y.tensor.dtype);
    b.tensor = Cast(call_, b.tensor, y.tensor.dtype);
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
      return Must(Broadcast(ReshapeOrCopy(call_, view, compact), shape));
    };
    call_.Emit(Op::kMatmul, {},
               {Read(matrices(a, row, inner)), Read(matrices(b, inner, column)),
                Operand(), Write(matrices(y, row, column))});
  }

  Call& call_;
  std::vector<Labelled> operands_;
  Labels result_;
  std::map<char, int64_t> extents_;
};

}  // namespace

void AddEinsumRules(Rules& rules) {
  rules.AddView("einsum", [](Call& call) { Einsum(call).Lower(); });
}

}  // namespace memplan::pt2

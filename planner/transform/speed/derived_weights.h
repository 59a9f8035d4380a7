// The bookkeeping of rewrites that make new weights from the model's own.
#pragma once

#include <optional>
#include <vector>

#include "llvm/ADT/ArrayRef.h"
#include "planner/build/fold/constant_folder.h"
#include "planner/ir/graph.h"
#include "schema/support/digest.h"

namespace memplan::speed {

// By storage: how many operands of nodes and ports name it.
std::vector<int64_t> CountOperands(Graph& graph);

// Whether each added size has a freed one of its own that is no smaller. The
// weights then do not grow, whatever their alignment.
bool FitsInPlaceOf(std::vector<int64_t> added, std::vector<int64_t> freed);

// Adds the view's geometry and its storage's name.
void AddToDigest(const Graph& graph, const Tensor& x, Digest& digest);

// Folds steps, and remembers how. Borrows the graph.
class WeightDeriver {
 public:
  explicit WeightDeriver(Graph& graph) : graph_(graph), folder_(graph) {}

  bool IsConstant(const Tensor& x) const { return folder_.IsConstant(x); }

  // The steps must be ones that ConstantFolder takes.
  void Fold(llvm::ArrayRef<Node> steps);

  // The value of a constant of one floating-point number, if it has its data.
  // The plan then relies on it.
  std::optional<double> TakeNumber(const Tensor& x);

  // The same for all elements of any constant. Throws Refusal without its data.
  std::vector<double> TakeNumbers(const Tensor& x);

  // Keeps the plan from taking a file whose weights were derived another way,
  // and the weights that were folded away from counting as unread.
  void Finish();

 private:
  Graph& graph_;
  ConstantFolder folder_;
  Digest recipes_;
  std::vector<StorageId> sources_;
};

}  // namespace memplan::speed

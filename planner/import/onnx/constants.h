// The values of constants, computed when they are asked for.
#pragma once

#include <cstddef>
#include <map>
#include <vector>

#include "planner/ir/graph.h"
#include "planner/ir/scalar.h"

namespace memplan::onnx {

// Holds the steps that read only constants, and runs them on the CPU backend,
// so that a folded operator and one that runs cannot disagree. Planning asks
// only for the few values that decide a shape. Storages go by the ids that the
// graph had while it was built.
class Constants {
 public:
  // A storage that the file holds.
  void AddStored(StorageId id, const Storage& storage);
  // Steps that read only known storages and those that they write.
  void AddComputed(std::vector<Node> steps, const Graph& graph);

  // The elements in C order. Refuses more work than shapes could need.
  std::vector<Scalar> Numbers(const Tensor& x);

  llvm::Error Stream(StorageId id, ByteSink sink);

 private:
  using Bytes = std::vector<std::byte>;
  using Held = std::map<StorageId, Bytes>;

  struct Entry {
    std::string name;
    int64_t size_bytes = 0;
    Contents stored;
    // Indexes `recipes_`.
    std::optional<size_t> recipe;
  };

  struct Recipe {
    std::vector<Node> steps;
    // The node, for messages.
    std::string origin;
  };

  // In the order in which to run them.
  std::vector<size_t> RecipesFor(StorageId id) const;
  void Charge(StorageId id);
  std::byte* Fetch(StorageId id, Held& held);
  // Leaves `id` ready to fetch.
  Held Compute(StorageId id);

  std::map<StorageId, Entry> entries_;
  std::vector<Recipe> recipes_;
  // Small values are kept, so that a chain of shape arithmetic runs once.
  Held kept_;
  double work_ = 0;
};

}  // namespace memplan::onnx

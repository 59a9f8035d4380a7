// The graph under construction, and the tensor behind each source value.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "llvm/ADT/DenseSet.h"
#include "planner/build/graph_importer.h"
#include "planner/build/padding.h"
#include "planner/import/pt2/program.h"
#include "planner/ir/graph.h"

namespace memplan::pt2 {

class ProgramImporter : public GraphImporter {
 public:
  explicit ProgramImporter(const Program& program);

  const Program& program() const { return program_; }
  // The first value for each tensor within a subclass, by its name.
  llvm::StringMap<ValueId>& inner_weights() { return inner_weights_; }

  // The name of its first result, or else of its operator.
  llvm::StringRef NameOf(const SourceNode& node) const;
  Origin OriginOf(const SourceNode& node) const;

  // Refuses a value that has a fault.
  const Tensor& Example(ValueId id) const;

  const Tensor& TensorOf(ValueId id) const;
  // Refuses a tensor that leaves its storage, or is not what the file says.
  void Bind(ValueId id, Tensor tensor);

  // Of a tensor or a number. A number is a tensor of rank 0, whose steps are
  // dropped unless something else needs it.
  Tensor TensorOf(const Argument& leaf, OriginId origin);
  void Bind(const Argument& leaf, const Tensor& tensor);
  // A new storage for it.
  Tensor AddFor(const Argument& leaf);
  Tensor AddNumber(std::string name, DType dtype);

  void SetPadding(ValueId id, const Padding& padding) {
    paddings_[id] = padding;
  }
  std::optional<Padding> PaddingOf(ValueId id) const {
    const auto found = paddings_.find(id);
    return found == paddings_.end() ? std::nullopt
                                    : std::optional(found->second);
  }

  // Inputs that the node would overwrite too early are read from snapshots.
  void Append(Node node) override;

  // Makes later writes to the storage an error: a copy stands in for a view of
  // it, or it is that copy.
  void Freeze(StorageId id) { frozen_.insert(Index(id)); }

  // Makes a later write to `view`, which has a storage of its own, count as one
  // to `base`.
  void NoteView(StorageId view, StorageId base) {
    bases_.emplace(view, BaseOf(base));
  }

  // Also marks what is written as state, or as an updated input.
  Graph Finish() && override;

 private:
  void CheckInside(const Tensor& x) const;
  StorageId BaseOf(StorageId id) const;
  void DropUnneededNumbers();

  const Program& program_;

  std::vector<std::optional<Tensor>> tensors_;
  std::vector<std::optional<Tensor>> numbers_;
  llvm::DenseSet<uint32_t> number_storages_;
  llvm::DenseSet<uint32_t> frozen_;
  llvm::DenseSet<uint32_t> written_;
  std::map<StorageId, StorageId> bases_;
  std::map<ValueId, Padding> paddings_;
  llvm::StringMap<ValueId> inner_weights_;
};

}  // namespace memplan::pt2

// A graph of one entry point, while a reader makes it from a file.
#pragma once

#include <map>
#include <string>
#include <utility>

#include "planner/build/padding.h"
#include "planner/ir/graph.h"

namespace memplan {

// Each reader's subclass adds the tensors behind its file's values.
class GraphImporter {
 public:
  // The indices of loops are named `index_name` and a number.
  explicit GraphImporter(const char* index_name) : index_name_(index_name) {
    graph_.entry_points.emplace_back();
  }
  GraphImporter(const GraphImporter&) = delete;
  GraphImporter& operator=(const GraphImporter&) = delete;
  virtual ~GraphImporter() = default;

  Graph& graph() { return graph_; }
  EntryPoint& entry() { return graph_.entry_points.front(); }

  virtual void Append(Node node) { entry().nodes.push_back(std::move(node)); }
  // A dense tensor in a new storage, with axes ordered as in `like`.
  Tensor AddLike(std::string name, const Tensor& like,
                 Space space = Space::kArena);
  // Whether all of `x` lies within its storage.
  bool IsInside(const Tensor& x) const;
  // A copy of `x` as it is now.
  Tensor Snapshot(const Tensor& x, OriginId origin);

  // Gives an output's padding, if it has any, the value -1, or 0 without a
  // sign.
  void MarkOutput(Port& output, const std::optional<Padding>& padding);

  // Adds it to the graph's notes, unless it is empty or there already.
  void Note(std::string sentence);

  // Drops the storages that nothing uses, makes the names of the others
  // distinct, and refuses a total size that overflows.
  virtual Graph Finish() &&;

 protected:
  Graph graph_;

 private:
  friend class RegionBuilder;

  const char* index_name_;
  size_t region_depth_ = 0;
  // By depth and count.
  std::map<std::pair<size_t, int64_t>, VariableId> loop_indices_;
};

}  // namespace memplan

// Sees storages as images made of rows, and nodes as passing down them.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "planner/ops/tiling.h"
#include "planner/ops/window.h"

namespace memplan::stream {

// A storage as [planes, rows, row]. A channels-last sample is one plane.
struct Image {
  int64_t planes = 1;
  int64_t rows = 1;
  int64_t row_bytes = 1;

  int64_t plane_bytes() const { return rows * row_bytes; }
  int64_t BytesOf(int64_t some_rows) const {
    return planes * some_rows * row_bytes;
  }
};

// How an operand that is not a weight passes down its storage. A view that does
// not keep to the rows reaches all of them.
struct Pass {
  StorageId storage{};
  Access access = Access::kAbsent;
  Reach reach;
};

// A node's work, in units that run in order. One that cannot be cut by rows has
// a single unit.
struct Sweep {
  int64_t units = 1;
  std::variant<std::monostate, WindowRows, TileAxis> cut;
  llvm::SmallVector<Pass, 3> passes;
};

bool HasWindows(llvm::ArrayRef<Node> nodes);

// Windows decide what the rows are, and the nodes around them follow. Borrows
// the nodes.
class Rows {
 public:
  Rows(const Graph& graph, llvm::ArrayRef<Node> nodes);

  const Node& node(size_t i) const { return nodes_[i]; }
  const Sweep& sweep(size_t i) const { return sweeps_[i]; }
  const Image& image(StorageId id) const { return images_[Index(id)]; }

  // Node `i`, for only those units.
  Node Slice(size_t i, RowRange units) const;

  // Where a view lies in a buffer of `height` rows that begins with row `top`.
  // Its storage is still the image's.
  Tensor InBuffer(Tensor view, int64_t height, int64_t top) const;

 private:
  void Follow(const Graph& graph, size_t i);
  void Suggest(const Graph& graph, const Tensor& x, size_t axis, int64_t rows);
  std::optional<RowRange> RowsOf(const Tensor& view) const;
  Reach ReachOf(size_t i, size_t operand) const;

  llvm::ArrayRef<Node> nodes_;
  std::vector<Sweep> sweeps_;
  // By storage. It has one row until something is known.
  std::vector<Image> images_;
};

}  // namespace memplan::stream

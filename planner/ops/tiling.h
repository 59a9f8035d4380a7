// Which tiles of its operands a tile of a node's result needs.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "planner/ir/graph.h"

namespace memplan {

// An axis along which a node's work divides into tiles.
struct TileAxis {
  // In units that cannot be divided. An operand may have several elements in
  // each, as grouped attention has several query heads for one of keys.
  int64_t extent = 1;
  // For each operand, the axis along which a tile needs only a part of it; none
  // if every tile needs all of it.
  llvm::SmallVector<std::optional<uint8_t>, 6> of_operand;
  // The tiles' results add up to the node's, which is its last operand.
  bool summed = false;
  // The node takes any number of leading axes, so the outer part of this one
  // can become another.
  bool splittable = false;
  // An attribute that counts the units, and so shrinks with the tile.
  int64_t Attributes::* counted_by = nullptr;
  // A thinner tile leaves the kernel waiting for the operands needed whole.
  int64_t efficient_extent = 1;
  // It takes in all the axes before it, as rows do a batch and its sequence.
  bool folded = false;
  // The tiles run in order, and each updates all of an operand for the next.
  bool carried = false;
};

// Units [first, first + count) of `total`, which divides the axis's extent.
// With an index, the next `count` for each of its steps.
struct Portion {
  int64_t total = 1;
  int64_t first = 0;
  int64_t count = 1;
  std::optional<VariableId> index;

  int64_t Of(int64_t whole) const { return whole / total * count; }
};

// Those of extent 2 or more.
std::vector<TileAxis> TileAxes(const Node& node);

// The operand as the axis sees it: the same elements, in the same rank.
Tensor OperandAlong(const Node& node, const TileAxis& axis, size_t operand);

// What a portion of the result needs of an operand `x` that is cut along
// `axis`: the same share of it.
Tensor NeededTile(const Tensor& x, size_t axis, const Portion& portion);

// Collects a node's axes from its primitive's `tiling` rule.
class Tiling {
 public:
  // A tile needs a part of `operand` along its `axis`.
  struct Cut {
    int operand = 0;
    size_t axis = 0;
  };

  Tiling(const Node& node, std::vector<TileAxis>& axes)
      : node_(node), axes_(axes) {}

  // Every tile needs all of the operands that `cuts` does not name.
  void Add(llvm::ArrayRef<Cut> cuts, TileAxis axis);
  // An axis that is the same one of every operand.
  void AddShared(size_t index, TileAxis axis);
  // The first `count` axes, which all operands have, alone and folded into one.
  void AddLeading(size_t count);

 private:
  const Node& node_;
  std::vector<TileAxis>& axes_;
};

}  // namespace memplan

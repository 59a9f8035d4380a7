// How tensor-parallel ranks divide a parameter.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "planner/parallel/mesh.h"
#include "schema/limits.h"

namespace memplan {

enum class Partition : uint8_t {
  kReplicated,
  // Along the first axis, or the last, padded to equal parts.
  kRows,
  kColumns,
  // As kRows, but ranks that share a key-value head have the same part.
  kKvRows,
};

// Indices [begin, begin + count) along an axis. Past its end they are zeros.
struct AxisRange {
  size_t axis = 0;
  int64_t begin = 0;
  int64_t count = 0;
};

struct Parameter {
  // As transformers names it, such as "model.norm.weight".
  std::string name;
  Dims shape;
  Partition partition = Partition::kReplicated;

  // What the rank with this tensor-parallel coordinate has, unless that is all.
  std::optional<AxisRange> RangeAt(const Mesh& mesh, int64_t tp) const {
    if (partition == Partition::kReplicated) return std::nullopt;
    const size_t axis = partition == Partition::kColumns ? shape.size() - 1 : 0;
    const int64_t copies = partition == Partition::kKvRows ? mesh.kv_copies : 1;
    const int64_t count = DivideUp(shape[axis], mesh.tp.size / copies);
    return AxisRange{axis, tp / copies * count, count};
  }

  Dims LocalShape(const Mesh& mesh) const {
    Dims local = shape;
    if (const auto range = RangeAt(mesh, 0)) local[range->axis] = range->count;
    return local;
  }
};

}  // namespace memplan

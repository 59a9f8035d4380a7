// How tensor-parallel ranks, and those with other experts, divide a parameter.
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
  // Of [experts, ...], of which a rank has its own set's. Each expert is as
  // under kReplicated, kRows or kColumns, among the ranks of ExpertSets::tp.
  kExperts,
  kExpertRows,
  kExpertColumns,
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
  // Of kKvRows: how many heads, or groups, its rows are.
  int64_t heads = 0;
  // As in PyTorch, a buffer is saved with the model but never trained. FSDP
  // leaves it whole, and training holds it in the AccumulatorType.
  bool is_buffer = false;
  // Whether it is computed with, and stored for inference, in the
  // AccumulatorType of the model's.
  bool is_wide = false;

  // How many tensor-parallel ranks have each part, unless it is replicated.
  int64_t Copies(const Mesh& mesh) const {
    return partition == Partition::kKvRows ? DivideUp(mesh.tp.size, heads) : 1;
  }

  bool is_of_experts() const { return partition >= Partition::kExperts; }
  // Whether the tensor-parallel ranks that have any of it have the same.
  bool is_replicated() const {
    return partition == Partition::kReplicated ||
           partition == Partition::kExperts;
  }

  // The experts that a rank, or a Rank::shard, has, unless that is all.
  std::optional<AxisRange> ExpertsAt(const Mesh& mesh, int64_t rank) const {
    if (!is_of_experts() || mesh.experts.count == 1) return std::nullopt;
    const int64_t count = DivideUp(shape[0], mesh.experts.count);
    return AxisRange{0, mesh.ExpertSetOf(rank) * count, count};
  }

  // What the rank with this tensor-parallel coordinate has, unless that is all.
  std::optional<AxisRange> RangeAt(const Mesh& mesh, int64_t tp) const {
    if (is_replicated()) return std::nullopt;
    if (is_of_experts()) {
      const size_t axis =
          partition == Partition::kExpertColumns ? shape.size() - 1 : 1;
      const int64_t count = DivideUp(shape[axis], mesh.experts.tp.size);
      return AxisRange{axis, mesh.experts.tp.MemberOf(tp) * count, count};
    }
    const size_t axis = partition == Partition::kColumns ? shape.size() - 1 : 0;
    const int64_t copies = Copies(mesh);
    const int64_t count = DivideUp(shape[axis], mesh.tp.size / copies);
    return AxisRange{axis, tp / copies * count, count};
  }

  Dims LocalShape(const Mesh& mesh) const {
    Dims local = shape;
    for (const auto& range : {ExpertsAt(mesh, 0), RangeAt(mesh, 0)}) {
      if (range) local[range->axis] = range->count;
    }
    return local;
  }
};

}  // namespace memplan

#include "planner/models/weight_parts.h"

#include <algorithm>
#include <string_view>

namespace memplan::models {

llvm::Error ReadWeightPart(const Model& model, const Parameter& parameter,
                           uint32_t shard, DType dtype, ByteSink sink) {
  const Mesh& mesh = model.mesh;
  const Dims& shape = parameter.shape;
  const auto experts = parameter.ExpertsAt(mesh, shard);
  const auto range = parameter.RangeAt(mesh, mesh.tp.MemberOf(shard));
  if (!experts || !range) {
    return model.weights->Read(parameter.name, shape, experts ? experts : range,
                               dtype, sink);
  }
  // A source takes one range, so the other is cut from each line that it gives.
  const int64_t step =
      ElementCount(llvm::ArrayRef<int64_t>(shape).drop_front(range->axis + 1)) *
      ElementBytes(dtype);
  const int64_t line = shape[range->axis] * step;
  const int64_t begin = std::min(range->begin * step, line);
  const int64_t end = std::min(begin + range->count * step, line);
  int64_t at = 0;
  return model.weights->Read(
      parameter.name, shape, experts, dtype, [&](std::string_view piece) {
        while (!piece.empty()) {
          const int64_t next = std::min(at + std::ssize(piece), line);
          const int64_t low = std::max(at, begin);
          const int64_t high = std::min(next, end);
          if (low < high) sink(piece.substr(low - at, high - low));
          if (next == line)
            WriteZeros(range->count * step - (end - begin), sink);
          piece.remove_prefix(next - at);
          at = next % line;
        }
      });
}

}  // namespace memplan::models

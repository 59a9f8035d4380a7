#include "planner/models/weight_parts.h"

#include <vector>

namespace memplan::models {

llvm::Error ReadWeightPart(const Model& model, const Parameter& parameter,
                           uint32_t shard, DType dtype, ByteSink sink) {
  const Mesh& mesh = model.mesh;
  std::vector<AxisRange> ranges;
  for (const auto& range : {parameter.ExpertsAt(mesh, shard),
                            parameter.RangeAt(mesh, mesh.tp.MemberOf(shard))}) {
    if (range) ranges.push_back(*range);
  }
  return model.weights->Read(parameter.name, parameter.shape, ranges, dtype,
                             sink);
}

}  // namespace memplan::models

#include "planner/import/hf/parameters.h"

#include "schema/limits.h"

namespace memplan::hf {

Dims Parameter::LocalShape(const Mesh& mesh) const {
  Dims local = shape;
  if (const auto range = RangeAt(mesh, 0)) local[range->axis] = range->count;
  return local;
}

std::optional<AxisRange> Parameter::RangeAt(const Mesh& mesh,
                                            int64_t tp) const {
  if (cut == Cut::kNone) return std::nullopt;
  const int64_t copies = cut == Cut::kKvRows ? mesh.kv_copies : 1;
  const int64_t count = DivideUp(shape[axis()], mesh.tp.size / copies);
  return AxisRange{axis(), tp / copies * count, count};
}

Tensor FrozenParameters::Get(NodeWriter& out, const Parameter& parameter) {
  const auto [found, is_new] = known_.try_emplace(parameter.name);
  if (!is_new) return found->second;
  found->second = out.New(parameter.name, model_->recipe.weight_dtype,
                          parameter.LocalShape(model_->mesh),
                          BufferRole::kParameter, Space::kWeight);
  out.graph().storages.back().shard_contents =
      [model = model_, parameter](uint32_t shard, ByteSink sink) {
        return model->checkpoint->Read(
            parameter.name, parameter.shape,
            parameter.RangeAt(model->mesh, model->mesh.OfShard(shard).tp),
            model->recipe.weight_dtype, sink);
      };
  return found->second;
}

}  // namespace memplan::hf

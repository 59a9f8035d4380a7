#include "planner/models/parameters.h"

#include "schema/error.h"

namespace memplan::models {

Tensor FrozenParameters::Get(NodeWriter& out, const Parameter& parameter) {
  return *GetStacked(out, parameter.name, {parameter});
}

std::optional<Tensor> FrozenParameters::GetStacked(
    NodeWriter& out, const std::string& name,
    const std::vector<Parameter>& parts) {
  const auto [found, is_new] = known_.try_emplace(name);
  if (!is_new) return found->second;
  Dims shape = parts[0].LocalShape(model_->mesh);
  shape[0] = 0;
  for (const Parameter& part : parts) {
    shape[0] += part.LocalShape(model_->mesh)[0];
  }
  found->second = out.New(name, model_->recipe.weight_dtype, shape,
                          BufferRole::kParameter, Space::kWeight);
  out.graph().storages.back().shard_contents =
      [model = model_, parts](uint32_t shard, ByteSink sink) -> llvm::Error {
    for (const Parameter& part : parts) {
      MEMPLAN_RETURN_IF_ERROR(model->weights->Read(
          part.name, part.shape,
          part.RangeAt(model->mesh, model->mesh.OfShard(shard).tp),
          model->recipe.weight_dtype, sink));
    }
    return llvm::Error::success();
  };
  return found->second;
}

}  // namespace memplan::models

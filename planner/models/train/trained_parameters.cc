#include "planner/models/train/trained_parameters.h"

#include <algorithm>
#include <utility>

#include "planner/models/weight_parts.h"
#include "schema/decoder_ports.h"
#include "schema/support/error.h"

namespace memplan::models {
namespace {

// A tied embedding has its unit to itself, so that a pipeline's two ends agree.
std::string UnitNameOf(llvm::StringRef parameter) {
  constexpr llvm::StringRef kLayers = "model.layers.";
  if (parameter.take_front(kLayers.size()) == kLayers) {
    return parameter.take_front(parameter.find('.', kLayers.size())).str();
  }
  if (parameter.split('.').first == "lm_head") return "lm_head";
  const llvm::StringRef module = parameter.rsplit('.').first;
  return module == "model.norm" ? "lm_head" : module.str();
}

// The mesh has one group of the ranks that share a key-value head, over which
// the gradients of kKvRows are summed.
Parameter InMeshGroups(const Mesh& mesh, Parameter parameter) {
  if (parameter.partition != Partition::kKvRows ||
      parameter.Copies(mesh) == mesh.kv_copies) {
    return parameter;
  }
  if (parameter.Copies(mesh) > 1) {
    Refuse(
        "--tp {0} shares the key-value heads of different layers among "
        "different ranks, which --mode train cannot do; lower it to {1}",
        mesh.tp.size, parameter.heads);
  }
  parameter.partition = Partition::kRows;
  return parameter;
}

llvm::Error ReadShard(const Model& model, const FsdpUnit& unit, uint32_t shard,
                      ByteSink sink) {
  const DType dtype = unit.master.dtype;
  const int64_t width = ElementBytes(dtype);
  const ProcessGroup& shards = unit.shard(model.mesh);
  const int64_t bytes = unit.size / shards.size * width;
  // In bytes of the whole unit.
  int64_t next = shards.MemberOf(shard) * bytes;
  const int64_t end = next + bytes;
  for (const FsdpUnit::Member& member : unit.members) {
    int64_t position = member.begin * width;
    if (member.end() * width <= next || position >= end) continue;
    WriteZeros(position - next, sink);
    next = std::max(next, position);
    MEMPLAN_RETURN_IF_ERROR(ReadWeightPart(
        model, member.parameter, shard, dtype, [&](std::string_view piece) {
          const int64_t last = std::min(position + std::ssize(piece), end);
          if (last > next) {
            sink(piece.substr(next - position, last - next));
            next = last;
          }
          position += std::ssize(piece);
        }));
  }
  WriteZeros(end - next, sink);
  return llvm::Error::success();
}

void JoinUnit(Stage& stage, FsdpUnit::Member member, bool frozen) {
  const std::string module =
      UnitNameOf(member.parameter.name) +
      (member.parameter.is_of_experts() ? ".mlp.experts" : "");
  const std::string name =
      frozen ? Format("{0}.frozen_{1}", module,
                      std::string(DTypeName(member.placeholder.dtype)))
             : module;
  auto unit = std::ranges::find(stage.units, name, &FsdpUnit::name);
  if (unit == stage.units.end())
    unit = stage.units.insert(unit, FsdpUnit{name, module, frozen});
  unit->members.push_back(std::move(member));
}

// State, so that training resumes with the values that it saved.
Tensor ModelBuffer(DecoderBuilder& build, const Parameter& parameter) {
  const bool is_new = !build.stage.shared.contains(parameter.name);
  const DType dtype = AccumulatorType(build.recipe.dtype);
  Tensor buffer =
      build.Shared(parameter.name, dtype, parameter.LocalShape(build.mesh),
                   BufferRole::kParameter, Space::kState);
  if (!is_new) return buffer;
  build.stage.buffers.push_back({parameter, buffer});
  build.graph().storage(buffer.storage).shard_contents =
      [model = build.stage.model, parameter, dtype](uint32_t shard,
                                                    ByteSink sink) {
        return ReadWeightPart(*model, parameter, shard, dtype, sink);
      };
  return buffer;
}

// How tensor-parallel ranks divide it, and how it is saved.
fb::ShardingT ShardingOfParameter(const Model& model,
                                  const Parameter& parameter) {
  const Mesh& mesh = model.mesh;
  fb::ShardingT sharding{
      .shape = {parameter.shape.begin(), parameter.shape.end()}};
  if (const auto experts = parameter.ExpertsAt(mesh, 0)) {
    sharding.splits.emplace_back(experts->count, 0, Index(mesh.experts.own), 0,
                                 fb::SplitKind::kBlock);
  }
  if (const auto range = parameter.RangeAt(mesh, 0)) {
    const ProcessGroup& tp =
        parameter.is_of_experts() ? mesh.experts.tp : mesh.tp;
    const VariableId part =
        parameter.partition == Partition::kKvRows ? mesh.kv_part : tp.member;
    sharding.splits.emplace_back(range->count, 0, Index(part), range->axis,
                                 fb::SplitKind::kBlock);
  }
  if (model.weights) model.weights->DescribeSavedForm(parameter, sharding);
  return sharding;
}

}  // namespace

Tensor TrainedParameter(DecoderBuilder& build, const Parameter& parameter) {
  if (parameter.is_buffer || build.without_gradients)
    return ModelBuffer(build, parameter);
  // A tied embedding is used twice.
  const bool is_new = !build.stage.shared.contains(parameter.name);
  Tensor placeholder = build.Shared(parameter.name, build.recipe.dtype,
                                    parameter.LocalShape(build.mesh),
                                    BufferRole::kParameter, Space::kArena);
  if (is_new) {
    JoinUnit(build.stage, {InMeshGroups(build.mesh, parameter), placeholder},
             /*frozen=*/false);
  }
  return placeholder;
}

void ShardFrozen(DecoderBuilder& build, const Parameter& parameter,
                 const Tensor& weight) {
  const Mesh& mesh = build.mesh;
  if (parameter.is_buffer ||
      (parameter.is_of_experts() ? mesh.experts.shard : mesh.shard).size == 1) {
    return;
  }
  Storage& storage = build.graph().storage(weight.storage);
  storage.shard_contents = nullptr;
  // A tied embedding is used twice.
  if (std::exchange(storage.space, Space::kArena) == Space::kWeight)
    JoinUnit(build.stage, {parameter, weight}, /*frozen=*/true);
}

std::vector<FsdpUnit> MakeUnits(DecoderBuilder& build) {
  std::vector<FsdpUnit> units = std::move(build.stage.units);
  for (FsdpUnit& unit : units) {
    const int64_t shards = unit.shard(build.mesh).size;
    unit.LayOut(shards);
    const DType dtype = unit.members[0].placeholder.dtype;
    const Dims shape = {unit.size / shards};
    unit.master = unit.frozen
                      ? build.New(unit.name, dtype, shape,
                                  BufferRole::kParameter, Space::kWeight)
                      : build.New(unit.name + decoder_ports::kMasterSuffix,
                                  AccumulatorType(build.recipe.dtype), shape,
                                  BufferRole::kParameter, Space::kState);
    // Quantised weights are only sized.
    if (!IsFloat(unit.master.dtype)) continue;
    build.graph().storages.back().shard_contents =
        [model = build.stage.model, shared = std::make_shared<const FsdpUnit>(
                                        unit)](uint32_t shard, ByteSink sink) {
          return ReadShard(*model, *shared, shard, sink);
        };
  }
  return units;
}

EntryPoint ParametersEntry(const Stage& stage,
                           const std::vector<FsdpUnit>& units) {
  const Mesh& mesh = stage.model->mesh;
  EntryPoint entry{.name = decoder_ports::kParameters};
  for (const FsdpUnit& unit : units) {
    if (unit.frozen) continue;
    for (const FsdpUnit::Member& member : unit.members) {
      const Parameter& parameter = member.parameter;
      fb::ShardingT sharding = ShardingOfParameter(*stage.model, parameter);
      sharding.splits.emplace_back(unit.master.shape[0], member.begin,
                                   Index(unit.shard(mesh).member), 0,
                                   fb::SplitKind::kFlat);
      entry.outputs.push_back({.name = parameter.name,
                               .operand = Read(unit.master),
                               .sharding = std::move(sharding)});
    }
  }
  for (const FsdpUnit::Member& buffer : stage.buffers) {
    entry.outputs.push_back(
        {.name = buffer.parameter.name,
         .operand = Read(buffer.placeholder),
         .sharding = ShardingOfParameter(*stage.model, buffer.parameter)});
  }
  return entry;
}

}  // namespace memplan::models

#include "planner/models/train/optimizer.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "schema/decoder_ports.h"

namespace memplan::models {
namespace {

// Whether both ends of a pipeline have the unit, and must update it alike.
bool IsTiedAcrossStages(const DecoderBuilder& build, const FsdpUnit& unit) {
  return build.spec.tied_embeddings && build.recipe.pp > 1 &&
         unit.name == kEmbedding;
}

// Adds the squares of a shard of the unit's gradient to `sum`, each divided by
// the number of the stage's ranks that have that element.
void AddSquares(DecoderBuilder& build, const FsdpUnit& unit,
                const Tensor& gradient, const Tensor& sum) {
  const Mesh& mesh = build.mesh;
  const auto add = [&](const Tensor& x) {
    if (x.shape[0] == 0) return;
    const Tensor norm = build.Temporary(sum.dtype, {});
    build.Reduce(Reduction::kNorm2, x, {0}, norm);
    (sum + norm * norm / unit.dp(mesh).size).Store(build, sum);
  };
  // What tensor-parallel ranks share starts the unit, so it starts any shard
  // that has some of it.
  const int64_t size = gradient.shape[0];
  const int64_t shared =
      unit.tp(mesh).size > 1 ? std::min(unit.kv_end, size) : 0;
  add(Slice(gradient, 0, shared, size - shared));
  if (shared == 0) return;
  const Tensor index = build.Count(shared);
  const Tensor first = build.ValueOf(unit.shard(mesh).member, size);
  const auto before = [&](int64_t end) {
    return build.Compute(".shared", DType::kBool, {shared},
                         index + first < end);
  };
  const Tensor is_replicated = before(unit.replicated_end);
  const Tensor is_of_kv_head = before(unit.kv_end);
  add(build.Compute(
      ".weighted", sum.dtype, {shared},
      Slice(gradient, 0, 0, shared) *
          Choose(is_replicated, 1 / std::sqrt(unit.tp(mesh).size),
                 Choose(is_of_kv_head, 1 / std::sqrt(mesh.kv.size), 1))));
}

// As torch.nn.utils.clip_grad_norm_.
void ClipGradients(DecoderBuilder& build, std::span<const FsdpUnit> units,
                   const ShardedUnits& sharded) {
  constexpr double kTorchEpsilon = 1e-6;
  const Mesh& mesh = build.mesh;
  build.Enter("optimizer", "clip_grad_norm", "grad_norm");
  build.set_role(BufferRole::kActivation);
  Tensor sum = build.ToTensor(0, AccumulatorType(build.recipe.dtype));
  for (size_t i = 0; i < units.size(); ++i) {
    if (units[i].frozen ||
        (IsTiedAcrossStages(build, units[i]) && build.stage.is_last())) {
      continue;
    }
    AddSquares(build, units[i], sharded.Gradient(i), sum);
  }
  for (const ProcessGroup* group : {&mesh.tp, &mesh.shard, &mesh.dp, &mesh.pp})
    sum = build.AllReduce(sum, group->communicator);
  const Pointwise norm(Function::kSqrt, {sum});
  const Tensor factor =
      build.Compute(".factor", sum.dtype, {},
                    {Function::kMinimum,
                     {build.recipe.max_grad_norm / (norm + kTorchEpsilon), 1}});
  for (size_t i = 0; i < units.size(); ++i) {
    if (units[i].frozen) continue;
    build.Enter(units[i].name, "clip_grad_norm", "clipped");
    const Tensor& gradient = sharded.Gradient(i);
    build.Map(Function::kMul, {gradient, factor}, gradient);
  }
}

// What every element's update of one step uses.
struct AdamWFactors {
  Tensor first_rate;
  Tensor second_rate;
  Tensor decay;
  Tensor step_size;
  Tensor epsilon;
};

AdamWFactors CountStep(DecoderBuilder& build, const Tensor& settings) {
  using enum decoder_ports::AdamWElement;
  build.Enter("optimizer", "adamw");
  build.set_role(BufferRole::kOptimizer);
  const Tensor steps = build.New(decoder_ports::kStepCounter, DType::kI64, {},
                                 BufferRole::kOptimizer, Space::kState);
  build.Map(Function::kAdd, {steps, 1}, steps);
  const auto setting = [&](int64_t index) {
    return Pointwise(Select(settings, 0, index));
  };
  const auto factor = [&](const Pointwise& value) {
    return build.Compute(".factor", AccumulatorType(build.recipe.dtype), {},
                         value);
  };
  const Pointwise first_bias =
      1 - Pointwise(Function::kPow, {setting(kBeta1), steps});
  const Pointwise second_bias(
      Function::kSqrt,
      {1 - Pointwise(Function::kPow, {setting(kBeta2), steps})});
  return {
      .first_rate = factor(1 - setting(kBeta1)),
      .second_rate = factor(1 - setting(kBeta2)),
      .decay = factor(1 - setting(kLearningRate) * setting(kWeightDecay)),
      .step_size = factor(setting(kLearningRate) * second_bias / first_bias),
      .epsilon = factor(setting(kEpsilon) * second_bias)};
}

// As PyTorch has it, with weight decay on every parameter.
void UpdateUnit(DecoderBuilder& build, const AdamWFactors& by,
                const FsdpUnit& unit, const Tensor& gradient) {
  const Tensor& master = unit.master;
  const DType dtype =
      build.recipe.moments == MomentType::kBF16 ? DType::kBF16 : master.dtype;
  const auto moment = [&](const char* suffix) {
    return build.New(unit.name + suffix, dtype, master.shape,
                     BufferRole::kOptimizer, Space::kState);
  };
  const Tensor first = moment(decoder_ports::kFirstMomentSuffix);
  const Tensor second = moment(decoder_ports::kSecondMomentSuffix);
  build.Map(Function::kLerp, {first, gradient, by.first_rate}, first);
  Pointwise(Function::kLerp, {second, gradient * gradient, by.second_rate})
      .Store(build, second);
  (master * by.decay -
   by.step_size * first / (Pointwise(Function::kSqrt, {second}) + by.epsilon))
      .Store(build, master);
}

// The moments lie as bitsandbytes has them: a byte for each element, and an f32
// scale for each block. The step is opaque, like all on quantised values.
void UpdateUnitInBytes(DecoderBuilder& build, const AdamWFactors& by,
                       const FsdpUnit& unit, const Tensor& gradient) {
  const Quantization blocks{
      .method = "int8", .bits = 8, .block_columns = 256, .scale_bits = 32};
  std::vector<Operand> operands = {Read(gradient),       Read(by.first_rate),
                                   Read(by.second_rate), Read(by.decay),
                                   Read(by.step_size),   Read(by.epsilon),
                                   Update(unit.master)};
  for (const char* suffix : {decoder_ports::kFirstMomentSuffix,
                             decoder_ports::kSecondMomentSuffix}) {
    for (const Tensor& part :
         AddQuantized(build, unit.name + suffix, blocks, {1, gradient.shape[0]},
                      BufferRole::kOptimizer, Space::kState)) {
      operands.push_back(Update(part));
    }
  }
  build.Emit(Op::kOpaque, QuantizedKernel(blocks, "adamw"),
             std::move(operands));
}

}  // namespace

void WriteUpdate(DecoderBuilder& build, const Tensor& settings,
                 std::span<const FsdpUnit> units, ShardedUnits& sharded) {
  const auto finish_gradient = [&](size_t i) {
    if (IsTiedAcrossStages(build, units[i]))
      sharded.AddGradientOfStage(i, build.stage.is_first() ? -1 : 1);
  };
  const bool clips = build.recipe.max_grad_norm > 0;
  if (clips) {
    for (size_t i = 0; i < units.size(); ++i) finish_gradient(i);
    ClipGradients(build, units, sharded);
  }
  const AdamWFactors factors = CountStep(build, settings);
  const auto update = build.recipe.moments == MomentType::kInt8
                          ? UpdateUnitInBytes
                          : UpdateUnit;
  for (size_t i = 0; i < units.size(); ++i) {
    if (units[i].frozen) continue;
    if (!clips) finish_gradient(i);
    build.Enter(units[i].name, "adamw", "update");
    update(build, factors, units[i], sharded.Gradient(i));
  }
}

}  // namespace memplan::models

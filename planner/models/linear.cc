#include "planner/models/linear.h"

#include <utility>

#include "llvm/ADT/StringRef.h"
#include "planner/models/decoder_builder.h"
#include "planner/models/train/lora.h"
#include "planner/models/train/trained_parameters.h"
#include "planner/models/weight_parts.h"
#include "schema/support/error.h"

namespace memplan::models {

Tensor StackedWeight(DecoderBuilder& build, const std::string& name,
                     const std::vector<Parameter>& parts) {
  Dims shape = parts[0].LocalShape(build.mesh);
  shape[0] = 0;
  for (const Parameter& part : parts)
    shape[0] += part.LocalShape(build.mesh)[0];
  const DType dtype = parts[0].is_wide ? AccumulatorType(build.recipe.dtype)
                                       : build.recipe.weight_dtype;
  Tensor weight =
      build.Shared(name, dtype, shape, BufferRole::kParameter, Space::kWeight);
  build.graph().storage(weight.storage).shard_contents =
      [model = build.stage.model, parts, dtype](uint32_t shard,
                                                ByteSink sink) -> llvm::Error {
    for (const Parameter& part : parts) {
      MEMPLAN_RETURN_IF_ERROR(ReadWeightPart(*model, part, shard, dtype, sink));
    }
    return llvm::Error::success();
  };
  return weight;
}

namespace {

Tensor CastParameter(DecoderBuilder& build, const Tensor& stored,
                     bool is_wide = false) {
  const DType dtype = build.recipe.dtype;
  build.set_role(BufferRole::kParameter);
  Tensor cast = build.Cast(stored, is_wide ? AccumulatorType(dtype) : dtype);
  build.set_role(BufferRole::kActivation);
  return cast;
}

bool IsQuantized(const DecoderBuilder& build, const std::string& module) {
  const std::optional<QuantizedWeights>& weights = build.recipe.quantization;
  return weights && weights->Find(module) != nullptr;
}

Tensor TimesMatrix(DecoderBuilder& build, const Tensor& x, const Tensor& matrix,
                   const std::optional<Tensor>& added) {
  Tensor y = build.Temporary(x.dtype, {x.shape[0], matrix.shape[0]});
  build.Matmul(x, Transpose(matrix, 0, 1), y, {.bias = added});
  return y;
}

// An opaque step, which reads `operands` and then what stores the weight.
void QuantizedProduct(DecoderBuilder& build, const char* work,
                      const Parameter& weight, std::vector<Operand> operands,
                      const Tensor& y) {
  const Quantization& method =
      *build.recipe.quantization->Find(ParentOf(weight.name));
  for (const Tensor& part :
       AddQuantized(build, weight.name, method, weight.LocalShape(build.mesh),
                    BufferRole::kParameter, Space::kWeight)) {
    if (build.recipe.mode == Mode::kTrain) ShardFrozen(build, weight, part);
    operands.push_back(Read(part));
  }
  operands.push_back(Write(y));
  build.Emit(Op::kOpaque, QuantizedKernel(method, work), std::move(operands));
}

// Whether products read the matrix as it is packed. Training has so many rows
// that, as in bitsandbytes, each product unpacks it first.
bool MultipliesPacked(const DecoderBuilder& build, const std::string& module) {
  return IsQuantized(build, module) && build.recipe.mode != Mode::kTrain;
}

Tensor Unpacked(DecoderBuilder& build, const std::string& module,
                const Parameter& weight) {
  if (!IsQuantized(build, module)) return ParameterToCompute(build, weight);
  Tensor matrix =
      build.New(weight.name + ".unpacked", build.recipe.dtype,
                weight.LocalShape(build.mesh), BufferRole::kParameter);
  QuantizedProduct(build, "unpack", weight, {}, matrix);
  return matrix;
}

// Whether copies of the matrices that a call has chosen, and their casts, take
// less room than a cast of all.
bool CastsOnlyChosen(const DecoderBuilder& build, const Tensor& stored,
                     const Tensor& choices) {
  const Recipe& recipe = build.recipe;
  const int64_t uses = ElementCount(choices.shape);
  const int64_t width = ElementBytes(recipe.dtype);
  return stored.dtype != recipe.dtype && recipe.mode != Mode::kTrain &&
         uses * (ElementBytes(stored.dtype) + width) <
             stored.shape[0] * width &&
         CheckedElementCount(WithAxis(stored.shape, 0, uses)).has_value();
}

// Each slot becomes an expert of its own, with a copy of the one that it chose.
void TimesChosen(DecoderBuilder& build, const Tensor& x, const Tensor& stored,
                 const Tensor& choices, const Tensor& y,
                 std::optional<Tensor> bias) {
  const int64_t uses = ElementCount(choices.shape);
  const Tensor wanted = build.Compute(".wanted", DType::kI64, choices.shape,
                                      {Function::kMaximum, {choices, 0}});
  const Tensor places = build.Compute(
      ".places", DType::kI64, choices.shape,
      Choose(choices < 0, -1, ViewAs(build.Count(uses), choices.shape)));
  const auto chosen = [&](const Tensor& all) {
    Dims shape(all.rank(), 1);
    shape[0] = uses;
    return build.Take(Repeated(MoveToBack(all, {0}), 0, {uses}),
                      ViewAs(wanted, shape));
  };
  build.set_role(BufferRole::kParameter);
  if (bias) bias = chosen(*bias);
  const Tensor matrices = CastParameter(build, chosen(stored));
  build.RoutedMatmul(x, Transpose(matrices, 1, 2), places, y, bias);
}

}  // namespace

std::vector<Parameter> ParametersOf(const std::vector<Linear>& layers) {
  std::vector<Parameter> parameters;
  for (const Linear& layer : layers) {
    parameters.push_back(layer.weight());
    if (layer.biased) parameters.push_back(layer.bias());
  }
  return parameters;
}

Tensor StoredParameter(DecoderBuilder& build, const Parameter& parameter) {
  const bool trains = build.recipe.mode == Mode::kTrain;
  if (trains && build.recipe.lora.rank == 0)
    return TrainedParameter(build, parameter);
  Tensor weight = StackedWeight(build, parameter.name, {parameter});
  if (trains) ShardFrozen(build, parameter, weight);
  return weight;
}

Tensor ParameterToCompute(DecoderBuilder& build, const Parameter& parameter) {
  return CastParameter(build, StoredParameter(build, parameter),
                       parameter.is_wide);
}

Tensor Project(DecoderBuilder& build, const Linear& layer, const Tensor& x,
               const std::optional<Tensor>& added) {
  const Parameter weight = layer.weight();
  if (!MultipliesPacked(build, layer.module)) {
    const Tensor matrix = Unpacked(build, layer.module, weight);
    return WithAdapter(build, layer, x, TimesMatrix(build, x, matrix, added));
  }
  Tensor y =
      build.Temporary(x.dtype, {x.shape[0], weight.LocalShape(build.mesh)[0]});
  QuantizedProduct(
      build, "matmul", weight,
      {Read(x), added ? Read(BroadcastTo(*added, y.shape)) : Operand()}, y);
  return y;
}

Tensor Project(DecoderBuilder& build, const RoutedLinear& layer,
               const Tensor& x, const Tensor& choices) {
  build.Enter(layer.each.module, "routed_linear");
  const Parameter weight = layer.weight();
  std::optional<Tensor> bias;
  if (layer.each.biased) bias = ParameterToCompute(build, layer.bias());
  const auto ranks = static_cast<double>(build.mesh.experts.tp.size);
  if (bias && ranks > 1 && layer.bias().is_replicated()) {
    bias = build.Apply(Function::kMul, {*bias, 1 / ranks},
                       AccumulatorType(bias->dtype));
  }
  Tensor y = build.Temporary(
      x.dtype, WithAxis(choices.shape, 2, weight.LocalShape(build.mesh)[1]));
  if (MultipliesPacked(build, layer.each.module)) {
    QuantizedProduct(build, "routed_matmul", weight,
                     {Read(x), Read(choices), Optional(bias)}, y);
    return y;
  }
  const Tensor matrices = IsQuantized(build, layer.each.module)
                              ? Unpacked(build, layer.each.module, weight)
                              : StoredParameter(build, weight);
  if (CastsOnlyChosen(build, matrices, choices)) {
    TimesChosen(build, x, matrices, choices, y, bias);
  } else {
    build.RoutedMatmul(x, Transpose(CastParameter(build, matrices), 1, 2),
                       choices, y, bias);
  }
  return WithAdapter(build, layer, x, choices, y);
}

Tensor ApplyLinear(DecoderBuilder& build, const Linear& layer,
                   const Tensor& x) {
  build.Enter(layer.module, "linear");
  std::optional<Tensor> bias;
  if (layer.biased) bias = ParameterToCompute(build, layer.bias());
  return Project(build, layer, x, bias);
}

Tensor MatrixToCompute(DecoderBuilder& build, const Linear& layer) {
  return Unpacked(build, layer.module, layer.weight());
}

std::optional<Tensor> LookUpPacked(DecoderBuilder& build, const Linear& table,
                                   const Tensor& ids) {
  if (!IsQuantized(build, table.module)) return std::nullopt;
  const Parameter weight = table.weight();
  const Tensor first =
      build.ValueOf(build.mesh.tp.member, weight.LocalShape(build.mesh)[0]);
  Tensor rows = build.Temporary(build.recipe.dtype,
                                {ElementCount(ids.shape), table.inputs});
  QuantizedProduct(build, "embedding", weight, {Read(ids), Read(first)}, rows);
  return rows;
}

Tensor SumOverRanks(DecoderBuilder& build, const Tensor& x) {
  const uint32_t group = build.mesh.tp.communicator;
  return build.tokens.sequence_parallel ? build.ReduceScatter(x, group)
                                        : build.AllReduce(x, group);
}

ColumnParallel::ColumnParallel(DecoderBuilder& build, std::string joint_module,
                               std::vector<Linear> layers)
    : build_(build),
      joint_module_(std::move(joint_module)),
      layers_(std::move(layers)) {
  if (build.recipe.mode == Mode::kTrain) return;
  std::vector<Parameter> weights;
  std::vector<Parameter> biases;
  for (const Linear& layer : layers_) {
    if (IsQuantized(build, layer.module) || layer.biased != layers_[0].biased)
      return;
    weights.push_back(layer.weight());
    biases.push_back(layer.bias());
  }
  if (layers_[0].biased)
    biases_ = StackedWeight(build, joint_module_ + ".bias", biases);
  weights_ = StackedWeight(build, joint_module_ + ".weight", weights);
}

Tensor ColumnParallel::StackedRows(int64_t first, int64_t count,
                                   const Tensor& x) const {
  std::optional<Tensor> bias;
  if (biases_) bias = CastParameter(build_, Slice(*biases_, 0, first, count));
  return TimesMatrix(build_, x,
                     CastParameter(build_, Slice(*weights_, 0, first, count)),
                     bias);
}

Tensor ColumnParallel::One(size_t layer, const Tensor& x) const {
  if (!weights_) return ApplyLinear(build_, layers_[layer], x);
  build_.Enter(layers_[layer].module, "linear");
  return StackedRows(WidthOf(0, layer), WidthOf(layer), x);
}

int64_t ColumnParallel::WidthOf(size_t first, size_t count) const {
  int64_t width = 0;
  for (size_t i = first; i < first + count; ++i)
    width += layers_[i].weight().LocalShape(build_.mesh)[0];
  return width;
}

std::optional<Tensor> ColumnParallel::All(const Tensor& x) const {
  // One cast of all the weights would take more of the arena.
  if (!build_.merges_steps() || !weights_ || weights_->dtype != x.dtype) {
    return std::nullopt;
  }
  build_.Enter(joint_module_, "linear");
  return StackedRows(0, weights_->shape[0], x);
}

Tensor RowParallel(DecoderBuilder& build, const Linear& layer, const Tensor& x,
                   const std::optional<Tensor>& residual,
                   const char* sum_name) {
  build.Enter(layer.module, "linear");
  if (build.fuses_pointwise() && build.mesh.tp.size == 1 && !layer.biased &&
      !IsQuantized(build, layer.module)) {
    return Project(build, layer, x, residual);
  }
  Tensor y = SumOverRanks(build, Project(build, layer, x));
  if (layer.biased) {
    y = build.Apply(Function::kAdd,
                    {y, ParameterToCompute(build, layer.bias())}, y.dtype);
  }
  if (!residual) return y;
  // The decoder layer is two modules up.
  build.Enter(ParentOf(ParentOf(layer.module)), "add", sum_name);
  return build.Apply(Function::kAdd, {*residual, y}, y.dtype);
}

}  // namespace memplan::models

#include "planner/import/hf/linear.h"

#include <utility>

#include "llvm/ADT/StringRef.h"
#include "planner/import/hf/quantized.h"

namespace memplan::hf {
namespace {

Tensor CastParameter(Pass& pass, const Tensor& stored) {
  pass.set_role(BufferRole::kParameter);
  Tensor cast = pass.Cast(stored, pass.recipe.dtype);
  pass.set_role(BufferRole::kActivation);
  return cast;
}

bool IsQuantized(const Pass& pass, const std::string& module) {
  const std::optional<Quantization>& method = pass.recipe.quantization;
  return method && module != kEmbedding && !method->Skips(module);
}

Operand Addend(const std::optional<Tensor>& added, const Tensor& y) {
  return added ? Read(Must(Broadcast(*added, y.shape))) : Operand();
}

Tensor TimesMatrix(Pass& pass, const Tensor& x, const Tensor& matrix,
                   const std::optional<Tensor>& added) {
  Tensor y = pass.Temporary(x.dtype, {x.shape[0], matrix.shape[0]});
  pass.Emit(
      Op::kMatmul, {},
      {Read(x), Read(Transpose(matrix, 0, 1)), Addend(added, y), Write(y)});
  return y;
}

}  // namespace

Tensor ParameterToCompute(Pass& pass, const Parameter& parameter) {
  return CastParameter(pass, pass.stage.parameters().Get(pass, parameter));
}

Tensor Project(Pass& pass, const std::string& module, const Parameter& weight,
               const Tensor& x, const std::optional<Tensor>& added) {
  if (!IsQuantized(pass, module)) {
    return TimesMatrix(pass, x, ParameterToCompute(pass, weight), added);
  }
  const Quantization& method = *pass.recipe.quantization;
  const Dims shape = weight.LocalShape(pass.mesh);
  Tensor y = pass.Temporary(x.dtype, {x.shape[0], shape[0]});
  std::vector<Operand> operands = {Read(x), Addend(added, y)};
  for (const Tensor& part : pass.stage.Shared(weight.name, [&] {
         return AddQuantized(pass, weight.name, method, shape,
                             BufferRole::kParameter, Space::kWeight);
       })) {
    operands.push_back(Read(part));
  }
  operands.push_back(Write(y));
  pass.Emit(Op::kOpaque, QuantizedKernel(method, "matmul"),
            std::move(operands));
  return y;
}

Tensor SumOverRanks(Pass& pass, const Tensor& x) {
  const uint32_t group = pass.mesh.tp.communicator;
  return pass.tokens.scattered ? pass.ReduceScatter(x, group)
                               : pass.AllReduce(x, group);
}

ColumnParallel::ColumnParallel(Pass& pass, std::string module,
                               const std::string& joint_name,
                               std::vector<Layer> layers, bool biased)
    : pass_(pass),
      module_(std::move(module)),
      joint_module_(module_ + "." + joint_name),
      layers_(std::move(layers)),
      biased_(biased) {
  std::vector<Parameter> weights;
  std::vector<Parameter> biases;
  for (const Layer& layer : layers_) {
    if (IsQuantized(pass, module_ + "." + layer.name)) return;
    weights.push_back(WeightOf(layer));
    biases.push_back(BiasOf(layer));
  }
  Parameters& stored = pass.stage.parameters();
  if (biased)
    biases_ = stored.GetStacked(pass, joint_module_ + ".bias", biases);
  weights_ = stored.GetStacked(pass, joint_module_ + ".weight", weights);
}

Parameter ColumnParallel::WeightOf(const Layer& layer) const {
  return {module_ + "." + layer.name + ".weight",
          {layer.features, pass_.config.hidden},
          layer.cut};
}

Parameter ColumnParallel::BiasOf(const Layer& layer) const {
  return {module_ + "." + layer.name + ".bias", {layer.features}, layer.cut};
}

Tensor ColumnParallel::StackedRows(int64_t first, int64_t count,
                                   const Tensor& x) const {
  std::optional<Tensor> bias;
  if (biases_) bias = CastParameter(pass_, Slice(*biases_, 0, first, count));
  return TimesMatrix(
      pass_, x, CastParameter(pass_, Slice(*weights_, 0, first, count)), bias);
}

Tensor ColumnParallel::One(size_t layer, const Tensor& x) const {
  const std::string module = module_ + "." + layers_[layer].name;
  pass_.Enter(module, "linear");
  if (weights_) {
    const auto rows = [&](size_t i) {
      return WeightOf(layers_[i]).LocalShape(pass_.mesh)[0];
    };
    int64_t first = 0;
    for (size_t i = 0; i < layer; ++i) first += rows(i);
    return StackedRows(first, rows(layer), x);
  }
  std::optional<Tensor> bias;
  if (biased_) bias = ParameterToCompute(pass_, BiasOf(layers_[layer]));
  return Project(pass_, module, WeightOf(layers_[layer]), x, bias);
}

std::optional<Tensor> ColumnParallel::All(const Tensor& x) const {
  // One cast of all the weights would take more of the arena.
  if (!pass_.joins() || !weights_ || weights_->dtype != x.dtype) {
    return std::nullopt;
  }
  pass_.Enter(joint_module_, "linear");
  return StackedRows(0, weights_->shape[0], x);
}

Tensor RowParallel(Pass& pass, const std::string& module, const Tensor& x,
                   int64_t features, bool biased, const Tensor& residual,
                   const char* sum_name) {
  pass.Enter(module, "linear");
  const Parameter weight{
      module + ".weight", {pass.config.hidden, features}, Cut::kColumns};
  if (pass.fuses() && pass.mesh.tp.size == 1 && !biased &&
      !IsQuantized(pass, module)) {
    return Project(pass, module, weight, x, residual);
  }
  Tensor y = SumOverRanks(pass, Project(pass, module, weight, x, std::nullopt));
  if (biased) {
    const Tensor bias =
        ParameterToCompute(pass, {module + ".bias", {pass.config.hidden}});
    y = pass.Apply(Function::kAdd, {y, bias}, y.dtype);
  }
  // The decoder layer is two modules up.
  const llvm::StringRef block = llvm::StringRef(module).rsplit('.').first;
  pass.Enter(block.rsplit('.').first.str(), "add", sum_name);
  return pass.Apply(Function::kAdd, {residual, y}, residual.dtype);
}

}  // namespace memplan::hf
